"""Writes a folder's index, once every rank has done its share of the shards."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from pipeline.base.errors import ArgumentError, DataError, NotFound, Replaced
from pipeline.base.threads import concurrently
from pipeline.chain.position import Share
from pipeline.formats.indexes.index import dump_index, is_our_index
from pipeline.media.video.track import why_no_pyav
from pipeline.stages.recorded_lengths import plain_url, recorded_in
from pipeline.stages.sources.tree import Listing
from pipeline.storage.access import (
    delete_file,
    document_at,
    exists,
    write_file,
)
from pipeline.storage.folders import with_slash
from pipeline.storage.location import Location
from pipeline.storage.options import Storage
from pipeline.storage.unfinished import INDEX
from pipeline.writing.indexing import Contents, Summary

_SHARDS_PER_FILE = 1000  # a walk reads one file at a time, so a huge index is cut into parts
_LOOKED_AT_TOGETHER = 256  # a rank that is not the last stops at the first such group with a gap
_SEVERAL_CLIPS = "A sample has several different clips. Choose one with --size"


class Listed(NamedTuple):
    """How the index names a shard and its sidecar. A table has no sidecar."""

    url: str
    sidecar: str | None


class IndexWriter:
    """No rank waits for another. Each looks at the others' shards after it has done its own, so the
    last one finds them all done. If several do, they write the same bytes.
    """

    def __init__(
        self, folder: str, storage: Storage, shards: Sequence[Listed], share: Share
    ) -> None:
        self._folder = with_slash(folder)
        self._storage = storage
        self._shards = shards
        self._share = share
        self._entries: dict[int, dict[str, Any]] = {}  # by the shard's number
        self._has_news = False
        self.found = Contents()
        self.root = self.at(INDEX)

    def at(self, name: str) -> Location:
        return Location(self._folder + name, self._storage)

    def check_may_replace(self, shards: Sequence[Location], cure: str) -> None:
        """Raises unless the new index keeps every shard of the old one that still exists."""
        old_index = document_at(self.root)
        if old_index is None:
            return
        if not is_our_index(old_index):
            raise ArgumentError(
                f"{self.root.name} exists, and was not written by wds-pipeline. {cure}."
            )
        kept = set(map(plain_url, shards))
        # Another rank may be replacing it. And a damaged index is of no use to any run.
        with suppress(NotFound, Replaced, DataError):
            for old in recorded_in(Listing.read(self.root)):
                if plain_url(old.shard) not in kept and exists(replace(old.shard, fallbacks=())):
                    raise ArgumentError(
                        f"{self.root.name} is the index of other shards, such as "
                        f"{old.shard.name}. {cure}, or delete the old index."
                    )

    def add(self, number: int, summary: Summary) -> None:
        counted = {"samples": summary.samples, "stamp": summary.stamp}
        self._entries[number] = self._shards[number]._asdict() | counted
        self._has_news |= summary.is_new
        self.found.add(summary.contents)

    def may_be_last(self) -> bool:
        """On a rerun of a finished job, it is enough that one rank looks at everything."""
        return self._has_news or self._share.rank == 0 or not exists(self.root)

    def add_the_rest(self, summary_of: Callable[[int], Summary | None]) -> bool:
        """Adds the other ranks' shards. Returns False as soon as one of them is not done."""
        # Every rank works from the front of the list, so start at the back.
        rest = [at for at in reversed(range(len(self._shards))) if at not in self._entries]
        for start in range(0, len(rest), _LOOKED_AT_TOGETHER):
            numbers = rest[start : start + _LOOKED_AT_TOGETHER]
            for number, summary in zip(numbers, concurrently(summary_of, numbers), strict=True):
                if summary is None:
                    return False
                self.add(number, summary)
        return True

    def write(self) -> None:
        """Writes the files that differ.

        An old root is deleted before any part is replaced, and the new one is written last. So a
        root never lists a missing file, or one from another run.
        """
        key, entries = "shards", [self._entries[at] for at in range(len(self._shards))]
        if len(entries) > _SHARDS_PER_FILE:
            key, entries = "parts", self._write_parts(entries)
        root = dump_index(key, entries, self.found.totals, self.found.dropped)
        if document_at(self.root) != root:
            write_file(self.root, root)

    def _write_parts(self, entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
        parts = []
        for number, start in enumerate(range(0, len(entries), _SHARDS_PER_FILE)):
            name = f"index-{number:05}.json"
            shards = entries[start : start + _SHARDS_PER_FILE]
            part = dump_index("shards", shards)
            old_part = document_at(self.at(name))
            if old_part is not None and not is_our_index(old_part):
                raise ArgumentError(f"{self.at(name).name} is in the way of the index. Move it.")
            if old_part != part:
                self.withdraw()
                write_file(self.at(name), part)
            parts.append({"url": name, "samples": sum(shard["samples"] for shard in shards)})
        return parts

    def withdraw(self) -> None:
        if exists(self.root):  # a first run of `index` needs no permission to delete
            delete_file(self.root)

    def report(self) -> str:
        """Returns what a command tells the user at its end."""
        if len(self._entries) < len(self._shards):
            rank, world_size = self._share
            return (
                f"Rank {rank} of {world_size} has done its share of {self.root.name}. To do all of "
                "it in one process, set RANK=0 and WORLD_SIZE=1, and unset SLURM_ARRAY_TASK_ID."
            )
        samples = sum(entry["samples"] for entry in self._entries.values())
        broken = f", {self.found.broken} of them broken" if self.found.broken else ""
        line = f"{self.root.name}: {len(self._shards):,} shards, {samples:,} samples{broken}"
        if self.found.unprobed:
            why = why_no_pyav() or _SEVERAL_CLIPS
            line += f"\nThe length of {self.found.unprobed:,} clip(s) is not known. {why}"
        return line
