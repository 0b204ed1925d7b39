"""The sidecar format: the offsets, sizes and chosen fields of one shard's samples."""

import json
import re
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import lt
from typing import Any
from zlib import crc32

from pipeline.base.errors import DataError
from pipeline.base.sample import ADDRESS, Sample
from pipeline.base.text import check_version, parse_json, whole_text
from pipeline.formats.indexes.index import Stamp
from pipeline.formats.indexes.sidecar_rows import BROKEN, BROKEN_CLIP, UNPROBED_CLIP, row_of
from pipeline.formats.tar.list_members import files_in
from pipeline.media.shape import Shape

SUFFIX = ".index.json"
_MARKER, _VERSION = "wds_pipeline_sidecar", 1
_LOCAL_VERSION = re.compile(r"([0-9a-f]{8})-\d{16,}")  # the checksum of its ends, and its time


@dataclass
class Sidecar:
    """Parallel columns with one entry for each sample, as docs/formats.md describes.

    A height or a width is None if it is unknown, and 0 if the image is broken.
    """

    shard_bytes: int
    shard_tag: str
    keys: list[str] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    checksums: list[int] = field(default_factory=list)
    heights: list[int | None] = field(default_factory=list)
    widths: list[int | None] = field(default_factory=list)
    fields: dict[str, list[Any]] = field(default_factory=dict)
    # [sample number, field, height, width] for each image of a sample whose images differ in size
    differing_sizes: list[list[Any]] = field(default_factory=list)
    clips: list[list[Any]] = field(default_factory=list)  # [sample number, *shape] for each clip
    # The numbers of the samples with nothing to crop, such as latents. None in release 0.1's files.
    no_picture: list[int] | None = None
    field_sizes: list[list[Any]] | None = None  # [sample number, field, *shape]
    shard_ends: str | None = None  # as in `Stamp`. None in the files of releases 0.1 and 0.2.
    image_names: list[str] | None = None  # one entry stands for all, if they are equal

    @property
    def stamp(self) -> Stamp:
        version = self.shard_tag.partition(" ")[0]
        local = _LOCAL_VERSION.fullmatch(version)
        if local:
            return Stamp(self.shard_bytes, local[1], local[1])
        return Stamp(self.shard_bytes, version, self.shard_ends or "")

    def add(self, samples: Iterable[Sample], fields: Sequence[str], main: str | None) -> None:
        """Fills the columns from a shard's samples, and copies `fields` from their JSON.

        `main` is `--size`. It names the array that gives a sample its size, or the image that does
        so if the sample's images differ in size.
        """
        self.fields = {name: [] for name in fields}
        self.no_picture, self.field_sizes, self.image_names = [], [], []
        for number, sample in enumerate(samples):
            _, offset, length, _ = sample[ADDRESS]
            row = row_of(sample, main, with_json=bool(fields))
            self.keys.append(sample["__key__"])
            self.offsets.append(offset)
            self.lengths.append(length)
            self.checksums.append(checksum(sample))
            height, width = row.size
            self.heights.append(height)
            self.widths.append(width)
            for name, column in self.fields.items():
                column.append(row.metadata.get(name))
            for name, shape in row.differing_sizes.items():
                self.differing_sizes.append([number, name, *shape.stored()])
            for name, shape in row.field_sizes.items():
                self.field_sizes.append([number, name, *shape.stored()])
            if row.clip:
                self.clips.append([number, *row.clip.stored()])
            if not row.has_picture:
                self.no_picture.append(number)
            self.image_names.append(row.image_names)
        if len(set(self.image_names)) == 1:
            del self.image_names[1:]

    def _is_sound(self) -> bool:
        # array() is a fast check: it raises unless every value is an integer in range.
        array("Q", self.offsets)
        array("Q", self.lengths)
        array("I", self.checksums)
        columns: list[Any] = [self.keys, self.offsets, self.lengths, self.checksums]
        columns += [self.heights, self.widths, *self.fields.values()]
        notes = self.differing_sizes + self.clips + (self.field_sizes or [])
        rows = [note[0] for note in notes] + (self.no_picture or [])
        return (
            all(type(column) is list and len(column) == len(self.keys) for column in columns)
            and type(self.shard_tag) is str
            and all(map(lt, self.offsets, self.offsets[1:]))
            and set(map(type, self.keys + (self.image_names or []))) <= {str}
            and (self.image_names is None or len(self.image_names) in (1, len(self.keys)))
            and {*map(type, self.heights), *map(type, self.widths)} <= {int, type(None)}
            and all(type(row) is int and 0 <= row < len(self.keys) for row in rows)
            and all(stored_shape(clip).is_clip for _, *clip in self.clips)
            and all(
                type(name) is str and Shape.from_stored([height, width])
                for _, name, height, width in self.differing_sizes
            )
            and all(type(name) is str and stored_shape(s) for _, name, *s in self.field_sizes or ())
        )

    def dumps(self) -> bytes:
        return json.dumps({_MARKER: _VERSION, **vars(self)}, separators=(",", ":")).encode()

    @staticmethod
    def loads(data: bytes, url: str) -> "Sidecar":
        document = parse_json(whole_text(data, url), url)
        check_version(document, _MARKER, _VERSION, url)
        try:
            known = document.keys() & Sidecar.__annotations__
            sidecar = Sidecar(**{name: document[name] for name in known})
            if "keys" in known and sidecar._is_sound():
                return sidecar
        except (KeyError, TypeError, AttributeError, OverflowError, IndexError, ValueError):
            pass
        raise DataError(f"{url} is damaged. Run `wds-pipeline index` again.")


def is_sidecar(data: bytes) -> bool:
    return _MARKER.encode() in data[:100]


def stored_shape(numbers: Sequence[Any]) -> Shape:
    for mark in (BROKEN, BROKEN_CLIP, UNPROBED_CLIP):
        if tuple(numbers) == mark.stored():
            return mark
    return Shape.from_stored(numbers)


def checksum(sample: Sample) -> int:
    """Returns the CRC-32 of the key and then the members, in the shard's order."""
    value = with_key(sample["__key__"], 0)
    for data in files_in(sample):
        value = crc32(data, value)
    return value


def with_key(key: str, value: int) -> int:
    """Continues the CRC-32 `value` over `key`."""
    try:
        return crc32(key.encode("utf-8", "surrogateescape"), value)
    except UnicodeEncodeError:  # a key from JSON can hold surrogates that no tar name decodes to
        return crc32(key.encode("utf-8", "surrogatepass"), value)
