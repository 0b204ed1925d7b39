"""Samples from a folder: each image or clip with its companions, and its row of metadata."""

import posixpath
from argparse import Namespace
from collections import defaultdict
from collections.abc import Sequence

from pipeline.cli.pack.grouping import CAPTION_EXTENSIONS, Group, grouped, stem_of
from pipeline.cli.pack.item import Item, Members
from pipeline.cli.pack.record_list import RecordList, notes_on_captions
from pipeline.core.errors import DataError
from pipeline.formats import kinds
from pipeline.formats.kinds import extension_of
from pipeline.formats.tar_names import is_metadata
from pipeline.storage.location import Location, Storage, beside

_METADATA = ("metadata.jsonl", "metadata.csv")  # as in a Hugging Face image folder
_MAY_HOLD_CAPTIONS = (*CAPTION_EXTENSIONS, "csv", "tsv", "json", "jsonl", "parquet")
_HOLD_NO_CAPTIONS = ("readme", "license", "licence", "classes")


class _Metadata:
    """The rows of a folder's metadata files, by the image that they describe."""

    def __init__(self, files: Sequence[str], storage: Storage, arguments: Namespace) -> None:
        self.rows: dict[str, list[tuple[RecordList, int]]] = defaultdict(list)
        self.further: set[str] = set()  # files that a row names beside its image
        self.unmatched: list[str] = []
        self._by_url = {beside(file, posixpath.basename(file)): file for file in files}
        found = (file for file in files if posixpath.basename(file) in _METADATA)
        lists = (RecordList(Location(file, storage), arguments) for file in found)
        self.lists = [listed for listed in lists if listed.paths]
        for listed in self.lists:
            for number in range(len(listed.records)):
                self._add(listed, number)

    def _add(self, listed: RecordList, number: int) -> None:
        url = listed.file_of(number).url
        image = self._by_url.get(url) or self._by_url.get(url.replace("\\", "/"))
        if image is None or extension_of(image) not in kinds.PICTURE_EXTENSIONS:
            self.unmatched.append(f"the row of {listed.source.name} for {url}")
            return
        self.rows[image].append((listed, number))
        further = listed.further_files(number).values()
        self.further.update(self._by_url.get(url, url) for url in further)

    def members_of(self, group: Group) -> list[Members]:
        """A sample for each row of the group's image, or one if it has none."""
        files: Members = dict(group.files)
        if "txt" not in files and "caption" in files:
            files["txt"] = files.pop("caption")
        samples = []
        for listed, number in self.rows.get(group.image or "", ()):
            if "txt" not in files:
                listed.check_captions_can_be_told()
            added = {**listed.further_files(number), **listed.text_members(number)}
            # A caption file wins over the row's caption, which is in the row's JSON too.
            own = {f"metadata.{n}" if n in files else n: v for n, v in added.items() if n != "txt"}
            samples.append({**files, **own, "txt": files.get("txt", added.get("txt", b""))})
        return samples or [{**files, "txt": files.get("txt", b"")}]


def from_folder(
    folder: str, files: Sequence[str], storage: Storage, arguments: Namespace
) -> tuple[list[Item], list[str]]:
    """The samples, and notes on what did not fit."""
    files = [file for file in files if "__MACOSX/" not in file]
    metadata = _Metadata(files, storage, arguments)
    used = {listed.source.url for listed in metadata.lists} | (metadata.further - {*metadata.rows})
    groups = grouped([file for file in files if file not in used], metadata.rows)
    if not groups:
        raise DataError(f"{folder} holds no images or clips{_kind_of_media(files)}")
    items, keys = [], set[str]()
    for group in groups:
        used.update(group.files.values())
        for members in metadata.members_of(group):
            items.append(Item(_new_key(group.stem[len(folder) :], keys), members))

    left_out = [file for file in files if file not in used]
    if not arguments.skip_unmatched:
        _check_nothing_is_lost(items, left_out, metadata.unmatched)
    notes = [*notes_on_captions(items), *(n for listed in metadata.lists for n in listed.notes())]
    if left_out:
        notes.append(f"Left out {len(left_out)} file(s) of no image, such as {min(left_out)}")
    if rows := metadata.unmatched:
        notes.append(f"Left out {len(rows)} row(s) of no image, such as {rows[0]}")
    return items, notes


def _new_key(path: str, taken: set[str]) -> str:
    # A key ends at the first dot, and one like __x__ is taken for metadata.
    key = path.lstrip("/").replace(".", "_")
    key = f"x{key}" if is_metadata(key) else key
    while key in taken:
        key += "_"
    taken.add(key)
    return key


def _kind_of_media(files: Sequence[str]) -> str:
    for file in files:
        if (extension := extension_of(file)) in kinds.UNDECODABLE_IMAGES:
            return f": {posixpath.basename(file)} is {kinds.cannot_decode(extension)}"
        if extension in kinds.MEDIA_EXTENSIONS:
            return f": {posixpath.basename(file)} is no image or clip. Pack it from a list"
    return ""


def _check_nothing_is_lost(items: list[Item], left_out: list[str], rows: list[str]) -> None:
    way_out = "To pack the rest regardless, pass --skip-unmatched."
    captions = [
        file
        for file in left_out
        if extension_of(file) in _MAY_HOLD_CAPTIONS
        and posixpath.basename(stem_of(file)).lower() not in _HOLD_NO_CAPTIONS
    ]
    stems = set(map(stem_of, captions))
    if why := _kind_of_media([file for file in left_out if stems & {file, stem_of(file)}]):
        raise DataError(f"A caption would be left out with its file{why}. {way_out}")
    # A caption whose image has been deleted is no loss, unless it is meant for one that has none.
    bare = [item.key for item in items if item.members["txt"] == b""]
    if bare and (unmatched := captions + rows):
        raise DataError(
            f"{len(bare)} image(s) have no caption, such as {bare[0]}, and {len(unmatched)} "
            f"file(s) or row(s) have no image, such as {unmatched[0]}. Put each caption beside its "
            f"image under the same name, or give a list of them as SOURCE. {way_out}"
        )
