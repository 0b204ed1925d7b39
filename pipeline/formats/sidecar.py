"""A sidecar: the offsets, sizes and chosen fields of one shard's samples."""

import json
from array import array
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from operator import lt
from typing import Any, NamedTuple
from zlib import crc32

from pipeline.core.errors import BrokenSample, DataError
from pipeline.core.sample import ADDRESS, Sample, Size, field_names
from pipeline.formats.image_header import image_fields
from pipeline.formats.sizes import (
    AmbiguousSize,
    full_size,
    has_picture,
    json_fields,
    json_in,
    sizes_of_images,
    stated_size,
)
from pipeline.formats.text import check_version, parse_json, whole_text
from pipeline.formats.video.clip import Clip
from pipeline.formats.video.fields import clip_fields
from pipeline.formats.video.track import NeedsPyAV

SUFFIX = ".index.json"
_MARKER, _VERSION = "wds_pipeline_sidecar", 1
_NOT_IN_RELEASE_0_1: dict[str, Any] = {"differing_sizes": [], "clips": [], "no_picture": None}
BROKEN_CLIP = Clip(0, None, 0, 0)
UNPROBED_CLIP = Clip(-1, None, 0, 0)  # PyAV was missing, or the sample has several that differ


@dataclass
class Sidecar:
    """Parallel columns. A size is null where none is known, and 0 where the image is broken."""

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
    # The numbers of the samples with nothing to crop, such as latents. Release 0.1 did not say.
    no_picture: list[int] | None = None

    def add(self, samples: Iterable[Sample], fields: Sequence[str], main: str | None) -> None:
        """`main` is the image whose size counts where a sample's images differ."""
        self.fields, self.no_picture = {name: [] for name in fields}, []
        for sample in samples:
            _, offset, length, _ = sample[ADDRESS]
            size, differing, metadata, clip = describe(sample, main, with_json=bool(fields))
            self.clips += [[len(self.keys), *clip]] if clip else []
            self.no_picture += [] if has_picture(sample) else [len(self.keys)]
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
        # These raise for all but whole numbers in their range, and are quick about it.
        array("Q", self.offsets), array("Q", self.lengths), array("I", self.checksums)
        columns: list[Any] = [self.keys, self.offsets, self.lengths, self.checksums]
        columns += [self.heights, self.widths, *self.fields.values()]
        return (
            all(type(column) is list and len(column) == len(self.keys) for column in columns)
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
        )

    def dumps(self) -> bytes:
        return json.dumps({_MARKER: _VERSION, **asdict(self)}, separators=(",", ":")).encode()

    @staticmethod
    def loads(data: bytes, url: str) -> "Sidecar":
        document = parse_json(whole_text(data, url), url)
        check_version(document, _MARKER, _VERSION, url)
        try:
            document = _NOT_IN_RELEASE_0_1 | document
            sidecar = Sidecar(**{name: document[name] for name in Sidecar.__annotations__})
            if sidecar._is_sound():
                return sidecar
        except (KeyError, TypeError, AttributeError, OverflowError, IndexError):
            pass
        raise DataError(f"{url} is damaged. Run `wds-pipeline index` again.")


def _is_clip(clip: Clip) -> bool:
    return clip.is_sound or clip in (BROKEN_CLIP, UNPROBED_CLIP)


class Description(NamedTuple):
    size: tuple[int | None, int | None]  # as in a sidecar's columns
    differing_sizes: dict[str, Size]  # by field, if its images differ in size
    metadata: dict[str, Any]
    clip: Clip | None


def describe(sample: Sample, main: str | None, with_json: bool) -> Description:
    differing: dict[str, Size] = {}
    clip = _clip_in(sample, main)
    try:
        sizes = sizes_of_images(sample)
        if len(set(sizes.values())) > 1:
            plain = _main_among(sizes, main)
            size, differing = sizes[plain[0]] if len(plain) == 1 else None, sizes
        elif sizes:
            size = next(iter(sizes.values()))
        else:
            size = stated_size(sample) or (clip.size if clip and clip != UNPROBED_CLIP else None)
        metadata = _metadata(sample) if with_json else {}
        return Description(size or (None, None), differing, metadata, clip)
    except BrokenSample:
        return Description((0, 0), differing, {}, clip)


def _main_among(fields: Collection[str], main: str | None) -> list[str]:
    """Of `jpg` and `mask.png`, the one without a name of its own is the picture."""
    return [main] if main is not None and main in fields else [f for f in fields if "." not in f]


def _clip_in(sample: Sample, main: str | None) -> Clip | None:
    fields = clip_fields(sample)
    if not fields and image_fields(sample):
        return None
    if len(fields) > 1 and (plain := _main_among(fields, main)):
        sample = {name: sample[name] for name in plain}
    try:
        size = full_size(sample)
    except BrokenSample:
        return BROKEN_CLIP if fields else None
    except (NeedsPyAV, AmbiguousSize):
        return UNPROBED_CLIP
    return size if isinstance(size, Clip) else None


def _metadata(sample: Sample) -> dict[str, Any]:
    """The entries of all the sample's JSON members. The first that has a name wins."""
    entries: dict[str, Any] = {}
    for name in json_fields(sample):
        try:
            document = json_in(sample, name)
        except BrokenSample:
            if name == "json":
                raise
            continue  # it may have nothing to do with what is asked for
        entries = document | entries if isinstance(document, dict) else entries
    return entries


def checksum(sample: Sample) -> int:
    """CRC-32 of the key and the members, in the shard's order."""
    value = crc32(sample["__key__"].encode("utf-8", "surrogateescape"))
    for name in field_names(sample):
        value = crc32(sample[name], value)
    return value
