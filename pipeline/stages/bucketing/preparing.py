"""What `bucket` decides at the start of a run: its survey, and whether its data needs slices."""

import ast
from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import webdataset as wds

from pipeline.base.errors import ArgumentError, DataError
from pipeline.chain.declarations import Decisions, State
from pipeline.chain.links import Link, all_links, routes
from pipeline.interop.linking import link_up
from pipeline.interop.stock import StockStage
from pipeline.stages.bucketing.measure import Measure
from pipeline.stages.bucketing.rules import BucketKey, Rules
from pipeline.stages.bucketing.survey.clumping import Neighbours, expected_misfits
from pipeline.stages.bucketing.survey.result import Source, Survey
from pipeline.stages.bucketing.survey.surveying import find_neighbours, survey_chain
from pipeline.stages.reading.reading_stage import ReadingStage
from pipeline.stages.reading.slicing import decide_slices
from pipeline.stages.sources.files import files

SLICE_SAMPLES = 16
# By the share of samples that whole shards are expected to drop or move.
_WORTH_SLICING, _TOO_CLUMPED = 0.002, 0.08


def _chain_before(link: Link) -> list[Link]:
    """Links the earlier stages as if nothing followed, as `survey` would get them."""
    return link_up([earlier.stage for earlier in link.earlier])


def _measure_of(rules: Rules) -> Measure:
    return replace(rules.measure, with_frames=False)  # a survey serves both kinds of table


def own_survey(link: Link, rules: Rules) -> Survey:
    return survey_chain(_chain_before(link), _measure_of(rules))


def check_ranks_survey_alike(link: Link) -> None:
    """Raises if a stock source may give each rank its own data, and so its own survey."""
    for route in routes(list(link.earlier)):
        source = route[0].stage
        if not isinstance(source, StockStage) or route[0].is_dormant:
            continue
        # A split needs the same data on all ranks, so it vouches for the source.
        is_split = any(own.traits.splits for own in route) or any(t.splits for t in link.later)
        if not is_split or isinstance(source.stage, wds.ResampledShards):
            raise ArgumentError(
                f"bucket() cannot survey {source.kind} by itself, as its data may differ from rank "
                "to rank. Start with shards() and split(), or pass all ranks one survey, such as "
                "wp.survey(samples, group=...)."
            )


def as_decision(survey: Survey, rules: Rules) -> State:
    """Returns the survey in the form that a state keeps."""
    return {"survey": _condensed(survey, rules)._document(_literal)}


def from_decision(decided: State) -> Survey:
    return Survey._from_document(decided["survey"], ast.literal_eval)


def _condensed(survey: Survey, rules: Rules) -> Survey:
    """Returns a much smaller survey that gives this table the same number of samples in each lane.

    One size stands for all that have the same lanes. The sizes in a lane that cannot fill a batch
    are all kept, because they decide whether it is merged into another.
    """
    in_lanes, counts = rules.counts_in(survey), Counter[Any]()
    stand_ins: dict[Hashable, Any] = {}
    for seen, count in survey._counts_for(rules.buckets._has_frames).items():
        outcomes = tuple(rules.by_shape(*seen))
        lanes = [lane for lane, _ in outcomes if isinstance(lane, BucketKey)]
        is_tiny = survey._is_whole and any(in_lanes[n] < rules.batch_size_of(n) for n in lanes)
        counts[seen if is_tiny else stand_ins.setdefault(outcomes, seen)] += count
    sources = {
        path: Source(source.draws, _condensed(source.survey, rules))
        for path, source in survey._sources.items()
    }
    return Survey(counts, survey._is_grouped, survey._is_whole, None, survey._can_crop, sources)


def _literal(group: Any) -> str:
    """Writes a group as Python does, since JSON has no bytes, and a tar's fields are bytes."""
    text = repr(_plain(group))
    try:
        if ast.literal_eval(text) == group:
            return text
    except (ValueError, SyntaxError):
        pass
    raise ArgumentError(
        f"A state cannot keep a survey with the by= value {group!r}. Return strings, bytes, "
        "numbers or tuples of them, or pass sync=wp.survey(samples, by=...)."
    )


def _plain(group: Any) -> Any:
    if isinstance(group, tuple):
        return tuple(map(_plain, group))
    return group.item() if isinstance(group, np.generic) else group


def slice_if_clumped(
    link: Link, survey: Survey, rules: Rules, buffer: int, decisions: Decisions
) -> None:
    """Has each source whose shapes are clumped yield slices. Raises if it must, but cannot."""
    readers = {}
    for earlier in all_links(list(link.earlier)):
        if earlier.traits.reads and not earlier.is_dormant and not _is_shuffled(earlier):
            readers[earlier.source.removeprefix(link.source).removeprefix("/")] = earlier
    if not readers:
        return
    neighbours = survey._neighbours
    if neighbours is None:
        neighbours = find_neighbours(_chain_before(link), _measure_of(rules))
    for path, reader in readers.items():
        misfits = _misfits(neighbours[path], rules, buffer) if path in neighbours else 0
        if misfits < _WORTH_SLICING:
            continue
        why_not = "files(shuffle=False) yields them in that order. Pass shuffle=True"
        if isinstance(reader.stage, ReadingStage):
            why_not = decide_slices(reader.stage, reader, SLICE_SAMPLES, decisions)
        if why_not and misfits > _TOO_CLUMPED:
            where = f" of source {reader.source!r}" if reader.source else ""
            raise DataError(
                f"Samples{where} are stored beside others of their shape, so {link.name} would "
                f"drop or move about {misfits:.0%} of them to keep the ranks in step. They cannot "
                f"be read in slices, because {why_not}, or shuffle the data on disk."
            )


def _is_shuffled(reader: Link) -> bool:
    return isinstance(reader.stage, files) and reader.stage.shuffle


def _misfits(neighbours: Neighbours, rules: Rules, buffer: int) -> float:
    lanes = []
    for run in neighbours.runs:
        own = []
        for group, size in run:
            lane, _ = rules.by_shape(group, size if rules.buckets._has_frames else size.still)[0]
            if isinstance(lane, BucketKey):
                own.append(lane)
        lanes.append(own)
    return expected_misfits(lanes, neighbours.shard_samples, buffer)
