"""Says what would be lost or misread in a folder, and what the user can do about it."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from pipeline.formats.indexes.index import looks_like_tar
from pipeline.media.file_types import UNDECODABLE, cannot_decode, extension_of
from pipeline.media.kinds import MEDIA_EXTENSIONS
from pipeline.stages.sources.folder.companions import Companions, closest
from pipeline.stages.sources.folder.grouping import CAPTION_EXTENSIONS, owners_by_suffix, stem_of
from pipeline.stages.sources.folder.metadata import Metadata
from pipeline.stages.sources.folder.second_look import (
    ARCHIVE_EXTENSIONS,
    TABLE_EXTENSIONS,
    says_nothing,
)
from pipeline.storage.location import Location

_COMPRESSED = re.compile(r"\.(gz|bz2|xz|zst)$")
_HOLDS_NO_CAPTIONS = re.compile(r"(readme|licen[cs]e|classes)\b", re.I)


class FolderProblem(NamedTuple):
    message: str  # it names the first of `files`, and the cure
    files: list[str]
    can_skip: bool = True  # whether the rest of the folder is certain without these files


def note_on_missing_captions(count: int) -> str:
    return f"{count} image(s) have no caption, and got an empty one"


class Leftovers:
    """The files and metadata rows that are in no sample, and the samples without a caption."""

    def __init__(self, folder: Location, metadata: Metadata) -> None:
        self.files: list[str] = []
        self.extensions: dict[str, str] = {}  # of the files that were recognised by their bytes
        self.companions: list[Companions] = []
        self.without_caption = 0
        self.first_without = ""  # the main file of a sample without a caption
        self._folder = folder.name
        self._notes = metadata.notes
        self._rows = metadata.unmatched

    def notes(self) -> Iterator[str]:
        yield from self._notes
        for companions in self.companions:
            count, example = len(companions.files), self._folder + companions.files[0]
            if companions.are_secondary:
                yield f"Left out {count} image(s) that look like masks, such as {example}"
        if self.files:
            example = self._folder + min(self.files)
            yield f"Left out {len(self.files)} file(s) that belong to no image, such as {example}"
        if self._rows:
            count, example = len(self._rows), self._rows[0]
            yield f"Left out {count} row(s) that match no image, such as the row of {example}"

    def why_empty(self, fields: set[str]) -> str:
        for file in self.files:
            if looks_like_tar(file) or extension_of(file) == "parquet":
                return f": {file} is a shard. Read it with shards()"
        texts = self._captions()
        problems = [*self._unreadable(fields, texts), *self._packed(texts)]
        return f". {problems[0].message}" if problems else ""

    def problems(self, fields: set[str], needs_captions: bool) -> list[FolderProblem]:
        """Returns every reason to stop. `fields` are those that the samples have."""
        texts = self._captions()
        problems = [*map(self._about, self.companions), *self._unreadable(fields, texts)]
        explained = {stem_of(file) for problem in problems for file in problem.files}
        captions = [file for file in texts if stem_of(file) not in explained]
        if self._rows or any(extension_of(file) in CAPTION_EXTENSIONS for file in captions):
            problems += self._packed(texts)
        # A caption without an image is harmless, because the image may have been deleted. It is
        # suspicious only if some image also lacks a caption.
        if needs_captions and self.without_caption and (captions or self._rows):
            lost = self._lost(captions)
            # A table may well say how the images pair up, too.
            is_table = extension_of(lost.files[0]) in TABLE_EXTENSIONS
            problems.insert(0 if is_table else len(problems), lost)
        return problems

    def _captions(self) -> list[str]:
        """Returns the files that may hold captions."""
        found = []
        for file in self.files:
            extension = extension_of(_COMPRESSED.sub("", file))
            is_text = extension in CAPTION_EXTENSIONS or extension in TABLE_EXTENSIONS
            if is_text and not _HOLDS_NO_CAPTIONS.match(posixpath.basename(file)):
                found.append(file)
        return found

    def _unreadable(self, fields: set[str], captions: list[str]) -> Iterator[FolderProblem]:
        """Finds images that we cannot decode, and other files that someone has captioned."""
        described = set(map(stem_of, captions))
        captioned = {stem_of(file) for file in captions if extension_of(file) in CAPTION_EXTENSIONS}
        by_reason: dict[str, list[str]] = defaultdict(list)
        for file in self.files:
            extension, names = self.extensions.get(file, extension_of(file)), {file, stem_of(file)}
            # What other samples have beside their image was left behind by a deleted one.
            is_unknown = says_nothing(file) and extension not in fields
            if extension in UNDECODABLE:
                by_reason[f"is {cannot_decode(extension)}"].append(file)
            elif (extension in MEDIA_EXTENSIONS and names & described) or (
                is_unknown and names & captioned
            ):
                reason = "is not an image, a clip or an array that we know, but has a caption"
                by_reason[f"{reason}. Convert it, or name it in a list"].append(file)
        for reason, files in by_reason.items():
            yield FolderProblem(f"{self._folder}{files[0]} {reason}", files)

    def _packed(self, texts: list[str]) -> Iterator[FolderProblem]:
        captions = set(texts)  # a compressed table is no archive
        archives = [f for f in self.files if extension_of(f) in ARCHIVE_EXTENSIONS]
        archives = [file for file in archives if file not in captions]
        if archives:
            why = "is an archive, and its files are not read. Unpack it"
            yield FolderProblem(f"{self._folder}{archives[0]} {why}", archives)

    def _lost(self, captions: list[str]) -> FolderProblem:
        image = self.first_without
        name = posixpath.basename(stem_of(image))
        namesakes = [file for file in captions if _suffix_after(name, file)]
        tables = [file for file in captions if extension_of(file) not in CAPTION_EXTENSIONS]
        if namesakes:
            example = closest(image, namesakes)
            cure = self._how_to_pair(image, example)
        elif self._rows:
            example, cure = "", "Correct the paths in the rows"
        else:
            example = (tables or captions)[0]
            cure = (
                "If it lists the images, read it with read_records() and fetch(), or join() it. If "
                "they have no captions, pass caption_field='' (--caption-field)"
            )
        files = sorted(captions, key=lambda file: file != example)
        files = files + self._rows if example else self._rows + files
        shown = self._folder + example if example else f"the row of {self._rows[0]}"
        return FolderProblem(
            f"{self.without_caption} image(s) have no caption, such as {image}, and {len(files)} "
            f"file(s) or row(s) have no image, such as {shown}. {cure}",
            files,
        )

    def _about(self, companions: Companions) -> FolderProblem:
        files, owner, are_secondary = companions
        seen, cure = files[0], "To pair them, name each like its image, as in 1.mask.png"
        if owner:
            seen += f" beside {owner.file}"
            cure = self._how_to_pair(owner.file, files[0])
            if owner.has_row:  # a join would need another folder, which lacks the metadata
                cure = "To pair them, name them in a column of the metadata"
        kind = "masks or thumbnails" if are_secondary else "halves of pairs"
        message = (
            f"{len(files)} image(s) in {self._folder} look like {kind}, such as {seen}. {cure}. If "
            "they are samples, pass all_images=True (--all-images)"
        )
        return FolderProblem(message, files, are_secondary)

    def _how_to_pair(self, image: str, other: str) -> str:
        name = posixpath.basename(stem_of(image))
        field = _suffix_after(name, other)
        own, others = image.split("/")[:-1], other.split("/")[:-1]
        if field is None or (own == others and "." not in field):
            return f"To pair them, put each beside its image, named like {name}.mask.png"
        while own and others and own[-1] == others[-1]:
            own.pop()
            others.pop()
        source, joined = (repr(self._folder + "/".join(parts)) for parts in (own, others))
        if others[: len(own)] == own:  # the images' folder holds the other files too
            source += ", skip_unmatched=True"
        is_caption = extension_of(other) in CAPTION_EXTENSIONS
        if own[: len(others)] == others or (is_caption and "." in field):
            joined += f", fields={ {field: 'txt'} if is_caption else [field] }"
        return f"To pair them, use files({source}) with join({joined})"


def _suffix_after(name: str, file: str) -> str | None:
    """Returns the field that the file would be, in the sample whose main file has this name."""
    for owner, field in owners_by_suffix(posixpath.basename(file)):
        if owner == name:
            return field
    return None
