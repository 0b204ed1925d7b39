"""The tables of a URL with `{shard}`: one for each shard, or the groups of a loose folder."""

from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from pipeline.base.errors import DataError, NotFound
from pipeline.base.sample import ShardPass
from pipeline.base.threads import lazy
from pipeline.chain.links import Link
from pipeline.formats.records.partitions import partitions_of
from pipeline.stages.joining.finding import JoinedShard, Namesakes, first_found, shared_name
from pipeline.stages.joining.groups import groups_among, open_groups
from pipeline.stages.joining.opening import Wanted, open_table
from pipeline.stages.joining.table import Table
from pipeline.stages.recorded_lengths import Recorded, plain_url, recorded_in
from pipeline.stages.sources.tree import Listing
from pipeline.storage.access import open_file
from pipeline.storage.location import Location
from pipeline.storage.receipts import check_is_for_list
from pipeline.storage.remote.transport import Denied
from pipeline.storage.shard_names import SHARD, filled_in
from pipeline.storage.unfinished import INDEX, check_unmarked, check_whole
from pipeline.storage.urls import scheme_of

T = TypeVar("T")


class Groups(NamedTuple):
    name: str  # of the first
    recorded: list[Recorded]
    table: Table


class ShardTables:
    """Serves one reader for one epoch. `cache` holds groups by name, and outlasts it."""

    def __init__(
        self, template: Location, wanted: Wanted, link: Link | None, cache: dict[str, Groups]
    ) -> None:
        self._template = template
        self._levels = template.name.partition(SHARD)[2].count("/")  # up to the tables' folder
        self._wanted = wanted
        self._cache = cache
        self._namesakes = Namesakes(link)
        self._names: dict[JoinedShard, str] = {}
        self._urls: dict[str, str] = {}  # the URL of each shard seen so far, by name
        # By loose folder. They are opened now, so that their rows can be loaded ahead.
        self.groups: dict[JoinedShard, Groups | None] = {}
        for folder in self._namesakes.folders:
            self._groups_of(folder)

    def open(self, shard: JoinedShard, shard_pass: ShardPass, key: Any) -> tuple[str, Table]:
        """Returns the shard's table, with what stands for `{shard}` in its URL."""
        groups = self._groups_of(shard) if shard_pass.is_folder else self.groups.get(shard)
        if groups:
            return groups.name, groups.table
        if shard in self._names:
            return self._names[shard], self._open(self._names[shard])
        own_names = self._namesakes.own_names(shard, self._namesakes.folders)
        # In a lower list of an index, a clash shows only by the folder that the source has added.
        if len(shard_pass.name) > 1 and "/" in shard_pass.name[-1]:
            own_names = [name for name in own_names if "/" in name]
        name, table = self._found(shard, own_names, self._open)
        if not self._names:
            check_whole(filled_in(self._template, name))
        if self._urls.setdefault(name, shard.url) != shard.url:
            raise shared_name(self._template, shard, name)
        is_row_number = str(key).startswith("/".join(shard_pass.name) + ":")
        listed = shard_pass.location
        if is_row_number and isinstance(listed, Location) and scheme_of(listed.url) != "pipe":
            check_is_for_list(filled_in(self._template, name), listed)
        self._names[shard] = name
        return name, table

    def files_for(self, shard: JoinedShard, is_loose: bool) -> list[Location]:
        def existing(name: str) -> Location:
            with closing(open_file(filled_in(self._template, name), head_bytes=0)) as file:
                _ = file.info  # it raises if the file is missing
                return file.location

        groups = self._groups_of(shard) if is_loose else None
        if groups:
            return [group.shard for group in groups.recorded]
        _, location = self._found(shard, shard.names(), existing)
        return [location]

    def _found(self, shard: JoinedShard, own: list[str], find: Callable[[str], T]) -> tuple[str, T]:
        try:
            return first_found(self._template, shard, own, find)
        except (NotFound, Denied) as error:
            check_unmarked(self._template, self._levels)
            if shard in self.groups:
                raise type(error)(f"{error}, and no {INDEX} lists groups for {shard.url}") from None
            raise

    def _open(self, name: str) -> Table:
        return open_table(filled_in(self._template, name), self._wanted_of(name))

    def _wanted_of(self, name: str) -> Wanted:
        return self._wanted._replace(partitions=partitions_of(name, ()))

    @lazy
    def _outputs(self) -> dict[str, Recorded]:
        """What the index in the tables' folder lists, if there is one."""
        check_unmarked(self._template, self._levels)
        with suppress(NotFound, Denied, DataError):  # other tools write an index.json too
            root = Listing.read(self._template.resolve("../" * self._levels + INDEX))
            return {plain_url(own.shard): own for own in recorded_in(root)}
        return {}

    @lazy
    def usual_fields(self) -> list[str]:
        """The fields of a table that has rows, for the samples of one that is empty."""
        ending = self._template.name.rpartition(SHARD)[2]  # the index may be that of the shards
        for output in self._outputs.values():
            if output.samples and output.shard.name.endswith(ending):
                return list(open_table(output.shard, self._wanted_of(output.shard.name)).fields)
        return []

    def _groups_of(self, folder: JoinedShard) -> Groups | None:
        if folder not in self.groups:
            self.groups[folder] = self._find_groups(folder)
        return self.groups[folder]

    def _find_groups(self, folder: JoinedShard) -> Groups | None:
        first = folder.first_group()
        firsts = [other.first_group() for other in self._namesakes.folders]
        own_names = self._namesakes.own_names(first, firsts)
        find = partial(groups_among, self._outputs, self._template)
        try:
            name, recorded = first_found(self._template, first, own_names, find)
        except NotFound:
            return None
        if name not in self._cache or self._cache[name].recorded != recorded:
            table = open_groups(self._template.name, recorded, self._wanted_of(name))
            self._cache[name] = Groups(name, recorded, table)
        return self._cache[name]
