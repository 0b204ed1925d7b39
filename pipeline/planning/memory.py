"""A worker's memory: measured on a real worker with small buffers, plus what theirs will hold."""

import gc
import math
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from multiprocessing import active_children
from multiprocessing.process import BaseProcess
from pathlib import Path
from statistics import median_low
from typing import Any, NamedTuple

from pipeline.chain.links import Link
from pipeline.loader.loader import Loader
from pipeline.planning.forecast import Forecast, Outcome, Passes
from pipeline.planning.rehearsal import Job, Tally, Tap
from pipeline.runtime.context import Context, Stream
from pipeline.stages.bucketing.modes.balanced import Balanced
from pipeline.stages.bucketing.modes.synced import Synced
from pipeline.stages.mixing.mix import mix
from pipeline.stages.shuffle import shuffle

_PRIVATE = ("Private_Clean:", "Private_Dirty:")
_STEPS, _SAMPLES = 12, 128  # the least that the worker delivers before it is measured
_READINGS = 5  # their median ignores a batch that happens to be under way
_SHUFFLED, _SHUFFLED_BYTES = 2000, 64 << 20  # enough for reading ahead to reach its full size
_SLOT_BYTES = 150  # a buffer's own memory for each item
_MOMENTS = 32  # of the run, at which the buffers are worked out


class WorkerReading(NamedTuple):
    memory: int
    held: dict[str, float]  # how many items each buffer held
    seconds: dict[str, float]  # of each stage, after the first step has filled the buffers


