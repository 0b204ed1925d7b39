"""Runs built-in and users' stages without Loader, where webdataset calls them one by one.

webdataset passes each stage only an iterator. To get the same names, seeds and checks as under
Loader, a stage inspects the `DataPipeline` that is calling it.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from functools import partial
from operator import is_
from types import FrameType
from typing import Any, NamedTuple
from weakref import ref

import webdataset as wds
from torch.utils.data._utils.collate import default_collate_fn_map
from torch.utils.data._utils.fetch import _IterableDatasetFetcher

from pipeline.base.sample import ShardPass
from pipeline.chain.contract import Contract
from pipeline.chain.declarations import Decisions
from pipeline.chain.links import Link, decide, routes
from pipeline.chain.position import Position, find_position
from pipeline.chain.validation import check_chain, check_split
from pipeline.interop.linking import link_up, stages_of
from pipeline.interop.stock import StockStage
from pipeline.runtime.context import Environment
from pipeline.runtime.stream import open_chain

# Lets DataLoader(batch_size=) collate samples with addresses. torch documents this hook.
default_collate_fn_map[ShardPass] = lambda shards, **_: list(shards)


class _Call(NamedTuple):
    """The last `Stage` that this thread opened. Its references are weak, so streams can end."""

    pipeline: Callable[[], Any]
    stages: list[Any]  # the chain up to and including that stage
    output: Callable[[], Any]
    epoch: int | None


_NO_CALL = _Call(lambda: None, [], lambda: None, None)
_UNSEEN: Any = []  # a placeholder for a stage that is unknown, or must not be kept alive
# The attribute of a DataPipeline that holds (its stages, their decisions).
_DECIDED = "_wds_pipeline_decisions"
_thread = threading.local()


def run_alone(stage: Contract, items: Iterator[Any] | None) -> Iterator[Any]:
    last: _Call = getattr(_thread, "last_call", _NO_CALL)
    caller = sys._getframe(2)
    pipeline = caller.f_locals["self"] if caller.f_code is wds.DataPipeline.invoke.__code__ else ()
    if isinstance(pipeline, wds.DataPipeline) and any(s is stage for s in pipeline.pipeline):
        stages = stages_of(pipeline, may_repeat=True)
        first = len(stages) - len(pipeline.pipeline)  # earlier stages are in an inner chain
        places = [at for at, other in enumerate(stages) if other is stage and at >= first]
        if last.pipeline() is not pipeline or places[-1] < len(last.stages):
            last = _NO_CALL
            if type(pipeline.pipeline[0]) is wds.DataPipeline:  # lazy, so iterating again is free
                last = last._replace(stages=stages[: first + 1], output=partial(_inner, pipeline))
        at = next(at for at in places if at >= len(last.stages))
    else:  # the user has called the stage directly
        if items is None or items is not last.output():
            last = _NO_CALL._replace(stages=[] if items is None else [_UNSEEN])
        pipeline, stages, at = stage, [*last.stages, stage], len(last.stages)

    links = link_up(stages)
    known = (link.stage.parents_position for link in links)
    position = (next(filter(None, known), None) or find_position()).in_this_worker()
    check_chain(links[: at + 1], position, is_whole=False)
    if at == 0:
        _check_dataset_is_split(stage, caller, position)
    # A stage that is called directly cannot tell the stages before it what it has decided.
    decisions = {} if pipeline is stage else _decisions_of(pipeline, links)
    epochs = links[at].stage.epochs
    epoch = epochs.begin() if last.epoch is None and epochs else last.epoch

    # Stock per-item stages since the last `Stage` are opened again inside this chain, so that their
    # drops are checked as they are under Loader.
    start, earlier = len(last.stages), last.output()
    if earlier is None or any(link.traits.why_not_resumable for link in links[start:at]):
        start, earlier = at, items
    source = StockStage(lambda: earlier, is_first=True)
    before = [replace(links[start - 1], stage=source)] if start else []
    environment = Environment(position, epoch or 0, decisions=decisions)
    output = iter(open_chain(before + links[start : at + 1], environment))
    # A stock stage may be a DataLoader, and a reference to it would keep its workers alive.
    ours = [other if isinstance(other, Contract) else _UNSEEN for other in stages[: at + 1]]
    _thread.last_call = _Call(ref(pipeline), ours, ref(output), epoch)
    return output


def _check_dataset_is_split(source: Contract, frame: FrameType | None, position: Position) -> None:
    """Refuses a missing split, if a DataLoader reads the chain that starts with `source`.

    Any other code that iterates over a chain may divide the items itself, or want them all.
    """
    while frame and frame.f_code is not _IterableDatasetFetcher.fetch.__code__:
        frame = frame.f_back
    dataset = frame.f_locals["self"].dataset if frame else None
    if not isinstance(dataset, wds.DataPipeline):
        return
    stages = stages_of(dataset, may_repeat=True)
    if stages[0] is not source:
        return
    for route in routes(link_up(stages)):
        is_unknown = any(isinstance(own.stage, StockStage) and own.stage.may_split for own in route)
        if not (is_unknown or route[0].is_dormant):
            check_split(route, position)


def _decisions_of(pipeline: wds.DataPipeline, links: list[Link]) -> Decisions:
    """Decides once for all the stages and epochs of a pipeline in this process."""
    stages = stages_of(pipeline, may_repeat=True)
    decided_for, decisions = getattr(pipeline, _DECIDED, ([], {}))
    # `compose` copies the attribute to a pipeline with more stages.
    if len(decided_for) != len(stages) or not all(map(is_, decided_for, stages)):
        decisions = decide(links)
        setattr(pipeline, _DECIDED, (stages, decisions))
    return dict(decisions)


def _inner(pipeline: wds.DataPipeline) -> Iterator[Any]:
    """Iterates over the chain that a pipeline starts with, under the whole pipeline's decisions."""
    inner = copy(pipeline.pipeline[0])
    _, decisions = getattr(pipeline, _DECIDED)
    setattr(inner, _DECIDED, (stages_of(inner, may_repeat=True), decisions))
    items: Iterator[Any] = iter(inner)
    return items
