"""Describes and loads the samples that `read_addresses` yields without their bytes.

What a sidecar or a scan has recorded is kept once for each shard, so that the samples stay small.
"""

import asyncio
import sys
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

from pipeline.base.errors import BrokenSample, DataError
from pipeline.base.limits import SAMPLE_BYTES
from pipeline.base.sample import (
    ADDRESS,
    WINDOW,
    Address,
    Sample,
    field_extension,
    field_names,
    label,
)
from pipeline.base.threads import in_own_thread
from pipeline.formats.indexes.index import Stamp
from pipeline.formats.indexes.sidecar import Sidecar, checksum, stored_shape, with_key
from pipeline.formats.indexes.sidecar_rows import (
    BROKEN,
    BROKEN_CLIP,
    UNPROBED_CLIP,
    SidecarRow,
    json_entries,
)
from pipeline.formats.tar.samples import sample_at, sample_in
from pipeline.media.description import Describer, Description, sizes_differ
from pipeline.media.image_lists import field_of, is_pattern, select
from pipeline.media.kinds import (
    IMAGE_EXTENSIONS,
    VIDEO_EXTENSIONS,
    fields_named,
    has_header,
    is_array,
)
from pipeline.media.shape import AmbiguousSize, Shape
from pipeline.media.stated import size_in
from pipeline.media.video import mp4
from pipeline.media.video.partial import PartialClip
from pipeline.media.video.time_window import is_set
from pipeline.media.video.track import pyav
from pipeline.storage.access import load_range, open_file
from pipeline.storage.clip_windows import SHORT_CLIP_BYTES, part_of_clip
from pipeline.storage.file import File
from pipeline.storage.reads.content import Content
from pipeline.storage.reads.windows import SparseWindow
from pipeline.storage.remote.transport import wait_for
from pipeline.storage.stamps import why_changed


class TarLoader(Describer):
    """The loader of a scanned tar. What it knows of a sample is keyed by the sample's offset."""

    knows_clips = knows_arrays = True  # False for a sidecar written by release 0.1

    def __init__(self, file: File) -> None:
        self.name = file.name
        self._tag = file.info.tag
        self._is_local = file.is_local
        self._local = file if file.is_local else None  # reading through it detects a replaced file
        self._for_windows = self._local
        self.differing_sizes: dict[int, dict[str, Shape]] = defaultdict(dict)
        self.clips: dict[int, Shape] = {}
        self.field_sizes: dict[str, dict[int, Shape]] = defaultdict(dict)
        self.no_picture: set[int] = set()
        self.why_broken: dict[int, str] = {}
        self._image_names: dict[int, str] = {}
        self.optional_fields: set[str] = set()
        self._distinct_shapes: dict[Shape, Shape] = {}  # lets equal shapes share an object
        # Hashes of the JSON entries that have the same name as a member. Keeping the values
        # themselves would take far more memory.
        self._hashes: dict[tuple[int, str], int] = {}

    def note_row(self, offset: int, row: SidecarRow) -> None:
        self._image_names[offset] = sys.intern(row.image_names)
        for field, shape in row.field_sizes.items():
            self._note_field_size(offset, field, shape)
        if row.why_broken:
            self.why_broken[offset] = row.why_broken
        if row.clip:
            self.clips[offset] = row.clip
        if not row.has_picture:
            self.no_picture.add(offset)
        if row.differing_sizes:
            self.differing_sizes[offset] = row.differing_sizes

    def note_entry(self, offset: int, name: str, value: Any) -> None:
        self._hashes[offset, name] = hash(repr(value))

    def _note_field_size(self, offset: int, field: str, shape: Shape) -> None:
        self.field_sizes[field][offset] = self._distinct_shapes.setdefault(shape, shape)

    def describe(self, sample: Sample) -> Description:
        return _RecordedSample(sample, self)

    def has_picture(self, address: Address) -> bool:
        return address[1] not in self.no_picture

    def image_names(self, offset: int) -> str | None:
        """As in a `SidecarRow`, or None if an earlier release wrote the sidecar."""
        return self._image_names[offset]

    def check_length_was_known(self, sample: Sample) -> None:
        if not self.knows_clips:
            raise DataError(
                f"The sidecar of {label(sample)} does not record its length, so the clip was taken "
                "for an image. Run `wds-pipeline index` again."
            )

    async def load(self, sample: Sample) -> Any:
        """Returns the sample's bytes, or for a window of a long clip the parsed sample."""
        shard, offset, length = sample[ADDRESS][:3]
        if length > SHORT_CLIP_BYTES and is_set(sample.get(WINDOW)):
            return await in_own_thread(partial(self._read_window, sample[ADDRESS], sample[WINDOW]))
        SAMPLE_BYTES.check(length, f"The bytes of {label(sample)}")
        if self._is_local:
            file = self._local or open_file(shard.location)
            return await asyncio.to_thread(file.read, offset, length)
        return await load_range(shard.location, shard.size, self._tag, offset, length)

    def _read_window(self, address: Address, time_window: Any) -> Sample:
        shard, offset, length = address[:3]

        def download(at: int, count: int) -> bytes:
            return wait_for(load_range(shard.location, shard.size, self._tag, at, count))

        file = self._for_windows or (open_file(shard.location) if self._is_local else None)
        window = SparseWindow(file.read if file else download, offset + length)

        def skim(field: str, at: int, size: int) -> bytes | None:
            return part_of_clip(window, at, size, time_window)

        return sample_in(window, self.name, address, partial(_read_link, address), skim)

    def members(self, sample: Sample, loaded: bytes | Sample) -> Sample:
        address = sample[ADDRESS]
        if isinstance(loaded, bytes):
            loaded = sample_at(loaded, self.name, address, partial(_read_link, address))
        return {name: loaded[name] for name in ("__key__", *field_names(loaded))}

    def is_placeholder(self, sample: Sample, field: str) -> bool:
        return self._hashes.get((sample[ADDRESS][1], field)) == hash(repr(sample[field]))


