"""The `join` stage."""

import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

from cachetools import LRUCache

from pipeline.base.arguments import one_of
from pipeline.base.batch_address import for_each_sample
from pipeline.base.errors import ArgumentError, BrokenSample, DataError
from pipeline.base.sample import (
    ADDRESS,
    NO_PASS,
    Address,
    FieldOrigin,
    Sample,
    ShardPass,
    address_of,
    label,
)
from pipeline.base.seeds import digest
from pipeline.base.threads import lazy
from pipeline.chain.declarations import Decisions, State
from pipeline.chain.links import DecidingStage, Link
from pipeline.chain.traits import CONVERTER_TRAITS
from pipeline.runtime.context import Context, Runner
from pipeline.stages.builtin_stage import BuiltinStage
from pipeline.stages.joining.finding import JoinedShard, shard_of
from pipeline.stages.joining.folder_table import FolderTable
from pipeline.stages.joining.groups import HeldGroups, LoadedRow, TarGroups
from pipeline.stages.joining.opening import Wanted, may_be_joined, open_table
from pipeline.stages.joining.shard_tables import Groups, ShardTables
from pipeline.stages.joining.table import HeldTable, Table, Versions, merged_versions
from pipeline.stages.loading_ahead import LoadsAhead
from pipeline.stages.per_sample import Converter
from pipeline.stages.sources.folder.entries import other_keys_of
from pipeline.storage.access import open_file
from pipeline.storage.folders import is_folder
from pipeline.storage.location import Location
from pipeline.storage.remote.transport import Denied
from pipeline.storage.shard_names import SHARD
from pipeline.storage.unfinished import check_whole
from pipeline.storage.urls import local_path, redacted

T = TypeVar("T", Table, FolderTable)

# How many recently used tables stay cached. More are cached if a stock stage reads the shards,
# because it does not signal the end of a shard.
_KEPT, _KEPT_FOR_STOCK = 4, 16


class _Cached(NamedTuple):
    stamp: object  # changes when the table's file does
    table: Table


