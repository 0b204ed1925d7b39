"""One pass over a chain's declarations, to refuse what would go wrong without a word."""

from pipeline.core.chain import Flow, Link, routes
from pipeline.core.declared import BATCHES, NOTHING, SAMPLES, SHARDS, UNKNOWN
from pipeline.core.errors import ArgumentError
from pipeline.core.position import Position

_FIXES = {
    SHARDS: "shards, which are dicts with a 'url', and got {}. Put it after shards() and split().",
    SAMPLES: "samples, and got {}. Put read_tars() before it, and any batching after it.",
    BATCHES: "batches, as lists, and got {}. Put batch() or bucket() before it.",
}


def wrong_items(stage: str, takes: str, got: str) -> ArgumentError:
    return ArgumentError(f"{stage}() takes {_FIXES[takes].format(got)}")


def check_chain(
    links: list[Link],
    position: Position,
    *,
    is_whole: bool = True,
    has_own_rank: bool = False,
    allow_unsplit: bool = False,
) -> None:
    """Without Loader the chain is not `is_whole`: the user's own code may follow it."""
    for route in routes(links):
        try:
            if not route[0].is_dormant:
                _check_route(route, position, is_whole, has_own_rank, allow_unsplit)
        except ArgumentError as error:
            where = f"In source {route[0].source!r}: " if route[0].source else ""
            raise ArgumentError(f"{where}{error}") from None


def _check_route(
    route: list[Link], position: Position, is_whole: bool, has_own_rank: bool, allow_unsplit: bool
) -> None:
    readers = {"ranks": position.world_size, "workers": position.workers}
    flow, unshared, split_by = Flow(), "", dict[str, str]()
    for link in route:
        kind, traits = link.stage.kind, link.traits
        for among in traits.splits:
            if traits.is_stock and among == "ranks" and has_own_rank:
                raise ArgumentError(
                    f"{kind} ignores Loader's rank=, world_size= and group=. Use split()."
                )
            if among in split_by:
                raise ArgumentError(
                    f"Two splits, {split_by[among]} and {kind}, would lose data. Keep one."
                )
            if unshared and max(readers.values()) > 1:
                raise ArgumentError(
                    f"{unshared} differs from reader to reader here, so the split after it would "
                    "repeat some data and lose other. Split before it."
                )
            split_by[among] = kind
        if traits.takes not in (None, NOTHING, flow.items) and flow.items != UNKNOWN:
            raise wrong_items(kind, traits.takes, flow.items)
        if traits.splits_late and flow.batch_size == "per rank":
            raise ArgumentError(
                f"Before {kind}(), bucket() takes global_batch_size=, not batch_size, "
                "which is per rank"
            )
        if traits.splits_late and flow.is_packed:
            raise ArgumentError(
                f"{kind}() would cut up what batch(cost=) has packed. Put split() in its place, "
                "which deals out whole batches."
            )
        unsettles = traits.reorders or (link.branches and flow.is_split_late)
        if flow.kept_in_step_by and unsettles and (is_whole or position.world_size > 1):
            raise ArgumentError(
                f"{kind} after {flow.kept_in_step_by} would put the ranks out of step. "
                "Move it before."
            )
        if traits.differs_by_reader:
            unshared = kind
        flow = flow.after(link.name, traits)
    for among, count in readers.items():
        if is_whole and count > 1 and among not in split_by and not allow_unsplit:
            raise ArgumentError(
                f"The chain has no split, so all {count} {among} would get the same data. Add "
                "split() after shards(), or pass Loader(allow_unsplit=True) if that is meant."
            )
    if is_whole and flow.batch_size == "global" and not flow.is_split_late:
        raise ArgumentError(
            "global_batch_size= needs split_batches() after it. Without that, bucket() "
            "takes batch_size, which is per rank."
        )
