"""Our stages under a plain DataLoader, where webdataset calls them one by one.

It hands each stage a bare iterator. To get the names, seeds and checks that it has under Loader, a
stage looks at the pipeline that is calling it.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import ref

import webdataset as wds
from torch.utils.data._utils.collate import default_collate_fn_map

from pipeline.core.checks import check_chain
from pipeline.core.context import Environment
from pipeline.core.position import find_position
from pipeline.core.sample import ShardPass
from pipeline.core.stage import Stage
from pipeline.core.stream import open_chain
from pipeline.interop.linking import link_up, stages_of
from pipeline.interop.stock import StockStage

# So that DataLoader(batch_size=) can collate samples with their addresses, as torch documents it.
default_collate_fn_map[ShardPass] = lambda shards, **_: list(shards)


class _Call(NamedTuple):
    """The last of our stages that this thread has opened. It keeps no stream alive."""

    pipeline: Callable[[], Any]
    stages: list[Any]  # up to this one
    output: Callable[[], Any]
    epoch: int | None


_NO_CALL = _Call(lambda: None, [], lambda: None, None)
_UNSEEN: Any = []  # stands for a source that we know nothing of
_thread = threading.local()


def run_alone(stage: Stage, items: Iterator[Any] | None) -> Iterator[Any]:
    last: _Call = getattr(_thread, "last_call", _NO_CALL)
    caller = sys._getframe(2)
    pipeline = caller.f_locals["self"] if caller.f_code is wds.DataPipeline.invoke.__code__ else ()
    if isinstance(pipeline, wds.DataPipeline) and any(s is stage for s in pipeline.pipeline):
        stages = stages_of(pipeline, may_repeat=True)
        first = len(stages) - len(pipeline.pipeline)  # those before are of an inner pipeline
        places = [at for at, other in enumerate(stages) if other is stage and at >= first]
        if last.pipeline() is not pipeline or places[-1] < len(last.stages):
            inner = pipeline.pipeline[0]
            last = _NO_CALL
            if type(inner) is wds.DataPipeline:  # it is lazy, so asking for it again costs nothing
                last = last._replace(stages=stages[: first + 1], output=inner.__iter__)
        at = next(at for at in places if at >= len(last.stages))
    else:  # it is called by hand
        if items is None or items is not last.output():
            last = _NO_CALL._replace(stages=[] if items is None else [_UNSEEN])
        pipeline, stages, at = stage, [*last.stages, stage], len(last.stages)

    links = link_up(stages)
    known = (link.stage.parents_position for link in links)
    position = (next(filter(None, known), None) or find_position()).in_this_worker()
    check_chain(links[: at + 1], position, is_whole=False)
    epochs = links[at].stage.epochs
    epoch = epochs.begin() if last.epoch is None and epochs else last.epoch

    # Stock stages that only look at each item are run again here, where we see what they do.
    start, earlier = len(last.stages), last.output()
    if earlier is None or any(link.traits.obstacle for link in links[start:at]):
        start, earlier = at, items
    source = StockStage(lambda: earlier, is_first=True)
    before = [replace(links[start - 1], stage=source)] if start else []
    output = iter(open_chain(before + links[start : at + 1], Environment(position, epoch or 0)))
    # Other stages may be DataLoaders, whose workers this must not keep alive.
    ours = [other if isinstance(other, Stage) else _UNSEEN for other in stages[: at + 1]]
    _thread.last_call = _Call(ref(pipeline), ours, ref(output), epoch)
    return output
