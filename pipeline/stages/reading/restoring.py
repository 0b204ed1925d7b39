"""Rereads samples by their addresses, and checks that their shards have not changed."""

from collections import defaultdict
from collections.abc import Sequence
from zlib import crc32

from pipeline.core.errors import DataError, StateError, log
from pipeline.core.nesting import Restore
from pipeline.core.sample import ADDRESS, SOURCE, Address, Sample, ShardPass, ShardSlice
from pipeline.core.seeds import digest
from pipeline.core.threads import concurrently
from pipeline.stages.reading.kept_shards import KeptShards
from pipeline.storage.file import HEAD_BYTES, File

_NO_VERSION = digest("")[:8]


def stamped(shard: ShardPass, file: File) -> tuple[ShardPass, bool]:
    """Returns the shard with its file's current version, and whether saved offsets are valid.

    Raises StateError if the shard has a saved tag and the file has changed.
    """
    size, tag = file.info.size, _tag_of(file)
    if shard.tag and (size != shard.size or not _may_be_the_same(shard.tag, tag)):
        what = "different content" if size == shard.size else f"{size} bytes, not {shard.size}"
        raise StateError(
            f"{file.name} was replaced since the state was saved: it has {what}. "
            "To continue with the new file, load the state with strict=False."
        )
    # With strict=False only the size is compared, because an identical copy on a different store
    # has a different tag.
    offsets_are_valid = shard.size in (-1, size)
    if not offsets_are_valid:
        log.warning("%s was replaced since the state was saved", file.name)
    return shard.replace(size=size, tag=tag, location=file.location), offsets_are_valid


def _tag_of(file: File) -> str:
    """Returns eight hex digits for the store's version of the file, and sometimes eight more.

    The extra digits are a checksum of the first bytes. They are added if the store gives no
    version, or if the URL has a query. Shards that differ only in their query have the same name,
    and may have the same ETag too.
    """
    version = digest(file.info.tag)[:8]
    if file.info.tag and "?" not in file.location.url:
        return version
    head = file.info.head
    if len(head) < min(HEAD_BYTES, file.info.size) and file.has_ranges:
        head += file.read(len(head), HEAD_BYTES - len(head))
    return f"{version}{crc32(head):08x}"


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
            spans = sorted({addresses[place][1:] for place in wanted})
            try:
                samples = shard.samples_at(shard_pass, [(shard_pass, *span) for span in spans])
                found = dict(zip(spans, samples, strict=True))
            except DataError as error:
                if saved.tag:
                    raise StateError(f"The state does not fit the data. {error}") from None
                log.warning("Could not restore held samples: %s", error)
                return
        source = {SOURCE: shard_item[SOURCE]} if SOURCE in shard_item else {}
        for place in wanted:
            restored[place] = found[addresses[place][1:]] | source

    concurrently(read, restore_shards(list(map(ShardSlice, places))), places.values())
    kept.release(except_for=addresses[-1][0] if addresses else None)
    return restored
