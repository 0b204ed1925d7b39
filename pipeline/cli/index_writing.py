"""Writes sidecars and index files, for `index` and `pack`."""

import os
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from pipeline.base.errors import DataError, NotFound
from pipeline.formats.indexes.index import Stamp, Totals, dump_index
from pipeline.formats.indexes.sidecar import (
    BROKEN,
    BROKEN_CLIP,
    UNPROBED_CLIP,
    Sidecar,
    stored_shape,
)
from pipeline.media.description import SIZE_RULES
from pipeline.media.shape import Shape
from pipeline.media.video.track import why_no_pyav
from pipeline.storage.access import delete_file, open_file, read_document, write_file
from pipeline.storage.location import Location
from pipeline.storage.options import Storage
from pipeline.storage.reads.content import Content
from pipeline.storage.stamps import checksum_of_ends
from pipeline.storage.urls import local_path

_SHARDS_PER_FILE = 1000
_SEVERAL_CLIPS = "A sample has several different clips. Choose one with --size"
INDEX_NAME = "index.json"


@dataclass
class Contents:
    """What one or more shards hold, for the index or for the command's messages."""

    totals: Totals = field(default_factory=Totals)
    broken: int = 0
    unprobed: int = 0  # clips whose length is not known
    unseekable: int = 0  # shards that the late split cannot use
    filled_fields: set[str] = field(default_factory=set)  # those of --fields that a sample has
    differing_images: set[str] = field(default_factory=set)  # fields that differ within a sample
    sized_fields: set[str] = field(default_factory=set)  # with a size of their own in the sidecar

    def add(self, other: "Contents") -> None:
        self.totals.add(other.totals)
        self.broken += other.broken
        self.unprobed += other.unprobed
        self.unseekable += other.unseekable
        self.filled_fields |= other.filled_fields
        self.differing_images |= other.differing_images
        self.sized_fields |= other.sized_fields


class Summary(NamedTuple):
    """The result of indexing one shard."""

    samples: int
    stamp: Stamp
    contents: Contents


def index_shard(
    shard: Location,
    sidecar_at: Location,
    fields: Sequence[str] = (),
    main: str | None = None,
    data: bytes | None = None,
) -> Summary:
    """Writes the shard's sidecar, unless it is up to date.

    `main` is the field from --size. A caller that has just written the shard passes its bytes as
    `data`, so that they are not read back.
    """
    with closing(open_file(shard)) as file:
        size, version, _ = file.info
        path = local_path(shard.url)
        if path:
            # A local file's version covers only its two ends, so add the modification time.
            version += f"-{os.stat(path).st_mtime_ns}"
        tag = f"{version} {SIZE_RULES} {main or ''}".rstrip()
        sidecar = _existing(sidecar_at)
        content = Content(file)
        # Without a version, there is no way to know that the shard is unchanged.
        if not (version and sidecar and _is_current(sidecar, size, tag, fields)):
            source = content if data is None else Content(open_file(replace(shard, content=data)))
            sidecar = Sidecar(size, tag, shard_ends=checksum_of_ends(file))
            sidecar.add(source.samples(), fields, main)
            write_file(sidecar_at, sidecar.dumps())
    return Summary(len(sidecar.keys), sidecar.stamp, _contents_of(sidecar, content.is_seekable))


def _is_current(sidecar: Sidecar, size: int, tag: str, fields: Sequence[str]) -> bool:
    return (
        (sidecar.shard_bytes, sidecar.shard_tag) == (size, tag)
        and list(sidecar.fields) == list(fields)
        and UNPROBED_CLIP not in _clips_in(sidecar).values()  # PyAV may have been installed since
        and sidecar.shard_ends is not None  # read_addresses may refuse a sidecar without them
    )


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


def _existing(location: Location) -> Sidecar | None:
    with suppress(NotFound, DataError):
        return Sidecar.loads(read_document(location)[0], location.name)
    return None


class IndexWriter:
    """Collects the summaries of shards, and writes the index for them into `folder`."""

    def __init__(self, folder: str, storage: Storage) -> None:
        self._folder = folder.rstrip("/")
        self._storage = storage
        self._entries: list[dict[str, Any]] = []
        self.found = Contents()

    def at(self, name: str) -> Location:
        return Location(f"{self._folder}/{name}", self._storage)

    def add(self, url: str, sidecar: str, summary: Summary) -> None:
        self._entries.append(
            {"url": url, "sidecar": sidecar, "samples": summary.samples, "stamp": summary.stamp}
        )
        self.found.add(summary.contents)

    def write(self) -> str:
        """Writes the index, and returns a message for the user.

        An old root is deleted before any part is replaced, and the new one is written last. So a
        root never lists a missing file, or one from another run.
        """
        key, entries = "shards", self._entries
        if len(entries) > _SHARDS_PER_FILE:
            with suppress(NotFound):
                read_document(self.at(INDEX_NAME))  # a first run needs no permission to delete
                delete_file(self.at(INDEX_NAME))
            key, entries = "parts", list(self._parts())
        write_file(self.at(INDEX_NAME), dump_index(key, entries, self.found.totals))
        samples = sum(entry["samples"] for entry in entries)
        broken = f", {self.found.broken} of them broken" if self.found.broken else ""
        name, shards = self.at(INDEX_NAME).name, len(self._entries)
        line = f"{name}: {shards:,} shards, {samples:,} samples{broken}"
        if self.found.unprobed:
            why = why_no_pyav() or _SEVERAL_CLIPS
            line += f"\nThe length of {self.found.unprobed:,} clip(s) is not known. {why}"
        return line

    def _parts(self) -> Iterable[dict[str, Any]]:
        for number, start in enumerate(range(0, len(self._entries), _SHARDS_PER_FILE)):
            name = f"index-{number:05}.json"
            shards = self._entries[start : start + _SHARDS_PER_FILE]
            write_file(self.at(name), dump_index("shards", shards, None))
            yield {"url": name, "samples": sum(shard["samples"] for shard in shards)}
