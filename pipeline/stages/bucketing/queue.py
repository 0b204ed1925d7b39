"""The samples that wait in one lane."""

from collections.abc import Collection, Hashable

from pipeline.core.sample import Sample, Size
from pipeline.stages.bucketing.rules import Lane

# (slot, identity, sample, size, crop in this lane, bytes). Slots count arrivals, and an identity
# is the same for a sample in every pass. A plain tuple, as there is one for every sample.
Entry = tuple[int, Hashable, Sample, Size | None, float, int]


class Queue:
    __slots__ = ("batch_size", "entries", "identities", "lane")

    def __init__(self, lane: Lane, batch_size: int) -> None:
        self.lane, self.batch_size = lane, batch_size
        self.entries: list[Entry] = []
        self.identities: set[Hashable] = set()

    def take_oldest(self, count: int) -> list[Entry]:
        taken = self.entries[:count]
        self.keep(self.entries[count:])
        return taken

    def take_distinct(self, count: int, beside: Collection[Hashable] = ()) -> list[Entry]:
        """Up to `count` of the oldest, no two of them the same sample, nor any of `beside`."""
        if not beside and len(self.identities) == len(self.entries):
            return self.take_oldest(count)
        taken: list[Entry] = []
        rest, seen = [], set(beside)
        for entry in self.entries:
            if len(taken) < count and entry[1] not in seen:
                seen.add(entry[1])
                taken.append(entry)
            else:
                rest.append(entry)
        self.keep(rest)
        return taken

    def keep(self, entries: list[Entry]) -> None:
        self.entries, self.identities = entries, {entry[1] for entry in entries}
