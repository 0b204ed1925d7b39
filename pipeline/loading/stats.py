"""What `Loader.stats` returns."""

from typing import Any

from pipeline.core.chain import Link, all_links
from pipeline.loading.ledger import Ledger
from pipeline.planning.schedule import normalised
from pipeline.stages.mix import mix


def summarise(ledger: Ledger, links: list[Link]) -> dict[str, Any]:
    counts = dict(ledger.counts)
    totals = ("read", "repeated", "delivered", "borrowed", "skipped_shards")
    dropped = {key[1]: int(n) for key, n in counts.items() if key[0] == "dropped" and n}
    return {
        **{name: int(counts.get(name, 0)) for name in totals},
        "dropped": dropped,
        "held": ledger.held,
        "mean_crop": counts.get("crop", 0) / (counts.get("bucketed") or 1),
        "sources": _sources(ledger, links),
    }


def _sources(ledger: Ledger, links: list[Link]) -> dict[str, dict[str, float]]:
    def furthest(names: list[str], key: str) -> Any:
        return max(m.cursors.get(name, {}).get(key, 0) for m in ledger.mirrors for name in names)

    sources = {}
    for link in all_links(links):
        if not isinstance(link.stage, mix):
            continue
        wanted = normalised(link.stage.plan.weights(furthest([link.name], "clock")))
        drawn = [ledger.counts.get(("source", b[0].source), 0) for b in link.branches.values()]
        for branch, share, count in zip(link.branches.values(), wanted, drawn, strict=True):
            sources[branch[0].source] = {
                "wanted": float(share),
                "delivered": count / (sum(drawn) or 1),
                "passes": furthest([inner.name for inner in all_links(branch)], "passes"),
            }
    return sources
