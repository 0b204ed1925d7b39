"""What `Loader.stats` returns."""

from typing import Any

from pipeline.checkpoint.tracking import RankState
from pipeline.core.chain import Link, all_links, routes
from pipeline.core.stage import Counts
from pipeline.stages.mixing.mix import mix
from pipeline.stages.schedule import normalised


def summarize(rank_state: RankState, links: list[Link]) -> dict[str, Any]:
    counts = dict(rank_state.counts)
    totals = ("read", "repeated", "delivered", "borrowed", "wrong_size", "skipped_shards")
    # What was really cropped, if we have decoded it, and else what the sizes let us expect.
    crop, cropped = ("decoded_crop", "decoded") if "decoded" in counts else ("crop", "bucketed")
    return {
        **{name: int(counts.get(name, 0)) for name in totals},
        "dropped": dropped_in(counts),
        "held": rank_state.held,
        "mean_crop": counts.get(crop, 0) / (counts.get(cropped) or 1),
        "sources": _sources(rank_state, links),
    }


def dropped_in(counts: Counts) -> dict[str, int]:
    return {key[1]: int(n) for key, n in counts.items() if key[0] == "dropped" and n}


def _sources(rank_state: RankState, links: list[Link]) -> dict[str, dict[str, float]]:
    sources = {}
    for link in all_links(links):
        if not isinstance(link.stage, mix):
            continue
        clock = max(
            worker_state.cursors.get(link.name, {}).get("clock", 0)
            for worker_state in rank_state.worker_states
        )
        wanted = normalised(link.stage.plan.weights(clock))
        drawn = [rank_state.counts.get(("source", b[0].source), 0) for b in link.branches.values()]
        for branch, share, count in zip(link.branches.values(), wanted, drawn, strict=True):
            passes = [rank_state.counts.get(("passes", r[0].source), 0) for r in routes(branch)]
            sources[branch[0].source] = {
                "wanted": float(share),
                "delivered": count / (sum(drawn) or 1),
                "passes": max(passes) // len(rank_state.worker_states),
            }
    return sources
