"""Shares a survey's reading among a group of ranks, with the result that one process would get.

Which samples a survey takes depends on the lengths of the shards and on the filters. So every rank
makes a dry run of the chain, with placeholders instead of samples. The dry run assumes that each
unread sample exists and passes the filters.

Each shard has one owner rank. The owner reads the samples that the dry run took, and sends their
fates to all ranks. Then all ranks make another dry run. The first one that meets no unread sample
is the survey.
"""

import pickle
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import count, cycle, islice
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from pipeline.core.chain import Link, all_links, routes
from pipeline.core.context import Context, Environment
from pipeline.core.declared import DeclaredStage
from pipeline.core.errors import ArgumentError, PipelineError
from pipeline.core.guards import StarvationGuard, note_sample
from pipeline.core.process_group import all_gather
from pipeline.core.sample import ADDRESS, SOURCE, Sample, address_of
from pipeline.core.seeds import digest
from pipeline.core.stream import Stream
from pipeline.core.threads import ONE_AT_A_TIME, concurrently
from pipeline.stages.bucketing.measure import Finding, Measure
from pipeline.stages.converting import SeededStage
from pipeline.stages.reading.interleave import ReadingStage
from pipeline.stages.reading.open_shard import OpenShard

T = TypeVar("T")
Count = Callable[[list[Link], Callable[[Any], Finding]], T]

_SHARDS_AT_ONCE = 64


class _CannotShare(PipelineError):
    """A sample's fate depends on the samples before it, so one rank must read them all."""


class _Fate(NamedTuple):
    """What happened to one real sample in the stages after the reading stage."""

    stopped_by: str  # the stage that dropped the sample or raised, or "" if none did
    outcome: Finding | Exception | None


_UNKNOWN = _Fate("", Finding(size=(1, 1)))


@dataclass
class _Shard:
    real: OpenShard  # only its owner starts it
    owner: int | None = None
    fates: list[_Fate] = field(default_factory=list)
    # What follows the last fate: StopIteration at the shard's end, an error, or None if unknown.
    end: Exception | None = None
    wanted: int = 0  # the number of unread samples that the last dry run took


def shared(survey: Count[T], links: list[Link], measure: Measure, group: Any) -> T:
    """Runs the survey on the group. If dry runs are impossible, the first rank reads for all."""
    if not isinstance(group, dist.ProcessGroup):
        raise ArgumentError(f"group must be a process group that this rank is in, not {group!r}")
    if _allows_dry_runs(links):
        try:
            return _DryRuns(links, measure, group).run(survey)
        except _CannotShare:
            pass
    is_first = dist.get_rank(group) == 0
    outcome = _attempt(survey, links, measure.look_at) if is_first else None
    first = all_gather(_portable(outcome), group)[0]
    result: T = _result(outcome if is_first else first)
    return result


def _allows_dry_runs(links: list[Link]) -> bool:
    """Whether each source has one of our reading stages, and no stage combines samples."""
    all_are_read = all(
        any(isinstance(at.stage, ReadingStage) for at in way) for way in routes(links)
    )
    traits = [link.traits for link in all_links(links)]
    return all_are_read and not any(own.obstacle or own.may_regroup for own in traits)


