"""The samples of a folder: each image or clip, with its related files and its metadata row."""

import os
from array import array
from hashlib import blake2b

import numpy as np

from pipeline.base.errors import NotFound
from pipeline.base.seeds import derive
from pipeline.formats.tar.names import is_metadata
from pipeline.stages.sources.folder.grouping import Group, grouped, independent_runs, is_among
from pipeline.stages.sources.folder.leftovers import Leftovers
from pipeline.stages.sources.folder.members import ListOptions, Members
from pipeline.stages.sources.folder.metadata import NO_ROW, Metadata, Packed
from pipeline.storage.folders import names_under, with_slash
from pipeline.storage.location import Location
from pipeline.storage.urls import local_path


class Folder:
    """Lists a folder and numbers its samples, in an order that depends on their file names.

    Only the metadata files are read.
    """

    def __init__(self, location: Location, options: ListOptions) -> None:
        self.location = Location(with_slash(location.url), location.storage)
        self.hashes = array("Q")  # of the keys
        # For each sample: key, field, file, field, file, ...
        self._samples = Packed()
        self._row_numbers = array("i")
        names = [n for n in names_under(location.url, location.storage) if "__MACOSX/" not in n]
        path = local_path(location.url)
        if not names and path and not os.path.isdir(path):
            what = "is a file, not a folder" if os.path.exists(path) else "does not exist"
            raise NotFound(f"{location.name} {what}")
        metadata = Metadata(self.location, names, options)
        self._rows = metadata.rows
        self.leftovers = Leftovers(self.location, metadata, options.caption_field != "")
        self._add_all(names, metadata)
        self.leftovers.check_not_empty(len(self))
        self._underscores = array("I", [0]) * len(self)  # appended to a key to make it distinct
        self._make_keys_distinct()

    def _add_all(self, names: list[str], metadata: Metadata) -> None:
        for run in independent_runs(names):
            rows, files = {}, []
            for number in run:
                own = metadata.rows_of(number)
                if own:
                    rows[names[number]] = own
                if own or not (metadata.is_further[number] or number in metadata.own_files):
                    files.append(names[number])
            used: set[str] = set()
            for group in grouped(files, rows):
                used.update(group.files.values())
                for row in rows.get(group.image or "", (NO_ROW,)):
                    self._add(group, row, metadata)
            self.leftovers.files += [file for file in files if file not in used]
            names[run.start : run.stop] = [""] * len(run)  # frees the names, to limit peak memory

    def _add(self, group: Group, row: int, metadata: Metadata) -> None:
        # In a tar, a key ends at the first dot, and a name like __x__ is skipped as metadata.
        key = group.stem.replace(".", "_")
        if ("__" in key or "Pax" in key) and is_metadata(key):
            key = f"x{key}"
        if "txt" not in group.files and "caption" not in group.files:
            if row != NO_ROW:
                self._rows.list_of(row).check_caption_column_is_known()
            if row == NO_ROW or not metadata.has_caption[row]:
                self.leftovers.note_no_caption(key)
        self.hashes.append(derive(key))
        self._row_numbers.append(row)
        self._samples.append("\0".join((key, *map("\0".join, group.files.items()))))

    def _make_keys_distinct(self) -> None:
        """Appends underscores to duplicate keys.

        This is a separate step that works on hashes, because a set of all keys would take more
        memory than the samples do.
        """
        firsts, numbers = np.unique(np.array(self.hashes), return_index=True)
        taken: set[int] = set()
        for number in np.delete(np.arange(len(self)), numbers).tolist():
            hashed = self.hashes[number]
            while hashed in taken or is_among(firsts, hashed):
                self._underscores[number] += 1
                hashed = derive(self.key(number))
            taken.add(hashed)
            self.hashes[number] = hashed

    def __len__(self) -> int:
        return len(self.hashes)

    def key(self, number: int) -> str:
        return self._samples[number].partition("\0")[0] + "_" * self._underscores[number]

    def subfolder(self, number: int) -> str:
        """Returns the path of the subfolder that holds the sample, relative to this folder."""
        _key, _field, file, *_ = self._samples[number].split("\0")
        return file.rpartition("/")[0]

    def members(self, number: int) -> Members:
        _, *parts = self._samples[number].split("\0")
        urls = (self.location.url + name for name in parts[1::2])
        files: Members = dict(zip(parts[::2], urls, strict=True))
        if "txt" not in files and "caption" in files:
            files["txt"] = files.pop("caption")
        row = self._row_numbers[number]
        if row != NO_ROW:
            return self._rows.add_to(files, row)
        return {**files, "txt": files.get("txt", b"")}

    def digest(self) -> str:
        """Hashes the relative file names and the metadata, so moving the folder has no effect."""
        summed = blake2b(self._samples.data, digest_size=4)
        summed.update(self._rows.texts.data)
        return summed.hexdigest()
