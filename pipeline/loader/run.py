"""Yields one rank's batches, epoch after epoch, and updates its state with each batch."""

from collections import defaultdict
from collections.abc import Callable, Generator
from dataclasses import replace
from enum import Enum, auto
from inspect import GEN_SUSPENDED, getgeneratorstate
from threading import Lock
from time import perf_counter
from typing import Any, NamedTuple

from pipeline.base.errors import DataError
from pipeline.base.threads import lazy
from pipeline.chain.declarations import Decisions
from pipeline.chain.links import Link, routes
from pipeline.chain.position import Position
from pipeline.chain.process_group import all_gather, broadcast
from pipeline.chain.validation import check_next_epoch
from pipeline.checkpoint.fingerprint import fingerprint_of, share_of_lists
from pipeline.checkpoint.passes import carried_over, start_counting
from pipeline.checkpoint.stored import Parked
from pipeline.checkpoint.tracking import (
    RankState,
    ReaderState,
    has_all_addresses,
    start_of_next_epoch,
    why_not_resumable,
)
from pipeline.loader.collective import as_filler
from pipeline.loader.workers import Delivery, Workers
from pipeline.runtime.context import Environment, Report, open_chain
from pipeline.runtime.counts import (
    DELIVERED_FROM,
    LEFT_BUFFERS,
    SKIPPED,
    STAND_INS,
    Counts,
    count_by_source,
    count_dropped,
    dropped_in,
)
from pipeline.runtime.guards import LastingShare
from pipeline.runtime.shared_counts import with_own_part
from pipeline.runtime.skipping import passable_stages

_END: Any = object()


class Phase(Enum):
    """Where a run is in its epoch."""

    START = auto()
    PLACED = auto()  # a load or a skip has put it somewhere, and the next loop goes on from there
    YIELDING = auto()


class _Arrival(NamedTuple):
    delivery: Delivery | None  # None once all workers have ended
    reports: list[tuple[int, list[Report]]]  # all that came up to it, by worker


