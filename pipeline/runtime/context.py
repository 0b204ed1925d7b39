"""One stage while it runs on one reader.

Its `Context` holds its state, buffers and counters, and its `Runner` makes its output. A `Stream`
wraps both, to count, time and report on that output.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from itertools import count, islice
from time import perf_counter
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from pipeline.base.batch_address import BatchAddress, Restore, first_leaf, samples_at
from pipeline.base.errors import StateError, log
from pipeline.base.sample import ShardSlice, count_samples
from pipeline.base.threads import lazy
from pipeline.chain.declarations import ORIGINS, Decisions, State
from pipeline.chain.links import Link, all_links, decide
from pipeline.chain.position import Position
from pipeline.chain.traits import SHARDS
from pipeline.runtime.buffer import BACKLOG, RESERVOIR, Buffer, is_backlog
from pipeline.runtime.counts import (
    GONE_ON_RESUME,
    LARGEST,
    LEFT_BUFFERS,
    OBSERVATIONS,
    OBSERVED,
    Counts,
    Unlabelled,
    count_by_source,
    count_dropped,
    sources_in,
)
from pipeline.runtime.shared_counts import as_shared

_RESTORED_AT_ONCE = 256  # enough for their reads to overlap, and few enough to fit in memory


class StageState(NamedTuple):
    """The state of one stage on one reader, with its buffers."""

    state: State
    buffers: dict[str, Any]  # by name: a list of addresses, or a Delta in a Report
    held: int = 0
    why_not_resumable: str = ""  # like the two fields of Traits, but detected while the stage ran
    why_not_restorable: str = ""


NO_STATE = StageState({}, {})


class Report(NamedTuple):
    """What a worker sends to the trainer about one stage, along with each batch."""

    name: str
    now: StageState
    counts: Counts  # since the last report


@dataclass(frozen=True)
class SharedThreads:
    """The stages of one reader that decode on threads, and their pools by size."""

    stages: set[str] = field(default_factory=set)
    pools: MutableMapping[int, Executor] = field(default_factory=WeakValueDictionary)


@dataclass(frozen=True)
class Environment:
    """What all stages of one reader share."""

    position: Position = field(default_factory=Position)
    epoch: int = 0
    saved: Mapping[str, StageState] = field(default_factory=dict)
    is_tracked: bool = False  # a Loader collects the stages' reports
    seconds: dict[str, float] = field(default_factory=dict)  # by stage, with upstream time
    decisions: Decisions | None = None  # if None, `open_chain` makes them
    passed_over: frozenset[str] = frozenset()  # the stages that `Loader.skip` does not run
    reads_headers: frozenset[str] = frozenset()  # the reading stages that may then skip the pixels
    # For `write`. A batch then shrinks and gets no stand-ins, and it is usual to yield nothing.
    is_one_shard: bool = False
    unlabelled: Unlabelled = field(default_factory=Unlabelled)
    threads: SharedThreads = field(default_factory=SharedThreads)


class Context:
    def __init__(self, link: Link, upstream: "Stream | None", environment: Environment) -> None:
        self.link = link
        self.name = link.name
        self.flow = link.flow
        self.upstream = upstream
        self.environment = environment
        self.position = environment.position
        self.epoch = environment.epoch
        decisions = environment.decisions or {}
        self.decided = decisions.get(link.name, {})
        # Seeds come from this name, so that a source keeps its order if it is renamed.
        self.origin: str = decisions.get(ORIGINS, {}).get(link.name, link.name)
        saved = environment.saved.get(link.name, NO_STATE)
        # Reports share the values of this dict, so replace a value and never mutate it.
        self.state = dict(saved.state)
        self.buffers = {
            name: Buffer(name, link.flow, environment.is_tracked, held)
            for name, held in saved.buffers.items()
        }
        self.counts: Counts = defaultdict(int)
        self.dropped = 0
        self.is_mixed = environment.is_tracked and bool((*link.earlier, link)[0].branches)
        self.unbuffered = 0  # samples inside a stock or user's stage, but in no buffer
        # The number of samples in the last item yielded, if `count_samples` cannot work it out.
        self.last_size: int | None = None
        self.why_not_resumable = self.why_not_restorable = ""
        # Normally a stage reports together with its upstream. If it reads ahead or has several
        # inputs, it queues their reports here instead, as it yields the items they belong to.
        self.due: list[Report] | None = None

    @property
    def should_yield(self) -> bool:
        """Whether it is worth a warning if the stage drops all that it gets."""
        return not (self.environment.saved or self.environment.is_one_shard)

    def buffer(self, name: str, restore: bool = True) -> Buffer:
        """Returns the named buffer, with its saved items restored unless `restore` is False."""
        if name not in self.buffers:
            self.buffers[name] = Buffer(name, self.flow, self.environment.is_tracked)
        elif restore and self.upstream and self.buffers[name].unrestored:
            self._restore(name, self.upstream.restore_samples)
        return self.buffers[name]

    def drain_backlog(self, restore: Restore, name: str = BACKLOG) -> Iterator[Any]:
        """Yields the items in the backlog, and restores them a few at a time.

        After a resume on fewer readers, one backlog may have the contents of many buffers, which
        would not fit in memory at once.
        """
        backlog = self.buffer(name, restore=False)
        while backlog.items or backlog.unrestored:
            self.start_backlog(restore, name)
            for slot in list(backlog.items):
                yield from backlog.take([slot])

    def start_backlog(self, restore: Restore, name: str = BACKLOG) -> bool:
        """Restores the backlog's next items, if needed. Returns whether more remain."""
        backlog = self.buffers.get(name)
        if backlog and backlog.unrestored and not backlog.items:
            self._restore(name, restore, _RESTORED_AT_ONCE)
        return bool(backlog and backlog.unrestored)

    def pass_on(self, reports: list[Report]) -> None:
        """Queues upstream reports in `due`, to be sent with this stage's next report."""
        assert self.due is not None
        self.due += reports

    def numbers_after(self, last: int) -> Iterator[int]:
        """Counts on from a saved number. Workers that share a state take turns."""
        if self.link.shares_state:
            return count(last + 1 + self.position.worker, self.position.workers)
        return count(last + 1)

    def drop(self, reason: str, item: Any = None, *, samples: int = 1) -> None:
        """Counts the samples in `item` as dropped. By default they are the last ones taken."""
        sources = self.claim_sources(item, samples, newest=True)
        count_dropped(self.counts, reason, samples, sources)
        if sources and self._follows_buffer:
            count_by_source(self.counts, LEFT_BUFFERS, sources)
        self.dropped += samples

    @lazy
    def _follows_buffer(self) -> bool:
        """Whether its samples may have been held. The late split counts all that pass it."""
        links = all_links([*self.link.earlier, self.link])
        was_held = any(link.traits.holds and link.flow.items != SHARDS for link in links)
        return was_held and not self.flow.is_split_late

    def claim_sources(self, item: Any, samples: int, newest: bool = False) -> list[str]:
        """Returns the source of each sample in an item that leaves the chain."""
        if not self.is_mixed:
            return [self.link.source] * samples if self.link.source else []
        shown = sources_in(item)
        return shown + self.environment.unlabelled.claim(samples - len(shown), newest)

    def note_taken(self, item: Any) -> None:
        """For a stage whose output may not show the sources. It then calls `note_given`."""
        if self.is_mixed:
            self.environment.unlabelled.note(sources_in(item))

    def note_given(self, item: Any) -> None:
        if self.is_mixed:
            self.environment.unlabelled.strike_off(sources_in(item))

    def observe(self, name: str, value: float) -> None:
        self.counts[OBSERVED, name] += value
        self.counts[OBSERVATIONS, name] += 1

    def note_largest(self, name: str, value: float) -> None:
        self.counts[LARGEST, name] = max(self.counts[LARGEST, name], value)

    @property
    def held(self) -> int:
        return sum(buffer.num_held for buffer in self.buffers.values())

    def _restore(self, name: str, restore: Restore, most: int | None = None) -> None:
        buffer = self.buffers[name]
        addresses = list(islice(buffer.unrestored, most))
        for address, item in zip(addresses, restore(addresses), strict=True):
            buffer.restore_next(item)
            if name != RESERVOIR and (item is None or type(address) is BatchAddress):
                lost = samples_at(address) - (0 if item is None else count_samples(item))
                if lost or item is None:
                    self._lose(first_leaf(address), lost)
                    if is_backlog(name):
                        self.counts["read"] += lost

    def _lose(self, address: Any, samples: int) -> None:
        """Handles held samples, or a held shard, that the chain could not restore.

        It raises if the state holds the shard's version. Otherwise it skips the data, as happens
        after loading with strict=False, which clears the versions.
        """
        name = "/".join(address[0].name)
        if address[0].version:
            raise StateError(
                f"{self.name} held data from {name} that the stages before it no longer "
                "yield. If the data or a filter has changed, load the state with strict=False."
            )
        if isinstance(address, ShardSlice):
            log.warning("%s is no longer in the shard list, so it is skipped", name)
        else:
            count_dropped(self.counts, GONE_ON_RESUME, samples, [address[0].source] * samples)
            self.dropped += samples