class _DryRuns:
    def __init__(self, links: list[Link], measure: Measure, group: Any) -> None:
        self._measure, self._group = measure, group
        self._routes = {route[0].source: route for route in routes(links)}
        self._links = self._with_placeholders(links)
        self._shards: dict[tuple[int, int], _Shard] = {}  # by uid and pass
        self._owners = cycle(range(dist.get_world_size(group)))

    def run(self, survey: Count[T]) -> T:
        try:
            while True:
                outcome = _attempt(survey, self._links, _look_at)
                if not self._read_unknown(outcome):
                    finished: T = _result(outcome)
                    return finished
        finally:
            for shard in self._shards.values():
                shard.real.close()

    def _read_unknown(self, outcome: Any) -> bool:
        """Reads the unread samples that the dry run took, and exchanges their fates.

        Returns False if the dry run took none.
        """
        wanted = {key: shard for key, shard in sorted(self._shards.items()) if shard.wanted}
        for shard in wanted.values():
            shard.owner = next(self._owners) if shard.owner is None else shard.owner
        rank = dist.get_rank(self._group)
        owned = {key: shard for key, shard in wanted.items() if shard.owner == rank}
        results = concurrently(self._read, owned.values(), at_once=_SHARDS_AT_ONCE)
        plan = [(key, shard.wanted) for key, shard in wanted.items()]
        fingerprint = digest(plan or (None if isinstance(outcome, Exception) else repr(outcome)))
        gathered = all_gather((fingerprint, dict(zip(owned, results, strict=True))), self._group)
        if any(theirs != fingerprint for theirs, _ in gathered):
            _result(outcome)
            raise ArgumentError(
                "survey() has failed on another rank of the group, or the ranks differ in their "
                "chain or their arguments"
            )
        for key, (fates, end) in (entry for _, theirs in gathered for entry in theirs.items()):
            wanted[key].fates += fates
            wanted[key].end, wanted[key].wanted = end, 0
        return bool(wanted)

    def _with_placeholders(self, links: list[Link]) -> list[Link]:
        """Returns the chain for a dry run, in which no stage reads or computes anything."""
        first = links[0]
        changed = [replace(first, branches=list(map(self._with_placeholders, first.branches)))]
        for link in links[1:]:
            stage = link.stage
            if isinstance(stage, ReadingStage):
                stage = copy(stage)
                vars(stage)["start"] = self._start_placeholders
            elif self._follows_reading(link):
                stage = _Gate()
            changed.append(replace(link, stage=stage))
        return changed

    def _follows_reading(self, link: Link) -> bool:
        route = next(route for route in self._routes.values() if link in route)
        return any(isinstance(other.stage, ReadingStage) for other in route[: route.index(link)])

    def _start_placeholders(self, opened: OpenShard) -> None:
        shard_pass = opened.part.shard_pass
        new = _Shard(OpenShard(opened.part, opened.location, opened.source))
        shard = self._shards.setdefault((shard_pass.uid, shard_pass.pass_number), new)

        def samples() -> Iterator[Sample]:
            for index, fate in enumerate(shard.fates):
                yield {"__key__": "", ADDRESS: (shard_pass, 0, 0, index), "fate": fate}
            if shard.end is None:
                for wanted in count(1):
                    shard.wanted = max(shard.wanted, wanted)
                    yield {"__key__": "", ADDRESS: (shard_pass, 0, 0, -1), "fate": _UNKNOWN}
            elif not isinstance(shard.end, StopIteration):
                raise shard.end

        opened.samples = samples()

    def _read(self, shard: _Shard) -> tuple[list[_Fate], Exception | None]:
        """Reads a shard's next samples. Returns their fates, and the new value of `shard.end`."""
        real, route = shard.real, self._routes[shard.real.part.shard_pass.source]
        at, stage = next(
            (at, s.stage) for at, s in enumerate(route) if isinstance(s.stage, ReadingStage)
        )
        # If a filter drops most samples, read about half as many as are likely to be needed. That
        # saves many rounds.
        passed = sum(not fate.stopped_by for fate in shard.fates)
        wanted = shard.wanted * max(1, len(shard.fates) // (2 * passed + 2))
        fates: list[_Fate] = []
        try:
            if not real.is_started:
                stage.start(real)
                assert real.shard is not None
                real.shard.demand.reads_ahead = real.shard.demand.may_skip
            fates.extend(self._fate_of(s, route[at + 1 :]) for s in islice(real.samples, wanted))
        except Exception as error:
            return fates, _portable(error)
        return fates, StopIteration() if len(fates) < wanted else None

    def _fate_of(self, sample: Sample, links: list[Link]) -> _Fate:
        source = sample[ADDRESS][0].source
        for link in links:
            if link.branches:
                sample = sample | {SOURCE: source} if isinstance(sample, dict) else sample
                continue
            outcome = _attempt(_apply, link, sample)
            if outcome is None or isinstance(outcome, Exception):
                return _Fate(link.name, _portable(outcome))
            sample = outcome
        with ONE_AT_A_TIME:
            return _Fate("", _portable(_attempt(self._measure.look_at, sample)))


def _apply(link: Link, sample: Sample) -> Any:
    """Runs one stage on one sample, through `restore_samples` as a resume would."""
    if isinstance(link.stage, SeededStage) and not address_of(sample):
        raise _CannotShare("the seed would depend on the number of earlier samples")
    before: Any = SimpleNamespace(restore_samples=lambda _: [sample])
    try:
        return Stream(Context(link, before, Environment())).restore_samples([address_of(sample)])[0]
    except Exception as error:
        if link.traits.is_stock:  # our own stages add this note themselves
            note_sample(error, link.name, sample)
        raise


class _Gate(DeclaredStage):
    """Replaces a stage in a dry run. It drops or raises wherever the real stage did."""

    def __init__(self) -> None:
        pass

    def run(self, items: Any, context: Context) -> Iterator[Sample]:
        guard = StarvationGuard(f"{context.name} drops everything")
        for sample in items:
            if sample["fate"].stopped_by != context.name:
                guard.misses = 0
                yield sample
            else:
                _result(sample["fate"].outcome)
                guard.miss_in(sample[ADDRESS][0])


def _look_at(placeholder: Sample) -> Finding:
    finding: Finding = _result(placeholder["fate"].outcome)
    return finding


def _attempt(work: Callable[..., Any], *arguments: Any) -> Any:
    """Returns an error instead of raising it, so that no rank leaves the others waiting."""
    try:
        return work(*arguments)
    except Exception as error:
        return error


def _result(outcome: Any) -> Any:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _portable(outcome: Any) -> Any:
    """Returns a copy that can be sent to another rank, or an error if it cannot be pickled."""
    try:
        return pickle.loads(pickle.dumps(outcome))
    except Exception as error:
        cause = outcome if isinstance(outcome, Exception) else error
        return PipelineError(f"survey() failed with {type(cause).__name__}: {cause}")
