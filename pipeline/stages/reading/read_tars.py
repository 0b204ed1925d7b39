"""The `read_tars` stage."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pipeline.core.sample import Address, Sample, ShardPass
from pipeline.formats.tar import sample_at
from pipeline.stages.reading.interleave import Handler, Reader
from pipeline.stages.reading.shard import Shard
from pipeline.storage.content import Content
from pipeline.storage.location import Location


class read_tars(Reader):
    """Yields the samples of tar shards. A sample is never partial.

    It goes after `shards` and `split`. A damaged shard is an error, unless `handler` says
    otherwise. A storage failure is always an error.

    Args:
        interleave: How many shards are open at once. They give a sample each in turn.
        handler: Called with a damaged shard's error, as in webdataset. True skips the rest of that
            shard, and False ends the stream. Without it, the error is raised.
        storage: Options for the store, such as `endpoint_url`. They are needed only after a stock
            source.

    Example:
        >>> samples = wds.DataPipeline(wp.shards("data/"), wp.split(), wp.read_tars())
        >>> [name for name in next(iter(samples)) if not name.startswith("__")]
        ['jpg', 'json', 'txt']
    """

    kind = "read_tars"
    traits = replace(Reader.traits, has_payload=True)

    def __init__(
        self,
        *,
        interleave: int = 4,
        handler: Handler | None = None,
        storage: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(interleave, handler, storage)

    def open_shard(self, location: Location) -> Shard:
        return _Tar(location)


class _Tar(Shard):
    def samples(self, shard_pass: ShardPass, offset: int, first: int) -> Iterator[Sample]:
        return Content(self.file).samples(shard_pass, offset, first)

    def samples_at(self, shard_pass: ShardPass, addresses: Sequence[Address]) -> Iterator[Sample]:
        content = Content(self.file)
        url, links = self.file.name, content.hard_links()
        spans = content.read_spans([address[1:3] for address in addresses])
        for address, data in zip(addresses, spans, strict=True):
            yield sample_at(data, url, address, links)