class join(BuiltinStage, DecidingStage):
    """Adds a table's columns to each sample, from the row whose column `on` equals its `__key__`.

    Put it anywhere after the reading stage or `files`. It also works inside batches. If you filter
    on a joined column, join and filter before `fetch`, so that dropped samples are never loaded.
    The rows may be in any order. See docs/tables.md#joining-tables.

    Args:
        url: A table in Parquet, JSON Lines or CSV, or a tar whose members become fields. `{shard}`
            is replaced by the name of the sample's shard, without its extension. Without `{shard}`,
            all samples use the same table. It may then be a folder, whose files become fields: in
            `mask/`, the file `x/1.png` is the `mask.png` of the key `x/1`.
        on: The column that holds the keys, which are compared as text. It is ignored for a tar or a
            folder.
        fields: The columns to add. The default is all of them. Pass a dict of `{column: field}` to
            rename them. Only a dict may replace a field that the sample has, unless it is empty.
        missing: What to do if a sample has no row. "error" raises. "drop" drops the sample, or in a
            batch replaces it with a stand-in. "keep" sets its new fields to None.
        storage: Options for the table's store, such as `endpoint_url`.

    Example:
        >>> samples = wds.DataPipeline(wp.shards("web/"), wp.split(), wp.read_tars())
        >>> data = samples.compose(wp.join("web/{shard}.parquet", fields=["status"]))
        >>> next(iter(data))["status"]
        'success'
    """

    kind = "join"
    traits = replace(CONVERTER_TRAITS, may_add_payload=True, needs_keys=True)

    def __init__(
        self,
        url: str | os.PathLike[str],
        on: str = "key",
        fields: Sequence[str] | Mapping[str, str] | None = None,
        missing: str = "error",
        *,
        storage: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(on, str) or not on:
            raise ArgumentError(f"on must be the name of a column, not {on!r}")
        self.location = Location.of_file(url, storage)
        self.wanted = Wanted(on, _checked(fields))
        self.is_by_shard = SHARD in self.location.url
        self.may_replace = isinstance(fields, Mapping)
        self.missing = one_of("missing", missing, ("error", "drop", "keep"))
        self._cached: _Cached | None = None
        self._groups: dict[str, Groups] = {}

    @lazy
    def folder(self) -> FolderTable | None:
        """The folder that the URL names. It is listed once, and workers get it with the stage."""
        is_a_folder = False
        if not self.is_by_shard:
            with suppress(Denied):  # a role may be allowed to read a table, but not to list
                is_a_folder = is_folder(self.location.url, self.location.storage)
        return FolderTable(self.location, self.wanted.fields) if is_a_folder else None

    def only_table(self) -> Table:
        """Returns the table for a URL without `{shard}`.

        It is cached until its file changes, so that epochs and forked workers share it.
        """
        with closing(open_file(self.location, head_bytes=0)) as file:
            size, tag, _ = file.info
        path = local_path(self.location.url)
        stamp = size, tag, os.stat(path).st_mtime_ns if path else None
        if self._cached and tag and self._cached.stamp == stamp:
            return self._cached.table
        table = open_table(self.location, self.wanted)
        check_whole(self.location)
        # A large tar is not cached, because its open stream cannot be shared with a worker.
        self._cached = _Cached(stamp, table) if isinstance(table, HeldTable) else None
        return table

    def files_for(self, url: str, source: str, is_loose: bool) -> list[Location]:
        """Returns the files that it reads for a shard, or a loose folder, of a source of a mix.

        If they are the same for all shards, so is the list object.
        """
        if not self.is_by_shard:
            return self._shared_files
        shard = JoinedShard(redacted(url).rstrip("/"), source)
        return self.shard_tables(None).files_for(shard, is_loose)

    @lazy
    def _shared_files(self) -> list[Location]:
        return self.folder.files() if self.folder else [self.location]

    def shard_tables(self, link: Link | None) -> ShardTables:
        return ShardTables(self.location, self.wanted, link, self._groups)

    def decide(self, link: Link, decisions: Decisions) -> None:
        """It only opens what all readers need, such as groups, so that forked workers share it."""
        if self.is_by_shard:
            self.shard_tables(link)

    def config(self) -> State:
        on, fields = self.wanted.on, self.wanted.fields
        return {
            "location": digest(self.location.name)[:8],
            "version": None if self.is_by_shard else (self.folder or self.only_table()).version,
            "on": on,
            "fields": [list(pair) for pair in fields.items()] if fields else fields,
            "missing": self.missing,
        }

    def relaxed(self, state: State) -> State:
        return state | {"tables": ""}

    def merge_states(self, states: list[State]) -> State:
        return {"tables": merged_versions(state.get("tables", "") for state in states)}

    def run(self, items: Any, context: Context) -> Runner:
        return _FolderJoiner(self, context) if self.folder else _TableJoiner(self, context)

    def __getstate__(self) -> dict[str, Any]:
        # Reading is as fast as unpickling.
        return {**super().__getstate__(), "_cached": None, "_groups": {}}

    def __repr__(self) -> str:
        return f"join({self.location.name!r})"


def _checked(fields: Any) -> dict[str, str] | None:
    if fields is None:
        return None
    names = list(fields.values()) if isinstance(fields, Mapping) else fields
    is_list = isinstance(names, list | tuple)
    if not is_list or not all(isinstance(name, str) and name for name in (*fields, *names)):
        raise ArgumentError(f"fields must be a list, or {{column: field}}, not {fields!r}")
    if len(set(names)) < len(names) or not all(map(may_be_joined, names)):
        raise ArgumentError(
            f"The new fields must be distinct, and names like __x__ are reserved. Got {names}"
        )
    return dict(zip(fields, names, strict=True))


def overwritten_by_join(name: str, sample: Sample) -> ArgumentError:
    return ArgumentError(
        f"join() would overwrite the {name} of {label(sample)}. Choose other columns with fields=. "
        f"To overwrite it on purpose, pass a dict: fields={{{name!r}: {name!r}}}."
    )


def _no_row(sample: Sample, table: Table | FolderTable) -> DataError:
    hint = f"Its keys look like {next(iter(table.keys))!r}" if table.keys else "The table is empty"
    return DataError(
        f"{table.name} has no row for {label(sample)}. {hint}. If some samples have no row, pass "
        "missing='drop' or missing='keep'."
    )


def _is_empty(value: Any) -> bool:
    """`files` gives an empty `txt` to an image without a caption."""
    return isinstance(value, bytes) and not value


class _Joiner(Converter, Generic[T]):
    """Attaches each table to its `ShardPass`.

    The table therefore stays in memory for as long as an earlier stage holds that shard.
    """

    reason = filter_reason = "no row"

    def __init__(self, stage: join, context: Context) -> None:
        super().__init__(context)
        self._stage = stage
        # By the id of a ShardPass, for as long as it lives. With the table comes a copy of the
        # ShardPass. Output addresses use that, so that later buffers do not keep the table.
        self._attached: dict[int, tuple[T, ShardPass]] = {}

    def _table_of(self, sample: Sample, pass_number: int) -> T:
        raise NotImplementedError

    def _fill(self, joined: Sample, sample: Sample, table: T) -> Collection[str] | None:
        """Adds the sample's row to `joined`. Returns the new fields, or None without a row."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        """Bypasses `convert_item` for plain samples, because it costs as much as the join."""
        convert, guard = self.convert, self.starvation
        has_yielded = False
        for item in self.items():
            joined = convert(item) if type(item) is dict and "__key__" in item else None
            if joined:
                guard.misses = 0
            else:
                joined = self.convert_item(item, convert)
            if joined:
                has_yielded = True
                yield joined
        if not has_yielded and self.context.should_yield:
            guard.at_the_end()

    def convert(self, sample: Sample) -> Sample | None:
        stage = self._stage
        address: Address = sample.get(ADDRESS, ())
        joined = sample.copy()
        # A ShardPass without a location was unpickled from another process. Such objects are cached
        # for a long time, so do not attach a table to them.
        if address and address[0].location:
            table, twin = self._attached.get(id(address[0])) or self._attach(sample, address[0])
            joined[ADDRESS] = twin, *address[1:]
        else:
            table = self._table_of(sample, 0)
        added = self._fill(joined, sample, table)
        if added is None:
            if stage.missing == "drop":
                return None
            if stage.missing == "error":
                raise _no_row(sample, table)
            joined.update(dict.fromkeys(table.fields))
            added = table.fields
        for name in added:
            if name in sample:
                if not stage.may_replace and not _is_empty(sample[name]):
                    raise overwritten_by_join(name, sample)
                if joined[name] is None:
                    joined[name] = sample[name]
        return joined

    def convert_item(self, item: Any, convert: Callable[[Sample], Sample | None]) -> Any:
        return super().convert_item(item, self._in_a_batch if type(item) is list else convert)

    def _in_a_batch(self, sample: Sample) -> Sample:
        joined = self.convert(sample)
        if joined is None:
            raise BrokenSample(f"{self._stage.location.name} has no row for it")
        return joined

    def _attach(self, sample: Sample, shard: ShardPass) -> tuple[T, ShardPass]:
        stage = self._stage
        table = self._table_of(sample, shard.pass_number)
        origin = FieldOrigin(stage.location, stage.may_replace)
        origins = {**shard.origins, **dict.fromkeys(table.fields, origin)}
        twin = shard.replace(has_payload=shard.has_payload or table.has_bytes, origins=origins)
        self._attached[id(shard)] = table, twin
        weakref.finalize(shard, self._attached.pop, id(shard), None)
        return self._attached[id(shard)]


class _FolderJoiner(_Joiner[FolderTable]):
    def __init__(self, stage: join, context: Context) -> None:
        super().__init__(stage, context)
        assert stage.folder is not None
        self._folder = stage.folder
        self._loads = LoadsAhead(context, self._folder.load)

    def items(self) -> Iterable[Any]:
        return self._loads

    def _table_of(self, sample: Sample, pass_number: int) -> FolderTable:
        return self._folder

    def _fill(self, joined: Sample, sample: Sample, table: FolderTable) -> Collection[str] | None:
        row: Sample | None = self._loads.result(sample)
        joined.update(row or {})
        return row

    def restore_samples(self, addresses: Sequence[Any]) -> list[Any]:
        return self._loads.restored(self.upstream.restore_samples(addresses), self.convert_again)


class _TableJoiner(_Joiner[Table]):
    def __init__(self, stage: join, context: Context) -> None:
        super().__init__(stage, context)
        self._versions = Versions(context.state.get("tables", ""))
        kept = _KEPT if context.flow.has_passes else _KEPT_FOR_STOCK
        self._recent: LRUCache[Any, Table] = LRUCache(kept)
        self._only: Table | None = None
        self._tables = stage.shard_tables(context.link if stage.is_by_shard else None)
        self._loads: LoadsAhead | None = None
        if any(own and isinstance(own.table, TarGroups) for own in self._tables.groups.values()):
            self._loads = LoadsAhead(context, self._load_row)

    def items(self) -> Iterable[Any]:
        return self._loads or self.upstream

    async def _load_row(self, sample: Sample) -> LoadedRow | None:
        groups = self._tables.groups.get(shard_of(sample, self.context.link))
        if groups and isinstance(groups.table, TarGroups):
            return await groups.table.load(sample.get("__key__"))
        return None

    def _fill(self, joined: Sample, sample: Sample, table: Table) -> Collection[str] | None:
        if self._loads and isinstance(table, TarGroups):
            return table.fill_from(joined, self._loads.result(sample))
        if table.fill(joined, sample.get("__key__")):
            return table.fields
        # Groups have the samples' own keys. There, another key would be another sample's.
        if not isinstance(table, HeldGroups | TarGroups):
            for key in other_keys_of(sample):
                if table.fill(joined, key):
                    return table.fields
        return None

    def _table_of(self, sample: Sample, pass_number: int) -> Table:
        stage = self._stage
        if not stage.is_by_shard:
            if self._only is not None:
                return self._only
            if pass_number not in self._recent:
                self._recent[pass_number] = stage.only_table()
            table = self._recent[pass_number]
            if isinstance(table, HeldTable):
                self._only = table
            return table
        shard = shard_of(sample, self.context.link)
        if (shard, pass_number) not in self._recent:
            address = address_of(sample)
            shard_pass = address[0] if address else NO_PASS
            name, table = self._tables.open(shard, shard_pass, sample.get("__key__"))
            if stage.missing == "keep" and not table.keys and not table.fields:
                table.fields = self._tables.usual_fields  # so that batches have the same fields
            self._versions.note(name, table)
            self._recent[shard, pass_number] = table
        return self._recent[shard, pass_number]

    def restore_samples(self, addresses: Sequence[Any]) -> list[Any]:
        """Joins one shard at a time, because a large buffer's tables may not all fit in memory."""
        items = self.upstream.restore_samples(addresses)
        by_shard: dict[tuple[ShardPass, ...], list[Sample]] = defaultdict(list)
        for item in items:
            for_each_sample(item, lambda sample: by_shard[address_of(sample)[:1]].append(sample))
        joined: dict[int, Sample | None] = {}
        for shards, samples in by_shard.items():
            if self._loads:
                converted = self._loads.restored(samples, self.convert_again)
            else:
                converted = list(map(self.convert_again, samples))
            joined.update(zip(map(id, samples), converted, strict=True))
            if shards and len(by_shard) > 1:
                self._attached.pop(id(shards[0]), None)
        return [for_each_sample(item, lambda sample: joined[id(sample)]) for item in items]

    def state_dict(self) -> State:
        return {"tables": self._versions.text}
