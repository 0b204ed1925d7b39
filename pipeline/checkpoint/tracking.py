"""The trainer's copy of its readers' states, as of the last batch that it received."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from threading import RLock
from typing import Any, NamedTuple

from pipeline.base.batch_address import samples_at
from pipeline.base.errors import StateError
from pipeline.chain.declarations import STEPS, Decisions, State
from pipeline.chain.links import Link, all_links, routes
from pipeline.checkpoint.slots import FromPass, SlotsCopy
from pipeline.runtime.buffer import RESERVOIR, is_backlog
from pipeline.runtime.context import NO_STATE, Report, StageState
from pipeline.runtime.counts import LARGEST, Counts, count_dropped
from pipeline.runtime.shared_counts import as_shared

# One reader's state: the state of each stage, by name.
ReaderState = dict[str, StageState]


def states_of(readers: Sequence[ReaderState | None], name: str) -> list[State]:
    return [(reader or {}).get(name, NO_STATE).state for reader in readers]


def put_first(addresses: list[Any], reader: ReaderState, stage: str, buffer: str) -> None:
    own = reader.get(stage, NO_STATE)
    merged = [*addresses, *own.buffers.get(buffer, ())]
    reader[stage] = own._replace(buffers=own.buffers | {buffer: merged})


def why_not_resumable(links: list[Link], readers: Sequence[ReaderState] = ()) -> str | None:
    """Returns the first reason that a stage declares, or has reported while running."""
    for route in routes(links):
        if route[0].is_dormant:
            continue
        unrestorable = ""
        for link in route:
            seen = [reader[link.name] for reader in readers if link.name in reader]
            why = max([link.traits.why_not_resumable] + [own.why_not_resumable for own in seen])
            if why:
                return f"{link.name} {why}"
            if unrestorable and (link.traits.holds or any(own.buffers for own in seen)):
                return f"{link.name} holds items, but the earlier stage {unrestorable}"
            why = max([link.traits.why_not_restorable] + [own.why_not_restorable for own in seen])
            if why and not unrestorable:  # the first is the cause
                unrestorable = f"{link.name} {why}"
    return None


def has_all_addresses(readers: Sequence[ReaderState]) -> bool:
    """A buffer may hold an item that has lost its address, which no resume could bring back."""
    stages = [stage for reader in readers for stage in reader.values()]
    return all(all(addresses) for stage in stages for addresses in stage.buffers.values())


def check_resumable(links: list[Link], readers: Sequence[ReaderState] = ()) -> None:
    why = why_not_resumable(links, readers)
    if why:
        raise StateError(f"This chain cannot resume exactly: {why}")


def start_of_next_epoch(
    links: list[Link], readers: Sequence[ReaderState], decisions: Decisions, has_steps: bool = False
) -> ReaderState:
    """Returns what outlasts an epoch: in a run that counts steps, the clocks of weight schedules.

    Before a split, all ranks must do that from the same epoch on, so the run's start decides it.
    """
    start = {}
    for link in all_links(links):
        goes_on = STEPS in decisions or (has_steps and link.flow.is_split)
        if link.traits.has_schedule and goes_on:
            merged = link.stage.merge_states(states_of(readers, link.name))
            start[link.name] = StageState(merged, {})
    return start


class WorkerState:
    """One reader's state, kept up to date from its reports."""

    def __init__(self, saved: Mapping[str, StageState]) -> None:
        self.stages = {name: own._replace(buffers={}) for name, own in saved.items()}
        self._buffers: dict[str, dict[str, SlotsCopy]] = defaultdict(dict)
        for name, own in saved.items():
            for buffer, held in own.buffers.items():
                self._buffers[name][buffer] = SlotsCopy(dict(enumerate(held)))

    def apply(self, report: Report) -> None:
        self.stages[report.name] = report.now
        for name, delta in report.now.buffers.items():
            buffers = self._buffers[report.name]
            if name not in buffers:
                buffers.setdefault(name, SlotsCopy({}))  # a signal handler may have been quicker
            buffers[name].apply(delta)

    def state_dict(self) -> ReaderState:
        reader = {}
        for name, own in self.stages.items():
            buffers = {buffer: slots.in_order() for buffer, slots in self._buffers[name].items()}
            reader[name] = own._replace(buffers=buffers)
        return reader

    def waiting_in(self, stage: str) -> Counter[FromPass]:
        """Counts the shards and samples that a stage has yet to pass on."""
        waiting: Counter[FromPass] = Counter()
        for name, slots in self._buffers.get(stage, {}).items():
            if name != RESERVOIR:
                waiting.update(slots.by_pass())
        return waiting

    @property
    def backlog(self) -> int:
        """The samples that wait to enter the chain, most of them after a resume."""
        return sum(map(self._backlog_of, self._buffers))

    def _backlog_of(self, stage: str) -> int:
        total = 0
        for name, slots in self._buffers.get(stage, {}).items():
            if is_backlog(name):
                total += sum(map(samples_at, slots.addresses.values()))
        return total

    def drop_all_in(self, stage: str, counts: Counts, has_mix: bool) -> None:
        """Counts the samples in a stage as dropped, because the epoch has ended."""
        backlog = self._backlog_of(stage)
        samples = self.stages.get(stage, NO_STATE).held + backlog
        if samples:
            counts["read"] += backlog
            waiting = self.waiting_in(stage).elements() if has_mix else ()
            sources = [own.source for own in waiting if not own.is_shard]
            count_dropped(counts, "epoch ended", samples, sources)

    def copy(self) -> "WorkerState":
        twin = WorkerState(self.stages)
        for name, buffers in self._buffers.items():
            for buffer, slots in buffers.items():
                twin._buffers[name][buffer] = SlotsCopy(dict(slots.addresses))
        return twin


