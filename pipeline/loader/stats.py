"""What `Loader.stats` and `Loader.timings` return."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from pipeline.chain.links import Link, all_links, routes
from pipeline.chain.position import Position
from pipeline.chain.roles import MixingStage
from pipeline.checkpoint.passes import passes_completed
from pipeline.checkpoint.tracking import RankState, states_of
from pipeline.runtime.counts import (
    DELIVERED_FROM,
    DRAWN_FROM,
    DROPPED_FROM,
    LARGEST,
    OBSERVATIONS,
    OBSERVED,
    Counts,
    dropped_in,
)
from pipeline.runtime.shared_counts import with_own_part


def summarize(rank_state: RankState, links: list[Link], position: Position) -> dict[str, Any]:
    counts = with_own_part(rank_state.counts, position)
    # Samples that a resume has sent back must stay in sight until they are delivered or dropped.
    backlog = rank_state.backlog
    counts["read"] = counts.get("read", 0) + backlog
    totals = ("read", "repeated", "delivered", "borrowed", "wrong_size", "skipped_shards")
    # A decoding stage knows the real crop. Without one, use the crop that bucket expects.
    crop, cropped = ("decoded_crop", "decoded") if "decoded" in counts else ("crop", "bucketed")
    observed = {
        key[1]: total / counts[OBSERVATIONS, key[1]]
        for key, total in counts.items()
        if key[0] == OBSERVED
    }
    return {
        **{name: int(counts.get(name, 0)) for name in totals},
        "dropped": dropped_in(counts),
        "held": rank_state.held + backlog,
        "mean_crop": counts.get(crop, 0) / (counts.get(cropped) or 1),
        "worst_crop": float(counts.get((LARGEST, crop), 0)),
        "fill": observed.pop("fill", 0.0),
        "observed": observed,
        "sources": _sources(rank_state, counts, links, position.world_size),
    }


def _sources(
    rank_state: RankState, counts: Counts, links: list[Link], world_size: int
) -> dict[str, dict[str, float]]:
    readers = [worker.stages for worker in rank_state.workers]
    passes = passes_completed(links, rank_state, world_size)
    dropped: dict[str, float] = defaultdict(int)
    for key, samples in counts.items():
        if key[0] == DROPPED_FROM:
            dropped[key[1]] += samples
    sources = {}
    for link in all_links(links):
        if not link.branches:
            continue
        assert isinstance(link.stage, MixingStage)
        wanted = link.stage.branch_shares(states_of(readers, link.name))
        drawn = [counts.get((DRAWN_FROM, branch[0].source), 0) for branch in link.branches]
        for branch, share, count in zip(link.branches, wanted, drawn, strict=True):
            inner = [route[0].source for route in routes(branch)]  # several, if it is a mix
            sources[branch[0].source] = {
                "wanted": float(share),
                "delivered": count / (sum(drawn) or 1),
                "samples": int(sum(counts.get((DELIVERED_FROM, name), 0) for name in inner)),
                "dropped": int(sum(dropped[name] for name in inner)),
                "passes": max(passes[name] for name in inner),
            }
    return sources


def own_seconds(seconds: Mapping[str, float], links: list[Link]) -> dict[str, float]:
    """Returns each stage's time, minus the time that it waited for the stages before it."""
    own: dict[str, float] = {}
    for branch in links[0].branches:
        own |= own_seconds(seconds, branch)
    inputs = [branch[-1] for branch in links[0].branches]
    for link in links:
        waited = sum(seconds.get(before.name, 0) for before in inputs)
        own[link.name] = max(0.0, seconds.get(link.name, 0) - waited)
        inputs = [link]
    return own
