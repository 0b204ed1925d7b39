"""Rereads samples by their addresses, and checks that their shards have not changed."""

from collections import defaultdict
from collections.abc import Sequence
from zlib import crc32

from pipeline.base.batch_address import Restore
from pipeline.base.errors import DataError, StateError, log
from pipeline.base.sample import (
    ADDRESS,
    SOURCE,
    Address,
    Sample,
    ShardPass,
    ShardSlice,
    without_version,
)
from pipeline.base.seeds import digest
from pipeline.base.threads import concurrently
from pipeline.chain.declarations import Likeness
from pipeline.stages.reading.kept_shards import KeptShards
from pipeline.storage.file import HEAD_BYTES, File

_NO_VERSION = digest("")[:8]
START_BYTES = 1536  # in a tar, these reach through the first member's header


def stamped(shard: ShardPass, file: File) -> tuple[ShardPass, bool]:
    """Returns the shard with its file's current version, and whether saved offsets are valid.

    Raises StateError if the shard has a saved version and the file has changed.
    """
    current = shard.replace(size=file.info.size, tag=_tag_of(file), location=file.location)
    is_same = shard.size < 0 or _likeness(shard, current) is not Likeness.OTHER
    if shard.version and not (is_same and _may_be_the_same(shard.version, current.version)):
        what = f"{current.size} bytes, not {shard.size}"
        raise _replaced(file, "different content" if current.size == shard.size else what)
    return current, is_same


def _replaced(file: File, what: str) -> StateError:
    return StateError(
        f"{file.name} was replaced since the state was saved: it has {what}. "
        "To continue with the new file, load the state with strict=False."
    )


def likeness_of(shard: ShardPass, file: File) -> Likeness:
    return _likeness(shard, shard.replace(size=file.info.size, tag=_tag_of(file)))


def _likeness(saved: ShardPass, current: ShardPass) -> Likeness:
    """The versions cannot tell files apart, because a copy on another store has another one."""
    if saved.size != current.size:
        return Likeness.OTHER
    start, current_start = without_version(saved.tag), without_version(current.tag)
    if start and current_start:
        return Likeness.SAME if start == current_start else Likeness.OTHER
    return Likeness.SAME if saved.version == current.version else Likeness.MAYBE


def _tag_of(file: File) -> str:
    """Returns the file's version, then a colon and a checksum of its start if that is at hand.

    The version has eight hex digits from the store. Eight more, from the file's head, are added if
    the store gives no version, or if the URL has a query. Shards that differ only in their query
    have the same name, and may have the same ETag too.
    """
    tag, head = digest(file.info.tag)[:8], file.info.head
    if not file.info.tag or "?" in file.location.url:
        if len(head) < min(HEAD_BYTES, file.info.size) and file.has_ranges:
            head += file.read(len(head), HEAD_BYTES - len(head))
        tag += f"{crc32(head):08x}"
    if len(head) >= min(START_BYTES, file.info.size):
        tag += f":{crc32(head[:START_BYTES]):08x}"
    return tag


def _may_be_the_same(saved: str, current: str) -> bool:
    if len(saved) == len(current) > 8:
        return saved == current
    # Release 0.1 saved no checksum. It also looked for the version under different names on some
    # stores, so either side may lack a version.
    return saved[:8] == current[:8] or _NO_VERSION in (saved, current[:8])


def read_again(
    addresses: Sequence[Address], restore_shards: Restore, kept: KeptShards
) -> list[Sample | None]:
    """Returns the sample at each address, or None if it is gone. Shards are read concurrently."""
    places: dict[ShardPass, list[int]] = defaultdict(list)
    for place, address in enumerate(addresses):
        places[address[0]].append(place)
    restored: list[Sample | None] = [None] * len(addresses)

    def read(shard_item: Sample | None, wanted: list[int]) -> None:
        if shard_item is None:
            return
        with kept.lend(shard_item, is_last=wanted[-1] == len(addresses) - 1) as shard:
            saved = shard_item[ADDRESS].shard_pass
            shard_pass, offsets_are_valid = stamped(saved, shard.file)
            if not offsets_are_valid:
                return
            spans = sorted({addresses[place][1:4] for place in wanted})
            try:
                samples = shard.samples_at(shard_pass, [(shard_pass, *span) for span in spans])
                found = dict(zip(spans, samples, strict=True))
            except DataError as error:
                if saved.version:
                    raise StateError(f"The state does not fit the data. {error}") from None
                log.warning("Could not restore held samples: %s", error)
                return
        source = {SOURCE: shard_item[SOURCE]} if SOURCE in shard_item else {}
        for place in wanted:
            address = addresses[place]
            sample = found[address[1:4]]
            if len(address) > 4 and address[4] != shard.checksum(sample):
                if saved.version:
                    raise _replaced(shard.file, f"another sample at byte {address[1]}")
                continue
            restored[place] = sample | source | {ADDRESS: (shard_pass, *address[1:])}

    concurrently(read, restore_shards(list(map(ShardSlice, places))), places.values())
    kept.release(except_for=addresses[-1][0] if addresses else None)
    return restored
