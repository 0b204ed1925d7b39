"""The `fetch` stage."""

import asyncio
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, NamedTuple

from pipeline.base.arguments import check_int, one_of
from pipeline.base.batch_address import for_each_sample
from pipeline.base.errors import ArgumentError, BrokenSample, DataError, NotFound
from pipeline.base.limits import MEMBER_BYTES
from pipeline.base.sample import (
    ADDRESS,
    Sample,
    ShardPass,
    address_of,
    as_sample,
    field_names,
    label,
    loader_of,
    payload_bytes,
)
from pipeline.chain.declarations import State
from pipeline.chain.traits import MAP_TRAITS
from pipeline.media.file_types import extension_of
from pipeline.runtime.context import Context, Report, Runner
from pipeline.stages.builtin_stage import BuiltinStage
from pipeline.stages.joining.join import overwritten_by_join
from pipeline.stages.per_sample import Converter
from pipeline.storage.access import load_object
from pipeline.storage.location import Location
from pipeline.storage.options import Storage
from pipeline.storage.remote.transport import in_background
from pipeline.storage.urls import LOCAL, site_of


class fetch(BuiltinStage):
    """Loads the bytes of samples or batches concurrently, and keeps their order.

    What it loads depends on where the samples come from:

    - After `read_addresses`, it loads the sample's members. It verifies them against the
      sidecar's checksum, unless the shard was scanned.
    - After `files`, it loads the sample's files.
    - After `read_records`, it loads the files whose paths are in the columns that `field` names.

    In the first two cases, a field that you have already set is kept, and the member or file of
    that name is ignored. In the third case, it is an error if the sample already has the new field.

    Args:
        field: The column that holds a record's path. The bytes go into a field named after the
            file's extension, such as `png`. With a list of columns, each file goes into
            `COLUMN.EXT`, such as `mask.png`.
        prefix: With `field`, the folder that relative paths start from. The default is the record
            list's folder.
        missing: What to do if a file does not exist. "error" raises. "replace" drops the sample, or
            in a batch replaces it with a stand-in.
        concurrency: The maximum number of requests in flight.
        max_bytes: The maximum number of bytes loaded ahead. One batch is always loaded whole. A
            file of unknown size is assumed to be as large as the largest so far.
        storage: With `field`, options for the store that holds the files, such as `endpoint_url`.
            The default is the source's options. Credentials go only to a host that you name. See
            docs/storage.md#what-a-dataset-can-reach.

    Example:
        >>> addresses = wds.DataPipeline(wp.shards("data/"), wp.read_addresses())
        >>> next(iter(addresses.compose(wp.fetch())))["jpg"][:2] == bytes.fromhex("ffd8")
        True
    """

    kind = "fetch"

    def __init__(
        self,
        field: str | Sequence[str] | None = None,
        *,
        prefix: str | None = None,
        missing: str = "error",
        concurrency: int = 32,
        max_bytes: int = 256 << 20,
        storage: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.field = _checked(field)
        self.prefix = str(prefix).rstrip("/") + "/" if prefix else None
        self.columns = [self.field] if isinstance(self.field, str) else self.field or []
        self.traits = replace(
            MAP_TRAITS, has_payload=True, keeps_sizes=True, fetches=tuple(self.columns or [""])
        )
        self.missing = one_of("missing", missing, ("error", "replace"))
        self.concurrency = check_int("concurrency", concurrency)
        self.max_bytes = check_int("max_bytes", max_bytes)
        self.storage = None if storage is None else Storage.parse(storage)

    def config(self) -> State:
        return {"field": self.field}

    def run(self, items: Any, context: Context) -> Runner:
        return _Fetcher(self, context)


def _checked(field: Any) -> str | list[str] | None:
    if field is None or isinstance(field, str):
        return field
    columns = list(field) if isinstance(field, Iterable) else []
    if not columns or not all(isinstance(column, str) and column for column in columns):
        raise ArgumentError(f"field must be a column's name or a list of them, not {field!r}")
    return list(dict.fromkeys(columns))


_Loads = dict[tuple[int, str | None], Future[Any]]  # keyed by (id(sample), column)


class _Pending(NamedTuple):
    item: Any
    loads: _Loads
    lengths: list[int]  # the bytes of each load, or 0 if unknown
    reports: list[Report]


class _Fetcher(Converter):
    """Loads items ahead of the one that it yields.

    The upstream reports for an item are held back until that item is yielded. Otherwise a saved
    state would skip the items that were only loaded ahead.
    """

    reason = "missing"

    def __init__(self, stage: fetch, context: Context) -> None:
        super().__init__(context)
        context.due = []
        self._stage = stage
        self._requests = asyncio.Semaphore(stage.concurrency)
        self._largest = 0  # bytes of the largest file so far: the estimate for an unknown size
        self._loads: _Loads = {}

    def __iter__(self) -> Iterator[Any]:
        for pending in self._in_order((item, self.upstream.reports()) for item in self.upstream):
            self.context.pass_on(pending.reports)
            item = self.convert_item(pending.item, self.convert)
            if item is not None:
                yield item
        self.context.pass_on(self.upstream.reports())

    def restore_samples(self, addresses: Sequence[Any]) -> list[Any]:
        items = self.upstream.restore_samples(addresses)
        loaded = self._in_order((item, []) for item in items if item is not None)
        restored = []
        for item in items:
            if item is not None:
                item = for_each_sample(next(loaded).item, self.convert_again)
            restored.append(item)
        return restored

    def convert_out_of_turn(self, sample: Sample) -> Sample:
        current = self._loads
        self._loads = self._begin(sample, []).loads
        try:
            return self.convert(sample)
        finally:
            self._loads = current

    def _in_order(self, items: Iterator[tuple[Any, list[Report]]]) -> Iterator[_Pending]:
        """Yields each item once its loads have started. Loads ahead as far as the caps allow."""
        window: deque[_Pending] = deque()
        try:
            while True:
                # Refill in groups, which takes less CPU time than starting samples one by one.
                if len(window) <= 3 * self._stage.concurrency // 2:
                    self._refill(window, items)
                if not window:
                    return
                self._loads = window[0].loads
                yield window[0]
                window.popleft()
        finally:
            for pending in window:
                for load in pending.loads.values():
                    load.cancel()

    def _refill(self, window: deque[_Pending], items: Iterator[tuple[Any, list[Report]]]) -> None:
        if self._has_room(window):
            for item, reports in items:
                window.append(self._begin(item, reports))
                if not self._has_room(window):
                    return

    def _has_room(self, window: deque[_Pending]) -> bool:
        if not window:
            return True
        stage = self._stage
        lengths = [length for pending in window for length in pending.lengths]
        expected = sum(lengths) + lengths.count(0) * (self._largest or stage.max_bytes)
        # Queue twice `concurrency` loads, so that requests continue while the consumer waits for
        # the oldest item and processes it.
        if len(lengths) >= 2 * stage.concurrency:
            return False
        return expected * (1 + 1 / len(window)) <= stage.max_bytes

    def _begin(self, item: Any, reports: list[Report]) -> _Pending:
        samples = [as_sample(s, "fetch()") for s in (item if isinstance(item, list) else [item])]
        columns: Sequence[str | None] = self._stage.columns or (None,)
        loads: _Loads = {}
        for sample in samples:
            for column in columns:
                loads[id(sample), column] = in_background(self._load(sample, column))
        lengths = [0] * len(loads)
        if self._stage.field is None:
            lengths = [address[2] if address else 0 for address in map(address_of, samples)]
        return _Pending(item, loads, lengths, reports)

    async def _load(self, sample: Sample, column: str | None) -> Any:
        async with self._requests:
            if column is not None:
                location = self._location_of(sample, column)
                return location, await load_object(location, MEMBER_BYTES)
            loader = loader_of(sample)
            if loader is None:
                raise ArgumentError(
                    f"fetch() does not know where the bytes of {label(sample)} are. Put it after "
                    "read_addresses() or files(), or name the column of paths with field=, one of "
                    f"{field_names(sample)}"
                )
            return await loader.load(sample)

    def _location_of(self, sample: Sample, column: str) -> Location:
        stage = self._stage
        path = sample.get(column)
        if not isinstance(path, str) or not path:
            raise DataError(
                f"{label(sample)} has no path in {column!r}. Its fields are {field_names(sample)}"
            )
        holder, start = _written_in(sample, column)
        if stage.storage is not None:
            holder = holder.with_storage(stage.storage)
            if stage.prefix or stage.storage.trusted:  # the user has said which host they are for
                holder = replace(holder, storage=holder.storage.given_with(stage.prefix or "."))
        if stage.prefix:
            holder = replace(holder, storage=holder.storage.trusting(stage.prefix))
        return holder.resolve(path, stage.prefix or start)

    def convert(self, sample: Sample) -> Sample:
        stage = self._stage
        if stage.field is None:
            loaded = self._loaded(sample, None)
            shard, _, length = sample[ADDRESS][:3]
            members = shard.loader.members(sample, loaded)
            if not length:
                self._largest = max(self._largest, payload_bytes(members))
            return _with_members(sample, members)
        files = {}
        for column in stage.columns:
            location, data = self._loaded(sample, column)
            self._largest = max(self._largest, len(data))
            extension = extension_of(location.name) or "bin"
            name = f"{column}.{extension}" if isinstance(stage.field, list) else extension
            if name in sample and name != column:
                raise ArgumentError(
                    f"fetch({stage.field!r}) would overwrite the {name} of {label(sample)}. "
                    "First rename that field with wds.rename(), or inside batches with "
                    "map_samples()."
                )
            files[name] = data
        return sample | files

    def _loaded(self, sample: Sample, column: str | None) -> Any:
        try:
            return self._loads[id(sample), column].result()
        except NotFound as error:
            if self._stage.missing == "replace":
                raise BrokenSample(str(error)) from None
            raise NotFound(
                f"{error}. To continue without it, pass fetch(missing='replace')."
            ) from None


def _written_in(sample: Sample, column: str) -> tuple[Location, str | None]:
    """Returns the file that the column came from, and `start` for resolving its paths."""
    address = address_of(sample)
    shard: Location | None = address[0].location if address else None
    if shard is None:  # a stock stage has read the sample
        url = str(sample.get("__url__", ""))
        return Location("list" if site_of(url) == LOCAL else url), None
    origin = address[0].origins.get(column)
    # A column that may replace a field keeps the shard's own value where its cell is null.
    if origin is None or (origin.may_replace and site_of(origin.place.url) == LOCAL):
        return shard, None
    return Location(origin.place.url, shard.bound_storage), shard.url


def _with_members(sample: Sample, members: Sample) -> Sample:
    """Returns the sample with its members added.

    A field that the user has set takes precedence, as it would after `read_tars`. A member does
    replace an unchanged entry from the sample's JSON, and a null from a joined table.
    """
    shard: ShardPass = sample[ADDRESS][0]
    whole = sample.copy()
    for name, member in members.items():
        if name not in sample:
            whole[name] = member
        elif name in shard.origins:
            if not shard.origins[name].may_replace:
                raise overwritten_by_join(name, sample)
            if sample[name] is None:
                whole[name] = member
        elif shard.loader and shard.loader.is_placeholder(sample, name):
            whole[name] = member
    return whole
