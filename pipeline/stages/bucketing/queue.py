"""The samples that wait in one lane."""

from collections.abc import Callable, Collection, Hashable
from itertools import islice

from pipeline.stages.bucketing.rules import Lane

# Samples by their slot in the buffer, the oldest first, each with its identity, which is the same
# in every pass. A record for each sample would keep the garbage collector twice as busy.
Slots = dict[int, Hashable]


class Queue:
    __slots__ = ("batch_size", "identities", "lane", "waiting")

    def __init__(self, lane: Lane, batch_size: int) -> None:
        self.lane, self.batch_size = lane, batch_size
        self.waiting: Slots = {}
        self.identities: set[Hashable] = set()

    @property
    def fullness(self) -> float:
        return len(self.waiting) / self.batch_size

    @property
    def copies(self) -> int:
        """Of samples that came round again while they waited."""
        return len(self.waiting) - len(self.identities)

    @property
    def newest(self) -> int:
        return next(reversed(self.waiting))

    def is_due(self, patience: float) -> bool:
        """It fills a batch, or it holds copies and `patience` batches' worth in all."""
        distinct, size = len(self.identities), self.batch_size
        return distinct >= size or distinct < len(self.waiting) >= patience * size

    def take_oldest(self, count: int | None = None) -> Slots:
        if count is not None and count < len(self.waiting):
            return self.take(dict(islice(self.waiting.items(), count)))
        taken, self.waiting, self.identities = self.waiting, {}, set()
        return taken

    def take_distinct(
        self,
        count: int,
        beside: Collection[Hashable] = (),
        may_go: Callable[[int], bool] | None = None,
    ) -> Slots:
        """Up to `count` of the oldest, no two of them the same sample, nor any of `beside`."""
        if not (beside or self.copies or may_go):
            return self.take_oldest(count)
        slots, taken = dict[int, Hashable](), set(beside)
        for slot, identity in self.waiting.items():
            if len(slots) >= count:
                break
            if identity not in taken and (may_go is None or may_go(slot)):
                slots[slot] = identity
                taken.add(identity)
        return self.take(slots)

    def take(self, slots: Slots) -> Slots:
        had_copies = self.copies
        for slot in slots:
            del self.waiting[slot]
        self.identities.difference_update(slots.values())
        if had_copies:
            self.identities.update(self.waiting.values())
        return slots
