"""One reader's run of a mix."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.core.chain import Link, open_chain, routes
from pipeline.core.errors import ArgumentError, DataError
from pipeline.core.position import Position
from pipeline.core.sample import SOURCE, Sample
from pipeline.core.seeds import derive
from pipeline.core.stage import Context, Report, Saved, Stream
from pipeline.core.threads import concurrently
from pipeline.stages.mixing.plan import Plan
from pipeline.stages.schedule import Schedule, normalised

_END: Any = object()


class Mixer(Stream):
    def __init__(self, plan: Plan, branches: list[list[Link]], context: Context) -> None:
        super().__init__(None, context)
        self._plan, self._branches = plan, branches
        self._paths = [links[0].source for links in branches]
        self._allowed = np.ones(len(branches))
        self._inner = replace(
            context,
            endless=context.endless or plan.on_end == "restart",
            survey_width=context.survey_width and max(4, context.survey_width // len(branches)),
        )
        if plan.strategy == "pinned" and not context.survey_width:
            source, position = plan.pin(context.position)
            self._allowed = np.eye(len(branches))[source]
            self._inner = replace(self._inner, position=position)
        self._streams = [open_chain(links, self._inner) for links in branches]
        live = [s for s, links in zip(self._streams, branches, strict=True) if not links[0].dormant]
        self.divided = any(stream.divided for stream in live)
        self.has_payload = any(stream.has_payload for stream in live)
        self.per_rank_batches = any(stream.per_rank_batches for stream in live)
        # Before a split, every worker runs the very same mix.
        self._tick = context.position.workers if self.divided else 1
        self._worker = context.position.worker if self.divided else 0
        self._other_draws = self._clock_at_zero = self._last = self._restarts = 0
        self._ended: list[str] = []
        self._schedule: dict[str, Any] | None = None  # by name, so that sources may change
        self._chooser: Any = None
        self._yielded, self._reported = [0] * len(branches), [0] * len(branches)
        self._touched: set[int] = set()

    def changing_mix(self) -> str | None:
        if not self._plan.curves.constant:
            return self.context.name
        return next(filter(None, (stream.changing_mix() for stream in self._streams)), None)

    @property
    def _draws(self) -> int:
        """The other draws are those before a resume, and those that found a source ended."""
        return self._other_draws + sum(self._yielded)

    @property
    def _clock(self) -> int:
        return self._clock_at_zero + self._draws * self._tick

    def __iter__(self) -> Iterator[Any]:
        self.warm_up()
        self._chooser = self._plan.chooser(self.context, self._worker, self._draws)
        iterators = [iter(stream) for stream in self._streams]
        # A source that is itself a mix has already named the sample's origin in full.
        labels = [None if links[0].branches else links[0].source for links in self._branches]
        draw, yielded, varies = self._chooser.draw, self._yielded, not self._plan.curves.constant
        running = self._share_out()
        if self._schedule is not None and isinstance(self._chooser, Schedule):
            credits, paths = self._schedule["credits"], self._paths
            hand = [paths.index(path) for path in self._schedule["hand"] if path in paths]
            self._chooser.restore([credits.get(path, 0) for path in paths], hand)
        while running:
            self._last = source = draw()
            item = next(iterators[source], _END)
            if item is _END and (item := self._after_end(source, iterators)) is _END:
                self._other_draws += 1
                running = self._share_out()
                continue
            yielded[source] += 1
            if label := labels[source]:
                if type(item) is dict and type(item.get("__key__")) is str:  # the usual, inline
                    item[SOURCE] = label
                else:
                    _label(item, label)
            yield item
            if varies:
                running = self._share_out()

    def _share_out(self) -> bool:
        """Tell the chooser the shares as of now. False when the mix is over."""
        weights = self._plan.weights(self._clock) * self._allowed
        if self._ended:
            weights *= [path not in self._ended for path in self._paths]
        if not weights.any() or (self._ended and self._plan.on_end == "stop"):
            return False
        self._chooser.set_shares(normalised(weights))
        return True

    def _after_end(self, source: int, iterators: list[Iterator[Any]]) -> Any:
        links, path = self._branches[source], self._paths[source]
        self._touched.add(source)
        if not self._yielded[source] and links[0].name not in self.context.saved:
            # This reader's share may be empty where the source is not.
            alone = Context(Position(), self.context.epoch, survey_width=1)
            if next(iter(open_chain(links, alone)), _END) is _END:
                raise DataError(f"The source {path!r} is empty. Give it a weight of 0.")
        if not self._inner.endless:
            self._ended = [*self._ended, path]
            return _END
        # Our own sources are endless here, so this is a stock one.
        self._restarts += 1
        again = replace(self._inner, epoch=derive(self.context.epoch, self._restarts), saved={})
        self._streams[source] = open_chain(links, again)
        iterators[source] = iter(self._streams[source])
        if (item := next(iterators[source], _END)) is _END:
            raise ArgumentError(
                f"The source {path!r} is empty for this reader, so it cannot restart"
            )
        return item

    def warm_up(self) -> None:
        live = np.flatnonzero(self._plan.weights(self._clock) * self._allowed).tolist()
        concurrently(lambda source: self._streams[source].warm_up(), live)
        self._touched.update(live)

    def num_samples(self, item: Any) -> int:
        return self._streams[self._last].num_samples(item)

    def revive(self, addresses: Sequence[Any]) -> list[Sample | None]:
        branch_of = {
            route[0].source: source
            for source, links in enumerate(self._branches)
            for route in routes(links)
        }
        places: dict[int, list[int]] = defaultdict(list)
        for place, address in enumerate(addresses):
            if address[0].source in branch_of:
                places[branch_of[address[0].source]].append(place)
        revived: list[Sample | None] = [None] * len(addresses)
        for source, wanted in places.items():
            items = self._streams[source].revive([addresses[place] for place in wanted])
            for place, item in zip(wanted, items, strict=True):
                if not self._branches[source][0].branches:
                    _label(item, self._paths[source])
                revived[place] = item
        return revived

    def report_inputs(self, reports: list[Report]) -> None:
        for source, total in enumerate(self._yielded):
            if (count := total - self._reported[source]) or source in self._touched:
                self._streams[source].report(reports)
                self.counts["source", self._paths[source]] += count
                self._reported[source] = total
        self._touched.clear()

    def cursor(self) -> dict[str, Any]:
        if isinstance(self._chooser, Schedule):
            self._schedule = {
                "credits": dict(zip(self._paths, self._chooser.credits, strict=True)),
                "hand": [self._paths[source] for source in self._chooser.hand],
            }
        return {
            "clock": self._clock,
            "draws": self._draws,
            "ended": self._ended,
            "schedule": self._schedule,
        }

    def restore(self, saved: Saved) -> None:
        cursor = saved.cursor
        self._other_draws, self._schedule = cursor.get("draws", 0), cursor.get("schedule")
        self._clock_at_zero = cursor["clock"] - self._draws * self._tick
        self._ended = [path for path in cursor.get("ended", []) if path in self._paths]


def _label(item: Any, source: str) -> None:
    if isinstance(item, list):
        for sample in item:
            _label(sample, source)
    elif isinstance(item, dict):
        keys = item.get("__key__")
        item[SOURCE] = [source] * len(keys) if isinstance(keys, list) else source
