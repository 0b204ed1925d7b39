"""The numbered groups into which `write` has dealt a folder of loose files, as one table."""

from array import array
from collections.abc import Collection
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from pipeline.base.errors import DataError, NotFound
from pipeline.base.limits import TABLE_ROWS
from pipeline.base.packed_strings import PackedStrings
from pipeline.base.sample import ADDRESS, Sample, ShardPass, field_names
from pipeline.base.seeds import digest
from pipeline.base.threads import concurrently
from pipeline.formats.indexes.index import looks_like_tar
from pipeline.formats.indexes.sidecar import SUFFIX, Sidecar
from pipeline.formats.records.records import columns_for
from pipeline.formats.tar.names import member_key
from pipeline.stages.joining.finding import FIRST_GROUP
from pipeline.stages.joining.opening import Wanted, open_table
from pipeline.stages.joining.table import Table
from pipeline.stages.reading.tar_loaders import SidecarLoader, check_unchanged
from pipeline.stages.recorded_lengths import Recorded, plain_url
from pipeline.storage.access import open_file, read_document
from pipeline.storage.location import Location
from pipeline.storage.remote.transport import wait_for
from pipeline.storage.shard_names import filled_in
from pipeline.storage.unfinished import has_receipt


def groups_among(outputs: dict[str, Recorded], template: Location, first: str) -> list[Recorded]:
    """Returns the groups, given the name of the first. Raises NotFound if there are none."""
    groups = []
    for number in count():
        location = filled_in(template, f"{first.removesuffix(FIRST_GROUP)}{number:05}")
        if plain_url(location) not in outputs:
            break
        groups.append(outputs[plain_url(location)]._replace(shard=location))
    # Other numbered tables may each belong to one folder, such as img2dataset's.
    if not groups or not has_receipt(groups[0].shard):
        raise NotFound(first)
    return groups


def open_groups(name: str, groups: list[Recorded], wanted: Wanted) -> Table:
    locations = [group.shard for group in groups]
    if looks_like_tar(locations[0].url):
        return TarGroups(name, locations, wanted)
    TABLE_ROWS.check(sum(group.samples or 0 for group in groups), f"The rows of {name}")
    return HeldGroups(name, concurrently(partial(open_table, wanted=wanted), locations))


class HeldGroups(Table):
    def __init__(self, name: str, tables: list[Table]) -> None:
        self.name = name
        self.version = digest([table.version for table in tables])[:8]
        self.fields = list(dict.fromkeys(field for table in tables for field in table.fields))
        self.has_bytes = any(table.has_bytes for table in tables)
        self._tables: dict[str, Table] = {}  # by key
        self.keys = self._tables
        for table in tables:
            for key in table.keys:
                if self._tables.setdefault(key, table) is not table:
                    raise DataError(f"{table.name}: the key {key!r} is also in another group")

    def fill(self, sample: Sample, key: Any) -> bool:
        table = self._tables.get(str(key).removeprefix("./"))
        if table is None:
            return False
        sample.update(dict.fromkeys(self.fields))  # a group may lack a column
        return table.fill(sample, key)


class _TarGroup:
    """Reads the rows of one tar, and checks them against its sidecar."""

    def __init__(self, location: Location) -> None:
        beside = location.with_suffix(SUFFIX)
        sidecar = Sidecar.loads(read_document(beside)[0], beside.name)
        self.keys = sidecar.keys
        self.version = digest(sidecar.checksums)
        self._spans = array("Q", sidecar.offsets), array("Q", sidecar.lengths)
        with closing(open_file(location, head_bytes=0)) as file:
            check_unchanged(file, sidecar.stamp._replace(ends=""))
            lean = replace(sidecar, differing_sizes=[], clips=[], no_picture=[], field_sizes=[])
            self._loader = SidecarLoader(file, lean)
            self._shard = ShardPass("", (), 0, file.info.size, location=file.location)
        self.fields = field_names(self.members(0, wait_for(self.load(0)))) if self.keys else []

    def _row(self, number: int) -> Sample:
        offsets, lengths = self._spans
        return {ADDRESS: (self._shard, offsets[number], lengths[number], number)}

    async def load(self, number: int) -> Any:
        return await self._loader.load(self._row(number))

    def members(self, number: int, data: bytes) -> Sample:
        return self._loader.members(self._row(number), data)


class LoadedRow(NamedTuple):
    group: _TarGroup
    number: int
    data: bytes


class TarGroups(Table):
    """Holds only where the rows are. Each row takes one read."""

    has_bytes = True

    def __init__(self, name: str, locations: list[Location], wanted: Wanted) -> None:
        self.name = name
        self._groups = concurrently(_TarGroup, locations)
        self.version = digest([group.version for group in self._groups])[:8]
        cells = []
        for at, group in enumerate(self._groups):
            for number, key in enumerate(group.keys):
                cells.append(f"{key.removeprefix('./')}\0{at}\0{number}")
            group.keys = []  # they take far less memory in `_cells`
        self._cells = PackedStrings()  # key, group and row, sorted
        self.keys = []  # one, as an example
        for cell in sorted(cells):
            key = cell.partition("\0")[0]
            if key in self.keys:
                raise DataError(f"{name} has two rows for the key {key!r}")
            self.keys = [key]
            self._cells.append(cell)
        present = list(dict.fromkeys(field for group in self._groups for field in group.fields))
        self._columns = None  # {field: member}, unless all are wanted
        if wanted.fields is not None:
            self._columns = columns_for(name, present or list(wanted.fields), wanted.fields)
        self.fields = present if self._columns is None else list(self._columns)

    async def load(self, key: Any) -> LoadedRow | None:
        start = member_key(str(key).removeprefix("./")) + "\0"
        cell = next(self._cells.starting_with(start), None)
        if cell is None:
            return None
        group, number = map(int, cell.split("\0")[1:])
        return LoadedRow(self._groups[group], number, await self._groups[group].load(number))

    def fill_from(self, sample: Sample, row: LoadedRow | None) -> Collection[str] | None:
        """Returns the fields that it has set, or None if there is no row."""
        if row is None:
            return None
        members = row.group.members(row.number, row.data)
        columns = self._columns
        if columns is None:  # `fields` come from the first rows, and this one may have more
            columns = {name: name for name in (*self.fields, *field_names(members))}
        sample.update({field: members.get(member) for field, member in columns.items()})
        return columns

    def fill(self, sample: Sample, key: Any) -> bool:
        return self.fill_from(sample, wait_for(self.load(key))) is not None