def _read_link(address: Address, target: str, before: int) -> bytes:
    return Content(open_file(address[0].location)).hard_links()(target, before)


class SidecarLoader(TarLoader):
    """The loader of a tar that has a sidecar."""

    def __init__(self, file: File, sidecar: Sidecar) -> None:
        super().__init__(file)
        self._local = None  # the checksums already detect a replaced file
        if not sidecar.clips:  # only a clip's window has no checksum
            self._for_windows = None
        self._keys = array("q", map(hash, sidecar.keys if sidecar.clips else ()))
        self._offsets = offsets = array("Q", sidecar.offsets)
        # `fetch` keeps the key that came from the sidecar, so the checksum covers the key too.
        self._checksums = array("I", map(with_key, sidecar.keys, sidecar.checksums))
        self._columns = {}
        for name, column in sidecar.fields.items():
            self._columns[name] = array("q", map(hash, map(repr, column)))
        for row, name, height, width in sidecar.differing_sizes:
            self.differing_sizes[offsets[row]][name] = Shape(height, width)
        for row, *clip in sidecar.clips:
            self.clips[offsets[row]] = stored_shape(clip)
        for row, name, *shape in sidecar.field_sizes or ():
            self._note_field_size(offsets[row], name, stored_shape(shape))
        self._names_by_row = list(map(sys.intern, sidecar.image_names or ()))
        self.no_picture = {offsets[row] for row in sidecar.no_picture or ()}
        self.knows_arrays = sidecar.field_sizes is not None
        self.knows_clips = sidecar.no_picture is not None
        self._first_length = sidecar.lengths[0] if offsets else 0
        self._first_has_picture: bool | None = None

    def has_picture(self, address: Address) -> bool:
        if self.knows_clips:
            return super().has_picture(address)
        # Release 0.1 did not record this. Load the first sample, and take the rest to be alike.
        if self._first_has_picture is None:
            first = address[0], self._offsets[0], self._first_length, 0
            loaded = wait_for(self.load({ADDRESS: first}))
            sample = sample_at(loaded, self.name, first, lambda *_: b"")
            self._first_has_picture = Description(sample).holds_picture()
        return self._first_has_picture

    def image_names(self, offset: int) -> str | None:
        names = self._names_by_row
        if not names:
            return None
        return names[0] if len(names) == 1 else names[self.row_at(offset)]

    def row_at(self, offset: int) -> int:
        return bisect_left(self._offsets, offset)

    def is_placeholder(self, sample: Sample, field: str) -> bool:
        if field not in self._columns:
            return False
        return self._columns[field][self.row_at(sample[ADDRESS][1])] == hash(repr(sample[field]))

    def members(self, sample: Sample, loaded: bytes | Sample) -> Sample:
        try:
            found = super().members(sample, loaded)
        except DataError as error:
            raise stale_sidecar(self.name, str(error).rstrip(".")) from None
        key = found["__key__"]
        if not self._is_as_indexed(found, sample[ADDRESS][1]):
            raise stale_sidecar(self.name, f"{key!r} has different bytes or a different key")
        return found

    def _is_as_indexed(self, found: Sample, offset: int) -> bool:
        key, row = found["__key__"], self.row_at(offset)
        parts = {name: own for name, own in found.items() if isinstance(own, PartialClip)}
        if not parts:
            return with_key(key, checksum(found)) == self._checksums[row]
        # Part of a clip has no checksum, so compare what the sidecar says of the sample.
        if self._keys and hash(key) != self._keys[row]:
            return False
        for name, clip in parts.items():
            shape = self.field_sizes.get(name, {}).get(offset) or self.clips.get(offset)
            if shape != UNPROBED_CLIP and shape != mp4.probe(clip):
                return False
        entries = json_entries(found) if self._columns else {}
        return all(own[row] == hash(repr(entries.get(n))) for n, own in self._columns.items())


