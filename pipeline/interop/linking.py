"""Turns a `wds.DataPipeline` into a list of links."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import webdataset as wds

from pipeline.base.errors import ArgumentError
from pipeline.chain.declarations import DeclaredStage
from pipeline.chain.links import Flow, Link
from pipeline.chain.roles import MixingStage
from pipeline.chain.traits import NOTHING, Traits
from pipeline.interop.contract import Contract
from pipeline.interop.stock import StockStage
from pipeline.interop.user import UserStage


def stages_of(pipeline: Any, may_repeat: bool = False) -> list[Any]:
    """Returns the stages in order. If the first is itself a DataPipeline, it is flattened."""
    if not isinstance(pipeline, wds.DataPipeline):
        if not (callable(pipeline) or hasattr(pipeline, "__iter__")) or isinstance(pipeline, str):
            raise ArgumentError(f"Expected a wds.DataPipeline, not {type(pipeline).__name__}")
        return [pipeline]
    if not may_repeat and (pipeline.repetitions != 1 or pipeline.nsamples > 0):
        raise ArgumentError(
            "with_epoch() and repeat() count per worker and restart from the beginning. "
            "Use an endless shards() and Loader(steps=) instead."
        )
    if not pipeline.pipeline:
        raise ArgumentError("The chain has no stages")
    return [*stages_of(pipeline.pipeline[0], may_repeat), *pipeline.pipeline[1:]]


def link_up(
    stages: Sequence[Any],
    source: str = "",
    is_dormant: bool = False,
    is_restarted: bool = False,
    later: tuple[Traits, ...] = (),
) -> list[Link]:
    declared = [_declared(stage, is_first=at == 0) for at, stage in enumerate(stages)]
    prefix = f"{source}/" if source else ""
    links: list[Link] = []
    flow = Flow()
    shares_state = False
    for at, stage in enumerate(declared):
        traits = stage.traits
        after = tuple(other.traits for other in declared[at + 1 :]) + later
        sources = stage.branches() if at == 0 and isinstance(stage, MixingStage) else {}
        branches = [
            link_up(
                stages_of(branch.pipeline),
                prefix + name,
                is_dormant or not branch.has_weight,
                is_restarted or traits.is_endless,
                after,
            )
            for name, branch in sources.items()
        ]
        ends = [branch[-1] for branch in branches if is_dormant or not branch[-1].is_dormant]
        if ends:
            flow = Flow.mixed([end.output for end in ends])
        if traits.takes not in (None, NOTHING):  # the stage checks the kind of each item itself
            flow = replace(flow, items=traits.takes)
        if traits.splits_late and not any(other.may_regroup for other in after):
            shares_state = True
        link = Link(
            name=_unique(prefix + stage.kind, [earlier.name for earlier in links]),
            source=source,
            stage=stage,
            traits=traits,
            flow=flow,
            earlier=tuple(links),
            later=after,
            branches=branches,
            is_dormant=is_dormant,
            is_restarted=is_restarted,
            shares_state=shares_state,
        )
        links.append(link)
        flow = link.output
    return links


def _declared(stage: Any, is_first: bool) -> DeclaredStage:
    if not isinstance(stage, Contract | DeclaredStage):
        return StockStage(stage, is_first)
    declared = stage if isinstance(stage, DeclaredStage) else UserStage(stage)
    if is_first and declared.traits.takes != NOTHING:
        raise ArgumentError(f"{declared.kind} needs a stage before it, such as shards()")
    if not is_first and declared.traits.takes == NOTHING:
        raise ArgumentError(f"{declared.kind} must be the first stage of its chain")
    return declared


def _unique(base: str, taken: Collection[str]) -> str:
    name = base
    count = 1
    while name in taken:
        count += 1
        name = f"{base}#{count}"
    return name
