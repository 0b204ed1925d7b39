"""The `read_addresses` stage."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, count
from typing import Any

from pipeline.base.errors import ArgumentError, NotFound
from pipeline.base.limits import DOCUMENT_BYTES
from pipeline.base.sample import (
    ADDRESS,
    IN_RANGES,
    Address,
    Sample,
    ShardPass,
    ShardSlice,
    is_reserved,
)
from pipeline.chain.declarations import State
from pipeline.formats.indexes.sidecar import SUFFIX, Sidecar
from pipeline.formats.indexes.sidecar_rows import row_of
from pipeline.formats.tar.header import BLOCK
from pipeline.runtime.context import Context, Runner
from pipeline.stages.reading.half_samples import check_headers
from pipeline.stages.reading.known import Known
from pipeline.stages.reading.reading_stage import Handler, ReadingStage
from pipeline.stages.reading.shard import Shard, range_among
from pipeline.stages.reading.tar_loaders import (
    SidecarLoader,
    TarLoader,
    check_unchanged,
    stale_sidecar,
)
from pipeline.stages.reading.tar_shard import SkimmedTar, Tar
from pipeline.storage.access import load_object
from pipeline.storage.location import Location
from pipeline.storage.remote.transport import in_background
from pipeline.storage.urls import redacted

_NUMBERS = list(range(10_000))  # sample numbers; all shards share these objects to save memory
_BYTES_PER_ROW = 300  # of a parsed sidecar in memory


class read_addresses(ReadingStage):
    """Yields the samples of tar shards without their bytes.

    Use it in place of `read_tars`. Each sample has `height`, `width` and fields from its JSON, so
    you can filter, shuffle and bucket samples before `fetch` loads them. This information comes
    from the sidecars that `wds-pipeline index` writes, or from scanning the tars. See
    docs/choosing.md#three-ways-to-read-tars.

    Args:
        scan: Whether to scan the tars instead of reading sidecars. If so, this stage must come
            after `split`.
        fields: With `scan=True`, the entries of each sample's JSON to keep. The default is all of
            them.
        sidecars: The folder of the sidecars, if they are not beside the shards.
        interleave: How many shards are open at once. The stage takes one sample from each in turn.
        handler: Called with the error from a damaged shard, as in webdataset. It returns True to
            skip the rest of that shard, or False to end the stream. Without a handler, the error is
            raised.
        storage: Options for the store, such as `endpoint_url`. You need them here only after a
            stock source. See docs/storage.md.

    Example:
        >>> addresses = wds.DataPipeline(wp.shards("data/"), wp.read_addresses())
        >>> sample = next(iter(addresses))
        >>> "height" in sample, "jpg" in sample
        (True, False)
    """

    kind = "read_addresses"

    def __init__(
        self,
        *,
        scan: bool = False,
        fields: Sequence[str] | None = None,
        sidecars: str | os.PathLike[str] | None = None,
        interleave: int = 4,
        handler: Handler | None = None,
        storage: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(interleave, handler, storage)
        self._folder = None if sidecars is None else os.fspath(sidecars).rstrip("/")
        self.scan = bool(scan)
        self.traits = replace(self.traits, reads_whole_shards=self.scan)
        if scan and sidecars is not None:
            raise ArgumentError("scan=True reads no sidecars. Pass either scan= or sidecars=.")
        if fields is not None and not scan:
            raise ArgumentError(
                "fields= needs scan=True. To choose the fields in sidecars, use "
                "`wds-pipeline index --fields`."
            )
        are_names = isinstance(fields, list | tuple) and all(isinstance(f, str) for f in fields)
        if fields is not None and (not are_names or any(map(is_reserved, fields))):
            raise ArgumentError(
                f"fields must be a list of names, not {fields!r}. Names like __x__ are reserved."
            )
        self._fields = None if fields is None else list(fields)

    def config(self) -> State:
        if self.scan:
            return super().config() | {"scan": True, "fields": self._fields}
        return super().config()

    def run(self, items: Any, context: Context) -> Runner:
        if self.scan and any(traits.splits for traits in context.link.later):
            raise ArgumentError(
                "read_addresses(scan=True) comes before the split, so every reader would scan "
                "every shard. Put split() before it, or write sidecars with `wds-pipeline index`."
            )
        return super().run(items, context)

    def open_shard(self, location: Location, head_bytes: int, known: Known) -> Shard:
        if self.scan:
            return _ScannedTar(location, head_bytes, known, self._fields)
        if self._folder is not None:
            name = redacted(location.url).rpartition("/")[2]
            storage = location.storage.given_with(self._folder)
            sidecar = Location(f"{self._folder}/{name}{SUFFIX}", storage)
            return _IndexedTar(location, head_bytes, known, sidecar)
        beside = [place.with_suffix(SUFFIX) for place in location.places()]
        sidecar = location.sidecar or replace(beside[0], fallbacks=tuple(beside[1:]))
        return _IndexedTar(location, head_bytes, known, sidecar)


class _IndexedTar(Tar):
    """A tar whose samples are listed from its sidecar."""

    burst_bytes = 1 << 40  # no limit, since its samples come without their bytes
    has_payload = False

    def __init__(
        self, location: Location, head_bytes: int, known: Known, sidecar: Location
    ) -> None:
        super().__init__(location, head_bytes, known)
        self._sidecar_name = sidecar.name
        self._shared_numbers: dict[Any, Any] = {}
        self._loading = None
        if not known.has("sidecar"):
            self._loading = in_background(load_object(sidecar, DOCUMENT_BYTES))

    def _load(self) -> tuple[Sidecar, SidecarLoader]:
        return self.known.once("sidecar", self._parse)

    def _parse(self) -> tuple[Sidecar, SidecarLoader]:
        assert self._loading is not None
        self.check_fetchable("split late")
        try:
            sidecar = Sidecar.loads(self._loading.result(), self._sidecar_name)
        except NotFound as error:
            raise NotFound(
                f"{error}. Write the sidecars with `wds-pipeline index`, or use "
                "read_addresses(scan=True) after split()."
            ) from None
        stamp, info = sidecar.stamp, self.file.info
        if not self.file.is_local and info.size > len(info.head):
            # The ends would cost every reader requests, and `fetch` checks each sample's bytes.
            stamp = stamp._replace(ends="")
        check_unchanged(self.file, stamp)
        # Earlier releases indexed half samples too.
        if sidecar.shard_ends is None and len(set(sidecar.keys)) < len(sidecar.keys):
            check_headers(self.file, Known())  # `self.known` is locked during this parse
        self.known.nbytes += _BYTES_PER_ROW * len(sidecar.keys)
        return sidecar, SidecarLoader(self.file, sidecar)

    def samples(self, shard_pass: ShardPass, offset: int, first: int) -> Iterator[Sample]:
        sidecar, loader = self._load()
        row = loader.row_at(offset)
        numbers = chain(_NUMBERS[row:], count(max(row, len(_NUMBERS))))
        return self._rows(shard_pass, range(row, len(sidecar.keys)), numbers)

    def samples_in(self, shard_pass: ShardPass, start: int, stop: int) -> Iterator[Sample]:
        sidecar, loader = self._load()
        rows = range(loader.row_at(start), loader.row_at(stop))
        return self._rows(shard_pass, rows, [sidecar.offsets[row] // BLOCK for row in rows])

    def samples_at(self, shard_pass: ShardPass, addresses: Sequence[Address]) -> Iterator[Sample]:
        sidecar, loader = self._load()
        for address in addresses:
            rows = range(loader.row_at(address[1]), len(sidecar.keys))
            sample = next(self._rows(shard_pass, rows, [address[3]]), None)
            if sample is None or sample[ADDRESS] != address:
                raise stale_sidecar(self.file.name, f"it has no sample at byte {address[1]}")
            yield sample

    def range_of(self, part: ShardSlice) -> tuple[int, int] | None:
        if part.cut == IN_RANGES:
            return super().range_of(part)
        sidecar, _ = self._load()
        return range_among(sidecar.offsets, self.file.info.size, part)

    def why_not_sliceable(self) -> str:
        return ""

    def estimate_samples(self, places: Sequence[float]) -> float:
        sidecar, _ = self._load()
        return len(sidecar.keys)

    def _rows(self, shard_pass: ShardPass, rows: range, numbers: Iterable[int]) -> Iterator[Sample]:
        sidecar, loader = self._load()
        shard_pass.loader = loader
        # A buffer may hold a million samples, so equal numbers share one object.
        share = self._shared_numbers.setdefault
        url = self.file.name
        for row, number in zip(rows, numbers, strict=False):
            height, width, length = sidecar.heights[row], sidecar.widths[row], sidecar.lengths[row]
            sample = {
                "__key__": sidecar.keys[row],
                "__url__": url,
                "height": share(height, height),
                "width": share(width, width),
                ADDRESS: (shard_pass, sidecar.offsets[row], share(length, length), number),
            }
            if sidecar.fields:
                sample = {name: column[row] for name, column in sidecar.fields.items()} | sample
            yield sample

    def close(self) -> None:
        if self._loading is not None:
            self._loading.cancel()
        super().close()


class _ScannedTar(SkimmedTar):
    """A tar without a sidecar, whose samples are measured as it is skimmed."""

    def __init__(
        self, location: Location, head_bytes: int, known: Known, fields: Sequence[str] | None
    ) -> None:
        super().__init__(location, head_bytes, known)
        self._fields = fields
        self.finish = self._without_bytes

    def _begin(self, shard_pass: ShardPass) -> None:
        self.check_fetchable("be scanned")
        shard_pass.loader = TarLoader(self.file)

    def samples(self, shard_pass: ShardPass, offset: int, first: int) -> Iterator[Sample]:
        self._begin(shard_pass)
        return super().samples(shard_pass, offset, first)

    def samples_at(self, shard_pass: ShardPass, addresses: Sequence[Address]) -> Iterator[Sample]:
        self._begin(shard_pass)
        return map(self._without_bytes, super().samples_at(shard_pass, addresses))

    def _without_bytes(self, sample: Sample) -> Sample:
        shard_pass, offset = sample[ADDRESS][:2]
        loader: TarLoader = shard_pass.loader
        row = row_of(sample, None, with_json=self._fields != [])
        loader.note_row(offset, row)
        if self._fields is None:
            # Intern the names, or each sample would keep its own copies of them.
            fields = {sys.intern(n): v for n, v in row.metadata.items() if not is_reserved(n)}
            loader.optional_fields.update(fields)
        else:
            fields = {name: row.metadata.get(name) for name in self._fields}
        for name in fields.keys() & sample.keys():
            loader.note_entry(offset, name, fields[name])
        own = {name: sample[name] for name in ("__key__", "__url__", ADDRESS)}
        height, width = row.size
        return fields | own | {"height": height, "width": width}