class _BatchUpdate(NamedTuple):
    """What one batch changed. It holds new values, not increments, so applying it twice is safe."""

    reports: Sequence[tuple[int, list[Report]]]  # (worker, reports), in order of arrival
    counts: Counts
    turn: int
    step: int


class RankState:
    """The states of one rank's readers in one epoch. Under the late split they share one state.

    A signal handler may ask for the state, or raise, between any two instructions. So `record`
    stores a batch's changes with a single assignment. The next access applies them, even if they
    were partly or fully applied before. Read the attributes only inside `up_to_date()`.
    """

    def __init__(
        self,
        readers: Iterable[ReaderState],
        counts: Counts,
        epoch: int = 0,
        step: int = 0,
        turn: int = 0,
    ) -> None:
        self.workers = [WorkerState(saved) for saved in readers]
        self.counts: Counts = dict(counts)
        self.epoch = epoch
        self.step = step  # the number of batches so far, out of `steps=`
        self.turn = turn  # the reader whose batch comes next
        self._latest = _BatchUpdate((), {}, turn, step)
        self.previous: RankState | None = None
        self._lock = RLock()  # re-entrant, because a signal handler may interrupt its holder

    @contextmanager
    def up_to_date(self) -> Iterator["RankState"]:
        with self._lock:
            self._apply(self._latest)
            yield self

    def _apply(self, update: _BatchUpdate) -> None:
        for worker, reports in update.reports:
            worker_state = self.workers[worker % len(self.workers)]
            for report in reports:
                worker_state.apply(report)
        self.counts.update(update.counts)
        self.turn, self.step = update.turn, update.step

    def keep_previous(self) -> None:
        """From the next `record` on, `previous` is the state before the last batch."""
        if self.previous is None:
            self.previous = self.after()

    def record(
        self, reports: Sequence[tuple[int, list[Report]]], counts: Counts, step: int
    ) -> None:
        """Records one batch: the workers' reports, and the counts made in the trainer."""
        with self._lock:
            self._apply(self._latest)
            if self.previous is not None:
                with self.previous.up_to_date():
                    self.previous._latest = self._latest
            before = self.counts.get
            totals = {name: before(name, 0) + count for name, count in counts.items()}
            for _, own in reports:
                for report in own:
                    for name, count in report.counts.items():
                        total = totals.get(name, before(name, 0))
                        totals[name] = max(total, count) if name[0] == LARGEST else total + count
            turn = (reports[-1][0] + 1) % len(self.workers) if reports else self.turn
            self._latest = _BatchUpdate(reports, totals, turn, step)

    @property
    def held(self) -> int:
        return sum(own.held for worker in self.workers for own in worker.stages.values())

    @property
    def backlog(self) -> int:
        return sum(worker.backlog for worker in self.workers)

    def state_dict(self) -> list[ReaderState]:
        return [worker.state_dict() for worker in self.workers]

    def after(
        self, reports: Sequence[tuple[int, list[Report]]] = (), counts: Counts | None = None
    ) -> "RankState":
        """Returns a copy that has also had these reports and counts."""
        with self.up_to_date():
            twin = RankState([], self.counts, self.epoch, self.step, self.turn)
            twin.workers = [worker.copy() for worker in self.workers]
        twin.record(reports, counts or {}, self.step)
        with twin.up_to_date():
            return twin

    def counts_without_buffers(self, links: list[Link], world_size: int) -> Counts:
        """Returns the counts, with the samples that the readers still hold counted as dropped."""
        counts = defaultdict(int, self.counts)
        for link in all_links(links):
            dropped: Counts = defaultdict(int)
            for worker in self.workers:
                worker.drop_all_in(link.name, dropped, has_mix=bool(links[0].branches))
            copies = link.copies(world_size, len(self.workers))
            for key, count in as_shared(dropped, copies).items():
                counts[key] += count
        return counts