class Run:
    def __init__(
        self, links: list[Link], position: Position, workers: Workers, uneven: str, has_steps: bool
    ) -> None:
        self._links = links
        self.position = position
        self._workers = workers
        self.fingerprint = fingerprint_of(links)
        self._has_steps = has_steps
        self._is_split_late = links[-1].output.is_split_late
        self.parked: list[Parked] = []
        self.decisions: Decisions | None = None  # until the first iteration, or a resume
        readers = 1 if links[-1].shares_state else position.workers
        self.rank_state = RankState([{}] * readers, {})
        self.phase = Phase.START
        self.skipped = 0  # batches
        self.waiting = 0.0
        self.seconds: dict[str, float] = defaultdict(float)
        self._uneven = uneven
        self.ends_together = False  # with the other members of `group`
        self.group: Any = None
        self._loop: Generator[Any, None, None] | None = None  # over an epoch, without steps=
        self._deliveries: Generator[Delivery, None, None] | None = None
        self._passed_over: frozenset[str] = frozenset()  # during a skip
        self._next: _Arrival | None = None  # it has arrived, but is not yet part of the state
        self._receiving = Lock()
        # For a framework that may save in the middle of a step, and then takes that step again.
        self.keeps_previous = False
        self.is_batch_unused: Callable[[], bool] | None = None

    def follow(self, decisions: Decisions) -> None:
        # Opening the chain here raises its errors early, and lets workers inherit what it loads.
        open_chain(self._links, Environment(self.position, decisions=decisions))
        self.decisions = decisions

    @property
    def epoch(self) -> int:
        return self.rank_state.epoch

    @property
    def step(self) -> int:
        with self.rank_state.up_to_date() as rank_state:
            return rank_state.step

    @property
    def is_new(self) -> bool:
        return self.phase is Phase.START and self.epoch == 0

    @property
    def is_in_loop(self) -> bool:
        return self._loop is not None and getgeneratorstate(self._loop) == GEN_SUSPENDED

    @lazy
    def lists(self) -> dict[str, Any]:
        return share_of_lists(self._links, self.position)

    def state_to_save(self) -> RankState:
        previous, is_unused = self.rank_state.previous, self.is_batch_unused
        return previous if previous and is_unused and is_unused() else self.rank_state

    def start_epoch(self, epoch: int) -> None:
        self._end_loop()
        self._begin(epoch, self.rank_state.after())

    def _begin(self, epoch: int, ended: RankState) -> None:
        """Goes to the start of `epoch`. Only the counts and the schedules carry over."""
        self._stop_reading()
        links, readers = self._links, [worker.stages for worker in ended.workers]
        first: ReaderState = {}
        if any(readers):  # and not set_epoch() before the first batch
            first = start_of_next_epoch(links, readers, self.decisions or {}, self._has_steps)
        counts = ended.counts_without_buffers(links, self.position.world_size)
        counts |= carried_over(links, ended, self.position.world_size)
        self.rank_state = RankState([first] * len(readers), counts, epoch, ended.step)
        self.phase = Phase.START

    def restore(self, rank_state: RankState) -> None:
        self.close()
        start_counting(self._links, rank_state)
        self.rank_state = rank_state
        self.phase = Phase.PLACED

    def batches(self) -> Generator[Any, None, None]:
        """Yields the rest of the current epoch."""
        self._end_loop()
        self._loop = self._rest_of_epoch()
        return self._loop

    def _rest_of_epoch(self) -> Generator[Any, None, None]:
        epoch = self.epoch
        try:
            while self.epoch == epoch:  # a skip may end it too
                batch = self._take(step=0)
                if batch is not _END:
                    yield batch
        finally:
            if self.epoch == epoch:
                self._stop_reading()

    def next_batch(self, step: int, is_skipped: bool = False) -> Any:
        """Returns the next batch, starting a new epoch if needed, and records it as `step`."""
        if self.has_lost_its_place():
            self._begin(self.epoch + 1, self.rank_state.after())
        while True:
            is_whole_epoch = self.phase is Phase.START
            batch = self._take(step, is_skipped)
            if batch is not _END:
                return batch
            if is_whole_epoch:
                dropped = dropped_in(with_own_part(self.rank_state.counts, self.position))
                wanted = "skip()" if is_skipped else "steps="
                message = f"The chain gives this rank nothing, so {wanted} cannot be met"
                raise DataError(f"{message}. It has dropped {dropped}." if dropped else message)
            if self._has_steps:
                check_next_epoch(self._links, self.position)

    def skip(self, batches: int, steps: int | None) -> None:
        """Passes over batches, if possible with workers that leave out the chain's last stages.

        The usual workers then resume from the state. Where they could not, they take the batches.
        """
        passable = passable_stages(self._links, self.position)
        if self._on_all_ranks(bool(passable) and self._can_resume()):
            before = self.rank_state.after(), self.phase, self.skipped
            self._stop_reading()
            self._passed_over = passable
            try:
                self._discard(batches, steps)
            finally:
                self._stop_reading()
                self._passed_over = frozenset()
            # A stage of the user's may show only now that its state is incomplete.
            if self._on_all_ranks(self._can_resume()):
                return
            self.rank_state, self.phase, self.skipped = before
        self._discard(batches, steps)

    def _discard(self, batches: int, steps: int | None) -> None:
        for _ in range(batches):
            self.next_batch((self.step + 1) % steps if steps else 0, is_skipped=True)
            self.skipped += 1

    def _on_all_ranks(self, is_true: bool) -> bool:
        return all(all_gather(is_true, self.group, self)) if self.ends_together else is_true

    def is_at_end(self) -> bool:
        """Whether the epoch has no batch left. To find out, it may wait for the next one."""
        if self.phase is Phase.START or self._uneven != "allow" or _never_ends(self._links):
            return False
        if self.has_lost_its_place():
            return True
        if not self._receiving.acquire(blocking=False):
            return False  # this is a signal handler or another thread, and the loop is waiting
        try:
            self._next = self._next or self._receive()
            return self._next.delivery is None
        finally:
            self._receiving.release()

    def has_lost_its_place(self) -> bool:
        """Whether the workers have stopped within the epoch, and no new ones could go on."""
        has_stopped = self._deliveries is None and self.phase is not Phase.START
        return has_stopped and not self._can_resume()

    def _can_resume(self) -> bool:
        with self.rank_state.up_to_date() as rank_state:
            readers = rank_state.state_dict()
        return not why_not_resumable(self._links, readers) and has_all_addresses(readers)

    def _take(self, step: int, is_skipped: bool = False) -> Any:
        """Returns the epoch's next batch and records it, or else begins the next epoch."""
        try:
            with self._receiving:
                delivery, reports = self._next or self._receive()
                self._next = None
                agreed, is_padding = self._agreed(delivery)
                if agreed is None:
                    counts: Counts = defaultdict(int)
                    if delivery:
                        count_dropped(counts, "uneven", delivery.samples, delivery.sources)
                    self._end_epoch(self.rank_state.after(reports, counts))
                    return _END
                self.phase = Phase.PLACED if is_skipped else Phase.YIELDING
                self.is_batch_unused = None
                if self.keeps_previous:
                    self.rank_state.keep_previous()
                self.rank_state.record(reports, self._counts(agreed, is_padding, is_skipped), step)
                return agreed.item
        except BaseException:
            self._stop_reading()  # new workers go on from the state
            raise

    def _counts(self, delivery: Delivery, is_padding: bool, is_skipped: bool) -> Counts:
        counts: Counts = defaultdict(int)
        if is_skipped:
            count_dropped(counts, SKIPPED, delivery.samples, delivery.sources)
        else:
            count_by_source(counts, DELIVERED_FROM, delivery.sources)
            counts["delivered"] = delivery.samples
        if is_padding:
            counts["repeated"] = delivery.samples
        elif not self._is_split_late:  # which counts whole global batches itself
            count_by_source(counts, LEFT_BUFFERS, delivery.sources)
        return counts

    def _end_epoch(self, ended: RankState) -> None:
        self._begin(ended.epoch + 1, ended)
        # The stages check this too, but they start again with every epoch.
        counts = self.rank_state.counts
        share = LastingShare("were replaced by stand-ins. Filter them out before the batching")
        share.add(int(counts.get("delivered", 0)), int(counts.get(STAND_INS, 0)), "In all epochs,")

    def _receive(self) -> _Arrival:
        """Waits for the next delivery that holds an item. It starts the workers if need be."""
        started = perf_counter()
        if self._deliveries is None:
            self._deliveries = self._start_workers()
        reports = []
        try:
            while delivery := next(self._deliveries, None):
                reports.append((delivery.worker, delivery.reports))
                for name, seconds in delivery.seconds.items():
                    self.seconds[name] += seconds
                if not delivery.is_last:
                    break
        except BaseException:
            self._stop_reading()
            raise
        self.waiting += perf_counter() - started
        return _Arrival(delivery, reports)

    def _start_workers(self) -> Generator[Delivery, None, None]:
        with self.rank_state.up_to_date() as old:
            saved = old.state_dict()
        # The workers number their buffers' slots afresh, so our copy of them must too.
        self.rank_state = RankState(saved, old.counts, old.epoch, old.step, old.turn)
        return self._workers.run(old.epoch, saved, old.turn, self.decisions, self._passed_over)

    def _agreed(self, delivery: Delivery | None) -> tuple[Delivery | None, bool]:
        """Applies `uneven=`. Returns what this rank yields at this step, and if it is padding."""
        has_item = delivery is not None
        present = all_gather(has_item, self.group, self) if self.ends_together else [has_item]
        if not any(present) or (self._uneven == "stop" and not all(present)):
            return None, False
        if not all(present):
            offer = replace(delivery, reports=[]) if delivery else None
            padding: Delivery = broadcast(offer, present.index(True), self.group, self)
            if not self._passed_over:  # on every rank, so that all raise if one does
                padding.item = as_filler(padding.item)
            if delivery is None:
                return padding, True
        return delivery, False

    def _stop_reading(self) -> None:
        deliveries, self._deliveries, self._next = self._deliveries, None, None
        if deliveries is not None:
            deliveries.close()

    def _end_loop(self) -> None:
        if self.is_in_loop and self._loop is not None:
            self._loop.close()

    def close(self) -> None:
        self._end_loop()
        self._stop_reading()
        self._workers.stop()


def _never_ends(links: list[Link]) -> bool:
    """A stock stage such as `wds.slice` could end any stream, but it could not resume either."""
    sources = [route[0] for route in routes(links) if not route[0].is_dormant]
    are_endless = all(source.traits.is_endless or source.is_restarted for source in sources)
    return are_endless and not why_not_resumable(links)
