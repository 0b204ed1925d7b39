"""A sidecar: the offsets, sizes and chosen fields of one shard's samples."""

import json
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple
from zlib import crc32

from pipeline.core.errors import BrokenSample, DataError
from pipeline.core.sample import ADDRESS, Sample, Size, field_names
from pipeline.formats.sizes import json_fields, json_in, sizes_of_images, stated_size
from pipeline.formats.text import check_version, parse_json, whole_text

SUFFIX = ".index.json"
_MARKER, _VERSION = "wds_pipeline_sidecar", 1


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

    def add(self, samples: Iterable[Sample], fields: Sequence[str], main: str | None) -> None:
        """`main` is the image whose size counts where a sample's images differ."""
        self.fields = {name: [] for name in fields}
        for sample in samples:
            _, offset, length, _ = sample[ADDRESS]
            size, differing, metadata = describe(sample, main, with_json=bool(fields))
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
            and set(map(type, self.keys)) <= {str}
            and {*map(type, self.heights), *map(type, self.widths)} <= {int, type(None)}
            and type(self.differing_sizes) is list
            and all(
                [*map(type, row)] == [int, str, int, int] and min(row[2:]) > 0
                for row in self.differing_sizes
            )
        )

    def dumps(self) -> bytes:
        return json.dumps({_MARKER: _VERSION, **asdict(self)}, separators=(",", ":")).encode()

    @staticmethod
    def loads(data: bytes, url: str) -> "Sidecar":
        document = parse_json(whole_text(data, url), url)
        check_version(document, _MARKER, _VERSION, url)
        try:
            document.setdefault("differing_sizes", [])  # which release 0.1 did not write
            sidecar = Sidecar(**{name: document[name] for name in Sidecar.__annotations__})
            if sidecar._is_sound():
                return sidecar
        except (KeyError, TypeError, AttributeError, OverflowError):
            pass
        raise DataError(f"{url} is damaged. Run `wds-pipeline index` again.")


class Description(NamedTuple):
    size: tuple[int | None, int | None]  # as in a sidecar's columns
    differing_sizes: dict[str, Size]  # by field, if its images differ in size
    metadata: dict[str, Any]


def describe(sample: Sample, main: str | None, with_json: bool) -> Description:
    differing: dict[str, Size] = {}
    try:
        sizes = sizes_of_images(sample)
        if len(set(sizes.values())) <= 1:
            size = next(iter(sizes.values()), None) or stated_size(sample)
        else:
            # Of `jpg` and `mask.png`, the one without a name of its own is the picture.
            plain = [main] if main in sizes else [name for name in sizes if "." not in name]
            size, differing = sizes[plain[0]] if len(plain) == 1 else None, sizes
        return Description(size or (None, None), differing, _metadata(sample) if with_json else {})
    except BrokenSample:
        return Description((0, 0), differing, {})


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