def run_worker(job: Job, has_workers: bool, items: float) -> WorkerReading:
    """Runs the last rank for some steps, in place of a worker that holds this many `items`."""
    shuffles = sum(isinstance(link.stage, shuffle) for link in job.live)

    def smaller(link: Link, stage: Any) -> list[Any]:
        if isinstance(stage, shuffle):
            size = min(stage.size, max(1, _SHUFFLED // shuffles))
            stage = shuffle(size, max_bytes=min(stage.max_bytes, _SHUFFLED_BYTES // shuffles))
        return [stage, Tap(partial(_note_held, link.name))] if _is_buffer(job, link) else [stage]

    # Python looks at all objects once their number has grown by a quarter, and a sample is two of
    # them. That writes to the pages which a worker shares with its parent, and so copies them.
    gc.collect()
    is_collected = 2 * items > len(gc.get_objects()) / 4
    position = job.position
    loader = Loader(
        job.copy(job.evenly(), smaller),
        1 if has_workers or Path("/proc/self/smaps").exists() else 0,
        rank=position.rank,
        world_size=position.world_size,
        ranks_per_node=position.ranks_per_node,
        multiprocessing_context=None if has_workers else "fork",  # then nothing need pickle
        worker_init_fn=_collect if is_collected else None,
    )
    others = set(active_children())
    readings = []
    with closing(loader):
        for step, _ in enumerate(loader, 1):
            if step == 1:
                start_up = loader.timings()["stages"]
            if step <= _STEPS:
                loader.state_dict()  # some stages show only as they run that they cannot be saved
            elif step > _SAMPLES or loader.stats()["delivered"] > _SAMPLES:
                readings.append(sum(map(private_bytes, set(active_children()) - others)))
                if len(readings) == _READINGS:
                    break
        seconds = {name: own - start_up[name] for name, own in loader.timings()["stages"].items()}
        return WorkerReading(median_low(readings), loader.stats()["observed"], seconds)


def _collect(worker: int) -> None:
    gc.collect()


def _is_buffer(job: Job, link: Link) -> bool:
    return isinstance(link.stage, shuffle) or link.name in job.buckets


def _note_held(name: str, items: Stream, context: Context) -> Iterator[Any]:
    for item in items:
        context.observe(name, sum(len(own.items) for own in items.context.buffers.values()))
        context.last_size = items.num_samples(item)
        yield item


def private_bytes(process: BaseProcess) -> int:
    """Returns the memory that a process shares with no other, or 0 if the system does not say.

    That is what one more worker costs. Its resident size would also count torch and everything
    else that it shares with its parent.
    """
    try:
        lines = Path(f"/proc/{process.pid}/smaps").read_text(errors="replace").splitlines()
    except OSError:
        return 0
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(_PRIVATE))


class Filled(NamedTuple):
    items: float
    each: float  # the memory of an item


class FullBuffers:
    """Predicts what the buffers hold when they are fullest. `weighed` is by source and stage."""

    def __init__(
        self, job: Job, forecast: Forecast, outcome: Outcome, weighed: dict[str, dict[str, Tally]]
    ) -> None:
        self._job = job
        self._forecast = forecast
        self._outcome = outcome
        self._weighed = weighed
        self._fullest = self._fullest_in(job.links)
        self.items = sum(own.items for own in self._fullest.values())

    def bytes_beyond(self, held: dict[str, float]) -> float:
        """Returns how much more they take than those of `run_worker`, which had `held`."""
        total = _total(self._fullest)
        for link in self._job.live:
            if link.name in held:
                _, each = self._item_bytes(link, self._even_passes(link))
                total -= held[link.name] * each
        return total

    def _fullest_in(self, links: list[Link]) -> dict[str, Filled]:
        first, stretches = links[0], self._outcome.stretches
        below = [self._fullest_in(own) for own in first.branches if not own[0].is_dormant]
        if isinstance(first.stage, mix) and first.stage.plan.strategy == "pinned":
            below = [max(below, key=_total)]
        fullest = {name: filled for own in below for name, filled in own.items()}
        moments = stretches[:: -math.ceil(len(stretches) / _MOMENTS)]
        for link in links:
            if _is_buffer(self._job, link):
                each = [self._filled(link, passes) for passes in moments]
                fullest[link.name] = max(each, key=lambda own: own.items * own.each)
        return fullest

    def _even_passes(self, link: Link) -> Passes:
        """Returns passes that give as many items from each source, as the measured worker got."""
        once = dict.fromkeys(self._forecast.sources, 1)
        items = self._forecast.items_of(link.earlier[-1].name, once)
        return {path: 1 / number for path, number in items.items() if number}

    def _item_bytes(self, link: Link, passes: Passes) -> tuple[float, float]:
        """Returns what an item counts towards `max_bytes`, and what it takes."""
        before = link.earlier[-1].name
        items = self._forecast.items_of(before, passes)
        payload = memory = 0.0
        for path, number in items.items():
            tally = self._weighed[path][before]
            if number and tally.items:
                share = number / sum(items.values())
                payload += share * tally.payload / tally.items
                memory += share * (tally.memory / tally.items + _SLOT_BYTES)
        return payload, memory

    def _filled(self, link: Link, passes: Passes) -> Filled:
        forecast, before = self._forecast, link.earlier[-1].name
        readers = self._job.readers_at(link)
        payload, memory = self._item_bytes(link, passes)
        once = {path: 1 for path in forecast.below[before] if passes.get(path)}
        in_a_pass = sum(forecast.items_of(before, once).values()) / readers
        if isinstance(link.stage, shuffle):
            items, max_bytes = float(link.stage.size), link.stage.max_bytes
            if len(once) == 1 or forecast.is_finite:  # it never holds two passes of one source
                items = min(items, in_a_pass)
        else:
            items = self._in_queues(link, passes, in_a_pass)
            max_bytes = self._job.buckets[link.name].rules.max_bytes
        return Filled(min(items, max_bytes / max(payload, 1)), memory)

    def _in_queues(self, link: Link, passes: Passes, in_a_pass: float) -> float:
        runner = self._job.buckets[link.name]
        rules, readers = runner.rules, self._job.readers_at(link)
        loads = self._forecast.loads_of(link.name, passes)
        sizes = {key: rules.batch_size_of(key) for key in loads}
        samples = sum(load * sizes[key] for key, load in loads.items())
        shares = {key: load * sizes[key] / samples for key, load in loads.items()}
        if isinstance(runner, Balanced):
            room = rules.buffer // len(runner.queues)
            return sum(min(room, share * in_a_pass * readers) for share in shares.values())
        waiting = sum(min(sizes[key] / 2, shares[key] * in_a_pass * readers) for key in loads)
        if isinstance(runner, Synced) and len(runner.queues) > 1:
            # It reads ahead until the bucket that is furthest behind has a batch. Chance puts a
            # bucket behind by the root of its count, and the survey's error in proportion to it.
            assert rules.survey is not None
            arriving = self._forecast.items_of(link.earlier[-1].name, self._outcome.passes)
            read = sum(arriving.values()) / readers
            if not rules.survey.is_whole:
                read += read**2 / sum(rules.surveyed.values())
            elif readers == 1 and len(self._forecast.below[link.name]) == 1:
                read = min(read, in_a_pass / 4)  # each pass evens it out
            waiting += math.sqrt(read / min(share for share in runner.shares if share))
        return min(waiting, rules.buffer, in_a_pass if self._forecast.is_finite else math.inf)


def _total(buffers: dict[str, Filled]) -> float:
    return sum(own.items * own.each for own in buffers.values())
