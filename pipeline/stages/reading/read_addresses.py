"""The `read_addresses` stage."""

import os
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, count, islice, repeat
from typing import Any, NamedTuple

from pipeline.core.errors import DataError, NotFound
from pipeline.core.limits import DOCUMENT_BYTES
from pipeline.core.sample import ADDRESS, Address, Sample, ShardPass, Size
from pipeline.formats.sidecar import SUFFIX, Sidecar
from pipeline.stages.reading.interleave import Handler, Reader
from pipeline.stages.reading.shard import Shard
from pipeline.storage.access import load_object
from pipeline.storage.content import Content
from pipeline.storage.location import Location, redacted
from pipeline.storage.transport import in_background

_NUMBERS = list(range(10_000))  # of samples in a shard, as objects that all shards share


class read_addresses(Reader):
    """Yields samples without their bytes, from the sidecars that `wds-pipeline index` writes.

    It takes the place of `read_tars`. Each sample has `height`, `width` and the indexed fields, so
    it can be filtered, shuffled and bucketed before `fetch` loads it.

    Args:
        sidecars: Their folder, if they are not beside the shards.
        interleave: How many shards are open at once. They give a sample each in turn.
        handler: Called with a damaged shard's error, as in webdataset. True skips the rest of that
            shard, and False ends the stream. Without it, the error is raised.
        storage: Options for the store, such as `endpoint_url`. They are needed only after a stock
            source.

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
        sidecars: str | os.PathLike[str] | None = None,
        interleave: int = 4,
        handler: Handler | None = None,
        storage: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(interleave, handler, storage)
        self._folder = None if sidecars is None else os.fspath(sidecars).rstrip("/")

    def open_shard(self, location: Location) -> Shard:
        if self._folder is not None:
            name = redacted(location.url).rpartition("/")[2]
            sidecar = Location(f"{self._folder}/{name}{SUFFIX}", location.storage)
            return _IndexedTar(location, sidecar)
        beside = [place.with_suffix(SUFFIX) for place in location.places()]
        return _IndexedTar(
            location, location.sidecar or replace(beside[0], fallbacks=(*beside[1:],))
        )


class Indexed(NamedTuple):
    """What `fetch` and `bucket` need of a sidecar. Kept per shard, so that samples stay small."""

    tag: str
    checksums: Sequence[int]
    hashes: Mapping[str, Sequence[int]]  # of the copied values, which would take far more memory
    differing_sizes: Mapping[int, Mapping[str, Size]]  # by sample number and field

    @staticmethod
    def of(sidecar: Sidecar, tag: str) -> "Indexed":
        hashes = {name: array("q", map(hash, map(repr, c))) for name, c in sidecar.fields.items()}
        sizes: dict[int, dict[str, Size]] = {}
        for index, name, height, width in sidecar.differing_sizes:
            sizes.setdefault(index, {})[name] = height, width
        return Indexed(tag, array("I", sidecar.checksums), hashes, sizes)

    def gave(self, index: int, name: str, value: Any) -> bool:
        """Whether this is still the value that the sidecar gave the sample."""
        return name in self.hashes and self.hashes[name][index] == hash(repr(value))


def stale_sidecar(shard: str, why: str) -> DataError:
    return DataError(
        f"{shard} no longer matches its sidecar: {why}. Run `wds-pipeline index` again."
    )


def check_shard_size(sidecar: Sidecar, shard: str, size: int) -> None:
    if size != sidecar.shard_bytes:
        raise stale_sidecar(shard, f"{size} bytes, not {sidecar.shard_bytes}")


class _IndexedTar(Shard):
    burst_bytes = 1 << 40  # its samples come without theirs

    def __init__(self, location: Location, sidecar: Location) -> None:
        super().__init__(location)
        self._sidecar_name = sidecar.name
        self._loading = in_background(load_object(sidecar, DOCUMENT_BYTES))

    def _load(self, shard_pass: ShardPass) -> Sidecar:
        if not Content(self.file).is_seekable:
            raise DataError(
                f"{self.file.name} is compressed, or served without ranges, so it cannot split "
                "late: its samples cannot be fetched one by one. Use read_tars(), or plain tars."
            )
        try:
            sidecar = Sidecar.loads(self._loading.result(), self._sidecar_name)
        except NotFound as error:
            raise NotFound(f"{error}. Write the sidecars with `wds-pipeline index`.") from None
        check_shard_size(sidecar, self.file.name, shard_pass.size)
        shard_pass.indexed = Indexed.of(sidecar, self.file.info.tag)
        return sidecar

    def samples(self, shard_pass: ShardPass, offset: int, first: int) -> Iterator[Sample]:
        return islice(self._rows(self._load(shard_pass), shard_pass), first, None)

    def samples_at(self, shard_pass: ShardPass, addresses: Sequence[Address]) -> Iterator[Sample]:
        rows = list(self._rows(self._load(shard_pass), shard_pass))
        for address in addresses:
            if address[3] >= len(rows) or rows[address[3]][ADDRESS] != address:
                raise stale_sidecar(self.file.name, f"it has no sample at byte {address[1]}")
            yield rows[address[3]]

    def _rows(self, sidecar: Sidecar, shard_pass: ShardPass) -> Iterator[Sample]:
        numbers = chain(_NUMBERS, count(len(_NUMBERS)))
        # A million of these may be buffered, so equal numbers share one object.
        shared: dict[Any, Any] = {}
        lengths, heights, widths = (
            map(shared.setdefault, column, column)
            for column in (sidecar.lengths, sidecar.heights, sidecar.widths)
        )
        url, addresses = self.file.name, zip(repeat(shard_pass), sidecar.offsets, lengths, numbers)
        rows = (
            {"__key__": key, "__url__": url, "height": height, "width": width, ADDRESS: address}
            for key, height, width, address in zip(
                sidecar.keys, heights, widths, addresses, strict=True
            )
        )
        if not sidecar.fields:
            return rows
        names, values = list(sidecar.fields), zip(*sidecar.fields.values(), strict=True)
        return (
            dict(zip(names, own, strict=True)) | row for row, own in zip(rows, values, strict=True)
        )

    def close(self) -> None:
        self._loading.cancel()
        super().close()
