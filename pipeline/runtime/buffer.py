"""`Buffer`, which holds a stage's items so that they can be counted, saved and restored."""

from collections import deque
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from pipeline.base.batch_address import nested_address_of, samples_at
from pipeline.base.sample import address_of, count_samples, payload_bytes, table_payload_bytes
from pipeline.chain.links import Flow
from pipeline.chain.traits import SAMPLES, SHARDS

# Samples in the buffers with these names are not in `num_held`. Saved states contain the names.
BACKLOG = "backlog"  # items that are assigned to this reader, and count as read when they leave
RESERVOIR = "reservoir"  # samples that were delivered, and are kept only to be repeated
NO_ADDRESS_HELD = (
    "holds items without an address, so it cannot be saved. It must hold samples, or lists of "
    "them, and the stages before it must keep fields such as __address__, as map_samples() and "
    "expand() do."
)

# The changes to a buffer: each changed slot's address, or None if the slot was emptied.
Delta = dict[int, Any]


def is_backlog(name: str) -> bool:
    """A mix has one backlog for each source, whose name follows a colon."""
    return name.partition(":")[0] == BACKLOG


class Buffer:
    """Items in numbered slots. A saved state has their addresses, in slot order."""

    def __init__(self, name: str, flow: Flow, is_tracked: bool, saved: Sequence[Any] = ()) -> None:
        self.items: dict[int, Any] = {}
        self.nbytes = 0
        self._bytes: dict[int, int] = {}
        self.unrestored = deque(saved)  # saved addresses, which will fill the next slots
        self._next_slot = 0
        self._is_tracked = is_tracked
        self._counts_as_held = flow.items != SHARDS and name != RESERVOIR and not is_backlog(name)
        self._has_payload = (flow.has_payload or flow.may_have_payload) and flow.items != SHARDS
        self._size_in_bytes = payload_bytes if flow.has_payload else table_payload_bytes
        self._address_of = nested_address_of if flow.may_nest else address_of
        # For bare addresses, `put` only sets `items[slot]` and `delta[slot]`. The inner loops of
        # shuffle and bucket then do that inline, because the late split's speed depends on them.
        is_bare = flow.items == SAMPLES and not (self._has_payload or flow.may_nest)
        self.holds_bare_addresses = is_tracked and is_bare
        self._may_hold_batches = is_tracked and flow.items not in (SHARDS, SAMPLES)
        self._surplus = sum(map(samples_at, saved)) - len(saved)  # samples minus items
        self.delta: Delta = {}

    def append(self, item: Any) -> int:
        """Puts an item in the next unused slot, and returns that slot."""
        slot = self._next_slot
        self._next_slot = slot + 1
        self.put(slot, item)
        return slot

    def put(self, slot: int, item: Any) -> Any:
        """Puts an item in a slot, and returns the item that was there, or None."""
        old = self.items.get(slot)
        self.items[slot] = item
        if self._is_tracked:
            self.delta[slot] = self._address_of(item)
        if self._has_payload:
            nbytes = self._size_in_bytes(item)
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
        """Replaces the contents with `items`, starting at slot 0. Returns the old contents."""
        old = self.take(list(self.items))
        self._next_slot = 0
        for item in items:
            self.append(item)
        return old

    def note_only(self, addresses: Sequence[Any]) -> None:
        """Records the addresses to save, without holding their items.

        This is for items whose addresses keep changing, such as shards that are being read. The
        stage has taken those items out of the buffer.
        """
        self.delta.update(dict.fromkeys(range(self._next_slot)))
        self.delta.update(enumerate(addresses))
        self._next_slot = len(addresses)

    def restore_next(self, item: Any) -> None:
        """Replaces the first unrestored address with its item, which is None if it is gone."""
        self._surplus -= samples_at(self.unrestored.popleft()) - 1
        if item is None:
            self.delta[self._next_slot] = None
            self._next_slot += 1
        else:
            self.append(item)

    @property
    def num_held(self) -> int:
        return len(self.items) + len(self.unrestored) + self._surplus if self._counts_as_held else 0

    def take_delta(self) -> Delta:
        delta, self.delta = self.delta, {}
        return delta
