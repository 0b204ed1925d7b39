"""Finds where a held item re-enters the chain, if it cannot stay in its buffer.

That stage is the item's "home": a reading stage, a split, a mix or a stage that expands.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple, cast

from pipeline.base.batch_address import first_leaf, members_of, samples_at, unmarked
from pipeline.base.sample import ShardSlice
from pipeline.chain.declarations import State
from pipeline.chain.links import Link, all_links, is_within, routes, source_of
from pipeline.chain.roles import MixingStage, ReadmittingStage, form_of
from pipeline.chain.traits import BATCHES
from pipeline.checkpoint.resharding.changes import Changes
from pipeline.checkpoint.stored import Checkpoint
from pipeline.checkpoint.tracking import ReaderState, states_of
from pipeline.runtime.buffer import RESERVOIR

UNASSIGNED = -1  # in place of a worker, for items that a split had not yet given to any


class BufferPlace(NamedTuple):
    """A buffer of the chain, in one epoch."""

    epoch: int
    stage: str = ""  # empty for samples that have no place to re-enter
    buffer: str = ""


class Held(NamedTuple):
    """One buffer of one old reader."""

    place: BufferPlace
    worker: int
    addresses: Sequence[Any]


class Home(NamedTuple):
    link: Link
    may_nest: bool = False  # it may have to yield the item as a batch
    branch: str = ""  # for a mix, the source that the item came from

    @property
    def stage(self) -> ReadmittingStage:
        return cast(ReadmittingStage, self.link.stage)  # isinstance is too slow for each item


def buffers_in(checkpoint: Checkpoint, staying: Collection[str]) -> Iterator[Held]:
    """Yields the buffers of the stages that are not `staying`, except for reservoirs."""
    for worker, old in enumerate(checkpoint.readers):
        for name, own in old.items():
            for buffer, addresses in own.buffers.items():
                if addresses and name not in staying and buffer != RESERVOIR:
                    yield Held(BufferPlace(checkpoint.epoch, name, buffer), worker, addresses)


def last_home(route: list[Link], is_open: Callable[[Link, Link], bool]) -> Home | None:
    """Returns the last home after the reading stage that is open, or else that stage.

    `is_open(last, link)` says whether `link` may take the item as if it came from `last`.
    """
    reading = _reading_stage(route)
    if reading is None:
        return None
    home = Home(reading)
    for last, link in pairwise(route[route.index(reading) :]):
        if link.traits.splits and is_open(last, link):
            home = Home(link, link.flow.may_nest)
        elif link.traits.expands and is_open(last, link):
            home = Home(link)
        elif link.branches and is_open(last, link):
            home = Home(link, last.output.may_nest, last.source)
    return home


def has_left(holder: str, link: Link, order: Sequence[str]) -> bool:
    """Whether the items that `holder` had are the output of `link`, given the order of stages."""
    if not is_within(link.source, source_of(holder)):
        return False  # it was in a source of a mix that comes before `link`
    return holder not in order or order.index(holder) >= order.index(link.name)


class Homes:
    def __init__(self, changes: Changes, checkpoints: Iterable[Checkpoint]) -> None:
        """`checkpoints` has the states of the old ranks. Their buffers are not needed."""
        self._changes = changes
        self._old_order = list(changes.saved)
        self._routes = {route[0].source: route for route in routes(changes.links)}
        self._states = _distinct_states(changes.links, checkpoints)
        self._home = cache(self._find_home)

    def sent_back(self, buffers: Iterable[Held]) -> Iterator[tuple[BufferPlace, list[Any]]]:
        """Yields each place at which these items re-enter, latest epoch first, with its items."""
        by_place: dict[BufferPlace, list[Any]] = defaultdict(list)
        for held in buffers:
            for item in held.addresses:
                for to, addresses in self.readmit(held, item):
                    by_place[to] += addresses
        for to in sorted(by_place, key=lambda place: -place.epoch):
            yield to, sorted(by_place[to], key=_reading_order)

    def readmit(self, held: Held, item: Any) -> list[tuple[BufferPlace, list[Any]]]:
        """Returns where an item of `held` re-enters, and as which addresses.

        A batch from several sources may re-enter at several places. A removed source's samples are
        left out, because they are parked and counted with it.
        """
        if held.worker == UNASSIGNED:
            return [(held.place, [item])]
        epoch, holder, _ = held.place

        def home_of(leaf: Any) -> Home | None:
            return self._home(epoch, holder, leaf[0].source, type(leaf) is ShardSlice)

        found = []
        for part, home in parts_by_home(item, home_of):
            if home:
                states = self._states[epoch, home.link.name] if home.may_nest else []
                buffer, addresses = home.stage.readmit(part, states)
                found.append((BufferPlace(epoch, home.link.name, buffer), addresses))
            elif samples_at(part) and not self._changes.is_removed(first_leaf(part)[0].source):
                found.append((BufferPlace(epoch), [part]))
        return found

    def _find_home(self, epoch: int, holder: str, source: str, is_shard: bool) -> Home | None:
        """Returns the last home that the item has passed, or None if its source is gone.

        A mix may never draw from the item's source again, so an item that has left the mix does not
        go back into the source.
        """

        def has_passed(last: Link, link: Link) -> bool:
            if link.traits.splits:
                return self._follows(holder, link.name)
            if link.traits.expands:
                return link.name in self._changes.saved and has_left(holder, link, self._old_order)
            if is_within(source_of(holder), last.source):
                return False
            if not last.output.may_nest:
                return True
            states = self._states[epoch, link.name]
            assert isinstance(link.stage, MixingStage)
            return self._may_stay_a_batch(last) and link.stage.knows_form(source, states)

        route = self._routes.get(source, [])
        return _home_of_shard(holder, route) if is_shard else last_home(route, has_passed)

    def _may_stay_a_batch(self, last: Link) -> bool:
        """A source makes its batches again if they may differ now, or follow a schedule."""
        changes = self._changes
        for name in (*changes.saved, *changes.by_name):
            if is_within(source_of(name), last.source):
                if name not in changes.saved or name not in changes.by_name:
                    return False
                traits = changes.by_name[name].traits
                if (traits.batch_size or traits.may_regroup) and not changes.carries_over(name):
                    return False
        return not last.output.kept_in_step_by

    def _follows(self, name: str, other: str) -> bool:
        order = self._old_order
        return name not in order or other not in order or order.index(name) >= order.index(other)


def _reading_order(address: Any) -> tuple[int, ...]:
    """Sorts by pass, shard and offset, so that neighbouring samples are read together."""
    shard_pass, *where = first_leaf(address)
    return shard_pass.pass_number, shard_pass.uid, *where


def _reading_stage(route: list[Link]) -> Link | None:
    return next((link for link in route if link.traits.reads), None)


def _home_of_shard(holder: str, route: list[Link]) -> Home | None:
    reading = _reading_stage(route)
    split = next((link for link in route if link.traits.splits), None)
    if split is None:
        return Home(reading) if reading else None
    if reading is None or holder == split.name:
        return Home(split)
    # A shard may skip built-in stages before the reading stage, but not a user's stage.
    has_user_stage = reading.flow.is_split and reading.flow.may_nest
    return Home(split if has_user_stage and holder != reading.name else reading)


def parts_by_home(
    address: Any, home_of: Callable[[Any], Home | None]
) -> list[tuple[Any, Home | None]]:
    """Pairs an item with its home. A batch whose samples share no home is taken apart.

    A batch may mix sources, and each source may re-enter the chain at a different place.
    """
    members = list(members_of(address))
    homes = [home_of(unmarked(member)) for member in members]
    if len(set(homes)) == 1 and homes[0]:
        return [(address, homes[0])]
    return list(zip(members, homes, strict=True))


def forms_at(link: Link, readers: list[ReaderState]) -> list[State]:
    """Returns the states of a split or a mix, which tell if its items are samples or batches."""
    states = states_of(readers, link.name)
    if link.traits.splits and link.flow.items == BATCHES:
        states.append(form_of([], was_batched=True))  # a state from 0.2 may lack this
    return states


def _distinct_states(
    links: list[Link], checkpoints: Iterable[Checkpoint]
) -> dict[tuple[int, str], list[State]]:
    """Collects the states of the splits and mixes whose items may be batches, by epoch and name."""
    homes = [link for link in all_links(links) if link.traits.splits or link.branches]
    nesting = [link for link in homes if link.flow.may_nest]
    distinct: dict[tuple[int, str], dict[str, State]] = defaultdict(dict)
    for checkpoint in checkpoints:
        for link in nesting:
            states = forms_at(link, checkpoint.readers)
            distinct[checkpoint.epoch, link.name] |= {repr(state): state for state in states}
    return defaultdict(list, {key: list(states.values()) for key, states in distinct.items()})
