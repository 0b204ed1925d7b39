"""Chains that would silently duplicate or lose data, or put ranks out of step."""

from typing import Any

from pipeline.core.chain import Link, routes
from pipeline.core.errors import ArgumentError
from pipeline.core.position import Position
from pipeline.core.stock import SHUFFLES, SPLITS
from pipeline.stages.bucketing.bucket import bucket
from pipeline.stages.mixing.mix import mix

_OUR_SPLITS = {"split", "split_batches"}
_UNSETTLING = {"mix", "split", "shuffle", "bucket", "wds.select", *SHUFFLES}
_OUT_OF_STEP = "{} after {} would put the ranks out of step. Move it before."


def check_routes(
    links: list[Link], position: Position, explicit_rank: bool, allow_unsplit: bool
) -> None:
    for route in routes(links):
        if route[0].dormant:
            continue
        try:
            _check_splits([link.kind for link in route], position, explicit_rank, allow_unsplit)
            _check_order(route, position)
        except ArgumentError as error:
            source = route[0].source
            raise ArgumentError(
                f"In source {source!r}: {error}" if source else str(error)
            ) from None


def _check_splits(
    kinds: list[str], position: Position, explicit_rank: bool, allow_unsplit: bool
) -> None:
    if explicit_rank and "wds.split_by_node" in kinds:
        raise ArgumentError(
            "wds.split_by_node ignores Loader's rank=, world_size= and group=. Use split()."
        )
    for stock, readers, what in (
        ("wds.split_by_node", position.world_size, "ranks"),
        ("wds.split_by_worker", position.workers, "workers"),
    ):
        splits = [kind for kind in kinds if kind in _OUR_SPLITS or kind == stock]
        if len(splits) > 1:
            raise ArgumentError(f"Two splits, {' and '.join(splits)}, would lose data. Keep one.")
        if not splits and readers > 1 and not allow_unsplit:
            raise ArgumentError(
                f"The chain has no split, so all {readers} {what} would get the same data. Add "
                "split() after shards(), or pass Loader(allow_unsplit=True) if that is meant."
            )


def _check_order(route: list[Link], position: Position) -> None:
    is_shared = position.world_size * position.workers > 1
    for at, link in enumerate(route):
        stage, later = link.stage, [after.kind for after in route[at + 1 :]]
        harmful = _UNSETTLING.intersection(later)
        if is_shared and _differs_by_reader(link) and (_OUR_SPLITS | SPLITS).intersection(later):
            raise ArgumentError(
                f"{link.kind} differs from reader to reader here, so the split after it would "
                "repeat some data and lose other. Split before it."
            )
        if isinstance(stage, bucket):
            if stage.options.is_global and "split_batches" not in later:
                raise ArgumentError(
                    "global_batch_size= needs split_batches() after it. Without that, bucket() "
                    "takes batch_size, which is per rank."
                )
            if stage.keeps_ranks_in_step and (unmixed := harmful - {"mix"}):
                raise ArgumentError(_OUT_OF_STEP.format(min(unmixed), "a synchronised bucket()"))
        if harmful and link.kind == "split_batches":
            raise ArgumentError(_OUT_OF_STEP.format(min(harmful), "split_batches()"))


def _differs_by_reader(link: Link) -> bool:
    stage: Any = link.stage
    if link.kind == "wds.shuffle":
        return stage.stage.kw.get("seed") is None and stage.stage.kw.get("rng") is None
    return isinstance(stage, mix) and stage.plan.differs_by_rank
