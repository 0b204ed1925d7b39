"""The samples that wait in one lane."""

from collections.abc import Callable, Collection, Hashable
from itertools import islice

from pipeline.stages.bucketing.rules import BucketKey

# Maps each sample's slot in the buffer to its identity, the oldest first. A sample has the same
# identity in every pass. An object for each sample would double the garbage collector's work.
Slots = dict[int, Hashable]


class Queue:
    __slots__ = ("batch_size", "identities", "lane", "waiting")

    def __init__(self, lane: BucketKey, batch_size: int) -> None:
        self.lane, self.batch_size = lane, batch_size
        self.waiting: Slots = {}
        self.identities: set[Hashable] = set()

    @property
    def fullness(self) -> float:
        return len(self.waiting) / self.batch_size

    @property
    def copies(self) -> int:
        """The number of waiting samples that duplicate another, as from a later pass."""
        return len(self.waiting) - len(self.identities)

    @property
    def newest(self) -> int:
        """The slot of the sample that arrived last."""
        return next(reversed(self.waiting))

    def is_due(self, patience: float) -> bool:
        """Whether it can fill a batch, or has copies and holds at least `patience` batches."""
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
        excluding: Collection[Hashable] = (),
        accepts: Callable[[int], bool] | None = None,
    ) -> Slots:
        """Takes up to `count` distinct samples, the oldest first.

        It skips the identities in `excluding`, and the slots for which `accepts` returns False.
        """
        if not (excluding or self.copies or accepts):
            return self.take_oldest(count)
        slots, taken = dict[int, Hashable](), set(excluding)
        for slot, identity in self.waiting.items():
            if len(slots) >= count:
                break
            if identity not in taken and (accepts is None or accepts(slot)):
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
