"""Runs built-in and users' stages without Loader, where webdataset calls them one by one.

webdataset passes each stage only an iterator. To get the same names, seeds and checks as under
Loader, a stage inspects the `DataPipeline` that is calling it.
"""

import ctypes
import sys
import threading
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from functools import partial
from multiprocessing import RawArray
from multiprocessing.context import get_spawning_popen
from operator import is_
from types import FrameType
from typing import Any, NamedTuple
from weakref import ref

import webdataset as wds
from torch.utils.data import get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map
from torch.utils.data._utils.fetch import _IterableDatasetFetcher

from pipeline.base.errors import ArgumentError
from pipeline.base.sample import ShardPass
from pipeline.base.seeds import derive
from pipeline.chain.declarations import Decisions
from pipeline.chain.links import Link, decide, routes
from pipeline.chain.position import Position, find_position
from pipeline.chain.validation import check_chain, check_split
from pipeline.interop.contract import Contract
from pipeline.interop.linking import link_up, stages_of
from pipeline.interop.stock import StockStage
from pipeline.runtime.context import Environment, SharedThreads, open_chain

# Lets DataLoader(batch_size=) collate samples with addresses. torch documents this hook.
default_collate_fn_map[ShardPass] = lambda shards, **_: list(shards)

_SLOTS = 256  # one for each worker of a DataLoader, whose number is not known in advance
_TOKEN_BITS = 32
_STATEFUL_DATALOADER = "torchdata.stateful_dataloader"


class EpochCounter:
    """Gives all workers of one iteration the same number, and the next iteration a higher one.

    Each worker writes (iterations begun, token) to its own slot of shared memory, so no lock is
    needed. The token identifies the DataLoader iterator. A worker can be shut down before it begins
    an iteration. With only a count it would stay one behind for ever, but the token lets it catch
    up.
    """

    def __init__(self, values: list[int] | None = None) -> None:
        self._slots = RawArray(ctypes.c_uint64, values or _SLOTS)

    def begin(self) -> int:
        info = get_worker_info()
        slot = info.id if info else 0
        iterator = (info.seed - info.id, info.num_workers) if info else None
        token = derive(iterator) % (1 << _TOKEN_BITS)
        begun, latest_token = divmod(max(self._slots[:]), 1 << _TOKEN_BITS)
        if latest_token != token or self._slots[slot] >> _TOKEN_BITS == begun:
            begun += 1
        self._slots[slot] = begun << _TOKEN_BITS | token
        return int(begun) - 1

    def __reduce_ex__(self, protocol: Any) -> Any:
        if get_spawning_popen() is None:  # a copy, not a spawned worker, so it counts separately
            return EpochCounter, (self._slots[:],)
        return super().__reduce_ex__(protocol)


class Standalone:
    """Lets a built-in stage run under a plain DataLoader, which tells it neither epoch nor rank."""

    parents_position: Position | None = None

    def __init__(self) -> None:
        self.epochs = EpochCounter()

    def __call__(self, items: Iterator[Any] | None = None) -> Iterator[Any]:
        """Runs the stage when webdataset calls it. `Loader` does not use this method."""
        return run_alone(self, items)

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() is None:
            return self.__dict__
        # A spawned worker has no process group, so pickle the parent's position with the stage.
        try:
            return {**self.__dict__, "parents_position": find_position()}
        except ArgumentError:  # Loader may have been given a rank; if not, the worker raises
            return self.__dict__


_OwnStage = Contract | Standalone  # a user's stage or a built-in one, and not a stock stage


class _Call(NamedTuple):
    """The last own stage that this thread opened. Its references are weak, so streams can end."""

    pipeline: Callable[[], Any]
    stages: list[Any]  # the chain up to and including that stage
    output: Callable[[], Any]
    epoch: int | None
    threads: SharedThreads | None = None


_NO_CALL = _Call(lambda: None, [], lambda: None, None)
_UNSEEN: Any = []  # a placeholder for a stage that is unknown, or must not be kept alive
# The attribute of a DataPipeline that holds (its stages, their decisions).
_DECIDED = "_wds_pipeline_decisions"
_thread = threading.local()


def run_alone(stage: _OwnStage, items: Iterator[Any] | None) -> Iterator[Any]:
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
        pipeline = stage
        stages = [*last.stages, stage]
        at = len(last.stages)

    links = link_up(stages)
    position = _position_of(stages).in_this_worker()
    check_chain(links[: at + 1], position, is_whole=False)
    fetching = _fetchers_frame(caller)
    if fetching:
        _refuse_stateful_dataloader(fetching)
        if at == 0:
            _check_dataset_is_split(stage, fetching.f_locals["self"].dataset, position)
    # A stage that is called directly cannot tell the stages before it what it has decided.
    decisions = {} if pipeline is stage else _decisions_of(pipeline, links)
    epoch = last.epoch
    if epoch is None and isinstance(stage, Standalone):
        epoch = stage.epochs.begin()

    # Stock per-item stages since the last own stage are opened again inside this chain, so that
    # their drops are checked as they are under Loader.
    start = len(last.stages)
    earlier = last.output()
    if earlier is None or any(link.traits.why_not_resumable for link in links[start:at]):
        start = at
        earlier = items
    source = StockStage(lambda: earlier, is_first=True)
    before = [replace(links[start - 1], stage=source)] if start else []
    threads = last.threads or SharedThreads()
    environment = Environment(position, epoch or 0, decisions=decisions, threads=threads)
    output = iter(open_chain(before + links[start : at + 1], environment))
    # A stock stage may be a DataLoader, and a reference to it would keep its workers alive.
    ours = [other if isinstance(other, _OwnStage) else _UNSEEN for other in stages[: at + 1]]
    _thread.last_call = _Call(ref(pipeline), ours, ref(output), epoch, threads)
    return output


def _position_of(stages: list[Any]) -> Position:
    for stage in stages:
        if isinstance(stage, Standalone) and stage.parents_position:
            return stage.parents_position
    return find_position()


def _fetchers_frame(frame: FrameType | None) -> FrameType | None:
    """Returns the frame in which a DataLoader reads its dataset, if one does."""
    codes = _IterableDatasetFetcher.__init__.__code__, _IterableDatasetFetcher.fetch.__code__
    while frame and not any(frame.f_code is code for code in codes):
        frame = frame.f_back
    return frame


def _refuse_stateful_dataloader(fetching: FrameType) -> None:
    """It resumes by skipping the batches that it has counted, but in the order of epoch 0."""
    frame: FrameType | None = fetching
    while frame and frame.f_globals.get("__name__", "").startswith("torch."):
        frame = frame.f_back
    if not frame or not frame.f_globals.get("__name__", "").startswith(_STATEFUL_DATALOADER):
        return
    fetcher = fetching.f_locals["self"]
    holders = fetcher.dataset, getattr(fetcher, "dataset_iter", None)
    if not any(hasattr(holder, "state_dict") for holder in holders):  # else the user resumes it
        raise ArgumentError(
            "torchdata's StatefulDataLoader cannot resume this chain, and would repeat samples. "
            "Use wp.Loader, which has the same state_dict() and load_state_dict()."
        )


def _check_dataset_is_split(source: _OwnStage, dataset: Any, position: Position) -> None:
    """Refuses a missing split, if a DataLoader reads the chain that starts with `source`.

    Any other code that iterates over a chain may divide the items itself, or want them all.
    """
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
