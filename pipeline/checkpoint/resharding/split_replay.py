"""Finds the items that a split had not yet assigned to the slower readers of the old layout.

Throughout this module, `olds` lists the old readers' states in one epoch, with ranks varying
fastest. A reader that has not begun the epoch has an empty state, and a reader that has finished it
has None. The buffers in these states have been emptied.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from pipeline.base.batch_address import members_of, with_leaves
from pipeline.base.errors import PipelineError, StateError, log
from pipeline.base.sample import ShardSlice, without_version
from pipeline.chain.declarations import Decisions, State
from pipeline.chain.links import Link, all_links
from pipeline.chain.position import Position
from pipeline.chain.roles import ListingStage, SplittingStage
from pipeline.checkpoint.resharding.changes import Changes
from pipeline.checkpoint.stored import Checkpoint
from pipeline.checkpoint.tracking import ReaderState, WorkerState, start_of_next_epoch
from pipeline.runtime.buffer import NO_ADDRESS_HELD
from pipeline.runtime.context import NO_STATE, Environment, open_chain

# The most whole epochs of a slower rank's share that a resume delivers. Ranks with unequal shares
# drift further apart with every epoch. Without a limit, the job would train for a long time on only
# the slowest rank's shards.
_EPOCHS_MADE_UP = 8


def readers_in(epoch: int, checkpoints: Sequence[Checkpoint]) -> list[ReaderState | None]:
    if len({len(c.readers) for c in checkpoints}) > 1:
        raise StateError(
            "The states in the list come from different runs: their num_workers differs"
        )
    by_rank: list[Sequence[ReaderState | None]] = []
    for saved in checkpoints:
        if saved.epoch == epoch:
            by_rank.append(saved.readers)
        else:
            by_rank.append([{} if saved.epoch < epoch else None] * len(saved.readers))
    return [reader for worker in zip(*by_rank, strict=True) for reader in worker]


def epochs_to_finish(checkpoints: Sequence[Checkpoint]) -> list[int]:
    """Returns and logs the earlier epochs that slower ranks still have to finish."""
    reached = {c.epoch for c in checkpoints}
    first, last = min(reached), max(reached)
    epochs = sorted({*reached, *range(max(first, last - _EPOCHS_MADE_UP), last)} - {last})
    if epochs:
        skipped = last - first - len(epochs)
        message = (
            f"The ranks had reached different epochs, from {first} to {last}. All resume in epoch "
            f"{last}, and first deliver the slower ranks' remaining samples from epochs {epochs}."
        )
        if skipped:
            message += f" Their share of {skipped} other epoch(s) is left out."
        log.warning(message)
    return epochs


class SplitReplay:
    """A split stage and the links before it, which run identically on every reader."""

    def __init__(
        self, link: Link, changes: Changes, checkpoints: Sequence[Checkpoint], decisions: Decisions
    ) -> None:
        """`checkpoints` has one state for each old rank, with its buffers."""
        assert isinstance(link.stage, SplittingStage)
        self.link = link
        self._stage = link.stage
        self._changes = changes
        self._checkpoints = checkpoints
        self._decisions = decisions
        self.shared = changes.before(link)
        self._changed = changes.changed_before(link)
        if link.is_dormant and link.name in changes.saved:
            self._changed = [link.earlier[0].name]  # nothing has looked at its list
        self._next_start: ReaderState = {}  # of the epoch after the one last run to its end

    def _states(self, olds: list[ReaderState | None]) -> dict[int, State]:
        """Returns the split's state on each reader that is still in the epoch, slowest first."""
        states = {}
        for reader, old in enumerate(olds):
            if old is not None:
                states[reader] = old.get(self.link.name, NO_STATE).state
        order = sorted(states, key=lambda reader: self._stage.progress(states[reader]))
        return {reader: states[reader] for reader in order}

    def furthest(self, olds: list[ReaderState | None]) -> ReaderState:
        """Returns the furthest reader's states for the stages before the split."""
        *_, reader = self._states(olds)
        return self._refilled(olds, reader)

    def _refilled(self, olds: list[ReaderState | None], reader: int) -> ReaderState:
        """Returns a reader's states for the stages before the split, with their buffers."""
        old = olds[reader] or {}
        if any(old.get(name, NO_STATE).buffers for name in self.shared):
            worker, rank = divmod(reader, len(self._checkpoints))
            old = self._checkpoints[rank].readers[worker]
        return {name: own for name, own in old.items() if name in self.shared} or self._next_start

    def unassigned(self, olds: list[ReaderState | None], epoch: int, to_its_end: bool) -> list[Any]:
        """Returns the addresses that the split would still have assigned to the slower readers.

        It stops at the furthest reader's position. With `to_its_end`, it continues to the end of
        the epoch, if the epoch has an end. Call it for the earliest epoch first.
        """
        ranks = len(self._checkpoints)
        layout = Position(world_size=ranks, workers=len(olds) // ranks)
        to_its_end = to_its_end and self._has_an_end()
        if not to_its_end and self._stage.is_level(self._states(olds), layout):
            return []
        try:
            return list(self._replayed(olds, epoch, layout, to_its_end))
        except PipelineError as error:
            if not self._changed:
                raise
            raise StateError(
                f"The readers had reached different places before {self.link.name}, and since "
                f"{', '.join(self._changed)} changed, the items between those places cannot be "
                f"found: {error}. First load the states with the old chain and data, but another "
                "num_workers, and save at once. That brings all readers to one place."
            ) from None

    def _replayed(
        self, olds: list[ReaderState | None], epoch: int, layout: Position, to_its_end: bool
    ) -> Iterator[Any]:
        stage = self._stage
        states = self._states(olds)
        seen = {reader: stage.progress(state) for reader, state in states.items()}
        slowest = next(iter(seen))
        behind = None if to_its_end else max(seen.values()) - seen[slowest]
        saved = self._refilled(olds, slowest)
        links = self._changes.as_saved(self.link) if self._changed else list(self.link.earlier)
        is_tracked = to_its_end or bool(self._changed)
        environment = Environment(Position(), epoch, saved, is_tracked, decisions=self._decisions)
        stream = open_chain(links, environment)
        reached = WorkerState(saved)
        items = iter(stream)
        replayed = 0
        decided = self._decisions.get(self.link.name, {})
        for shares in stage.replay(islice(items, behind), list(states.values()), layout, decided):
            for reader, address in shares:
                if not all(members_of(address)):
                    raise StateError(f"{self.link.name} {NO_ADDRESS_HELD}")
                if reader in seen and seen[slowest] + replayed >= seen[reader]:
                    # A new filter may drop the item, which must then not count as a changed file.
                    yield with_leaves(address, relaxed) if self._changed else address
            replayed += 1

        def place_reached() -> list[Any]:
            for report in stream.reports():
                reached.apply(report)
            return _place_of(links, reached.state_dict())

        if to_its_end:
            place_reached()
            self._next_start = start_of_next_epoch(links, [reached.state_dict()], self._decisions)
        elif self._changed:
            # The furthest reader may also have seen that no further item comes.
            place = _place_of(links, self.furthest(olds))
            is_there = place_reached() == place
            if not is_there and not list(islice(items, 1)):
                is_there = place_reached() == place
            if replayed != behind or not is_there:
                raise StateError("they are not the same items as before")

    def _has_an_end(self) -> bool:
        live = [link for link in all_links(list(self.link.earlier)) if not link.is_dormant]
        return bool(live) and not any(link.is_restarted or link.traits.is_endless for link in live)


def relaxed(leaf: Any) -> Any:
    """Returns the address without its version, so that it is no error if its item is gone."""
    shard, *where = leaf
    untagged = shard.replace(tag=without_version(shard.tag)), *where
    return ShardSlice(*untagged) if type(leaf) is ShardSlice else untagged


def _place_of(links: list[Link], reader: ReaderState) -> list[Any]:
    """Returns how far the sources and the open shards have been read."""
    place = []
    for link in all_links(links):
        own = reader.get(link.name, NO_STATE)
        if isinstance(link.stage, ListingStage):
            place.append(link.stage.place(own.state))
        elif link.traits.reads or link.traits.expands:
            parts = [part for _, held in sorted(own.buffers.items()) for part in held]
            place.append([(part[0].name, part[1]) for part in parts])
    return place


def splits_in(links: list[Link]) -> Iterator[Link | None]:
    """Yields each split of a chain, and None for each source that has none."""
    split = next((link for link in links if link.traits.splits), None)
    if split or not links[0].branches:
        yield split
    else:
        for branch in links[0].branches:
            yield from splits_in(branch)
