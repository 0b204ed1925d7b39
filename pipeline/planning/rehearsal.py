"""Runs a light copy of a chain on samples from all over its data, and notes what stages yield."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import cycle, islice
from sys import getsizeof
from typing import Any

import webdataset as wds

from pipeline.base.limits import FAILURE_PERCENT
from pipeline.base.sample import BUCKET, SOURCE, payload_bytes
from pipeline.chain.declarations import Decisions, DeclaredStage
from pipeline.chain.links import Link, all_links
from pipeline.chain.position import Position
from pipeline.chain.traits import BATCHES, MAP_TRAITS
from pipeline.interop.linking import link_up, stages_of
from pipeline.runtime.context import Context, Environment, Stream, open_chain
from pipeline.stages.batch import batch
from pipeline.stages.bucketing.bucket import bucket
from pipeline.stages.bucketing.modes.queues import QueueRunner
from pipeline.stages.bucketing.rules import BucketKey
from pipeline.stages.bucketing.survey.surveying import in_short_runs
from pipeline.stages.mixing.mix import mix
from pipeline.stages.shuffle import shuffle
from pipeline.stages.sources.passes import Source
from pipeline.stages.splitting.split_batches import size_on_a_rank

Weights = Mapping[str, float]  # by the path of a source. One that is not named is left out.
_PATIENCE = 16  # times the budget, for a source that has yielded nothing yet, or that is failing
_FIRST_BATCHES = 2  # a trial passes on only so many of a stage's batches, as decoding is slow
_STIRRED = 256  # samples that an endless rehearsal shuffles before a bucket


class Tap(DeclaredStage):
    """Lets a function watch the output of the stage before it."""

    kind = "tap"
    traits = replace(MAP_TRAITS, keeps_sizes=True)

    def __init__(self, watch: Callable[[Stream, Context], Iterator[Any]]) -> None:
        self._watch = watch

    def run(self, items: Stream, context: Context) -> Iterator[Any]:
        return self._watch(items, context)


class Job:
    """A chain on a layout."""

    def __init__(self, links: list[Link], position: Position, decisions: Decisions) -> None:
        self.links = links
        self.position = position
        self.decisions = decisions
        self.live = [link for link in all_links(links) if not link.is_dormant]
        # A bucket's runner has the survey and the schedule that the run will have.
        self.buckets: dict[str, QueueRunner] = {}
        environment = Environment(position, decisions=decisions)
        for link in self.live:
            if isinstance(link.stage, bucket):
                runner = link.stage.run(None, Context(link, None, environment))
                assert isinstance(runner, QueueRunner)
                self.buckets[link.name] = runner

    def readers_at(self, link: Link) -> int:
        """Returns how many readers share the items that come to a stage."""
        return self.position.world_size * self.position.workers if link.flow.is_split else 1

    def evenly(self) -> Weights:
        """Returns equal weights for the sources that can meet on one rank."""
        weights = {link.source: 1 for link in self.live}
        for link in self.live:
            if isinstance(link.stage, mix) and link.stage.plan.strategy == "pinned":
                for path in [own[0].source for own in link.branches if not own[0].is_dormant][1:]:
                    del weights[path]
        return weights

    def copy(self, weights: Weights, change: Callable[[Link, Any], list[Any]]) -> wds.DataPipeline:
        """Returns an endless chain that needs no survey. `change` may replace each stage."""
        return self._copy_of(self.links, weights, change)

    def _copy_of(
        self, links: list[Link], weights: Weights, change: Callable[[Link, Any], list[Any]]
    ) -> wds.DataPipeline:
        stages = []
        for link in links:
            if isinstance(link.stage, Source):
                _ = link.stage.root  # list it once, for all copies
            stage = copy(link.stage)
            if isinstance(stage, mix):
                chains, shares = {}, {}
                for name, branch in zip(stage.branches(), link.branches, strict=True):
                    if weights.get(branch[0].source):
                        chains[name] = self._copy_of(branch, weights, change)
                        shares[name] = weights[branch[0].source]
                stage = mix(chains, shares, "random")
            elif isinstance(stage, bucket):
                rules = self.buckets[link.name].rules
                drop_last = rules.drop_last and not rules.has_schedule
                stage.rules = replace(rules, is_synced=False, temperature=None, drop_last=drop_last)
            elif isinstance(stage, Source):
                stage.passes = None
            stages += change(link, stage)
        return wds.DataPipeline(*stages)


@dataclass
class Tally:
    """What one stage has yielded."""

    items: int = 0
    samples: int = 0
    items_sent: int = 0  # to the next stage, which gets only full batches, and maybe only a few
    samples_sent: int = 0
    payload: int = 0
    memory: int = 0
    # Only for a stage that makes batches. A sample's load is the share of a batch that it fills.
    loads: dict[Any, float] = field(default_factory=lambda: defaultdict(float))  # by key
    squares: float = 0  # of the samples' loads
    fills: dict[Any, list[float]] = field(default_factory=lambda: defaultdict(list))

    def mean_fills(self) -> dict[Any, float]:
        return {key: sum(fills) / len(fills) for key, fills in self.fills.items() if any(fills)}


class Rehearsal:
    """Reads about `samples` samples, and sends all of them through the chain.

    It stops sooner once a stage has yielded `max_bytes`. A trial passes on only the first batches,
    and those in which sources meet for the first time.
    """

    def __init__(
        self,
        job: Job,
        weights: Weights,
        samples: int,
        max_bytes: int,
        *,
        omitted: Collection[str] = (),
        only_sizes: bool = False,
        is_endless: bool = False,
        is_trial: bool = False,
    ) -> None:
        self._job = job
        self._weights = weights
        self._probing = in_short_runs(samples)._replace(
            only_sizes=only_sizes, is_in_mix=is_endless or is_trial
        )
        self._max_bytes = max_bytes
        self._omitted = omitted
        self._is_trial = is_trial
        self._is_endless = is_endless
        self._last_of: dict[str, Tally] = {}  # the last stage of each source's own chain
        self._read = 0
        self._spent = 0.0  # as a share of the budget
        self._met: dict[str, set[str]] = {}  # the sources that tried batches link to each source
        self._after_batching: list[Context] = []
        self._tried = 0  # samples in the batches of a trial
        self._has_ended = False
        self.is_whole = False  # it has read a whole pass
        self.tallies: dict[str, Tally] = defaultdict(Tally)
        self.sources_sent: list[set[str]] = []  # for each batch of a trial

    def run(self) -> Generator[Any, None, None]:
        links = link_up(stages_of(self._job.copy(self._weights, self._tapped)))
        yield from open_chain(links, Environment(self._job.position, is_tracked=True, decisions={}))

    def run_to_the_end(self) -> None:
        """Runs only for the tallies and the errors."""
        deque(self.run(), maxlen=0)

    def _tapped(self, link: Link, stage: Any) -> list[Any]:
        if link.name in self._omitted and not link.branches:
            return []
        if isinstance(stage, shuffle):
            stage = shuffle(1)
        elif isinstance(stage, batch):
            stage.drop_last = False
        elif isinstance(stage, bucket):
            stage.rules = replace(
                stage.rules, is_global=False, drop_last=False, merge_leftovers=False
            )
        self._last_of[link.source] = self.tallies[link.name]
        tap = Tap(partial(self._watch, link))
        if link.traits.splits:  # it keeps everything, but later stages must act as after a split
            tap.traits = link.traits
            return [tap]
        probing = self._probing
        if len(self._weights) > 2:
            probing = probing._replace(shards=max(4, probing.shards // len(self._weights)))
        if self._is_endless and isinstance(stage, bucket):
            # Every pass is probed in the same order, and would give the same batches again.
            return [shuffle(_STIRRED, max_bytes=self._max_bytes // 8), stage, tap]
        return [stage.for_survey(probing), tap]

    def _watch(self, link: Link, items: Stream, context: Context) -> Iterator[Any]:
        tally = self.tallies[link.name]
        if self._is_trial and link.flow.items == BATCHES:
            self._after_batching.append(items.context)
        for item in items:
            context.last_size = items.num_samples(item)
            tally.items += 1
            tally.samples += context.last_size
            tally.payload += payload_bytes(item)
            if self._is_trial:
                tally.memory += _bytes_of(item)
            if link.traits.reads:
                self._read += 1
            self._spent = max(
                self._spent, self._read / self._probing.samples, tally.payload / self._max_bytes
            )
            if link.traits.yields == BATCHES:
                item = self._as_on_a_rank(link, item, tally)
                context.last_size = len(item)
                if self._is_trial and not self._is_worth_trying(item, tally):
                    continue
            tally.items_sent += 1
            tally.samples_sent += context.last_size
            yield item
            if link.traits.reads and self._has_enough(link):
                self._has_ended = True
                return
        if link.traits.reads:
            self.is_whole = self._has_ended = True

    def _has_enough(self, reader: Link) -> bool:
        is_settled = self._last_of[reader.source].items and not self._is_failing()
        return self._spent > (1 if is_settled else _PATIENCE)

    def _is_failing(self) -> bool:
        """Whether so many samples in the batches are broken that a stage will give up in time."""
        broken = sum(context.dropped for context in self._after_batching)
        return bool(broken) and 100 * broken > FAILURE_PERCENT.value * self._tried

    def _as_on_a_rank(self, link: Link, members: list[Any], tally: Tally) -> list[Any]:
        """Counts a batch. Later stages must not see that the rehearsal's end has cut it short."""
        stage, key = link.stage, None
        if isinstance(stage, batch):
            size, loads = stage.budgets[0], _loads_in(stage, members)
        else:
            rules = self._job.buckets[link.name].rules
            key = BucketKey(rules.measure.group_of(members[0]), members[0][BUCKET])
            size = rules.batch_size_of(key)
            loads = [1 / size] * len(members)
        tally.loads[key] += sum(loads)
        tally.squares += sum(load**2 for load in loads)
        if link.traits.packs or not self._has_ended:
            tally.fills[key].append(sum(loads))
        if link.traits.packs:
            return members
        if link.is_before_late_split:
            size = size_on_a_rank(int(size), self._job.position.world_size)
        return [copy(own) for own in islice(cycle(members), int(size))]

    def _is_worth_trying(self, members: list[Any], tally: Tally) -> bool:
        sources = {own.get(SOURCE, "") for own in members if isinstance(own, dict)}
        groups = [self._met.get(source, {source}) for source in sources]
        joined = set().union(*groups)
        is_new = tally.items <= _FIRST_BATCHES or any(group != joined for group in groups)
        if not (is_new or self._is_failing()):
            return False
        self._tried += len(members)
        self._met.update(dict.fromkeys(joined, joined))
        self.sources_sent.append(sources)
        return True


def _loads_in(stage: batch, members: list[Any]) -> list[float]:
    """Returns each sample's share of the batch's fullest budget."""
    costs = [stage.as_costs(stage.cost(own) if stage.cost else 1) for own in members]
    shares = [[own[at] / budget for own in costs] for at, budget in enumerate(stage.budgets)]
    return max(shares, key=sum)


def _bytes_of(item: Any) -> int:
    """Returns the memory that an item takes, without what it shares with others."""
    if isinstance(item, dict):
        return getsizeof(item) + sum(_bytes_of(own) for n, own in item.items() if n != "__url__")
    if isinstance(item, list | tuple):
        return getsizeof(item) + sum(map(_bytes_of, item))
    if isinstance(item, bytes | str | float):
        return getsizeof(item)
    return payload_bytes(item)
