"""Finds the items that a split had not yet assigned to the slower readers of the old layout.

Throughout this module, `olds` lists the old readers' states in one epoch, with ranks varying
fastest. A reader that has not begun the epoch has an empty state, and a reader that has finished it
has None. The buffers in these states have been emptied.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from pipeline.checkpoint.stored import Checkpoint
from pipeline.checkpoint.tracking import ReaderState
from pipeline.core.buffer import NO_ADDRESS_HELD
from pipeline.core.chain import Link, all_links
from pipeline.core.context import NO_STATE, Environment
from pipeline.core.declared import Decisions, State
from pipeline.core.errors import StateError, log
from pipeline.core.nesting import members_of
from pipeline.core.position import Position
from pipeline.core.stream import open_chain

# The most whole epochs of a slower rank's share that a resume delivers. Ranks with unequal shares
# drift further apart with every epoch. Without a limit, the job would train for a long time on only
# the slowest rank's shards.
_EPOCHS_MADE_UP = 8


def readers_in(epoch: int, checkpoints: Sequence[Checkpoint]) -> list[ReaderState | None]:
    if len({len(c.readers) for c in checkpoints}) > 1:
        raise StateError(
            "The states in the list come from different runs: their num_workers differs"
        )
    by_rank: list[Sequence[ReaderState | None]] = [
        c.readers if c.epoch == epoch else [{} if c.epoch < epoch else None] * len(c.readers)
        for c in checkpoints
    ]
    return [reader for worker in zip(*by_rank, strict=True) for reader in worker]


def epochs_to_finish(checkpoints: Sequence[Checkpoint]) -> list[int]:
    """Returns and logs the earlier epochs that slower ranks still have to finish."""
    reached = {c.epoch for c in checkpoints}
    first, last = min(reached), max(reached)
    epochs = sorted({*reached, *range(max(first, last - _EPOCHS_MADE_UP), last)} - {last})
    if epochs:
        skipped = last - first - len(epochs)
        log.warning(
            "The ranks had reached different epochs, from %d to %d. All resume in epoch %d, and "
            "first deliver the slower ranks' remaining samples from epochs %s.%s",
            *(first, last, last, epochs),
            f" Their share of {skipped} other epoch(s) is left out." * bool(skipped),
        )
    return epochs


@dataclass(frozen=True)
class Split:
    """A split stage and the links before it, which run identically on every reader."""

    link: Link
    before: list[Link]
    checkpoints: Sequence[Checkpoint]  # one for each old rank, with its buffers
    decisions: Decisions

    def _states(self, olds: list[ReaderState | None]) -> dict[int, State]:
        """Returns the split's state on each reader that is still in the epoch, slowest first."""
        name, progress = self.link.name, self.link.stage.progress
        states = [
            (n, old.get(name, NO_STATE).state) for n, old in enumerate(olds) if old is not None
        ]
        return dict(sorted(states, key=lambda entry: progress(entry[1])))

    def furthest(self, olds: list[ReaderState | None]) -> ReaderState:
        *_, reader = self._states(olds)
        return self._refilled(olds, reader)

    def _refilled(self, olds: list[ReaderState | None], reader: int) -> ReaderState:
        """Returns a reader's state, with its buffers if a stage before the split has any."""
        old = olds[reader] or {}
        if not any(old.get(link.name, NO_STATE).buffers for link in all_links(self.before)):
            return old
        worker, rank = divmod(reader, len(self.checkpoints))
        return self.checkpoints[rank].readers[worker]

    def unassigned(
        self, olds: list[ReaderState | None], epoch: int, to_its_end: bool
    ) -> Iterator[Any]:
        """Yields the addresses that the split would still have assigned to the slower readers.

        It stops at the furthest reader's position. With `to_its_end`, it continues to the end of
        the epoch, if the epoch has an end.
        """
        stage, states = self.link.stage, self._states(olds)
        seen = {reader: stage.progress(state) for reader, state in states.items()}
        slowest = next(iter(seen))
        behind = None if to_its_end and self._has_an_end() else max(seen.values()) - seen[slowest]
        if behind == 0:
            return
        saved, ranks = self._refilled(olds, slowest), len(self.checkpoints)
        layout = Position(world_size=ranks, workers=len(olds) // ranks)
        environment = Environment(epoch=epoch, saved=saved, decisions=self.decisions)
        items = islice(open_chain(self.before, environment), behind)
        decided = self.decisions.get(self.link.name, {})
        assigned = stage.replay(items, list(states.values()), layout, decided)
        for number, shares in enumerate(assigned, seen[slowest]):
            for reader, address in shares:
                if not all(members_of(address)):
                    raise StateError(f"{self.link.name} {NO_ADDRESS_HELD}")
                if reader in seen and number >= seen[reader]:
                    yield address

    def _has_an_end(self) -> bool:
        live = [link for link in all_links(self.before) if not link.is_dormant]
        return bool(live) and not any(link.is_restarted or link.traits.is_endless for link in live)


def splits_in(
    links: list[Link], checkpoints: Sequence[Checkpoint], decisions: Decisions
) -> Iterator[Split]:
    at = next((at for at, link in enumerate(links) if link.traits.splits), None)
    if at is not None:
        yield Split(links[at], links[:at], checkpoints, decisions)
    elif not links[0].branches:
        raise StateError("A chain without a split resumes only on the layout that saved it")
    else:
        for branch in links[0].branches:
            yield from splits_in(branch, checkpoints, decisions)
