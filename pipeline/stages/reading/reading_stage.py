"""The base of the reading stages."""

from collections.abc import Callable, Mapping
from copy import copy
from typing import Any

from pipeline.base.arguments import check_int
from pipeline.base.batch_address import first_leaf, real_samples, unmarked
from pipeline.base.errors import ArgumentError
from pipeline.base.sample import Sample, ShardSlice, slice_of
from pipeline.chain.declarations import Decisions, Hashes, Probing, State
from pipeline.chain.links import Link, all_links
from pipeline.chain.traits import READER_TRAITS
from pipeline.runtime.buffer import BACKLOG
from pipeline.runtime.context import Context, Runner
from pipeline.stages.builtin_stage import BuiltinStage
from pipeline.stages.reading.interleave import WAITING, Interleave
from pipeline.stages.reading.known import Known
from pipeline.stages.reading.shard import Shard
from pipeline.stages.reading.slicing import decide_slices, slice_new_sources_alike
from pipeline.stages.reading.survey_probes import Probes
from pipeline.storage.location import Location
from pipeline.storage.options import Storage

Handler = Callable[[Exception], Any]


class ReadingStage(BuiltinStage):
    """A subclass defines `open_shard`."""

    traits = READER_TRAITS
    probing: Probing | None = None  # set in a survey

    def __init__(
        self, interleave: int, handler: Handler | None, storage: Mapping[str, Any] | None
    ) -> None:
        super().__init__()
        if handler is not None and not callable(handler):
            raise ArgumentError(f"handler must be a function, not {handler!r}")
        self.interleave = check_int("interleave", interleave)
        self.handler = handler
        self._storage = None if storage is None else Storage.parse(storage)

    def open_shard(self, location: Location, head_bytes: int, known: Known) -> Shard:
        raise NotImplementedError

    def location_of(self, shard: Sample) -> Location:
        url = str(shard["url"])
        listed = slice_of(shard, "").shard_pass.location
        if not isinstance(listed, Location):  # from a stock source
            listed = Location(url)
        elif listed.url != url:  # rewritten by a map
            listed = Location(url, listed.storage)
        return listed if self._storage is None else listed.with_storage(self._storage)

    def config(self) -> State:
        return {"interleave": self.interleave}

    def as_saved(self, then: State, listed: Hashes | None) -> "ReadingStage":
        old = copy(self)
        old.interleave = then["interleave"]
        return old

    def decide(self, link: Link, decisions: Decisions) -> None:
        slice_new_sources_alike(link, decisions)
        wanted = max(earlier.traits.slice_samples for earlier in all_links(list(link.earlier)))
        if wanted:
            why_not = decide_slices(self, link, wanted, decisions)
            if why_not:
                raise ArgumentError(f"split(slice_samples=) cannot cut this data: {why_not}.")

    def for_survey(self, probing: Probing) -> "ReadingStage":
        sampler = copy(self)
        sampler.probing = probing
        return sampler

    def readmit(self, address: Any, states: list[State]) -> tuple[str, list[Any]]:
        buffer = WAITING if type(first_leaf(address)) is ShardSlice else BACKLOG
        return buffer, [unmarked(member) for member in real_samples(address)]

    def run(self, items: Any, context: Context) -> Runner:
        if self.probing:
            return Probes(self, self.probing, context)
        return Interleave(self, context)
