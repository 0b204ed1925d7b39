"""Makes the sidecar of one shard, and sums up what the index needs from it."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pipeline.base.errors import DataError
from pipeline.base.limits import MEMBER_BYTES, SAMPLE_BYTES
from pipeline.base.sample import NO_PASS, Sample
from pipeline.formats.indexes.index import Stamp, Totals
from pipeline.formats.indexes.sidecar import Sidecar, stored_shape
from pipeline.formats.indexes.sidecar_rows import BROKEN, BROKEN_CLIP, UNPROBED_CLIP
from pipeline.formats.tar.samples import member_reader, scan
from pipeline.media.description import SIZE_RULES
from pipeline.media.kinds import START_BYTES
from pipeline.media.shape import Shape
from pipeline.media.video.containers import container_of
from pipeline.media.video.mp4 import without_frames
from pipeline.storage.access import document_at, open_file, write_file
from pipeline.storage.file import File
from pipeline.storage.location import Location
from pipeline.storage.reads.content import Content
from pipeline.storage.stamps import checksum_of_ends
from pipeline.storage.urls import local_path


@dataclass
class Contents:
    """What one or more shards hold, for the index or for the command's messages."""

    totals: Totals = field(default_factory=Totals)
    dropped: Counter[str] = field(default_factory=Counter)  # on the way to these shards, by reason
    broken: int = 0
    unprobed: int = 0  # clips whose length is not known
    unseekable: int = 0  # shards that the late split cannot use
    filled_fields: set[str] = field(default_factory=set)  # those of --fields that a sample has
    differing_images: set[str] = field(default_factory=set)  # fields that differ within a sample
    sized_fields: set[str] = field(default_factory=set)  # with a size of their own in the sidecar

    def add(self, other: "Contents") -> None:
        self.totals.add(other.totals)
        self.dropped.update(other.dropped)
        self.broken += other.broken
        self.unprobed += other.unprobed
        self.unseekable += other.unseekable
        self.filled_fields |= other.filled_fields
        self.differing_images |= other.differing_images
        self.sized_fields |= other.sized_fields


class IndexOptions(NamedTuple):
    """The values of --fields and --size."""

    fields: Sequence[str] = ()
    main: str | None = None

    @staticmethod
    def of(sidecar: Sidecar) -> "IndexOptions":
        return IndexOptions(list(sidecar.fields), _main_in(sidecar.shard_tag))


class Summary(NamedTuple):
    """The result of indexing one shard."""

    samples: int
    stamp: Stamp
    contents: Contents
    is_new: bool = False  # the sidecar has just been written


def index_shard(
    shard: Location,
    sidecar_at: Location,
    fields: Sequence[str] = (),
    main: str | None = None,
    measured: Sidecar | None = None,
) -> Summary:
    """Writes the shard's sidecar, unless it is up to date.

    `main` is the field from --size. A caller that has just written the shard passes what it has
    `measured` on the way, so that the shard is not read back.
    """
    with closing(open_file(shard)) as file:
        content = Content(file)
        sidecar = None if measured else _current_sidecar(file, sidecar_at, fields, main)
        # Without a version, there is no way to know that the shard is unchanged. And PyAV may have
        # been installed since.
        if sidecar and file.info.tag and UNPROBED_CLIP not in _clips_in(sidecar).values():
            return summary_of(sidecar, content.is_seekable)
        tag = _tag_of(file, main)
        ends = checksum_of_ends(file)
        if measured is None:
            measured = Sidecar(0, "")
            measured.add(_samples_in(content), fields, main)
        sidecar = replace(measured, shard_bytes=file.info.size, shard_tag=tag, shard_ends=ends)
        write_file(sidecar_at, sidecar.dumps())
    return summary_of(sidecar, content.is_seekable)._replace(is_new=True)


