"""Reports files and metadata rows that belong to no image, and images without a caption."""

import posixpath
import re
from collections.abc import Iterator, Sequence

from pipeline.base.errors import DataError
from pipeline.formats.indexes.index import looks_like_tar
from pipeline.media.file_types import UNDECODABLE_IMAGES, cannot_decode, extension_of
from pipeline.media.kinds import MEDIA_EXTENSIONS
from pipeline.stages.sources.folder.grouping import CAPTION_EXTENSIONS, stem_of
from pipeline.stages.sources.folder.metadata import Metadata
from pipeline.storage.location import Location

_TABLES = ("csv", "tsv", "json", "jsonl", "ndjson", "parquet", "xls", "xlsx", "ods")
_MAY_HOLD_CAPTIONS = (*CAPTION_EXTENSIONS, *_TABLES)
_COMPRESSED = re.compile(r"\.(gz|bz2|xz|zst)$")
_HOLD_NO_CAPTIONS = ("readme", "license", "licence", "classes")


def note_on_missing_captions(count: int) -> str:
    return f"{count} image(s) have no caption, and got an empty one"


class Leftovers:
    def __init__(self, folder: Location, metadata: Metadata, needs_captions: bool) -> None:
        self._needs_captions = needs_captions
        self.files: list[str] = []
        self.without_caption = 0
        self._first_without = ""
        self._folder = folder.name
        self._notes = metadata.notes
        self._rows = metadata.unmatched
        self._first_row = metadata.first_unmatched

    def note_no_caption(self, key: str) -> None:
        self.without_caption += 1
        self._first_without = self._first_without or key

    def check_not_empty(self, samples: int) -> None:
        if not samples:
            shard = next(filter(looks_like_tar, self.files), None)
            why = f": {shard} is a shard. Read it with shards()" if shard else ""
            why = why or _why_unusable(self.files)
            raise DataError(f"{self._folder} holds no images or clips{why}")

    def notes(self) -> Iterator[str]:
        yield from self._notes
        if self.files:
            example = self._folder + min(self.files)
            yield f"Left out {len(self.files)} file(s) that belong to no image, such as {example}"
        if self._rows:
            yield f"Left out {self._rows} row(s) that match no image, such as {self._first_row}"

    def lost_captions(self) -> str | None:
        """Returns a message if captions or images appear to be lost, and otherwise None."""
        captions = [
            file
            for file in self.files
            if extension_of(_COMPRESSED.sub("", file)) in _MAY_HOLD_CAPTIONS
            and posixpath.basename(stem_of(file)).lower() not in _HOLD_NO_CAPTIONS
        ]
        stems = set(map(stem_of, captions))
        why = _why_unusable([file for file in self.files if stems & {file, stem_of(file)}])
        if why:
            return f"A caption would be left out with its file{why}"
        images = [file for file in self.files if extension_of(file) in UNDECODABLE_IMAGES]
        if images:
            why = _why_unusable(images)
            return f"{len(images)} image(s) in {self._folder} would be left out{why}"
        # A caption without an image is harmless, because the image may have been deleted. It is
        # suspicious only if some image also lacks a caption.
        if not (self._needs_captions and self.without_caption and (captions or self._rows)):
            return None
        example = self._folder + captions[0] if captions else self._first_row
        return (
            f"{self.without_caption} image(s) have no caption, such as {self._first_without}, and "
            f"{len(captions) + self._rows} file(s) or row(s) have no image, such as {example}. Put "
            "each caption beside its image under the same name, or list both in a metadata.jsonl"
        )


def _why_unusable(files: Sequence[str]) -> str:
    for file in files:
        extension = extension_of(file)
        if extension in UNDECODABLE_IMAGES:
            return f": {posixpath.basename(file)} is {cannot_decode(extension)}"
        if extension in MEDIA_EXTENSIONS:
            return f": {posixpath.basename(file)} is not an image or clip. Put it in a list"
    return ""
