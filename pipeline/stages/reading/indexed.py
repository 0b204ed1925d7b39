"""What `fetch`, `bucket` and `collate` need to know about samples that have no bytes yet.

This is stored once for each shard, so that the samples stay small.
"""

import asyncio
from array import array
from bisect import bisect_left
from collections import defaultdict
from typing import Any

from pipeline.base.errors import BrokenSample, DataError
from pipeline.base.sample import Address, Sample, Size
from pipeline.formats.indexes.index import Stamp
from pipeline.formats.indexes.sidecar import Sidecar, checksum, field_size, with_key
from pipeline.formats.tar.samples import sample_at
from pipeline.media.arrays.fields import is_array, starts_with_its_size
from pipeline.media.description import BROKEN, BROKEN_CLIP, UNPROBED_CLIP
from pipeline.media.shape import Clip
from pipeline.media.sizes import AmbiguousSize, has_picture
from pipeline.media.video.track import pyav
from pipeline.storage.access import load_range
from pipeline.storage.file import File
from pipeline.storage.remote.transport import wait_for
from pipeline.storage.stamps import why_changed


class Indexed:
    """The facts that a scan has collected about one shard, keyed by each sample's offset."""

    knows_clips = knows_arrays = True  # False for a sidecar written by release 0.1

    def __init__(self, file: File) -> None:
        self._name, self._tag = file.name, file.info.tag
        self._local = file if file.is_local else None  # reading through it detects a replaced file
        self.differing_sizes: dict[int, dict[str, Size]] = defaultdict(dict)  # by offset and field
        self.clips: dict[int, Clip] = {}
        self.field_sizes: dict[str, dict[int, Size | Clip]] = {}
        # Lets equal sizes share an object.
        self._distinct_sizes: dict[Size | Clip, Size | Clip] = {}
        self.no_picture: set[int] = set()
        self.optional_fields: set[str] = set()  # JSON entries, which some samples may lack
        # Hashes of the JSON entries that have the same name as a member. Keeping the values
        # themselves would take far more memory.
        self._hashes: dict[tuple[int, str], int] = {}

    def clip_at(self, offset: int) -> Clip | None:
        clip = self.clips.get(offset)
        if clip == BROKEN_CLIP:
            raise BrokenSample("its clip is broken")
        if clip == UNPROBED_CLIP:
            pyav()
            raise AmbiguousSize(
                f"The length of a clip in {self._name} is not known. Run `wds-pipeline index` "
                "again, with --size if a sample has several clips."
            )
        return clip

    def note_size(self, offset: int, field: str, size: Size | Clip) -> None:
        self.field_sizes.setdefault(field, {})[offset] = self._distinct_sizes.setdefault(size, size)

    def size_at(self, offset: int, field: str) -> Size | Clip | None:
        if field in self.field_sizes:
            if (size := self.field_sizes[field].get(offset)) == BROKEN:
                raise BrokenSample(f"its {field} is broken")
            return size
        if is_array(field) and not (self.knows_arrays and starts_with_its_size(field)):
            raise AmbiguousSize(
                f"The size of {field} in {self._name} is not known before it is fetched. Write "
                f"sidecars with `wds-pipeline index --size {field}`."
            )
        return None

    def has_picture(self, address: Address) -> bool:
        return address[1] not in self.no_picture

    def note_entry(self, offset: int, name: str, value: Any) -> None:
        self._hashes[offset, name] = hash(repr(value))

    def is_unchanged_entry(self, offset: int, name: str, value: Any) -> bool:
        """Whether the field still has the value that came from the sample's JSON."""
        return self._hashes.get((offset, name)) == hash(repr(value))

    async def load(self, address: Address) -> bytes:
        shard, offset, length = address[:3]
        if self._local is not None:
            return await asyncio.to_thread(self._local.read, offset, length)
        return await load_range(shard.location, shard.size, self._tag, offset, length)

    def check(self, offset: int, found: Sample) -> None:
        """Raises if the fetched sample differs from the indexed one. A scan has no checksums."""

    def mismatch(self, why: str) -> DataError:
        return DataError(f"{self._name} has changed since it was scanned: {why}.")


class FromSidecar(Indexed):
    """The same facts, loaded from the shard's sidecar."""

    def __init__(self, file: File, sidecar: Sidecar) -> None:
        super().__init__(file)
        self._local = None  # the checksums already detect a replaced file
        self._offsets = array("Q", sidecar.offsets)
        # `fetch` keeps the key that came from the sidecar, so the checksum covers the key too.
        self._checksums = array("I", map(with_key, sidecar.keys, sidecar.checksums))
        self._columns = {n: array("q", map(hash, map(repr, c))) for n, c in sidecar.fields.items()}
        for row, name, height, width in sidecar.differing_sizes:
            if 0 <= row < len(self._offsets):
                self.differing_sizes[self._offsets[row]][name] = height, width
        rows = range(len(offsets := self._offsets))
        self.clips = {offsets[row]: Clip(*clip) for row, *clip in sidecar.clips if row in rows}
        self.no_picture = {offsets[row] for row in sidecar.no_picture or () if row in rows}
        self.knows_arrays = sidecar.field_sizes is not None
        for row, name, *size in sidecar.field_sizes or ():
            if row in rows:
                self.note_size(offsets[row], name, field_size(size))
        # A sidecar from release 0.1 does not say which samples have a picture. `has_picture` then
        # loads the first sample, and assumes that the others are alike.
        self.knows_clips = sidecar.no_picture is not None
        self._first = (offsets[0], sidecar.lengths[0]) if rows and not self.knows_clips else None
        self._has_pictures = True

    def has_picture(self, address: Address) -> bool:
        if self._first:
            first = address[0], *self._first, 0
            sample = sample_at(wait_for(self.load(first)), self._name, first, lambda *_: b"")
            self._has_pictures, self._first = has_picture(sample), None
        return self._has_pictures and super().has_picture(address)

    def row_at(self, offset: int) -> int:
        return bisect_left(self._offsets, offset)

    def is_unchanged_entry(self, offset: int, name: str, value: Any) -> bool:
        column = self._columns.get(name)
        return column is not None and column[self.row_at(offset)] == hash(repr(value))

    def check(self, offset: int, found: Sample) -> None:
        if with_key(found["__key__"], checksum(found)) != self._checksums[self.row_at(offset)]:
            raise self.mismatch(f"{found['__key__']!r} has different bytes or a different key")

    def mismatch(self, why: str) -> DataError:
        return stale_sidecar(self._name, why)


def stale_sidecar(shard: str, why: str) -> DataError:
    return DataError(
        f"{shard} no longer matches its sidecar: {why}. Run `wds-pipeline index` again."
    )


def check_unchanged(file: File, stamp: Stamp) -> None:
    if why := why_changed(file, stamp):
        raise stale_sidecar(file.name, why)