def _samples_in(content: Content) -> Iterator[Sample]:
    """A long mp4 may be over the limits, for use in windows. Only its checksum needs its frames."""
    if not content.is_seekable:
        return content.samples()
    window = content.window(0)
    longest = min(MEMBER_BYTES.value, SAMPLE_BYTES.value // 8)

    def skim(field: str, offset: int, size: int) -> bytes | None:
        if size <= longest or offset + size > content.file.info.size:
            return None
        read = member_reader(window, offset, size)
        index = without_frames(read, size) if container_of(read(0, START_BYTES)) == "mov" else None
        return None if index is None else content.hollow(index, offset, size)

    return scan(window, content.file.name, NO_PASS, content.hard_links(), skim=skim)


def summary_if_indexed(
    shard: Location, sidecar_at: Location, fields: Sequence[str], main: str | None
) -> Summary | None:
    """Looks at the work of another rank, which may not have come to this shard yet."""
    with closing(open_file(shard)) as file:
        sidecar = _current_sidecar(file, sidecar_at, fields, main)
        return summary_of(sidecar, Content(file).is_seekable) if sidecar else None


def _tag_of(file: File, main: str | None) -> str:
    version = file.info.tag
    path = local_path(file.location.url)
    if path:
        # A local file's version covers only its two ends, so add the modification time.
        version += f"-{os.stat(path).st_mtime_ns}"
    return f"{version} {SIZE_RULES} {main or ''}".rstrip()


def _main_in(tag: str) -> str | None:
    """Returns the field that `_tag_of` was given. The version may be a date, with spaces in it."""
    rules = {str(number) for number in range(1, SIZE_RULES + 1)}
    words = tag.split(" ")
    for at in range(1, len(words)):
        if words[at] in rules:
            return " ".join(words[at + 1 :]) or None
    return None


def _current_sidecar(
    file: File, sidecar_at: Location, fields: Sequence[str], main: str | None
) -> Sidecar | None:
    sidecar = read_sidecar(sidecar_at)
    if sidecar is None or list(sidecar.fields) != list(fields):
        return None
    if sidecar.shard_ends is None or sidecar.image_names is None:
        return None  # it is from an earlier release, and may be refused for lacking these
    is_same = (sidecar.shard_bytes, sidecar.shard_tag) == (file.info.size, _tag_of(file, main))
    return sidecar if is_same else None


def summary_of(sidecar: Sidecar, is_seekable: bool = True) -> Summary:
    return Summary(len(sidecar.keys), sidecar.stamp, _contents_of(sidecar, is_seekable))


def _contents_of(sidecar: Sidecar, is_seekable: bool) -> Contents:
    found = Contents(unseekable=0 if is_seekable else 1)
    clips = _clips_in(sidecar)
    no_picture = set(sidecar.no_picture or ())
    for row, (height, width) in enumerate(zip(sidecar.heights, sidecar.widths, strict=True)):
        still = None if height is None or width is None else Shape(height, width)
        if still and all(still.size):
            found.totals.sizes[still.stored()] += 1
            if row in no_picture:
                found.totals.can_crop = False
        shape = clips.get(row, still)
        if shape in (BROKEN, BROKEN_CLIP):
            found.broken += 1
        elif shape == UNPROBED_CLIP:
            found.unprobed += 1
        elif shape and all(shape.size):
            found.totals.full_sizes[shape.stored()] += 1
    for name, column in sidecar.fields.items():
        if any(value is not None for value in column):
            found.filled_fields.add(name)
    found.differing_images = {name for _, name, _, _ in sidecar.differing_sizes}
    found.sized_fields = {name for _, name, *_ in sidecar.field_sizes or ()}
    return found


def _clips_in(sidecar: Sidecar) -> dict[int, Shape]:
    return {row: stored_shape(clip) for row, *clip in sidecar.clips}


def read_sidecar(location: Location) -> Sidecar | None:
    with suppress(DataError):
        data = document_at(location)
        if data is not None:
            return Sidecar.loads(data, location.name)
    return None
