"""A sidecar: the offsets, sizes and chosen fields of one shard's samples."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any
from zlib import crc32

from pipeline.core.errors import BrokenSample, DataError
from pipeline.core.sample import ADDRESS, Sample, field_names
from pipeline.formats.sizes import json_of, size_of_image, stated_size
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

    def add(self, samples: Iterable[Sample], fields: Sequence[str]) -> None:
        self.fields = {name: [] for name in fields}
        for sample in samples:
            _, offset, length, _ = sample[ADDRESS]
            size: tuple[int | None, int | None]
            try:
                size = size_of_image(sample) or stated_size(sample) or (None, None)
                metadata = json_of(sample) if fields else None
            except BrokenSample:
                size, metadata = (0, 0), None
            except DataError:  # several images of different sizes
                size, metadata = (None, None), json_of(sample)
            self.keys.append(sample["__key__"])
            self.offsets.append(offset)
            self.lengths.append(length)
            self.checksums.append(checksum(sample))
            self.heights.append(size[0])
            self.widths.append(size[1])
            for name, column in self.fields.items():
                column.append(metadata.get(name) if isinstance(metadata, dict) else None)

    def _is_sound(self) -> bool:
        numbers = (self.offsets, self.lengths, self.checksums)
        typed: list[tuple[list[Any], set[type]]] = [(self.keys, {str})]
        typed += [(column, {int}) for column in numbers]
        typed += [(column, {int, type(None)}) for column in (self.heights, self.widths)]
        columns = [*(column for column, _ in typed), *self.fields.values()]
        return (
            all(type(column) is list and len(column) == len(self.keys) for column in columns)
            and all(set(map(type, column)) <= kinds for column, kinds in typed)
            and all(min(column, default=0) >= 0 for column in numbers)
            and max(self.checksums, default=0) < 1 << 32
        )

    def dumps(self) -> bytes:
        return json.dumps({_MARKER: _VERSION, **asdict(self)}, separators=(",", ":")).encode()

    @staticmethod
    def loads(data: bytes, url: str) -> "Sidecar":
        document = parse_json(whole_text(data, url), url)
        check_version(document, _MARKER, _VERSION, url)
        try:
            sidecar = Sidecar(**{name: document[name] for name in Sidecar.__annotations__})
            if sidecar._is_sound():
                return sidecar
        except (KeyError, TypeError, AttributeError):
            pass
        raise DataError(f"{url} is damaged. Run `wds-pipeline index` again.")


def checksum(sample: Sample) -> int:
    """CRC-32 of the key and the members, in the shard's order."""
    value = crc32(sample["__key__"].encode("utf-8", "surrogateescape"))
    for name in field_names(sample):
        value = crc32(sample[name], value)
    return value
