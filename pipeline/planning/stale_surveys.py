"""Finds out if a survey that the user has passed is so far from the data that the run gives up."""

import math
from itertools import islice

from pipeline.chain.links import Link
from pipeline.planning.forecast import Forecast, Outcome
from pipeline.planning.rehearsal import Job
from pipeline.runtime.context import Environment, open_chain
from pipeline.stages.bucketing.bucket import bucket
from pipeline.stages.bucketing.modes.synced import FORGIVEN, MOST_DROPPED, Synced

_MOST_SAMPLES = 32_768  # beyond the buffer; a run that gives up later takes too long to try


def try_surveys(job: Job, forecast: Forecast, outcome: Outcome, has_steps: bool) -> None:
    """Runs a synchronised bucket on the real stream, until it would have dropped too much.

    Only that shows how far borrowing helps. It is slow, so the counts must first give a reason.
    """
    for link in job.live:
        runner = job.buckets.get(link.name)
        is_given = isinstance(link.stage, bucket) and link.stage.rules.survey is not None
        if not (is_given and isinstance(runner, Synced)):
            continue
        excess = _share_left_over(job, runner, forecast, outcome) - MOST_DROPPED
        if excess * _MOST_SAMPLES < FORGIVEN:
            continue
        samples = runner.rules.buffer + min(2 * FORGIVEN / excess, _MOST_SAMPLES)
        batches = forecast.yield_of(job.links, outcome.passes).items[link.name]
        _run(job, link, samples, math.ceil(batches / job.readers_at(link)) if has_steps else None)


def _share_left_over(job: Job, runner: Synced, forecast: Forecast, outcome: Outcome) -> float:
    """Returns the share of the samples for which their own bucket has no turn, at the start."""
    name, passes = runner.context.name, outcome.stretches[0]
    if not forecast.loads_of(name, passes):  # it is in a source that starts later
        passes = dict.fromkeys(forecast.below[name], 1)
    forecast.yield_of(job.links, passes)  # this sets the runner's shares for those sources
    loads = forecast.loads_of(name, passes)
    arriving = {key: load * runner.rules.batch_size_of(key) for key, load in loads.items()}
    total = sum(arriving.values())
    taken = dict(zip(runner.queues, runner.shares, strict=True))
    return sum(max(0, samples / total - taken.get(key, 0)) for key, samples in arriving.items())


def _run(job: Job, link: Link, samples: float, most_batches: int | None) -> None:
    links = [*link.earlier, link]
    if not link.source:
        links[0] = job.links[0]  # which `steps` may have made endless
    stream = open_chain(links, Environment(job.position, decisions=job.decisions))
    for batch in islice(stream, most_batches):
        samples -= len(batch)
        if samples <= 0:
            return
