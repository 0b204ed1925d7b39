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
from pipeline.stages.bucketing.rules import BucketKey, Rules
from pipeline.stages.bucketing.survey.clumping import Neighbours, Seen, expected_misfits
from pipeline.stages.bucketing.survey.result import SizeCounts
from pipeline.stages.bucketing.survey.surveying import find_neighbours, survey_chain
from pipeline.stages.reading.reading_stage import ReadingStage
from pipeline.stages.reading.slicing import decide_slices
from pipeline.stages.sources.files import files

_SLICE_SAMPLES = 16  # on sorted data, longer slices repeat more samples; shorter take more requests
# Both are shares of the samples that whole shards are expected to drop or move.
_WORTH_SLICING = 0.002  # below this, slices would cost requests for no gain
_TOO_CLUMPED = 0.08  # above this, data that cannot be sliced is refused


def prepare(link: Link, rules: Rules, decisions: Decisions) -> None:
    """Surveys the chain if the stage has no survey, and has clumped data read in slices."""
    if rules.survey is None:
        survey = survey_chain(chain_before(link), rules.measure)
        decisions[link.name] = {"survey": _condensed(survey, rules).document(_literal)}
        rules = replace(rules, survey=survey)
    if rules.has_schedule:
        _slice_if_clumped(link, rules, decisions)


def chain_before(link: Link) -> list[Link]:
    """Links the earlier stages as if nothing followed, as `survey` would get them."""
    return link_up([earlier.stage for earlier in link.earlier])


def with_own_survey(rules: Rules, decided: State) -> Rules:
    return replace(rules, survey=SizeCounts.from_document(decided["survey"], ast.literal_eval))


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


def _condensed(survey: SizeCounts, rules: Rules) -> SizeCounts:
    """Returns a much smaller survey that gives this table the same number of samples for each key.

    One size stands for all that have the same keys. The sizes in a bucket that cannot fill a batch
    are all kept, because they decide whether it is merged into another.
    """
    by_key = rules.counts_in(survey)
    counts: Counter[Seen] = Counter()
    stand_ins: dict[Hashable, Seen] = {}
    for seen, count in survey.counts_for(rules.table.has_frames).items():
        outcomes = tuple(rules.by_shape(*seen))
        keys = [key for key, _ in outcomes if isinstance(key, BucketKey)]
        is_tiny = survey.is_whole and any(by_key[key] < rules.batch_size_of(key) for key in keys)
        counts[seen if is_tiny else stand_ins.setdefault(outcomes, seen)] += count
    sources = {path: _condensed(source, rules) for path, source in survey.sources.items()}
    return replace(survey, counts=counts, full_counts=counts, sources=sources, neighbours=None)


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


def _slice_if_clumped(link: Link, rules: Rules, decisions: Decisions) -> None:
    """Has each source whose shapes are clumped yield slices. Raises if it must, but cannot."""
    readers = {}
    for earlier in all_links(list(link.earlier)):
        is_shuffled = isinstance(earlier.stage, files) and earlier.stage.shuffle
        if earlier.traits.reads and not earlier.is_dormant and not is_shuffled:
            readers[earlier.source.removeprefix(link.source).removeprefix("/")] = earlier
    if not readers:
        return
    assert rules.survey is not None
    neighbours = rules.survey.neighbours
    if neighbours is None:
        neighbours = find_neighbours(chain_before(link), rules.measure)
    for path, reader in readers.items():
        misfits = _misfits(neighbours[path], rules) if path in neighbours else 0
        if misfits < _WORTH_SLICING:
            continue
        why_not = "files(shuffle=False) yields them in that order. Pass shuffle=True"
        if isinstance(reader.stage, ReadingStage):
            why_not = decide_slices(reader.stage, reader, _SLICE_SAMPLES, decisions)
        if why_not and misfits > _TOO_CLUMPED:
            where = f" of source {reader.source!r}" if reader.source else ""
            raise DataError(
                f"Samples{where} are stored beside others of their shape, so {link.name} would "
                f"drop or move about {misfits:.0%} of them to keep the ranks in step. They cannot "
                f"be read in slices, because {why_not}, or shuffle the data on disk. write() can "
                "turn it into plain tars."
            )


def _misfits(neighbours: Neighbours, rules: Rules) -> float:
    runs = []
    for run in neighbours.runs:
        keys = []
        for group, size in run:
            key, _ = rules.by_shape(group, size)[0]
            if isinstance(key, BucketKey):
                keys.append(key)
        runs.append(keys)
    return expected_misfits(runs, neighbours.shard_samples, rules.buffer)
