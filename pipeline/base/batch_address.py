"""Batch addresses. A batch's address is made of the addresses of its samples."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from pipeline.base.sample import BUCKET, FILLER, FPS, REPEAT, Address, ShardSlice, address_of

# The field in which a collated batch keeps its address, if a later buffer needs it.
BATCH_ADDRESS = "__batch__"

Restore = Callable[[Sequence[Any]], list[Any]]


class Marked(NamedTuple):
    """A sample's address, with the fields that batching added to it, such as `__bucket__`."""

    address: Address
    marks: dict[str, Any]


class BatchAddress(NamedTuple):
    members: tuple[Any, ...]
    is_collated: bool = False


def nested_address_of(item: Any) -> Any:
    if isinstance(item, list) and item:
        return BatchAddress(tuple(map(nested_address_of, item)))
    address = address_of(item)
    if not address:
        return item.get(BATCH_ADDRESS, address) if isinstance(item, dict) else address
    marks = {name: item[name] for name in (BUCKET, FPS, REPEAT, FILLER) if name in item}
    return Marked(address, marks) if marks else address


def members_of(address: Any, open_collated: bool = True) -> Iterator[Any]:
    if type(address) is BatchAddress and (open_collated or not address.is_collated):
        for member in address.members:
            yield from members_of(member, open_collated)
    else:
        yield address


def unmarked(address: Any) -> Any:
    return address.address if type(address) is Marked else address


def first_leaf(address: Any) -> Any:
    while type(address) is BatchAddress:
        address = address.members[0]
    return unmarked(address)


def with_leaves(address: Any, change: Callable[[Any], Any]) -> Any:
    if type(address) is BatchAddress:
        return address._replace(members=tuple(with_leaves(m, change) for m in address.members))
    if type(address) is Marked:
        return address._replace(address=change(address.address))
    return change(address)


def samples_at(address: Any) -> int:
    if type(address) is BatchAddress:
        return sum(map(samples_at, address.members))
    return 0 if type(address) is ShardSlice else 1


def real_samples(address: Any) -> list[Any]:
    """Returns the addresses of a batch's samples, without repeats and stand-ins."""
    return [m for m in members_of(address) if type(m) is not Marked or was_read(m.marks)]


def was_read(marks: dict[str, Any]) -> bool:
    """A copy that came in a later pass has the mark True. A repeat that was made has a number."""
    return FILLER not in marks and marks.get(REPEAT, True) is True


def as_batch(address: Any, is_collated: bool = False) -> BatchAddress:
    members = address.members if type(address) is BatchAddress else (address,)
    return BatchAddress(members, is_collated)


def restore_members(addresses: Sequence[Any], restore: Restore, mark: bool = True) -> list[Any]:
    """Restores samples and batches, with a single call to `restore`.

    `restore` cannot rebuild a batch that is a list. So it gets the addresses of that batch's
    members, and the list is rebuilt here.

    If `mark` is True, `restore` gets plain addresses, and the marks are set on its results here.
    """
    if not any(type(address) in (BatchAddress, Marked) for address in addresses):
        return restore(addresses)
    members = [member for address in addresses for member in members_of(address, False)]
    if mark:
        members = [unmarked(member) for member in members]
    items = iter(restore(members))

    def rebuilt(address: Any) -> Any:
        if type(address) is BatchAddress and not address.is_collated:
            return [item for item in map(rebuilt, address.members) if item is not None] or None
        item = next(items)
        if item and mark and type(address) is Marked:
            return item | address.marks
        return item

    return list(map(rebuilt, addresses))


def for_each_sample(item: Any, change: Callable[[Any], Any]) -> Any:
    """Applies `change` to a sample, or to each sample of a batch.

    None means that an item is gone. Such samples are removed from a batch, and a batch that becomes
    empty is None too.
    """
    if not isinstance(item, list):
        return None if item is None else change(item)
    changed = (for_each_sample(member, change) for member in item)
    return [member for member in changed if member is not None] or None
