"""The `dry_run` function."""

import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pipeline.base.arguments import check_int, check_optional_int
from pipeline.base.errors import DataError, PipelineError
from pipeline.chain.declarations import STEPS
from pipeline.chain.links import decide, is_within, routes
from pipeline.chain.position import Position
from pipeline.chain.traits import BATCHES
from pipeline.chain.validation import check_chain
from pipeline.checkpoint.tracking import check_resumable
from pipeline.interop.global_random import Generators
from pipeline.interop.linking import link_up, stages_of
from pipeline.loader.loader import in_one_epoch
from pipeline.planning.advice import advice_on_threads
from pipeline.planning.census import Census, after_the_counting
from pipeline.planning.forecast import Forecast, Passes
from pipeline.planning.memory import FullBuffers, run_worker
from pipeline.planning.rehearsal import Job, Rehearsal
from pipeline.planning.stale_surveys import try_surveys
from pipeline.runtime.context import Environment, open_chain
from pipeline.runtime.guards import add_note

_RANKS_PER_NODE = 8  # the usual number of GPUs
_TRIAL_SAMPLES, _TRIAL_BYTES = 256, 256 << 20  # a trial needs only a few batches of a source
_JOINT_SAMPLES, _JOINT_BYTES = 16_384, 1 << 30  # the mean fill of batches needs many


def dry_run(
    data: Any, *, world_size: int = 1, num_workers: int = 0, steps: int | None = None
) -> dict[str, Any]:
    """Tries a chain before a launch, raises what the run would raise, and predicts its figures.

    It sends a batch of every source through every stage, also if its weight starts later, and
    batches in which sources meet. It raises if the chain does not suit the layout, or cannot save
    its state. It reads only a part of the data, and needs no process group. See docs/operating.md.

    - `steps_per_pass`: the steps of a rank in which all ranks together see every source once.
    - `sources`: for each source, the `samples` of one pass that get through the filters, and with
      `steps` its `passes` in the run. The source of a chain without a mix is named `""`. As in a
      run, a source whose weight is always 0 is not opened, and has no samples.
    - `buckets`: `{bucket: share of the steps}`, the most frequent first.
    - `worker_bytes`: the memory that one worker shares with no other process, with full buffers.
    - `estimated`: the reasons why counts are estimates, if any are.
    - `advice`: sentences on how to decode on more threads and fewer workers, if that would help.

    Args:
        data: A `wds.DataPipeline`.
        world_size: The number of data-parallel ranks. If it is a multiple of 8, a node is taken to
            have 8 of them, and otherwise all.
        num_workers: The worker processes of each rank.
        steps: The length of the whole run, on a Loader with `steps`. Without it, `buckets` and
            `worker_bytes` describe the first `steps_per_pass` steps.

    Example:
        >>> samples = wds.DataPipeline(wp.shards("data/"), wp.split(), wp.read_tars())
        >>> found = wp.dry_run(samples.compose(wp.batch(8)), world_size=4, steps=100)
        >>> found["steps_per_pass"], found["sources"]
        (20, {'': {'samples': 640, 'passes': 5.0}})
    """
    steps = check_optional_int("steps", steps)
    with _globals_kept():
        job = _checked_job(data, world_size, num_workers, has_steps=steps is not None)
        return _predicted(job, steps, num_workers)


@contextmanager
def _globals_kept() -> Iterator[None]:
    """A user's function may draw random numbers, and starting a process fixes the start method."""
    start_method = multiprocessing.get_start_method(allow_none=True)
    generators = Generators()
    generators.seed(0)
    try:
        yield
    finally:
        generators.give_back()
        multiprocessing.set_start_method(start_method, force=True)


def _predicted(job: Job, steps: int | None, num_workers: int) -> dict[str, Any]:
    live = [route for route in routes(job.links) if not route[0].is_dormant]
    share = min(1.0, max(8 / len(live), 1 / 16))  # of each budget, for one of many sources
    samples, max_bytes = int(_TRIAL_SAMPLES * share), int(_TRIAL_BYTES * share)
    sources, weighed, estimated = {}, {}, []
    for route in live:
        path = route[0].source
        trial = Rehearsal(job, {own.source: 1 for own in route}, samples, max_bytes, is_trial=True)
        with _naming({path}):
            trial.run_to_the_end()
            sources[path] = Census(job, route, share).one_pass()
        weighed[path] = trial.tallies
        estimated += [f"{path}: {why}" if path else why for why in sources[path].guesses]
    if not any(own.samples for own in sources.values()):
        raise DataError("No sample came out of the chain. Check the filters.")
    _try_together(job, samples * len(live))

    forecast = Forecast(job, sources)
    outcome = forecast.run(steps)
    if _measure_fills(job, forecast, outcome.passes):
        outcome = forecast.run(steps)
    buffers = FullBuffers(job, forecast, outcome, weighed)
    measured, held, seconds = run_worker(job, num_workers > 0, buffers.items)
    try_surveys(job, forecast, outcome, has_steps=steps is not None)
    for name, runner in job.buckets.items():
        if runner.rules.temperature is None:
            continue
        if forecast.is_finite:
            estimated.append(f"{name} may repeat more samples than it skips before the data ends")
        elif runner.context.flow.scheduled_by:
            estimated.append(f"{name} balances samples that it has held since earlier weights")
    if not measured:
        held = {}
        estimated.append("worker_bytes counts only the buffers, as the rest needs Linux")
    shapes = sorted(outcome.shapes.items(), key=lambda entry: -entry[1])
    all_steps = sum(outcome.shapes.values())
    worker_bytes = round(measured + buffers.bytes_beyond(held))
    return {
        "steps_per_pass": round(forecast.steps_per_pass()),
        "sources": _by_source(job, forecast, outcome.seen if steps else None),
        "buckets": {shape: _short(n / all_steps) for shape, n in shapes if shape and n > 1e-9},
        "worker_bytes": worker_bytes,
        "estimated": estimated,
        "advice": advice_on_threads(job.live, seconds, num_workers, worker_bytes),
    }


