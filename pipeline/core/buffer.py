"""The one way in which a stage holds items."""

from collections import deque
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from pipeline.core.chain import Flow
from pipeline.core.declared import SAMPLES, SHARDS
from pipeline.core.nesting import nested_address_of, samples_at
from pipeline.core.sample import address_of, count_samples, payload_bytes, table_payload_bytes

# The samples in two buffers do not count as held. The names are stored.
BACKLOG = "backlog"  # still to be read: a resume has dealt them to this reader
RESERVOIR = "reservoir"  # delivered already, and kept only to be repeated
NO_ADDRESS_HELD = (
    "holds items without an address, so it cannot be saved. It must hold samples, or lists of "
    "them, and the stages before it must keep their __x__ fields, as map_samples() does."
)

# What changed in a buffer: slot to address, or to None once it is empty.
Delta = dict[int, Any]


class Buffer:
    """Items in numbered slots. A state keeps their addresses, in the order of the slots."""

    def __init__(self, name: str, flow: Flow, is_tracked: bool, saved: Sequence[Any] = ()) -> None:
        self.items: dict[int, Any] = {}
        self.nbytes = 0
        self._bytes: dict[int, int] = {}
        self.unrestored = deque(saved)  # addresses, which have the next slots
        self._next_slot = 0
        self._is_tracked = is_tracked
        self._counts = flow.items != SHARDS and name not in (BACKLOG, RESERVOIR)
        self._has_payload = (flow.has_payload or flow.may_have_payload) and flow.items != SHARDS
        self._weigh = payload_bytes if flow.has_payload else table_payload_bytes
        self._address_of = nested_address_of if flow.may_nest else address_of
        # Then `put` only sets `items[slot]` and `delta[slot]`. The late split's speed depends on
        # two loops, which do that themselves.
        is_bare = flow.items == SAMPLES and not (self._has_payload or flow.may_nest)
        self.holds_bare_addresses = is_tracked and is_bare
        self._may_hold_batches = is_tracked and flow.items not in (SHARDS, SAMPLES)
        self._surplus = sum(map(samples_at, saved)) - len(saved)  # of samples over items
        self.delta: Delta = {}

    def append(self, item: Any) -> int:
        """Put an item in a slot after all that `append` has used, and return the slot."""
        slot = self._next_slot
        self._next_slot = slot + 1
        self.put(slot, item)
        return slot

    def put(self, slot: int, item: Any) -> Any:
        """Fill a slot, and return what it held."""
        old = self.items.get(slot)
        self.items[slot] = item
        if self._is_tracked:
            self.delta[slot] = self._address_of(item)
        if self._has_payload:
            nbytes = self._weigh(item)
            self.nbytes += nbytes - self._bytes.get(slot, 0)
            self._bytes[slot] = nbytes
        if self._may_hold_batches:
            self._surplus += count_samples(item) - (1 if old is None else count_samples(old))
        return old

    def take(self, slots: Collection[int]) -> list[Any]:
        items = list(map(self.items.pop, slots))
        if self._is_tracked:
            self.delta.update(dict.fromkeys(slots))
        if self._has_payload:
            self.nbytes -= sum(map(self._bytes.pop, slots))
        if self._may_hold_batches:
            self._surplus -= sum(map(count_samples, items)) - len(items)
        return items

    def bytes_in(self, slots: Iterable[int]) -> int:
        return sum(self._bytes.get(slot, 0) for slot in slots)

    def refill(self, items: Iterable[Any] = ()) -> list[Any]:
        """Hold these instead, from slot 0 on. Returns what it held."""
        old, self._next_slot = self.take(list(self.items)), 0
        for item in items:
            self.append(item)
        return old

    def note_only(self, addresses: Sequence[Any]) -> None:
        """Save these, for an owner that has taken the items out and whose addresses move."""
        self.delta |= dict.fromkeys(range(self._next_slot)) | dict(enumerate(addresses))
        self._next_slot = len(addresses)

    def restore_next(self, item: Any) -> None:
        """Put an item in the place of the first saved address. None if it is gone."""
        self._surplus -= samples_at(self.unrestored.popleft()) - 1
        if item is None:
            self.delta[self._next_slot] = None
            self._next_slot += 1
        else:
            self.append(item)

    @property
    def num_held(self) -> int:
        return len(self.items) + len(self.unrestored) + self._surplus if self._counts else 0

    def take_delta(self) -> Delta:
        delta, self.delta = self.delta, {}
        return delta
