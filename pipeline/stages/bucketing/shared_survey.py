"""A survey whose reading a group of ranks shares, with the result that one process would get.

Which samples a survey takes depends on the lengths of the shards and on what the filters say. So
every rank rehearses the chain on stand-ins, and takes a sample that nobody has read yet to exist
and to pass. Each shard has an owner, who then reads those samples and tells all ranks what became
of them. The first rehearsal that meets nothing unknown is the survey.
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
from pipeline.core.sample import ADDRESS, SOURCE, Sample, address_of
from pipeline.core.seeds import digest
from pipeline.core.stream import Stream
from pipeline.core.threads import ONE_AT_A_TIME, concurrently
from pipeline.stages.bucketing.measure import Finding, Measure
from pipeline.stages.converting import SeededStage
from pipeline.stages.reading.interleave import Reader
from pipeline.stages.reading.open_shard import OpenShard

T = TypeVar("T")
Count = Callable[[list[Link], Callable[[Any], Finding]], T]

_SHARDS_AT_ONCE = 64


class _CannotShare(PipelineError):
    """What becomes of a sample depends on those before it."""


class _Fate(NamedTuple):
    stopped_by: str  # the stage that dropped the sample or raised, or "" if none did
    outcome: Finding | Exception | None


_UNKNOWN = _Fate("", Finding(size=(1, 1)))


@dataclass
class _Shard:
    real: OpenShard  # only its owner starts it
    owner: int | None = None
    fates: list[_Fate] = field(default_factory=list)
    end: Exception | None = None  # what follows them, once that is known; StopIteration at best
    wanted: int = 0  # unknown samples that the last rehearsal took


def shared(survey: Count[T], links: list[Link], measure: Measure, group: Any) -> T:
    if not isinstance(group, dist.ProcessGroup):
        raise ArgumentError(f"group must be a process group that this rank is in, not {group!r}")
    if _can_be_rehearsed(links):
        try:
            return _Rehearsals(links, measure, group).run(survey)
        except _CannotShare:
            pass
    is_first = dist.get_rank(group) == 0
    outcome = _attempt(survey, links, measure.look_at) if is_first else None
    first = _gather(_portable(outcome), group)[0]
    result: T = _result(outcome if is_first else first)
    return result


def _can_be_rehearsed(links: list[Link]) -> bool:
    """If our readers give the samples, and the stages after them take one at a time."""
    has_readers = all(any(isinstance(at.stage, Reader) for at in way) for way in routes(links))
    traits = [link.traits for link in all_links(links)]
    return has_readers and not any(own.obstacle or own.may_regroup for own in traits)


class _Rehearsals:
    def __init__(self, links: list[Link], measure: Measure, group: Any) -> None:
        self._measure, self._group = measure, group
        self._routes = {route[0].source: route for route in routes(links)}
        self._links = self._with_stand_ins(links)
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
        """One round of reading and telling. False if the rehearsal has met nothing unknown."""
        wanted = {key: shard for key, shard in sorted(self._shards.items()) if shard.wanted}
        for shard in wanted.values():
            shard.owner = next(self._owners) if shard.owner is None else shard.owner
        rank = dist.get_rank(self._group)
        ours = {key: shard for key, shard in wanted.items() if shard.owner == rank}
        news = concurrently(self._read, ours.values(), at_once=_SHARDS_AT_ONCE)
        plan = [(key, shard.wanted) for key, shard in wanted.items()]
        view = digest(plan or (None if isinstance(outcome, Exception) else repr(outcome)))
        told = _gather((view, dict(zip(ours, news, strict=True))), self._group)
        if any(theirs != view for theirs, _ in told):
            _result(outcome)
            raise ArgumentError(
                "survey() has failed on another rank of the group, or the ranks differ in their "
                "pipeline or their arguments"
            )
        for key, (fates, end) in (entry for _, theirs in told for entry in theirs.items()):
            wanted[key].fates += fates
            wanted[key].end, wanted[key].wanted = end, 0
        return bool(wanted)

    def _with_stand_ins(self, links: list[Link]) -> list[Link]:
        first = links[0]
        changed = [replace(first, branches=list(map(self._with_stand_ins, first.branches)))]
        for link in links[1:]:
            stage = link.stage
            if isinstance(stage, Reader):
                stage = copy(stage)
                vars(stage)["start"] = self._stand_in_for
            elif self._follows_a_reader(link):
                stage = _Gate()
            changed.append(replace(link, stage=stage))
        return changed

    def _follows_a_reader(self, link: Link) -> bool:
        route = next(route for route in self._routes.values() if link in route)
        return any(isinstance(other.stage, Reader) for other in route[: route.index(link)])

    def _stand_in_for(self, opened: OpenShard) -> None:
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
        real, route = shard.real, self._routes[shard.real.part.shard_pass.source]
        at, reader = next(
            (at, s.stage) for at, s in enumerate(route) if isinstance(s.stage, Reader)
        )
        # Behind a strict filter, half of what is likely to be needed, which saves many rounds.
        passed = sum(not fate.stopped_by for fate in shard.fates)
        wanted = shard.wanted * max(1, len(shard.fates) // (2 * passed + 2))
        fates: list[_Fate] = []
        try:
            if not real.is_started:
                reader.start(real)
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
    """What the stage makes of one sample, asked as a resume would ask."""
    if isinstance(link.stage, SeededStage) and not address_of(sample):
        raise _CannotShare("its seed would be the count of the samples before it")
    before: Any = SimpleNamespace(restore_samples=lambda _: [sample])
    try:
        return Stream(Context(link, before, Environment())).restore_samples([address_of(sample)])[0]
    except Exception as error:
        if link.traits.is_stock:  # ours do this themselves
            note_sample(error, link.name, sample)
        raise


class _Gate(DeclaredStage):
    """Stands for a stage, and stops the samples that it has stopped."""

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


def _look_at(stand_in: Sample) -> Finding:
    finding: Finding = _result(stand_in["fate"].outcome)
    return finding


def _attempt(work: Callable[..., Any], *arguments: Any) -> Any:
    """An error becomes a value, so that no rank leaves the others waiting."""
    try:
        return work(*arguments)
    except Exception as error:
        return error


def _result(outcome: Any) -> Any:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _portable(outcome: Any) -> Any:
    """What cannot be sent to another rank becomes an error that can."""
    try:
        return pickle.loads(pickle.dumps(outcome))
    except Exception as error:
        cause = outcome if isinstance(outcome, Exception) else error
        return PipelineError(f"survey() failed with {type(cause).__name__}: {cause}")


def _gather(value: Any, group: Any) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values