def _checked_job(data: Any, world_size: int, num_workers: int, has_steps: bool) -> Job:
    """Does what a Loader does before its first batch, on the rank most likely to go without."""
    ranks = check_int("world_size", world_size)
    workers = max(1, check_int("num_workers", num_workers, minimum=0))
    per_node = ranks if ranks % _RANKS_PER_NODE else _RANKS_PER_NODE
    position = Position(ranks - 1, ranks, per_node, workers - 1, workers)
    links = link_up(stages_of(data))
    check_chain(links, position)
    check_resumable(links)
    if has_steps and ranks > 1:
        links = in_one_epoch(links)
    decisions = decide(links, {STEPS: {}} if has_steps else {})
    open_chain(links, Environment(position, decisions=decisions))
    return Job(links, position, decisions)


def _try_together(job: Job, samples: int) -> None:
    """Sources that are sound alone may still not fit in one batch."""
    later = [traits for link in job.live if link.branches for traits in link.later]
    if not any(traits.yields == BATCHES or traits.may_regroup for traits in later):
        return
    trial = Rehearsal(job, job.evenly(), samples, 4 * _TRIAL_BYTES, is_trial=True)
    suspects: set[str] = set()
    with _naming(suspects):
        delivered = 0
        try:
            for _ in trial.run():
                delivered += 1
        finally:
            if delivered < len(trial.sources_sent):  # that batch was sent, and never came out
                suspects.update(trial.sources_sent[delivered])


@contextmanager
def _naming(sources: set[str]) -> Iterator[None]:
    """Adds the names of the sources to any error. The set may be filled until then."""
    try:
        yield
    except Exception as error:
        names = " and ".join(repr(name) for name in sorted(sources) if name)
        where = f"In a batch of the sources {names}" if len(sources) > 1 else f"In source {names}"
        if names and isinstance(error, PipelineError):
            error.args = (f"{where}: {error}",)
        elif names:
            add_note(error, where)
        raise


def _measure_fills(job: Job, forecast: Forecast, passes: Passes) -> bool:
    """Measures batches that are not full over a longer stream, with all sources together.

    One pass may have too few of them, and a mix does not fill its batches as its sources do.
    """
    shared = []
    for link in job.live:
        each = [
            forecast.sources[path].fills.get(link.name, {}) for path in forecast.below[link.name]
        ]
        are_short = any(fill < 0.99 for fills in each for fill in fills.values())
        if are_short and (len(each) > 1 or link.name in job.buckets):
            shared.append(link)
    if not shared:
        return False
    items = forecast.yield_of(job.links, passes).items
    weights = {link.source: items[link.name] for link in job.live}  # the last of each stays
    omitted = set().union(*map(after_the_counting, routes(job.links)))
    joint = Rehearsal(job, weights, _JOINT_SAMPLES, _JOINT_BYTES, omitted=omitted, is_endless=True)
    joint.run_to_the_end()
    for link in shared:
        forecast.fills[link.name] = joint.tallies[link.name].mean_fills()
    return True


def _by_source(job: Job, forecast: Forecast, passes: Passes | None) -> dict[str, dict[str, Any]]:
    """A nested mix has the samples of all its sources, and the most passes of any."""
    paths = [link.source for route in routes(job.links) for link in route if link.source]
    found: dict[str, dict[str, Any]] = {}
    for path in dict.fromkeys(paths or [""]):
        inside = [own for own in forecast.sources if is_within(own, path)]
        found[path] = {"samples": round(sum(forecast.sources[own].samples for own in inside))}
        if passes is not None:
            found[path]["passes"] = _short(max((passes.get(own, 0) for own in inside), default=0))
    return found


def _short(number: float) -> float:
    return float(f"{number:.4g}")
