"""Runs a `join` on one reader: finds each sample's table, and adds its row."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, Generic, Protocol, TypeVar

from cachetools import LRUCache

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
from pipeline.chain.declarations import State
from pipeline.chain.links import Link
from pipeline.runtime.context import Context
from pipeline.stages.joining.finding import shard_of
from pipeline.stages.joining.folder_table import FolderTable
from pipeline.stages.joining.groups import HeldGroups, LoadedRow, TarGroups
from pipeline.stages.joining.shard_tables import ShardTables
from pipeline.stages.joining.table import HeldTable, Table
from pipeline.stages.joining.versions import Versions
from pipeline.stages.loading_ahead import LoadsAhead
from pipeline.stages.per_sample import Converter
from pipeline.stages.sources.folder.entries import other_keys_of
from pipeline.storage.location import Location

T = TypeVar("T", Table, FolderTable)

# How many recently used tables stay cached. More are cached if a stock stage reads the shards,
# because it does not signal the end of a shard. Slices come from all shards, which no small cache
# could cover, so most slices load their table again.
_KEPT, _KEPT_FOR_STOCK = 4, 16


class JoinStage(Protocol):
    """What the joiners need of `join`."""

    location: Location
    is_by_shard: bool
    may_replace: bool
    missing: str

    def only_table(self) -> Table: ...

    def shard_tables(self, link: Link | None) -> ShardTables: ...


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

    def __init__(self, stage: JoinStage, context: Context) -> None:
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


class FolderJoiner(_Joiner[FolderTable]):
    def __init__(self, stage: JoinStage, folder: FolderTable, context: Context) -> None:
        super().__init__(stage, context)
        self._folder = folder
        self._loads = LoadsAhead(context, folder.load)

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


class TableJoiner(_Joiner[Table]):
    def __init__(self, stage: JoinStage, context: Context) -> None:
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
