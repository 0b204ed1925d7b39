"""Rereads samples by their addresses, and checks that their shards have not changed."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from copy import copy
from itertools import chain
from threading import Lock
from zlib import crc32

from pipeline.base.batch_address import Restore, members_of, unmarked
from pipeline.base.errors import DataError, StateError, log
from pipeline.base.sample import (
    ADDRESS,
    SOURCE,
    Address,
    Sample,
    ShardPass,
    ShardSlice,
    is_part,
    parent_of,
    without_version,
)
from pipeline.base.seeds import digest
from pipeline.base.threads import concurrently, lazy
from pipeline.chain.declarations import Likeness
from pipeline.chain.links import is_within, source_of
from pipeline.runtime.context import Context
from pipeline.stages.reading.shard import Known, Shard, ShardOpener
from pipeline.storage.file import HEAD_BYTES, File

_NO_VERSION = digest("")[:8]
START_BYTES = 1536  # in a tar, these reach through the first member's header
_MOST_EARLY_BYTES = 1 << 30  # of samples that are read before they are asked for


def stamped(shard: ShardPass, file: File) -> tuple[ShardPass, bool]:
    """Returns the shard with its file's current version, and whether saved offsets are valid.

    Raises StateError if the shard has a saved version and the file has changed.
    """
    current = shard.replace(size=file.info.size, tag=_tag_of(file), location=file.location)
    is_same = shard.size < 0 or _likeness(shard, current) is not Likeness.OTHER
    if shard.version and not (is_same and _may_be_the_same(shard.version, current.version)):
        raise _replaced(file, "different content")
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


class Restorer:
    """Restores the samples of one reading stage.

    A resume asks for them in many calls: one for each buffer, and one for every few hundred samples
    of a backlog. A shard that cannot seek would be read from its start in each call. So the first
    call also takes the shard's other held samples, and keeps them until they are asked for.
    """

    def __init__(self, opener: ShardOpener, context: Context) -> None:
        self._opener = opener
        self._saved = context.environment.saved
        self._source = context.link.source
        self._early: dict[Address, Sample | None] = {}
        self._room = _MOST_EARLY_BYTES
        self._lock = Lock()

    def restore(self, addresses: Sequence[Address], restore_shards: Restore) -> list[Sample | None]:
        """Returns the sample at each address, or None if it is gone."""
        found: dict[Address, Sample | None] = {}
        by_shard: dict[ShardPass, list[Address]] = defaultdict(list)
        for address in dict.fromkeys(addresses):
            if address in self._early:
                found[address] = self._early.pop(address)
                self._room += address[2]
            elif not is_part(address):  # or else its `expand` has left the chain
                by_shard[address[0]].append(address)
        shards = restore_shards([ShardSlice(shard_pass) for shard_pass in by_shard])
        for samples in concurrently(self._read, shards, by_shard.values()):
            found.update(samples)
        # An address may come twice, and later stages may change a sample in place.
        return [copy(found.get(address)) for address in addresses]

    def _read(self, item: Sample | None, wanted: list[Address]) -> dict[Address, Sample]:
        if item is None:
            return {}
        location = self._opener.location_of(item)
        with closing(self._opener.open_shard(location, HEAD_BYTES, Known())) as shard:
            early = [] if shard.can_seek else self._also_held(wanted)
            samples = _read_samples(shard, item, wanted + early)
        for address in early:
            self._early[address] = samples.pop(address, None)
        return samples

    def _also_held(self, wanted: list[Address]) -> list[Address]:
        """Returns the next addresses that the state holds in the same shard, as far as they fit."""
        with self._lock:
            unread = self._unread[wanted[0][0]]
            for address in wanted:
                unread.pop(address, None)
            early = []
            for address in list(unread):
                if address[2] > self._room:
                    break
                self._room -= address[2]
                del unread[address]
                early.append(address)
            return early

    @lazy
    def _unread(self) -> dict[ShardPass, dict[Address, None]]:
        """The saved addresses of this stage's samples, by shard, in the order of their buffers."""
        by_shard: dict[ShardPass, dict[Address, None]] = defaultdict(dict)
        for name, state in self._saved.items():
            if not is_within(self._source, source_of(name)):
                continue
            for item in chain.from_iterable(state.buffers.values()):
                for address in map(unmarked, members_of(item)):
                    is_sample = type(address) is not ShardSlice
                    if is_sample and is_within(address[0].source, self._source):
                        stored, _ = parent_of(address)
                        by_shard[address[0]][stored] = None
        return by_shard


def _read_samples(shard: Shard, item: Sample, addresses: list[Address]) -> dict[Address, Sample]:
    """Reads samples of the shard that `item` names. Those that are gone are left out."""
    saved = item[ADDRESS].shard_pass
    shard_pass, offsets_are_valid = stamped(saved, shard.file)
    if not offsets_are_valid:
        return {}
    places = sorted({address[1:4] for address in addresses})
    try:
        samples = shard.samples_at(shard_pass, [(shard_pass, *place) for place in places])
        by_place = dict(zip(places, samples, strict=True))
    except DataError as error:
        if saved.version:
            raise StateError(f"The state does not fit the data. {error}") from None
        log.warning("Could not restore held samples: %s", error)
        return {}

    source = {SOURCE: item[SOURCE]} if SOURCE in item else {}
    found = {}
    for address in addresses:
        sample = by_place[address[1:4]]
        has_checksum = len(address) > 4
        if has_checksum and address[4] != shard.checksum(sample):
            if saved.version:
                raise _replaced(shard.file, f"another sample at byte {address[1]}")
            continue
        found[address] = sample | source | {ADDRESS: (shard_pass, *address[1:])}
    return found
