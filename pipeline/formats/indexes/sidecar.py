"""The sidecar format: the offsets, sizes and chosen fields of one shard's samples."""

import json
import re
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from operator import lt
from typing import Any
from zlib import crc32

from pipeline.base.errors import DataError
from pipeline.base.sample import ADDRESS, Sample, Size, field_names
from pipeline.base.text import check_version, parse_json, whole_text
from pipeline.formats.indexes.index import Stamp
from pipeline.media.description import BROKEN, BROKEN_CLIP, UNPROBED_CLIP, describe
from pipeline.media.shape import Clip
from pipeline.media.sizes import size_from_row

SUFFIX = ".index.json"
_MARKER, _VERSION = "wds_pipeline_sidecar", 1
_LOCAL_VERSION = re.compile(r"([0-9a-f]{8})-\d{16,}")  # the checksum of its ends, and its time
_OPTIONAL: dict[str, Any] = {
    "differing_sizes": [],
    "clips": [],
    "no_picture": None,
    "field_sizes": None,
    "shard_ends": None,
}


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
    clips: list[list[Any]] = field(default_factory=list)  # [sample number, *Clip] for each clip
    # The numbers of the samples with nothing to crop, such as latents. None in release 0.1's files.
    no_picture: list[int] | None = None
    field_sizes: list[list[Any]] | None = None  # [sample number, field, *size], as in `describe`
    shard_ends: str | None = None  # as in `Stamp`. None in the files of releases 0.1 and 0.2.

    @property
    def stamp(self) -> Stamp:
        version = self.shard_tag.partition(" ")[0]
        if local := _LOCAL_VERSION.fullmatch(version):
            return Stamp(self.shard_bytes, local[1], local[1])
        return Stamp(self.shard_bytes, version, self.shard_ends or "")

    def add(self, samples: Iterable[Sample], fields: Sequence[str], main: str | None) -> None:
        """Fills the columns from a shard's samples, and copies `fields` from their JSON.

        `main` is `--size`. It names the array that gives a sample its size, or the image that does
        so if the sample's images differ in size.
        """
        self.fields, self.no_picture, self.field_sizes = {name: [] for name in fields}, [], []
        for sample in samples:
            _, offset, length, _ = sample[ADDRESS]
            found = describe(sample, main, with_json=bool(fields))
            size, differing, metadata, clip, by_field, is_croppable = found
            self.clips += [[len(self.keys), *clip]] if clip else []
            self.no_picture += [] if is_croppable else [len(self.keys)]
            self.field_sizes += [[len(self.keys), name, *own] for name, own in by_field.items()]
            self.differing_sizes += [
                [len(self.keys), name, *own] for name, own in differing.items()
            ]
            self.keys.append(sample["__key__"])
            self.offsets.append(offset)
            self.lengths.append(length)
            self.checksums.append(checksum(sample))
            self.heights.append(size[0])
            self.widths.append(size[1])
            for name, column in self.fields.items():
                column.append(metadata.get(name))

    def _is_sound(self) -> bool:
        # array() is a fast check: it raises unless every value is an integer in range.
        array("Q", self.offsets), array("Q", self.lengths), array("I", self.checksums)
        columns: list[Any] = [self.keys, self.offsets, self.lengths, self.checksums]
        columns += [self.heights, self.widths, *self.fields.values()]
        return (
            all(type(column) is list and len(column) == len(self.keys) for column in columns)
            and type(self.shard_tag) is str
            and all(map(lt, self.offsets, self.offsets[1:]))
            and set(map(type, self.keys)) <= {str}
            and {*map(type, self.heights), *map(type, self.widths)} <= {int, type(None)}
            and type(self.differing_sizes) is list
            and all(
                [*map(type, row)] == [int, str, int, int] and min(row[2:]) > 0
                for row in self.differing_sizes
            )
            and all(type(row[0]) is int and _is_clip(Clip(*row[1:])) for row in self.clips)
            and set(map(type, self.no_picture or ())) <= {int}
            and all(
                (type(row), type(name)) == (int, str) and field_size(size)
                for row, name, *size in self.field_sizes or ()
            )
        )

    def dumps(self) -> bytes:
        return json.dumps({_MARKER: _VERSION, **asdict(self)}, separators=(",", ":")).encode()

    @staticmethod
    def loads(data: bytes, url: str) -> "Sidecar":
        document = parse_json(whole_text(data, url), url)
        check_version(document, _MARKER, _VERSION, url)
        try:
            document = _OPTIONAL | document
            sidecar = Sidecar(**{name: document[name] for name in Sidecar.__annotations__})
            if sidecar._is_sound():
                return sidecar
        except (KeyError, TypeError, AttributeError, OverflowError, IndexError, ValueError):
            pass
        raise DataError(f"{url} is damaged. Run `wds-pipeline index` again.")


def field_size(row: Sequence[Any]) -> Size | Clip:
    return BROKEN if tuple(row) == BROKEN else size_from_row(row)


def _is_clip(clip: Clip) -> bool:
    return clip.is_sound or clip in (BROKEN_CLIP, UNPROBED_CLIP)


def checksum(sample: Sample) -> int:
    """Returns the CRC-32 of the key and then the members, in the shard's order."""
    value = with_key(sample["__key__"], 0)
    for name in field_names(sample):
        value = crc32(sample[name], value)
    return value


def with_key(key: str, value: int) -> int:
    """Continues the CRC-32 `value` over `key`."""
    try:
        return crc32(key.encode("utf-8", "surrogateescape"), value)
    except UnicodeEncodeError:  # a key from JSON can hold surrogates that no tar name decodes to
        return crc32(key.encode("utf-8", "surrogatepass"), value)
