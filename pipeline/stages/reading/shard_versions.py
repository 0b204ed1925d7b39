"""Tells whether a shard is still the file that a state has seen."""

from zlib import crc32

from pipeline.base.errors import StateError
from pipeline.base.sample import ShardPass, without_version
from pipeline.base.seeds import digest
from pipeline.chain.declarations import Likeness
from pipeline.storage.file import HEAD_BYTES, File

_NO_VERSION = digest("")[:8]  # how a tag begins if the store gave no version
START_BYTES = 1536  # in a tar, these reach through the first member's header


def stamped(shard: ShardPass, file: File) -> tuple[ShardPass, bool]:
    """Returns the shard with its file's current version, and whether saved offsets are valid.

    Raises StateError if the shard has a saved version and the file has changed.
    """
    current = shard.replace(size=file.info.size, tag=_tag_of(file), location=file.location)
    is_same = shard.size < 0 or _likeness(shard, current) is not Likeness.OTHER
    if shard.version and not (is_same and _may_be_the_same(shard.version, current.version)):
        raise was_replaced(file, "different content")
    return current, is_same


def was_replaced(file: File, what: str) -> StateError:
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
    saved_start = without_version(saved.tag)
    current_start = without_version(current.tag)
    if saved_start and current_start:
        return Likeness.SAME if saved_start == current_start else Likeness.OTHER
    return Likeness.SAME if saved.version == current.version else Likeness.MAYBE


def _tag_of(file: File) -> str:
    """Returns the file's version, then a colon and a checksum of its start if that is at hand.

    The version has eight hex digits from the store. Eight more, from the file's head, are added if
    the store gives no version, or if the URL has a query. Shards that differ only in their query
    have the same name, and may have the same ETag too.
    """
    tag = digest(file.info.tag)[:8]
    head = file.info.head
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
