"""Runs a mix on one reader."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from pipeline.base.batch_address import first_leaf, restore_members
from pipeline.base.errors import ArgumentError, DataError
from pipeline.base.limits import READ_AHEAD_BYTES
from pipeline.base.sample import SOURCE, count_samples
from pipeline.base.seeds import derive
from pipeline.base.threads import concurrently
from pipeline.chain.declarations import Probing, State
from pipeline.chain.links import Link, all_links, for_survey, routes
from pipeline.chain.roles import form_of
from pipeline.runtime.buffer import BACKLOG, is_backlog
from pipeline.runtime.context import NO_STATE, Context, Environment, open_chain
from pipeline.runtime.counts import DRAWN_FROM, EARLIER_PASSES, LEFT_BUFFERS, sources_in
from pipeline.runtime.look_ahead import Expecting, last_expecting
from pipeline.stages.mixing.plan import Plan
from pipeline.stages.round_robin import WeightedRoundRobin, normalised
from pipeline.storage.reads.read_ahead import budget

_END: Any = object()
_DRAWS_AHEAD = 128  # announced to the sources, so that they read while earlier items are used
_FIRST_DRAWS_EACH = 8  # the start lasts this many draws for each source, as a rare one opens late
_SOURCES_AT_ONCE = 64  # warmed up or restored together, since each mostly waits for its store


def backlog_of(source: str) -> str:
    return f"{BACKLOG}:{source}"


class Mixer(Expecting):
    """Draws from the sources.

    A resume may send back items that had already left the mix. They wait in a backlog for their
    source, and take its next turns. If it will get no turn, they are yielded at once.
    """

    def __init__(self, plan: Plan, context: Context) -> None:
        super().__init__(context)
        context.due = []
        self._plan = plan
        self._branches = context.link.branches
        self._paths = [links[0].source for links in self._branches]
        self._allowed = np.ones(len(self._paths))  # 0 for a source that this rank never reads
        self._inner = context.environment  # that of the sources
        if plan.strategy == "pinned":
            source, position = plan.pin(context.position)
            self._allowed = np.eye(len(self._paths))[source]
            self._inner = replace(self._inner, position=position)
        self._streams = [open_chain(links, self._inner) for links in self._branches]
        # After a split, the clock is a worker's draws times the number of workers. Before a split,
        # every worker makes the same draws, so the clock counts them once.
        self._tick = context.position.workers if context.flow.is_split else 1
        self._worker = context.position.worker if context.flow.is_split else 0
        state = context.state
        self._draws: int = state.get("draws", 0)
        self._clock_at_zero: int = state.get("clock", 0) - self._draws * self._tick
        self._ended = []
        for links in self._branches:
            if links[0].source in state.get("ended", ()) and not self._has_backlog(links):
                self._ended.append(links[0].source)
        self._forms: dict[str, State] = state.get("forms", {})
        self._backlogs: dict[int, list[str]] = defaultdict(list)  # their names, by source
        for source, links in enumerate(self._branches):
            for route in routes(links):
                if backlog_of(route[0].source) in context.buffers:
                    self._backlogs[source].append(backlog_of(route[0].source))
        # The round robin's credits, and as "hand" the rest of its block. They are saved by name, so
        # a resume may change the sources.
        self._schedule = state.get("schedule")
        self._chooser: Any = None
        self._restarts = 0
        self._taken = [0] * len(self._paths)  # items from each source, in this run
        self._next_look_ahead: float = 0  # in items yielded
        self._touched: set[int] = set()  # the sources that changed since the last report

    def _has_backlog(self, links: list[Link]) -> bool:
        """Whether a resume has sent items back into a source, which then has not ended."""
        for link in all_links(links):
            for name, addresses in self._inner.saved.get(link.name, NO_STATE).buffers.items():
                if is_backlog(name) and addresses:
                    return True
        return False

    @property
    def _clock(self) -> int:
        return self._clock_at_zero + self._draws * self._tick

    def __iter__(self) -> Iterator[Any]:
        context, streams = self.context, self._streams
        self.warm_up()
        self._chooser = self._plan.chooser(context, self._worker, self._draws)
        iterators = [self._items_of(source) for source in range(len(streams))]
        sent_back = {source: self._sent_back(source) for source in self._backlogs}
        for source, items in sent_back.items():
            iterators[source] = chain(items, iterators[source])
        # A nested mix has already set `__source__` to the full path.
        labels = [None if links[0].branches else links[0].source for links in self._branches]
        draw, taken, touch = self._chooser.draw, self._taken, self._touched.add
        varies = not self._plan.curves.constant
        is_tracked = context.environment.is_tracked
        running = self._update_shares()
        if self._schedule is not None and isinstance(self._chooser, WeightedRoundRobin):
            credits = self._schedule["credits"]
            paths = self._paths
            block = [paths.index(path) for path in self._schedule["hand"] if path in paths]
            self._chooser.load_state_dict([credits.get(path, 0) for path in paths], block)
        while True:
            if sent_back:
                for source in [source for source in sent_back if not self._weights[source]]:
                    yield from sent_back.pop(source)
            if not running:
                return
            if self.num_yielded >= self._next_look_ahead:
                self._look_ahead()
            source = draw()
            self._draws += 1
            item = next(iterators[source], _END)
            if item is _END:
                item = self._after_end(source, iterators)
                if item is _END:
                    running = self._update_shares()
                    continue
            taken[source] += 1
            touch(source)
            self.num_yielded += 1
            label = labels[source]
            if label:
                if type(item) is dict and type(item.get("__key__")) is str:  # inlined for speed
                    item[SOURCE] = label
                else:
                    set_source(item, label)
                    if is_tracked and not sources_in(item):  # such as a tuple
                        self._inner.unlabelled.note([label] * streams[source].num_samples(item))
            if is_tracked:
                context.last_size = streams[source].num_samples(item)
            yield item
            if varies:
                running = self._update_shares()

    def _items_of(self, source: int) -> Iterator[Any]:
        items = iter(self._streams[source])
        flow = self._branches[source][-1].output
        if not flow.may_nest or self._streams[source].is_passed_over:
            return items

        sources = [route[0].source for route in routes(self._branches[source])]

        def note_form(item: Any) -> Any:
            form = form_of(item, bool(flow.batch_size))
            if self._forms.get(sources[0]) != form:
                self._forms = self._forms | dict.fromkeys(sources, form)
            return item

        return map(note_form, items)

    def _sent_back(self, source: int) -> Iterator[Any]:
        for name in self._backlogs[source]:
            for item in self.context.drain_backlog(self.restore_samples, name):
                self.context.counts["read"] += count_samples(item)
                self.context.last_size = None
                yield item

    def _look_ahead(self) -> None:
        """Asks the sources of the next draws to start reading, with half a read-ahead budget extra.

        This is needed only if many shards share the budget, and at the start, because a shard reads
        ahead only after its first read.
        """
        announced = _DRAWS_AHEAD
        if budget.is_crowded() or self.num_yielded < _FIRST_DRAWS_EACH * len(self._paths):
            announced, _ = self._announce_draws(announced, READ_AHEAD_BYTES.value // 2)
        self._next_look_ahead = self.num_yielded + announced // 4

    def expect(self, items: int, room: int) -> int:
        self._next_look_ahead = math.inf  # the outer mix looks ahead for this one
        if self._chooser is None:
            return 0
        _, used = self._announce_draws(min(items, _DRAWS_AHEAD), room)
        return used

    def _announce_draws(self, draws: int, room: int) -> tuple[int, int]:
        """Asks the sources to read ahead for the next `draws` draws, within about `room` bytes.

        Returns the number of draws that it announced, and the bytes that they need.
        """
        coming: Counter[int] = Counter()  # draws, by source
        claims: Counter[int] = Counter()  # bytes, by source
        used = 0
        for source in self._chooser.peek(draws):
            coming[source] += 1
            runner = last_expecting(self._streams[source])
            if runner:
                used -= claims[source]
                claims[source] = runner.expect_draws(
                    coming[source], self._taken[source], room - used
                )
                used += claims[source]
            if used >= room:
                break
        return coming.total(), used

    def _update_shares(self) -> bool:
        """Sets the chooser's shares for the current clock. Returns False if the mix has ended."""
        weights = self._plan.weights(self._clock) * self._allowed
        if self._ended:
            for source, path in enumerate(self._paths):
                if self._plan.on_end == "stop" or path in self._ended:
                    weights[source] = 0
        self._weights = weights
        if not weights.any():
            return False
        self._chooser.set_shares(normalised(weights))
        return True

    def _after_end(self, source: int, iterators: list[Iterator[Any]]) -> Any:
        """Handles the end of a source. Returns its first item if it restarts, and else _END."""
        links, path = self._branches[source], self._paths[source]
        self._touched.add(source)
        if not self._taken[source] and links[0].name not in self._inner.saved:
            # Only this reader's share may be empty, so check the whole source before raising.
            probed = for_survey(links, Probing(samples=1, run=1, shards=4, is_in_mix=True))
            alone = open_chain(probed, Environment(epoch=self.context.epoch, decisions={}))
            if next(iter(alone), _END) is _END:
                raise DataError(f"The source {path!r} is empty. Give it a weight of 0.")
        if links[0].traits.is_stock:  # it does not number its passes
            states = self.context.link.states_on_a_rank(self.context.position.workers)
            self.context.counts[EARLIER_PASSES, path] += 1 / states
        if not links[0].is_restarted:
            self._ended = [*self._ended, path]
            return _END
        # With on_end="restart" our own sources never end, so this is a stock source.
        self._restarts += 1
        self._report(source)
        again = replace(self._inner, epoch=derive(self.context.epoch, self._restarts), saved={})
        self._streams[source] = open_chain(links, again)
        iterators[source] = self._items_of(source)
        item = next(iterators[source], _END)
        if item is _END:
            raise ArgumentError(
                f"The source {path!r} is empty for this reader, so it cannot restart"
            )
        return item

    def warm_up(self) -> None:
        live = np.flatnonzero(self._plan.weights(self._clock) * self._allowed).tolist()
        concurrently(self._warm_up_source, live, at_once=_SOURCES_AT_ONCE)
        self._touched.update(live)

    def _warm_up_source(self, source: int) -> None:
        for name in self._backlogs.get(source, ()):
            if self.context.start_backlog(self.restore_samples, name):
                return  # opening shards now would close those that the backlog is restored from
        self._streams[source].runner.warm_up()

    def restore_samples(self, addresses: Sequence[Any]) -> list[Any]:
        if self.context.link.may_be_regrouped_later:
            # A user's stage may have put samples of several sources into one batch.
            return restore_members(addresses, self._restore_by_source, mark=False)
        return self._restore_by_source(addresses)

    def _restore_by_source(self, addresses: Sequence[Any]) -> list[Any]:
        branch_of = {
            route[0].source: source
            for source, links in enumerate(self._branches)
            for route in routes(links)
        }
        places: dict[int | None, list[int]] = defaultdict(list)
        for place, address in enumerate(addresses):
            places[branch_of.get(first_leaf(address)[0].source)].append(place)
        restored: list[Any] = [None] * len(addresses)
        places.pop(None, None)

        def restore(source: int, wanted: list[int]) -> None:
            items = self._streams[source].restore_samples([addresses[place] for place in wanted])
            for place, item in zip(wanted, items, strict=True):
                if not self._branches[source][0].branches:
                    set_source(item, self._paths[source])
                restored[place] = item

        concurrently(restore, places, places.values(), at_once=_SOURCES_AT_ONCE)
        return restored

    def _report(self, source: int) -> None:
        self.context.counts[DRAWN_FROM, self._paths[source]] += self._streams[source].yielded
        self.context.counts[LEFT_BUFFERS, self._paths[source]] += 0  # marks that it is counted
        self.context.pass_on(self._streams[source].reports())

    def state_dict(self) -> State:
        for source in sorted(self._touched):
            self._report(source)
        self._touched.clear()
        if isinstance(self._chooser, WeightedRoundRobin):
            self._schedule = {
                "credits": dict(zip(self._paths, self._chooser.credits.tolist(), strict=True)),
                "hand": [self._paths[source] for source in self._chooser.rest_of_block],
            }
        state = {
            "clock": self._clock,
            "draws": self._draws,
            "ended": self._ended,
            "schedule": self._schedule,
        }
        return state | {"forms": self._forms} if self._forms else state


def set_source(item: Any, source: str) -> None:
    """Sets `__source__` on a sample, on each sample of a list, or on a collated batch."""
    if isinstance(item, list):
        for sample in item:
            set_source(sample, source)
    elif isinstance(item, dict):
        keys = item.get("__key__")
        item[SOURCE] = [source] * len(keys) if isinstance(keys, list) else source
