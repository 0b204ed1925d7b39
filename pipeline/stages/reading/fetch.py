"""The `fetch` stage."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pipeline.base.arguments import check_int, one_of
from pipeline.base.errors import ArgumentError, BrokenSample, DataError, NotFound
from pipeline.base.limits import SAMPLE_BYTES
from pipeline.base.sample import (
    ADDRESS,
    WINDOW,
    Sample,
    ShardPass,
    address_of,
    field_names,
    label,
    loader_of,
)
from pipeline.chain.declarations import State
from pipeline.chain.traits import CONVERTER_TRAITS
from pipeline.media.file_types import extension_named
from pipeline.media.image_lists import matches
from pipeline.media.kinds import extension_for
from pipeline.media.video.time_window import is_set
from pipeline.runtime.context import Context, Runner
from pipeline.stages.builtin_stage import BuiltinStage
from pipeline.stages.joining.joiners import overwritten_by_join
from pipeline.stages.loading_ahead import CONCURRENCY, MAX_BYTES, LoadsAhead
from pipeline.stages.per_sample import Converter
from pipeline.storage.location import Location
from pipeline.storage.options import Storage
from pipeline.storage.spellings import load_listed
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

    If a sample has a `__window__`, only that part of a long mp4 is loaded. See
    docs/video.md#windows.

    Args:
        field: The column that holds a record's path. The bytes go into a field named after the
            file's extension, such as `png`, or else after its format. With a list of columns, each
            file goes into `COLUMN.EXT`, such as `mask.png`. A cell that holds a list of paths is
            replaced by a list of their bytes. An empty cell is an error, unless a later
            `decode_images(into=)` reads it.
        prefix: With `field`, the folder that relative paths start from. The default is the record
            list's folder.
        missing: What to do if a file does not exist. "error" raises. "replace" drops the sample, or
            in a batch replaces it with a stand-in.
        concurrency: The maximum number of requests in flight.
        max_bytes: The maximum number of bytes loaded ahead. One batch is always loaded whole.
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
        concurrency: int = CONCURRENCY,
        max_bytes: int = MAX_BYTES,
        storage: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.field = _checked(field)
        self.prefix = str(prefix).rstrip("/") + "/" if prefix else None
        self.columns = [self.field] if isinstance(self.field, str) else self.field or []
        self.traits = replace(
            CONVERTER_TRAITS,
            has_payload=True,
            keeps_sizes=True,
            fetches=tuple(self.columns or [""]),
        )
        self.missing = one_of("missing", missing, ("error", "replace"))
        self.concurrency = check_int("concurrency", concurrency)
        self.max_bytes = check_int("max_bytes", max_bytes)
        self.storage = None if storage is None else Storage.parse(storage)

    def config(self) -> State:
        return {"field": self.field}

    def settings(self) -> dict[str, Any]:
        settings = {}
        if self.prefix:
            settings["prefix"] = self.prefix
        if self.missing != "error":
            settings["missing"] = self.missing
        return settings

    def location_of(self, sample: Sample, column: str, path: Any) -> Location:
        if not isinstance(path, str) or not path:
            raise DataError(
                f"{label(sample)} has no path in {column!r}. Its fields are {field_names(sample)}"
            )
        holder, start = _written_in(sample, column)
        if self.storage is not None:
            holder = holder.with_storage(self.storage)
            if self.prefix or self.storage.trusted:  # the user has said which host they are for
                holder = replace(holder, storage=holder.storage.given_with(self.prefix or "."))
        if self.prefix:
            holder = replace(holder, storage=holder.storage.trusting(self.prefix))
        return holder.resolve(path, self.prefix or start)

    def run(self, items: Any, context: Context) -> Runner:
        return _Fetcher(self, context)


def _checked(field: Any) -> str | list[str] | None:
    if field is None or isinstance(field, str):
        return field
    columns = list(field) if isinstance(field, Iterable) else []
    if not columns or not all(isinstance(column, str) and column for column in columns):
        raise ArgumentError(f"field must be a column's name or a list of them, not {field!r}")
    return list(dict.fromkeys(columns))


class _Fetcher(Converter):
    reason = "missing"

    def __init__(self, stage: fetch, context: Context) -> None:
        super().__init__(context)
        self._stage = stage
        further = [traits.further_images for traits in context.link.later]
        self._may_be_empty = {c for c in stage.columns if any(matches(c, own) for own in further)}
        if stage.field is None:
            self._loads = LoadsAhead(
                context, _load_at_address, stage.concurrency, stage.max_bytes, _length_at_address
            )
        else:
            self._loads = LoadsAhead(
                context, self._load_columns, stage.concurrency, stage.max_bytes
            )

    def __iter__(self) -> Iterator[Any]:
        for item in self._loads:
            item = self.convert_item(item, self.convert)
            if item is not None:
                yield item

    def restore_samples(self, addresses: Sequence[Any]) -> list[Any]:
        return self._loads.restored(self.upstream.restore_samples(addresses), self.convert_again)

    def convert(self, sample: Sample) -> Sample:
        try:
            loaded = self._loads.result(sample)
        except NotFound as error:
            if self._stage.missing == "replace":
                raise BrokenSample(str(error)) from None
            raise NotFound(
                f"{error}. To continue without it, pass fetch(missing='replace')."
            ) from None
        if self._stage.field is None:
            return _with_members(sample, sample[ADDRESS][0].loader.members(sample, loaded))
        files: Sample = loaded
        return sample | files

    async def _load_columns(self, sample: Sample) -> Sample:
        """Returns the new fields."""
        stage = self._stage
        files: Sample = {}
        for column in stage.columns:
            cell = sample.get(column)
            if column in self._may_be_empty and not cell:
                files[column] = []
                continue
            if isinstance(cell, list):
                files[column] = await self._load_list(sample, column)
                continue
            location = stage.location_of(sample, column, cell)
            data = await load_listed(location, sample.get(WINDOW))
            extension = extension_named(location.name) or extension_for(data) or "bin"
            name = f"{column}.{extension}" if isinstance(stage.field, list) else extension
            if name in sample and name != column:
                raise ArgumentError(
                    f"fetch({stage.field!r}) would overwrite the {name} of {label(sample)}. "
                    "First rename that field with wds.rename(), or inside batches with "
                    "map_samples()."
                )
            files[name] = data
        return files

    async def _load_list(self, sample: Sample, column: str) -> list[bytes | None]:
        """A missing entry stays None, since another column may list something in its place."""
        files: list[bytes | None] = []
        total = 0
        for entry in sample[column]:
            if entry and not isinstance(entry, bytes):
                entry = await load_listed(self._stage.location_of(sample, column, entry))
                total += len(entry)
                SAMPLE_BYTES.check(total, f"The bytes in the {column} of {label(sample)}")
            files.append(entry or None)
        return files


async def _load_at_address(sample: Sample) -> Any:
    loader = loader_of(sample)
    if loader is None:
        raise ArgumentError(
            f"fetch() does not know where the bytes of {label(sample)} are. Put it after "
            "read_addresses() or files(), or name the column of paths with field=, one of "
            f"{field_names(sample)}"
        )
    return await loader.load(sample)


def _length_at_address(sample: Sample) -> int:
    address = address_of(sample)
    return int(address[2]) if address and not is_set(sample.get(WINDOW)) else 0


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
    replace an unchanged entry from the sample's JSON, and a null from a joined table. An empty
    member, such as the `txt` of a loose image without a caption, gives way to a joined value.
    """
    shard: ShardPass = sample[ADDRESS][0]
    whole = sample.copy()
    for name, member in members.items():
        if name not in sample:
            whole[name] = member
        elif name in shard.origins:
            if not shard.origins[name].may_replace and member != b"":
                raise overwritten_by_join(name, sample)
            if sample[name] is None:
                whole[name] = member
        elif shard.loader and shard.loader.is_placeholder(sample, name):
            whole[name] = member
    return whole
