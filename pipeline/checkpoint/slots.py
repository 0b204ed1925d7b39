"""The trainer's copy of one buffer."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from pipeline.base.batch_address import members_of, unmarked
from pipeline.base.sample import ShardSlice
from pipeline.runtime.buffer import Delta


class FromPass(NamedTuple):
    source: str
    pass_number: int
    is_shard: bool  # and not a sample


class SlotsCopy:
    """Addresses by slot. Applying a delta twice is safe, also from a signal handler."""

    def __init__(self, addresses: dict[int, Any]) -> None:
        self.addresses = addresses
        # What `by_pass` last counted, and the slots that have changed since then.
        self._counted: tuple[dict[int, Any], Counter[FromPass]] | None = None
        self._changed: set[int] = set()

    def apply(self, delta: Delta) -> None:
        addresses = self.addresses
        for slot, address in delta.items():
            if address is None:
                addresses.pop(slot, None)
            else:
                addresses[slot] = address
        if self._counted:
            self._changed.update(delta)
            if len(self._changed) > 2 * len(addresses):  # counting afresh is now quicker
                self._counted = None

    def in_order(self) -> list[Any]:
        return [self.addresses[slot] for slot in sorted(self.addresses)]

    def by_pass(self) -> Counter[FromPass]:
        """Counts what it holds. That may be millions, so a call looks only at what has changed."""
        counted, self._counted = self._counted, None
        changed, self._changed = self._changed, set()
        if counted is None:
            counted, changed = ({}, Counter()), set(self.addresses)
        known, counts = counted
        for slot in changed:
            for old in _passes_in(known.pop(slot, None)):
                counts[old] -= 1
            if slot in self.addresses:
                known[slot] = self.addresses[slot]
                for new in _passes_in(known[slot]):
                    counts[new] += 1
        counts = +counts  # without the passes that are gone
        self._counted = known, counts
        return counts


def _passes_in(address: Any) -> Iterator[FromPass]:
    for member in map(unmarked, members_of(address)):
        if member:
            yield FromPass(member[0].source, member[0].pass_number, type(member) is ShardSlice)
