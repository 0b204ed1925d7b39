"""Runs a chain on one reader. `Stream` wraps each stage to count, time and report on it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from time import perf_counter
from typing import Any

from pipeline.base.sample import count_samples
from pipeline.chain.links import Link, decide
from pipeline.runtime.context import Context, Environment, Report, Runner, StageState


class Stream:
    """One stage's output. It can be iterated once."""

    def __init__(self, context: Context) -> None:
        self.context = context
        output = context.link.stage.run(context.upstream, context)
        self.runner = output if isinstance(output, Runner) else Runner(context)
        self.restore_samples = self.runner.restore_samples
        self._output: Iterable[Any] = output
        self.yielded = 0  # since the last report, like `_seconds`
        self._seconds = 0.0

    def __iter__(self) -> Iterator[Any]:
        # Drop this reference, so that the stage closes its files as soon as its consumer ends.
        output, self._output = self._output, ()
        return self._metered(output) if self.context.environment.is_tracked else iter(output)

    def _metered(self, output: Iterable[Any]) -> Iterator[Any]:
        # No variable may keep the item alive during the yield. A mix can have hundreds of sources,
        # and each would hold on to its last item.
        outbox = []
        started = perf_counter()
        for item in output:
            self._seconds += perf_counter() - started
            self.yielded += 1
            outbox.append(item)
            del item
            yield outbox.pop()
            started = perf_counter()
        self._seconds += perf_counter() - started

    def num_samples(self, item: Any) -> int:
        """Returns the number of samples in `item`, which must be the last item yielded."""
        size = self.context.last_size
        return count_samples(item) if size is None else size

    def reports(self) -> list[Report]:
        """Returns what has changed in this stage and the earlier ones since the last call."""
        context = self.context
        if not context.environment.is_tracked:
            return []
        state = self.runner.state_dict()
        if context.due is None:
            reports = context.upstream.reports() if context.upstream else []
        else:
            reports, context.due = context.due, []
        if context.link.traits.reads:
            context.counts["read"] += self.yielded
        seconds = context.environment.seconds
        seconds[context.name] = seconds.get(context.name, 0) + self._seconds
        self.yielded = 0
        self._seconds = 0.0
        deltas = {}
        held = context.unbuffered
        for name, buffer in context.buffers.items():
            deltas[name] = buffer.take_delta()
            held += buffer.num_held
        now = StageState(state, deltas, held, context.why_not_resumable, context.why_not_restorable)
        reports.append(Report(context.name, now, context.counts))
        context.counts = defaultdict(int)
        return reports


def open_chain(links: list[Link], environment: Environment) -> Stream:
    """Returns the last stage's stream. The stages check their arguments, but yield nothing yet."""
    if environment.decisions is None:
        environment = replace(environment, decisions=decide(links))
    stream = None
    for link in links:
        stream = Stream(Context(link, stream, environment))
    assert stream is not None
    return stream
