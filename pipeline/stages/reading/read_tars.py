"""The `read_tars` stage."""

from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from typing import Any

from pipeline.runtime.context import Context, Runner
from pipeline.stages.reading.known import Known
from pipeline.stages.reading.reading_stage import Handler, ReadingStage
from pipeline.stages.reading.shard import Shard
from pipeline.stages.reading.tar_shard import HollowTar, SkimmedTar, Tar
from pipeline.storage.location import Location
from pipeline.storage.urls import local_path


class read_tars(ReadingStage):
    """Yields the samples of tar shards. It never yields a partial sample.

    Put it after `shards` and `split`. A damaged shard raises an error, unless `handler` skips it. A
    storage failure always raises. See docs/formats.md#tar-shards.

    Args:
        interleave: How many shards are open at once. The stage takes one sample from each in turn.
        handler: Called with the error from a damaged shard, as in webdataset. It returns True to
            skip the rest of that shard, or False to end the stream. Without a handler, the error is
            raised.
        storage: Options for the store, such as `endpoint_url`. You need them here only after a
            stock source. See docs/storage.md.

    Example:
        >>> samples = wds.DataPipeline(wp.shards("data/"), wp.split(), wp.read_tars())
        >>> [name for name in next(iter(samples)) if not name.startswith("__")]
        ['jpg', 'json', 'txt']
    """

    kind = "read_tars"
    traits = replace(ReadingStage.traits, has_payload=True)
    _hollows = False

    def __init__(
        self,
        *,
        interleave: int = 4,
        handler: Handler | None = None,
        storage: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(interleave, handler, storage)

    def run(self, items: Any, context: Context) -> Runner:
        stage = copy(self)
        stage._hollows = context.name in context.environment.reads_headers
        return ReadingStage.run(stage, items, context)

    def open_shard(self, location: Location, head_bytes: int, known: Known) -> Shard:
        # On a store, a request for each header would take longer than streaming the shard.
        if self._hollows and local_path(location.url):
            return HollowTar(location, head_bytes, known)
        if self.probing and self.probing.only_sizes:
            return SkimmedTar(location, head_bytes, known)
        return Tar(location, head_bytes, known)
