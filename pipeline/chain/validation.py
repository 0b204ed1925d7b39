"""Checks a chain's declarations, and refuses chains that would silently go wrong."""

from pipeline.base.errors import ArgumentError
from pipeline.chain.links import Flow, Link, all_links, routes
from pipeline.chain.position import Position
from pipeline.chain.traits import BATCHES, NOTHING, SAMPLES, SHARDS, UNKNOWN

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
    """Raises ArgumentError if the stages cannot work in this order.

    `is_whole` is False when the chain runs without Loader, where more stages may follow `links`.
    """
    for route in routes(links):
        if route[0].is_dormant:
            continue
        try:
            _check_route(route, position, is_whole, has_own_rank)
        except ArgumentError as error:
            raise ArgumentError(f"{_where(route)}{error}") from None
        if is_whole and not allow_unsplit:
            check_split(route, position)


def check_split(route: list[Link], position: Position) -> None:
    """Raises if several readers would all get the same data from this source."""
    splits = {among for link in route for among in link.traits.splits}
    for among, count in (("ranks", position.world_size), ("workers", position.workers)):
        if count > 1 and among not in splits:
            raise ArgumentError(
                f"{_where(route)}The chain has no split, so all {count} {among} would get the same "
                "data. Add split() after shards(), or use Loader(allow_unsplit=True) if you intend "
                "that."
            )


def check_next_epoch(links: list[Link], position: Position) -> None:
    """Raises if a rank would leave the others' schedule by starting an epoch on its own."""
    if position.world_size == 1:
        return
    for link in all_links(links):
        if link.traits.follows_schedule:
            raise ArgumentError(
                "This rank's data has ended, and with steps= it would start the next epoch "
                f"before the others, so {link.traits.keeps_in_step} could not keep them in "
                "step. Make the source endless: remove passes=, or mix with on_end='restart'."
            )


def _where(route: list[Link]) -> str:
    return f"In source {route[0].source!r}: " if route[0].source else ""


def _check_route(route: list[Link], position: Position, is_whole: bool, has_own_rank: bool) -> None:
    flow = Flow()
    unshared = ""  # the last stage whose output differs from reader to reader
    split_by: dict[str, str] = {}  # the stage that splits among "ranks", and among "workers"
    for link in route:
        kind, traits = link.stage.kind, link.traits
        for among in traits.splits:
            if traits.is_stock and among == "ranks" and has_own_rank:
                raise ArgumentError(
                    f"{kind} ignores Loader's rank=, world_size= and group=. Use split()."
                )
            if among in split_by:
                raise ArgumentError(
                    f"Two splits, {split_by[among]} and {kind}, would lose data. Remove one."
                )
            if unshared and max(position.world_size, position.workers) > 1:
                raise ArgumentError(
                    f"{unshared} differs from reader to reader here, so the split after it would "
                    f"repeat some samples and lose others. Move the split before {unshared}."
                )
            split_by[among] = kind
        if traits.takes not in (None, NOTHING, flow.items) and flow.items != UNKNOWN:
            raise wrong_items(kind, traits.takes, flow.items)
        if traits.splits_late and flow.batch_size == "per rank":
            raise ArgumentError(
                f"Before {kind}(), give bucket() global_batch_size= instead of batch_size, "
                "which is per rank"
            )
        if traits.splits_late and flow.is_packed:
            raise ArgumentError(
                f"{kind}() would cut up the batches that batch(cost=) has packed. Use split() "
                "instead, which assigns whole batches to readers."
            )
        breaks_step = traits.reorders or (link.branches and flow.is_split_late)
        if flow.kept_in_step_by and breaks_step and (is_whole or position.world_size > 1):
            raise ArgumentError(
                f"{kind} after {flow.kept_in_step_by} would put the ranks out of step. "
                f"Move it before {flow.kept_in_step_by}."
            )
        if traits.differs_by_reader:
            unshared = kind
        flow = flow.after(link.name, traits)
    if is_whole and flow.batch_size == "global" and not flow.is_split_late:
        raise ArgumentError(
            "global_batch_size= needs split_batches() after it. Add that stage, or give "
            "bucket() a batch_size, which is per rank."
        )