class _RecordedSample(Description):
    """A sample without its bytes. Its `height` and `width` stand for its image."""

    def __init__(self, sample: Sample, loader: TarLoader) -> None:
        super().__init__(sample)
        self._loader = loader
        self._offset = sample[ADDRESS][1]
        self._differing = loader.differing_sizes.get(self._offset, {})

    def will_get_picture(self, fetched: Sequence[str]) -> bool:
        if any(fetched):
            return super().will_get_picture(fetched)
        return self._loader.has_picture(self.sample[ADDRESS])

    def shapes(self, field: str) -> list[Shape | None] | None:
        if self.sample.get(field) is not None:
            return super().shapes(field)
        names = self._loader.image_names(self._offset)
        if names is None and is_pattern(field):
            raise DataError(
                f"The sidecar of {self._loader.name} does not name each sample's images. Run "
                "`wds-pipeline index` again."
            )
        images = names.split("/") if names else []
        found = select(field, images)
        known = self.files()
        clips = self._loader.clips
        if found is None:
            # The sample's own size stands for any field, and would pass for a list of two.
            is_other = field in IMAGE_EXTENSIONS or is_array(field) or self._offset in clips
            if images and not (is_other or fields_named(field, {*images, *known})):
                raise DataError(f"Found no size for {label(self.sample)}: it has no {field}.")
            return None
        # An entry of a list that has no size is None.
        return [self.of_field(n, False) if n in known or n == field_of(n) else None for n in found]

    def of_image(self) -> Shape | None:
        if self._loader.knows_clips and self._offset not in self._loader.no_picture:
            return self.stated(with_frames=False)
        return None

    def stated(self, with_frames: bool) -> Shape | None:
        self._check_was_measured()
        return super().stated(with_frames)

    def _check_was_measured(self) -> None:
        if (self.sample.get("height"), self.sample.get("width")) == BROKEN.size:
            raise BrokenSample(self._loader.why_broken.get(self._offset) or _unmeasured("it"))

    def of_clip(self, with_frames: bool) -> Shape | None:
        return self._usable(self._loader.clips.get(self._offset)) if with_frames else None

    def _usable(self, clip: Shape | None) -> Shape | None:
        if clip == BROKEN_CLIP:
            raise BrokenSample(_unmeasured("its clip"))
        if clip == UNPROBED_CLIP:
            pyav()
            raise AmbiguousSize(
                f"The length of a clip in {self._loader.name} is not known. Run `wds-pipeline "
                "index` again, with --size if a sample has several clips."
            )
        return None if clip is None else self.in_window(clip)

    def of_field(self, field: str, with_frames: bool) -> Shape | None:
        if self.sample.get(field) is not None:
            return super().of_field(field, with_frames)
        loader, extension = self._loader, field_extension(field)
        shape = loader.field_sizes.get(field, {}).get(self._offset)
        if shape == BROKEN:
            raise BrokenSample(_unmeasured(f"its {field}"))
        if shape:
            return shape if is_array(field) else self._usable(shape)
        if is_array(field):
            if field in loader.field_sizes or (loader.knows_arrays and has_header(field)):
                return None
            raise AmbiguousSize(
                f"The size of {field} in {loader.name} is not known before it is fetched. Write "
                f"sidecars with `wds-pipeline index --size {field}`."
            )
        names_clip = extension in VIDEO_EXTENSIONS or field == "video"
        if names_clip or (extension == "gif" and with_frames):
            shape = self.of_clip(with_frames=True)
            if shape:
                return shape
        if self._differing:
            return self._differing.get(field)
        self._check_was_measured()
        size = size_in(self.sample)
        return Shape(*size) if size else None

    def files(self) -> set[str]:
        sized = {name for name, own in self._loader.field_sizes.items() if self._offset in own}
        return super().files() | sized | set(self._differing)

    def is_record_of_clip(self) -> bool:
        return False

    def unsized(self) -> DataError:
        return sizes_differ(self.sample, self._differing) if self._differing else super().unsized()


def _unmeasured(what: str) -> str:
    return f"{what} is broken or over a limit. `wds-pipeline inspect` says why"


def stale_sidecar(shard: str, why: str) -> DataError:
    return DataError(
        f"{shard} no longer matches its sidecar: {why}. Run `wds-pipeline index` again."
    )


def check_unchanged(file: File, stamp: Stamp) -> None:
    why = why_changed(file, stamp)
    if why:
        raise stale_sidecar(file.name, why)