class Runner:
    """What a built-in stage's `run` may return instead of a generator.

    Besides iterating, a Runner can compute its state on demand, restore samples in bulk, and warm
    up.
    """

    def __init__(self, context: Context) -> None:
        self.context = context

    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError

    def pass_over(self) -> Iterator[Any]:
        """Yields the batches unchanged, and leaves the state that iterating would leave."""
        raise NotImplementedError

    @property
    def upstream(self) -> "Stream":
        assert self.context.upstream is not None
        return self.context.upstream

    def state_dict(self) -> State:
        """Returns the current state. Override it if updating `context.state` per item is slow."""
        return dict(self.context.state)

    def restore_samples(self, addresses: Sequence[Any]) -> list[Any]:
        """Returns this stage's output for each address, or None if the item is gone.

        Override it if the stage changes its items. Restored items are not counted again.
        """
        return self.upstream.restore_samples(addresses)

    def warm_up(self) -> None:
        """Prepares what the first item needs. A mix warms up many sources concurrently."""
        if self.context.upstream is not None:
            self.context.start_backlog(self.restore_samples)
            for name in [name for name in self.context.buffers if name != BACKLOG]:
                self.context.buffer(name)
            self.context.upstream.runner.warm_up()


class Stream:
    """One stage's output. It can be iterated once."""

    def __init__(self, context: Context) -> None:
        self.context = context
        output = context.link.stage.run(context.upstream, context)
        self.runner = output if isinstance(output, Runner) else Runner(context)
        self.restore_samples = self.runner.restore_samples
        self.is_passed_over = context.name in context.environment.passed_over
        self._output: Iterable[Any] = self.runner.pass_over() if self.is_passed_over else output
        self.yielded = 0  # since the last report, like `_seconds`
        self._seconds = 0.0
        self._copies = context.link.copies(context.position.world_size, context.position.workers)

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
        reports.append(Report(context.name, now, as_shared(context.counts, self._copies)))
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
