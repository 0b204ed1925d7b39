"""Estimates how many samples shards hold, and decides into how many slices each is cut."""

import math
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any

from pipeline.base.errors import DataError
from pipeline.base.sample import IN_COUNTED_SLICES, IN_SLICES, SOURCE, Sample, ShardPass, slice_of
from pipeline.base.threads import concurrently
from pipeline.chain.declarations import Decisions, Probing
from pipeline.chain.links import Link, for_survey, routes
from pipeline.runtime.context import Environment, open_chain
from pipeline.stages.reading.known import Known, KnownShards
from pipeline.stages.reading.shard import SHORT_HEAD, ShardOpener, as_shard
from pipeline.stages.sources.walk import WalkStage
from pipeline.storage.location import Location

_LOOKED_INTO = 64  # the other shards are judged by their bytes
_AT_ONCE = 64  # shards that are opened concurrently
_COUNTED_BYTES = 32 << 20  # of all text lists together, since every reader may come to read all
_MEASURED = 1024  # any further shards get the usual number of slices
_PLACES_IN_ALL = 128  # shared among the shards, so that each of a few gets a closer look
_TOLERANCE = 1.5  # a shard gets the usual number unless it needs this many times more, or fewer


@dataclass
class Measured:
    shard_pass: ShardPass
    location: Location
    source: str | None  # set only if the shard came from a mix of shards
    size: int = 0
    samples: float | None = None  # an estimate; None for a shard that cannot be sliced
    why_not_sliceable: str = ""

    def slices(self, slice_samples: int) -> int:
        return max(1, round((self.samples or 0) / slice_samples))


def windows(items: Iterable[Any], reader: Link, most: int) -> Iterator[list[Sample]]:
    """Groups the shards that come to a reading stage, up to `most` at a time."""
    shards = (as_shard(item, reader) for item in items)

    def pass_of(shard: Sample) -> int:
        # A shard that came twice in a window would count double. Only a mix means that.
        if reader.earlier[0].branches:
            return 0
        return slice_of(shard, "").shard_pass.pass_number

    for _, in_pass in groupby(shards, pass_of):
        while window := list(islice(in_pass, most)):
            yield window


def measure(
    stage: ShardOpener, link: Link, window: list[Sample], known: KnownShards, places: int
) -> list[Measured]:
    """Opens all shards of the window, and looks at this many places in the first of them."""
    shards = []
    for item in window:
        shard_pass = slice_of(item, link.source).shard_pass
        shards.append(Measured(shard_pass, stage.location_of(item), item.get(SOURCE)))

    def look_at(at: int, facts: Known) -> None:
        measured = shards[at]
        with closing(stage.open_shard(measured.location, SHORT_HEAD, facts)) as shard:
            measured.size = shard.file.info.size
            shard.remember_file()
            try:
                why = shard.why_not_sliceable() if at < _LOOKED_INTO else shard.why_not_seekable()
                if why:
                    measured.why_not_sliceable = f"{shard.file.name} {why}"
                elif at < _LOOKED_INTO:
                    measured.samples = shard.estimate_samples(_places_in(at, places))
            except DataError:  # reading the shard will report this, or hand it to the handler
                measured.samples = 0

    remembered = [known.get(own.shard_pass, own.location.url) for own in shards]
    concurrently(look_at, range(len(shards)), remembered, at_once=_AT_ONCE)
    counted = [own for own in shards if own.samples]
    counted_bytes = sum(own.size for own in counted)
    per_byte = sum(own.samples or 0 for own in counted) / max(1, counted_bytes)
    for own in shards:
        if own.samples is None and not own.why_not_sliceable:
            own.samples = own.size * per_byte
    return shards


def _places_in(shard: int, count: int) -> list[float]:
    if count == 1:
        return [0.0]  # the cheapest place, as the head of the file is at hand
    shift = shard * math.sqrt(2) % 1
    return [(place + shift) / count for place in range(count)]


def cut_for(reader: Link, total_bytes: float) -> int:
    """Returns whether to count the rows of text lists. Only then do their keys stay the same."""
    needs_keys = any(later.needs_keys for later in reader.later)
    return IN_COUNTED_SLICES if needs_keys or total_bytes <= _COUNTED_BYTES else IN_SLICES


def slice_new_sources_alike(link: Link, decisions: Decisions) -> None:
    """For a source that joins a mix of shards on a resume, whose weights then count slices."""
    names = [route[0].name for route in routes(list(link.earlier))]
    sliced = [decisions[name] for name in names if decisions.get(name)]
    if sliced:
        for name in names:
            decisions.setdefault(name, sliced[0])


def decide_slices(stage: ShardOpener, link: Link, slice_samples: int, decisions: Decisions) -> str:
    """Has the sources of a reading stage yield slices. Returns why they cannot, or else ""."""
    earlier = list(link.earlier)
    sources = [route[0] for route in routes(earlier) if not route[0].is_dormant]
    if any(source.name in decisions for source in sources):
        return ""
    walks = [source.stage for source in sources if isinstance(source.stage, WalkStage)]
    if len(walks) < len(sources):
        return "a stock source yields only whole shards. Start with shards() or walk_index()"

    probed = for_survey(earlier, Probing(samples=0, run=0, shards=_MEASURED))
    items = open_chain(probed, Environment(decisions={}))
    window = next(windows(items, link, _MEASURED), None)
    if window is None:
        return ""
    places = min(max(_PLACES_IN_ALL // len(window), 2), 16)
    shards = measure(stage, link, window, KnownShards(), places)
    for shard in shards:
        if shard.why_not_sliceable:
            return shard.why_not_sliceable

    usual = _typical(shards).slices(slice_samples)
    others = {}
    # The weights of a mix of shards count shards. They keep their meaning if all are cut alike.
    if not earlier[0].branches:
        for shard in shards:
            own = shard.slices(slice_samples)
            if not usual / _TOLERANCE <= own <= usual * _TOLERANCE:
                others["/".join(shard.shard_pass.name)] = own
    mean_bytes = sum(shard.size for shard in shards) / len(shards)
    cut = cut_for(link, mean_bytes * sum(len(walk.leaves) for walk in walks))
    for source in sources:
        decisions[source.name] = {"usual": usual, "others": others, "cut": cut}
    return ""


def _typical(shards: list[Measured]) -> Measured:
    """Returns the shard that holds the median sample, when the shards are sorted by length."""
    ordered = sorted(shards, key=lambda shard: shard.samples or 0)
    left = sum(shard.samples or 0 for shard in shards) / 2
    for shard in ordered:
        left -= shard.samples or 0
        if left <= 0:
            return shard
    return ordered[-1]
