"""What slower readers had not been dealt yet, within an epoch and across the ends of epochs.

`olds` are the states of the old layout's readers in one epoch, in the order of their seats. A
reader that has not begun the epoch has an empty state, and one that has finished it has None.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from pipeline.checkpoint.stored import Checkpoint
from pipeline.checkpoint.tracking import ReaderState
from pipeline.core.chain import Link, all_links, open_chain
from pipeline.core.errors import StateError, log
from pipeline.core.stage import Context
from pipeline.stages.mixing.mix import mix
from pipeline.stages.sources.walk import WalkStage
from pipeline.stages.splitting.assigner import ShardAssigner

# Ranks with unequal shares drift apart for good. To make up for all of that would train on the
# slowest rank's shards alone for a long time.
_EPOCHS_MADE_UP = 8


def readers_in(epoch: int, checkpoints: Sequence[Checkpoint]) -> list[ReaderState | None]:
    by_rank: list[Sequence[ReaderState | None]] = [
        c.readers if c.epoch == epoch else [{} if c.epoch < epoch else None] * len(c.readers)
        for c in checkpoints
    ]
    return [reader for worker in zip(*by_rank, strict=True) for reader in worker]


def epochs_to_finish(checkpoints: Sequence[Checkpoint]) -> list[int]:
    """The epochs before the latest whose rest is still to be delivered. It logs the choice."""
    reached = {c.epoch for c in checkpoints}
    first, last = min(reached), max(reached)
    epochs = sorted({*reached, *range(max(first, last - _EPOCHS_MADE_UP), last)} - {last})
    if epochs:
        skipped = last - first - len(epochs)
        log.warning(
            "The ranks had reached different epochs, from %d to %d. All go on in epoch %d, after "
            "what the slower ones had left of epochs %s.%s",
            *(first, last, last, epochs),
            f" Their share of {skipped} epoch(s) between those is left out." * bool(skipped),
        )
    return epochs


@dataclass(frozen=True)
class EarlySplit:
    """A `split`, and the chain before it, which every reader runs alike."""

    name: str
    before: list[Link]
    is_restarted: bool  # by a mix above it, whenever it ends

    def links_before(self) -> Iterator[Link]:
        return all_links(self.before)

    def _assigners(self, olds: list[ReaderState | None]) -> dict[int, ShardAssigner]:
        """Of the readers that are in the epoch, the slowest first."""
        assigners = {
            slot: ShardAssigner(**{**self._saved_dealer(old), "readers": len(olds)})
            for slot, old in enumerate(olds)
            if old is not None
        }
        return dict(sorted(assigners.items(), key=lambda entry: entry[1].seen))

    def _saved_dealer(self, old: ReaderState) -> dict[str, Any]:
        return old[self.name].cursor.get("dealer", {}) if self.name in old else {}

    def furthest(self, olds: list[ReaderState | None]) -> ReaderState:
        *_, slot = self._assigners(olds)
        return olds[slot] or {}

    def not_yet_dealt(
        self, olds: list[ReaderState | None], epoch: int, to_its_end: bool
    ) -> Iterator[Any]:
        """The addresses due to slower readers: up to the furthest one, or to the epoch's end."""
        assigners = self._assigners(olds)
        seen = {slot: assigner.seen for slot, assigner in assigners.items()}
        slowest, assigner = next(iter(assigners.items()))
        behind = None if to_its_end and self._has_an_end() else max(seen.values()) - assigner.seen
        if behind == 0:
            return
        context = Context(epoch=epoch, saved=olds[slowest] or {}, endless=self.is_restarted)
        items: Iterator[Any] = islice(open_chain(self.before, context), behind)
        assigner.pieces = max(other.pieces for other in assigners.values())
        if not assigner.pieces and (first := next(items, None)) is not None:
            items = chain(assigner.count_slices(first, items), items)
        for item in items:
            for slot, address in assigner.deal(item):
                if not address:
                    raise StateError(f"{self.name} deals items without an address, such as batches")
                if slot in seen and assigner.seen > seen[slot]:
                    yield address

    def _has_an_end(self) -> bool:
        stages = [link.stage for link in self.links_before() if not link.dormant]
        return (
            bool(stages)
            and not self.is_restarted
            and not any(isinstance(s, WalkStage) and s.passes is None for s in stages)
            and not any(isinstance(s, mix) and s.plan.on_end == "restart" for s in stages)
        )


def early_splits(links: list[Link], is_restarted: bool = False) -> Iterator[EarlySplit]:
    kinds, source = [link.kind for link in links], links[0].stage
    if "split" in kinds:
        at = kinds.index("split")
        yield EarlySplit(links[at].name, links[:at], is_restarted)
    elif isinstance(source, mix):
        for branch in links[0].branches.values():
            yield from early_splits(branch, is_restarted or source.plan.on_end == "restart")
    else:
        raise StateError("A chain without split() resumes only on the layout that saved it")
