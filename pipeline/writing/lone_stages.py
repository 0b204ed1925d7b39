"""Changes a stage of a training chain for `write`, in which a lone reader takes one whole shard."""

from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from functools import partial
from inspect import isfunction, signature
from typing import Any, TypeVar

import webdataset as wds

from pipeline.base.arguments import function_name
from pipeline.base.errors import ArgumentError
from pipeline.base.threads import lazy
from pipeline.chain.declarations import DeclaredStage
from pipeline.chain.links import Link
from pipeline.interop.stock import StockStage
from pipeline.stages.batch import batch
from pipeline.stages.bucketing.bucket import bucket
from pipeline.stages.bucketing.preparing import chain_before
from pipeline.stages.bucketing.survey.surveying import survey_chain
from pipeline.writing.digests.value_digest import digest_of

T = TypeVar("T")

# The checks would object to several ranks or to an empty shard, and the caches replay one shard.
_NEEDLESS = ("wds.single_node_only", "wds.check_empty", "wds.Cached", "wds.LMDBCached")
_SHUFFLES = ("shuffle", "wds.shuffle", "wds.detshuffle")
# Entries of `config()` that change no stored value. A joined table is watched as an input.
_NOT_SETTINGS = (
    *("location", "version", "survey", "size_rules", "survey_rules"),
    *("interleave", "buffer", "max_bytes"),
)


def is_before_reading(link: Link) -> bool:
    return any(later.reads or later.unpacks_tars for later in link.later)


def is_needed(link: Link) -> bool:
    kind = link.stage.kind
    shuffles_shards = kind in _SHUFFLES and is_before_reading(link)
    return not (link.traits.splits or kind in _NEEDLESS or shuffles_shards)


def fresh(stage: T) -> T:
    """Returns a copy that lists its files anew, since they may have changed since the last run."""
    stage = copy(stage)
    for name in list(vars(stage)):
        if isinstance(getattr(type(stage), name, None), lazy):
            delattr(stage, name)
    return stage


def for_lone_reader(link: Link) -> DeclaredStage:
    """Ranks need not be in step, and the short batches at the end of each shard must come too."""
    stage = fresh(link.stage)
    if isinstance(stage, StockStage):
        _check_handler(link, stage.stage)
        if stage.kind == "wds.batched":
            arguments = _arguments_of(stage.stage) | {"partial": True}
            stage.stage = wds.batched(**arguments)
    if isinstance(stage, batch):
        stage.drop_last = False
    if isinstance(stage, bucket):
        rules = stage.rules
        survey = None
        if rules.min_share:  # a share of all the data, and not of one shard
            survey = rules.survey or survey_chain(chain_before(link), rules.measure)
        stage.rules = replace(
            rules,
            is_synced=False,
            is_global=False,
            temperature=None,
            drop_last=False,
            survey=survey,
        )
        stage.traits = replace(stage.traits, keeps_in_step="", batch_size="per rank")
    return stage


def _arguments_of(stock: Any) -> dict[str, Any]:
    if not isinstance(stock, wds.filters.FilterFunction):
        return dict(getattr(stock, "__dict__", {}))
    if not isfunction(stock.f):  # wds.slice is a built-in class
        return {}
    _, *given = signature(stock.f).bind_partial(None, *stock.args, **stock.kw).arguments.items()
    return dict(given)


def _check_handler(link: Link, stock: Any) -> None:
    """In training, such a handler loses some samples for one epoch. Here it would be for good."""
    # webdataset has several functions of each name.
    handler = function_name(_arguments_of(stock).get("handler", wds.reraise_exception))
    if handler.endswith("_and_stop"):
        raise ArgumentError(
            f"The handler of {link.stage.kind} would cut a shard short, and write() would take it "
            "for finished. Remove it, or use wds.warn_and_continue on a map."
        )
    reads = link.traits.unpacks_tars or (is_before_reading(link) and not link.traits.maps)
    if reads and handler != "reraise_exception":
        raise ArgumentError(
            f"The handler of {link.stage.kind} would skip a shard that failed to download, and "
            "write() would take it for finished. Remove it, or use shards() and "
            "read_tars(handler=), which skips only damaged data."
        )


def on_a_rank(stage: DeclaredStage, world_size: int) -> DeclaredStage:
    """Returns the stage with this rank's part of a global batch size."""
    if isinstance(stage, batch):
        stage = copy(stage)
        stage.budgets = (_part_of(stage.budgets[0], world_size),)
    elif isinstance(stage, bucket):
        stage = copy(stage)
        stage.rules = replace(stage.rules, batch_size=_part_of(stage.rules.batch_size, world_size))
    return stage


def _part_of(size: Any, world_size: int) -> Any:
    if isinstance(size, Mapping):
        return {key: _part_of(own, world_size) for key, own in size.items()}
    if callable(size):
        return partial(_part_of_result, size, world_size)
    return max(1, size // world_size)


def _part_of_result(function: Any, world_size: int, shape: Any) -> Any:
    return _part_of(function(shape), world_size)


def digest_of_stage(stage: DeclaredStage) -> str:
    """Receipts store it, so a release that changes it makes users' finished outputs stale.

    That includes a new or renamed key in `config()`, and the wording of `str(BucketKey)`. A new
    option belongs in `settings()`, and only when it is not the default.
    """
    if stage.kind in _SHUFFLES:  # its seed often differs from rank to rank
        return "order only"
    config = {name: value for name, value in stage.config().items() if name not in _NOT_SETTINGS}
    if isinstance(stage, bucket) and stage.rules.min_share:
        config["kept"] = list(map(str, stage.rules.surveyed))
    return digest_of([config, stage.settings()])
