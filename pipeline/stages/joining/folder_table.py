"""A folder used as a joined table. A row is the files whose names give one key."""

import os
import unicodedata
from collections import Counter
from collections.abc import Mapping
from hashlib import blake2b

from pipeline.base.errors import DataError
from pipeline.base.packed_strings import PackedStrings
from pipeline.base.sample import WINDOW, Sample
from pipeline.formats.indexes.sidecar import SUFFIX
from pipeline.formats.records.records import columns_for
from pipeline.media.file_types import extension_of
from pipeline.media.kinds import PICTURE_EXTENSIONS
from pipeline.stages.sources.folder.entries import other_keys_of
from pipeline.stages.sources.folder.grouping import ROLE, key_for, owners_by_suffix, stem_of
from pipeline.stages.sources.folder.members import (
    UNKNOWN_EXTENSION,
    Members,
    as_field_name,
    load_members,
)
from pipeline.storage.folder_shards import is_named_like_shard
from pipeline.storage.folders import names_under, with_slash
from pipeline.storage.location import Location
from pipeline.storage.unfinished import INDEX, MARKER, RECEIPT_SUFFIX
from pipeline.storage.urls import local_path


class FolderTable:
    """Its columns are named like a tar's members: `x/1.png` is the `png` of `x/1`.

    A name such as `1_depth.png` may mean the `png` of `1_depth`, or the `depth.png` of `1`. So it
    is in both rows, if its ending is a common one.
    """

    has_bytes = True

    def __init__(self, location: Location, fields: Mapping[str, str] | None) -> None:
        self._location = Location(with_slash(location.url), location.storage)
        self.name = self._location.name
        path = local_path(location.url)
        own_name = os.path.basename(os.path.abspath(path) if path else self.name.rstrip("/"))
        self._prefix = as_field_name(own_name).strip("_") or "joined"
        files = names_under(location.url, location.storage)
        self._check_holds_files(files)
        self._cells = PackedStrings()  # key, column and file, sorted
        columns, usual = self._index(files)
        self.version = blake2b(self._cells.data, digest_size=4).hexdigest()
        self.keys = [self._cells[len(self._cells) // 2].partition("\0")[0]]  # one, as an example
        self._wanted: dict[str, str] | None = None  # {field: column}
        self.fields = list(dict.fromkeys(map(self._field_for, usual)))
        if fields is not None:
            # A column may also be asked for by the name that it would get.
            spelt = {self._field_for(column): column for column in columns}
            spelt |= {column: column for column in columns}
            found = columns_for(self.name, list(spelt), fields)
            self._wanted = {field: spelt[column] for field, column in found.items()}
            self.fields = list(found)

    def _check_holds_files(self, files: list[str]) -> None:
        if not files:
            raise DataError(f"The folder {self.name} holds no files")
        tables = [f for f in files if is_named_like_shard(f) and extension_of(f) != "txt"]
        others = [f for f in files if not f.endswith((RECEIPT_SUFFIX, SUFFIX, INDEX, MARKER))]
        if tables and 2 * len(tables) >= len(others):
            raise DataError(
                f"{self.name} is a folder of tables, such as {tables[0]}. Name one table, or one "
                "for each shard with {shard}."
            )

    def _index(self, files: list[str]) -> tuple[list[str], list[str]]:
        """Fills `_cells`. Returns all columns, and those that the files are probably meant as."""
        counts = Counter(column for file in files for _, column in owners_by_suffix(file))
        cells, columns, usual = [], Counter[str](), Counter[str]()
        for file in files:
            for owner, column in owners_by_suffix(file):
                is_common = counts[column] >= max(2, len(files) // 20)
                if "." not in column or is_common or ROLE.search(column):
                    meant = column  # the first column has no dot, so this is always set
                elif file[len(owner)] != ".":
                    continue
                columns[column] += 1
                cells.append(f"{_composed(key_for(owner))}\0{column}\0{file}")
            usual[meant] += 1
        for cell in sorted(cells):
            self._cells.append(cell)
        # A stray file, such as a README, adds no field to the samples without a row.
        most = max(usual.values())
        return [c for c, _ in columns.most_common()], [c for c in usual if 2 * usual[c] > most]

    def files(self) -> list[Location]:
        names = {self._cells[number].rpartition("\0")[2] for number in range(len(self._cells))}
        url, storage = self._location.url, self._location.storage
        return [Location(url + name, storage) for name in sorted(names)]

    def _field_for(self, column: str) -> str:
        """A bare `png` would pass for the sample's own image, so it gets the folder's name."""
        if column in PICTURE_EXTENSIONS or column == UNKNOWN_EXTENSION:
            return f"{self._prefix}.{column}"
        return "txt" if column == "caption" else column

    def _row(self, key: str) -> dict[str, list[str]]:
        """Returns the key's files by column."""
        key = _composed(key_for(key.removeprefix("./")))
        exact: dict[str, list[str]] = {}
        longer: dict[str, list[str]] = {}  # `a_64x48.png` gives way to `a.png`
        for cell in self._cells.starting_with(f"{key}\0"):
            _, column, file = cell.split("\0")
            row = exact if _composed(key_for(stem_of(file))) == key else longer
            row.setdefault(column, []).append(file)
        return longer | exact

    async def load(self, sample: Sample) -> Sample | None:
        """Returns the sample's new fields, or None if it has no row."""
        keys = other_keys_of(sample) or [str(sample.get("__key__"))]
        row = self._row(keys[0])
        wanted = self._wanted
        if wanted is None:
            # In this order `txt` replaces `caption`, as it does in a folder of samples.
            wanted = {self._field_for(column): column for column in sorted(row)}
        members: Members = {}
        for field, column in wanted.items():
            if column in row:
                file, *others = row[column]
                if others:
                    raise DataError(
                        f"In {self.name}, {file} and {others[0]} would both be the {field} of "
                        f"{sample.get('__key__')!r}. Rename or remove one."
                    )
                members[field] = self._location.url + file
        if not members:
            return None
        loaded = await load_members(members, self._location.storage, sample.get(WINDOW))
        return dict.fromkeys(self._wanted or ()) | loaded


def _composed(key: str) -> str:
    return unicodedata.normalize("NFC", key)
