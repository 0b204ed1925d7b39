"""Predicts a run from what one pass over each source yields. It treats items as a fluid."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from pipeline.base.errors import DataError
from pipeline.chain.links import Link
from pipeline.chain.validation import check_next_epoch
from pipeline.planning.census import Pass
from pipeline.planning.rehearsal import Job
from pipeline.stages.batch import batch
from pipeline.stages.bucketing.modes.balanced import READ_PER_STEP, Balanced
from pipeline.stages.bucketing.modes.scheduled import Scheduled
from pipeline.stages.mixing.mix import mix
from pipeline.stages.sources.passes import Source
from pipeline.stages.splitting.split_batches import size_on_a_rank

Passes = Mapping[str, float]  # by source
Amounts = dict[Any, float]
_STRETCHES = 100  # into which a run is cut, if its weights change
_TINY = 1e-9  # less than this is a rounding error


class Yield(NamedTuple):
    """What all readers together make of some passes."""

    items: Amounts  # by stage name
    shapes: Amounts  # the last stage's items, by bucket
    seen: Amounts  # by source: the passes, with the repeats and skips that balance the buckets


class Outcome(NamedTuple):
    passes: Passes
    seen: Passes
    shapes: Amounts  # in steps
    stretches: list[Passes]  # in each of which the sources have constant shares


class Forecast:
    def __init__(self, job: Job, sources: dict[str, Pass]) -> None:
        self._job = job
        self.sources = sources
        self.below: dict[str, list[str]] = defaultdict(list)  # the sources of each stage
        self.fills: dict[str, Amounts] = {}
        for path, own in sources.items():
            self.fills |= own.fills
            for name in own.items:
                self.below[name].append(path)
        self._last = job.links[-1]
        # After the late split, an item is a step of all ranks.
        self._items_per_step = 1 if self._last.output.is_split_late else job.position.world_size
        self._schedules = [link for link in job.live if link.traits.has_schedule]
        self.is_finite = _ends(job.links)

    def items_of(self, name: str, passes: Passes) -> Amounts:
        """Returns a stage's items by source, as if all batches were full."""
        return {own: passes.get(own, 0) * self.sources[own].items[name] for own in self.below[name]}

    def loads_of(self, name: str, passes: Passes) -> Amounts:
        """Returns how many full batches of each key come to a batching stage."""
        loads: Amounts = defaultdict(float)
        for path in self.below[name]:
            for key, load in self.sources[path].loads.get(name, {}).items():
                loads[key] += load * passes.get(path, 0)
        return {key: load for key, load in loads.items() if load}

    def yield_of(self, links: list[Link], passes: Passes, ends: bool = False) -> Yield:
        """With `ends`, the stream ends after these passes, so the last batches are short."""
        first = links[0]
        found = Yield({}, {}, {})
        plain = [sum(self.items_of(link.name, passes).values()) for link in links]
        if not first.branches:
            found = Yield({}, {None: plain[0]}, {first.source: passes.get(first.source, 0)})
        for branch in first.branches:
            if not branch[0].is_dormant:
                more = self.yield_of(branch, passes, ends)
                _add(found.items, more.items)
                _add(found.shapes, more.shapes)
                _add(found.seen, more.seen)
        for link, before, after in zip(links, [plain[0], *plain], plain, strict=False):
            if link.name in self.fills and before:
                found.shapes.clear()
                for key, number in self._batches(link, passes, found, ends).items():
                    _add(found.shapes, {None if key is None else key.bucket: number})
            elif before:
                _scale(found.shapes, after / before)
            found.items[link.name] = sum(found.shapes.values())
        return found

    def _batches(self, link: Link, passes: Passes, found: Yield, ends: bool) -> Amounts:
        loads = self.loads_of(link.name, passes)
        runner = self._job.buckets.get(link.name)
        if isinstance(runner, Scheduled) and loads:
            batches = self._scheduled(runner, loads, found)
        else:
            batches = {key: n / self.fills[link.name].get(key, 1) for key, n in loads.items()}
        if not ends or isinstance(runner, Balanced):
            return batches
        readers = self._job.readers_at(link)
        drop_last = runner.rules.drop_last if runner else getattr(link.stage, "drop_last", False)
        for key, number in batches.items():
            each = np.array([number / readers])
            if runner and readers > 1 and len(loads) > 1:  # chance deals the shapes to the readers
                size = runner.rules.batch_size_of(key)
                each = np.random.default_rng(0).poisson(each * size, 1000) / size
            whole = np.floor(each + _TINY) if drop_last else np.ceil(each - _TINY)
            batches[key] = readers * float(whole.mean())
        return batches

    def _scheduled(self, runner: Scheduled, loads: Amounts, found: Yield) -> Amounts:
        """Returns the batches into which the run's own schedule divides as many samples."""
        size_of = runner.rules.batch_size_of
        name = runner.context.name
        rates = np.zeros(len(runner.queues))
        if runner.expected:  # it goes by each source's shapes in its own survey, even if they err
            for path, passes in found.seen.items():
                own = self.sources[path].loads.get(name, {})
                samples = passes * sum(n * size_of(key) for key, n in own.items())
                rates += samples * runner.expected.shares_in(path)
        turns = runner.update_shares(rates.tolist() if rates.any() else runner.shares)
        wanted = turns * [size_of(key) for key in runner.queues]
        steps = sum(load * size_of(key) for key, load in loads.items()) / wanted.sum()
        batches = dict(zip(runner.queues, (turns * steps).tolist(), strict=True))
        if isinstance(runner, Balanced):
            # It reads faster than it yields, which moves a mix's clock on.
            needs = wanted / wanted.sum() / np.maximum(runner.shares, _TINY)
            _scale(found.items, min(float(needs.max()), READ_PER_STEP))
            for path in found.seen:
                own = self.sources[path].loads.get(name, {})
                kept = [
                    n * size_of(k) * batches.get(k, 0) / loads.get(k, 1) for k, n in own.items()
                ]
                found.seen[path] *= sum(kept) / (sum(n * size_of(k) for k, n in own.items()) or 1)
        return batches

    def steps_in(self, passes: Passes, ends: bool = False) -> float:
        items = self.yield_of(self._job.links, passes, ends).items
        return items[self._last.name] / self._items_per_step

    def steps_per_pass(self) -> float:
        once: Passes = dict.fromkeys(self.sources, 1)
        firsts = [link for link in self._job.live if isinstance(link.stage, Source)]
        if self.is_finite and all(_most_passes(link) == 1 for link in firsts):
            once = self._follow(2 * self.steps_in(once) + 1, has_steps=False).passes
        return self.steps_in(once, self.is_finite)

    def run(self, steps: int | None) -> Outcome:
        """Without `steps`, it goes just far enough to see the end of a single pass."""
        if steps is not None:
            return self._follow(steps, has_steps=True)
        return self._follow(self.steps_per_pass() + 1, has_steps=False)

    def _follow(self, steps: float, has_steps: bool) -> Outcome:
        """Follows the chain for this many steps, or without `has_steps` at most to its end."""
        links = self._job.links
        stretches: list[Passes] = []
        total: Amounts = {}
        seen: Amounts = {}
        shapes: Amounts = defaultdict(float)
        clocks: Amounts = defaultdict(float)
        read: Amounts = defaultdict(float)  # in this epoch
        while (left := steps - sum(shapes.values())) > steps * _TINY:
            most = min(left, steps / _STRETCHES) if self._schedules else left
            passes = self._stretch(most, clocks, read)
            if passes:
                found = self.yield_of(links, passes)
                stretches.append(passes)
                _add(total, passes)
                _add(seen, found.seen)
                _add(read, passes)
                _add(shapes, found.shapes, 1 / self._items_per_step)
                _add(clocks, self._ticks(found))
                continue
            _add(shapes, self.yield_of(links, read, ends=True).shapes, 1 / self._items_per_step)
            _add(shapes, self.yield_of(links, read).shapes, -1 / self._items_per_step)
            self._check_end(read, has_steps)
            if not has_steps:
                break
            read.clear()
        return Outcome(total, seen, shapes, stretches)

    def _check_end(self, read: Passes, has_steps: bool) -> None:
        """Raises what the run raises at the end of an epoch."""
        is_exact = all(
            not self.sources[path].guesses and math.isclose(passes, round(passes))
            for path, passes in read.items()
        )
        for link in self._job.live:
            stage = link.stage
            is_global = link.is_before_late_split
            if isinstance(stage, batch) and is_global and is_exact and not stage.drop_last:
                size = int(stage.budgets[0])
                samples = round(sum(self.items_of(link.name, read).values()) * size)
                size_on_a_rank(samples % size, self._job.position.world_size)
        if has_steps:
            kept = math.fsum(n * self.sources[path].samples for path, n in read.items())
            if self.steps_in(read, ends=True) < 1 or kept < self._items_per_step:
                raise DataError("The chain gives some rank nothing, so steps= cannot be met")
            check_next_epoch(self._job.links, self._job.position)

    def _ticks(self, found: Yield) -> Amounts:
        ranks = self._job.position.world_size
        return {
            link.name: found.items[link.name] / (ranks if link.flow.is_split else 1)
            for link in self._schedules
        }

    def _stretch(self, steps: float, clocks: Amounts, read: Amounts) -> Passes:
        """Returns what is read in these steps, or until a source ends or a schedule turns."""
        midway = clocks
        for _ in range(2 if self._schedules else 1):  # the second time, with the weights midway
            drawn = self._draw(self._job.links, midway, read)
            found = self.yield_of(self._job.links, drawn)
            ticks = self._ticks(found)
            # How far it is to each end of the stretch, and how far the drawn passes go.
            gaps = [(steps * self._items_per_step, found.items[self._last.name])]
            for link in self._job.live:
                if isinstance(link.stage, Source) and link.source in drawn:
                    gaps.append((_most_passes(link) - read[link.source], drawn[link.source]))
                elif isinstance(link.stage, mix) and link.name in ticks:
                    turn = link.stage.plan.curves.next_point(clocks[link.name])
                    gaps.append((turn - clocks[link.name], ticks[link.name]))
            times = min((gap / pace for gap, pace in gaps if pace), default=math.inf)
            if times == math.inf:
                return {}
            midway = {name: clocks[name] + tick * times / 2 for name, tick in ticks.items()}
        return {path: passes * times for path, passes in drawn.items()}

    def _draw(self, links: list[Link], clocks: Amounts, read: Amounts) -> Passes:
        """Returns the proportions in which a chain now reads its sources, unless it has ended."""
        first = links[0]
        if not isinstance(first.stage, mix):
            return {first.source: 1} if read[first.source] < _most_passes(first) - _TINY else {}
        plan = first.stage.plan
        weights = plan.weights_over_ranks(clocks.get(first.name, 0), self._job.position)
        drawn: Amounts = {}
        for branch, weight in zip(first.branches, weights.tolist(), strict=True):
            if not weight or branch[0].is_dormant:
                continue
            own = self._draw(branch, clocks, read)
            if plan.strategy == "pinned":  # its ranks keep in step, however much each one draws
                items = self.steps_in(own)
            else:
                items = self.yield_of(branch, own).items[branch[-1].name]
            if items:
                _add(drawn, own, weight / items)
            elif plan.on_end == "stop":
                return {}
        return drawn


def _most_passes(source: Link) -> float:
    assert isinstance(source.stage, Source)
    return math.inf if source.is_restarted else source.stage.passes or math.inf


def _ends(links: list[Link]) -> bool:
    first = links[0]
    if not isinstance(first.stage, mix):
        return _most_passes(first) < math.inf
    ends = [_ends(branch) for branch in first.branches if not branch[0].is_dormant]
    return any(ends) if first.stage.plan.on_end == "stop" else all(ends)


def _add(total: Amounts, more: Mapping[Any, float], times: float = 1) -> None:
    for key, amount in more.items():
        total[key] = total.get(key, 0) + amount * times


def _scale(amounts: Amounts, times: float) -> None:
    for key in amounts:
        amounts[key] *= times
