"""Finds where a held item re-enters the chain, if it cannot stay in its buffer.

That stage is the item's "home": a reading stage, a split or a mix.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

from pipeline.base.batch_address import form_of, members_of, samples_at, unmarked
from pipeline.base.sample import ShardSlice
from pipeline.chain.declarations import State
from pipeline.chain.links import Link, all_links, is_within, routes, source_of
from pipeline.chain.traits import BATCHES
from pipeline.checkpoint.resharding.changes import Changes
from pipeline.checkpoint.resharding.undelivered import Destination, Held
from pipeline.checkpoint.stored import Checkpoint
from pipeline.checkpoint.tracking import ReaderState, states_of
from pipeline.runtime.buffer import RESERVOIR

T = TypeVar("T")


class _Home(NamedTuple):
    link: Link
    may_nest: bool = False  # it may have to yield the item as a batch
    branch: str = ""  # for a mix, the source that the item came from


class Homes:
    def __init__(self, changes: Changes, checkpoints: Iterable[Checkpoint]) -> None:
        self._changes, self._old_order, links = changes, list(changes.saved), changes.links
        self._routes = {route[0].source: route for route in routes(links)}
        self._states = _distinct_states(links, checkpoints)
        self._home = cache(self._find_home)

    def buffers(self, checkpoint: Checkpoint, kept: Collection[str]) -> Iterator[Held]:
        """Yields the buffers of the stages that are not in `kept`, except for reservoirs."""
        for worker, old in enumerate(checkpoint.readers):
            for holder, own in old.items():
                readmit = partial(self._readmit, checkpoint.epoch, holder)
                for buffer, addresses in own.buffers.items():
                    if holder not in kept and buffer != RESERVOIR:
                        yield Held(worker, addresses, readmit)

    def _readmit(
        self, epoch: int, holder: str, address: Any
    ) -> list[tuple[Destination, list[Any]]]:
        def home_of(leaf: Any) -> _Home | None:
            return self._home(epoch, holder, leaf[0].source, type(leaf) is ShardSlice)

        found = []
        for part, home in parts_by_home(address, home_of):
            if home:
                states = self._states[epoch, home.link.name] if home.may_nest else []
                buffer, addresses = home.link.stage.readmit(part, states)
                found.append((Destination(epoch, home.link.name, buffer), addresses))
            elif samples_at(part):
                found.append((Destination(epoch), [part]))
        return found

    def _find_home(self, epoch: int, holder: str, source: str, is_shard: bool) -> _Home | None:
        """Returns the last home that the item has passed, or None if its source is gone.

        A mix may never draw from the item's source again, so an item that has left the mix does not
        go back into the source.
        """
        route = self._routes.get(source, [])
        reading = next((link for link in route if link.traits.reads), None)
        if is_shard:
            return _home_of_shard(holder, route, reading)
        if reading is None:
            return None
        home = _Home(reading)
        for last, link in pairwise(route[route.index(reading) :]):
            if link.traits.splits and self._follows(holder, link.name):
                home = _Home(link, link.flow.may_nest)
            elif link.branches and not is_within(source_of(holder), last.source):
                if not last.output.may_nest:
                    home = _Home(link, False, last.source)
                elif self._may_stay_a_batch(last) and link.stage.knows_form(
                    source, self._states[epoch, link.name]
                ):
                    home = _Home(link, True, last.source)
        return home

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


def _home_of_shard(holder: str, route: list[Link], reading: Link | None) -> _Home | None:
    split = next((link for link in route if link.traits.splits), None)
    if split is None:
        return _Home(reading) if reading else None
    if reading is None or holder == split.name:
        return _Home(split)
    # A shard may skip built-in stages before the reading stage, but not a user's stage.
    has_user_stage = reading.flow.is_split and reading.flow.may_nest
    return _Home(split if has_user_stage and holder != reading.name else reading)


def parts_by_home(address: Any, home_of: Callable[[Any], T | None]) -> list[tuple[Any, T | None]]:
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
    """Collects the states of the splits and mixes whose items may be batches, by epoch and name.

    Chains without such a stage skip this, and so avoid decoding every rank once more.
    """
    homes = [link for link in all_links(links) if link.traits.splits or link.branches]
    nesting = [link for link in homes if link.flow.may_nest]
    distinct: dict[tuple[int, str], dict[str, State]] = defaultdict(dict)
    for checkpoint in checkpoints if nesting else ():
        for link in nesting:
            states = forms_at(link, checkpoint.readers)
            distinct[checkpoint.epoch, link.name] |= {repr(state): state for state in states}
    return defaultdict(list, {key: list(states.values()) for key, states in distinct.items()})
