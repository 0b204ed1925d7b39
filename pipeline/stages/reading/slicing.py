"""Decides into how many slices each shard of a source is cut."""

from pipeline.chain.declarations import Decisions, Probing
from pipeline.chain.links import Link, for_survey, routes
from pipeline.runtime.context import Environment
from pipeline.runtime.stream import open_chain
from pipeline.stages.reading.known import KnownShards
from pipeline.stages.reading.measuring import Measured, cut_for, measure, windows
from pipeline.stages.reading.shard import ShardOpener
from pipeline.stages.sources.walk import WalkStage

_MEASURED = 1024  # any further shards get the usual number of slices
_PLACES_IN_ALL = 128
_TOLERANCE = 1.5  # a shard gets the usual number unless it needs this many times more, or fewer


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
