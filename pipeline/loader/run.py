"""Yields one rank's batches, epoch after epoch, and updates its state with each batch."""

from collections import defaultdict
from collections.abc import Callable, Generator
from dataclasses import replace
from inspect import GEN_SUSPENDED, getgeneratorstate
from threading import Lock
from time import perf_counter
from typing import Any, NamedTuple

from pipeline.base.errors import DataError
from pipeline.base.threads import lazy
from pipeline.chain.declarations import Decisions
from pipeline.chain.links import Link
from pipeline.chain.position import Position
from pipeline.chain.process_group import all_gather, broadcast
from pipeline.chain.validation import check_next_epoch
from pipeline.checkpoint.by_source import passes_completed
from pipeline.checkpoint.fingerprint import fingerprint_of, share_of_lists
from pipeline.checkpoint.stored import Parked
from pipeline.checkpoint.tracking import (
    RankState,
    ReaderState,
    check_resumable,
    start_of_next_epoch,
    why_not_resumable,
)
from pipeline.loader.collective import as_filler
from pipeline.loader.workers import Delivery, Workers
from pipeline.runtime.context import Environment, Report, open_chain
from pipeline.runtime.counts import (
    EARLIER_PASSES,
    SKIPPED,
    STAND_INS,
    Counts,
    count_delivered,
    count_dropped,
    dropped_in,
)
from pipeline.runtime.guards import LastingShare
from pipeline.runtime.skipping import passable_stages

_END: Any = object()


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
        self.parked: list[Parked] = []
        self.decisions: Decisions | None = None  # until the first iteration, or a resume
        readers = 1 if links[-1].shares_state else position.workers
        self.rank_state = RankState([{}] * readers, {})
        self.has_begun = False  # whether a batch was yielded since the epoch began or was restored
        self.is_restored = False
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
        self._begin(epoch, self.rank_state.after([], {}))

    def _begin(self, epoch: int, ended: RankState) -> None:
        """Makes the state that at the start of `epoch`. Only counts and schedules carry over."""
        self._stop_reading()
        links, readers = self._links, ended.views()
        first: ReaderState = {}
        if any(readers):  # and not set_epoch() before the first batch
            first = start_of_next_epoch(links, readers, self.decisions or {}, self._has_steps)
        counts = ended.counts_without_buffers()
        completed = passes_completed(links, readers, ended.counts, self.position.world_size)
        for source, passes in completed.items():
            counts[EARLIER_PASSES, source] = passes
        self.rank_state = RankState([first] * len(readers), counts, epoch, ended.step)
        self.has_begun = self.is_restored = False

    def restore(self, rank_state: RankState) -> None:
        self.close()
        self.rank_state = rank_state
        self.has_begun, self.is_restored = False, True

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
            self._stop_reading()

    def next_batch(self, step: int, is_skipped: bool = False) -> Any:
        """Returns the next batch, starting a new epoch if needed, and records it as `step`."""
        if self._deliveries is None and self.has_begun and not self._can_resume():
            self._begin(self.epoch + 1, self.rank_state.after([], {}))
        while True:
            is_whole_epoch = not (self.has_begun or self.is_restored)
            batch = self._take(step, is_skipped)
            if batch is not _END:
                return batch
            if is_whole_epoch:
                dropped = dropped_in(self.rank_state.counts)
                wanted = "skip()" if is_skipped else "steps="
                message = f"The chain gives this rank nothing, so {wanted} cannot be met"
                raise DataError(f"{message}. It has dropped {dropped}." if dropped else message)
            if self._has_steps:
                check_next_epoch(self._links, self.position)

    def skip(self, batches: int, steps: int | None) -> None:
        """Passes over batches, with workers that leave out the stages which need not run.

        The usual workers then resume from the state. A chain that cannot resume keeps its workers.
        """
        passable = passable_stages(self._links, self.position)
        if passable and self._can_resume():
            self._stop_reading()
            self._passed_over = passable
        try:
            for _ in range(batches):
                self.next_batch((self.step + 1) % steps if steps else 0, is_skipped=True)
                self.skipped += 1
                self.has_begun, self.is_restored = False, True
        finally:
            if self._passed_over:
                self._stop_reading()
                self._passed_over = frozenset()

    def is_at_end(self) -> bool:
        """Whether the epoch has no batch left. To find out, it may wait for the next one."""
        is_under_way = self.has_begun or self.is_restored
        first = self._links[0]
        if first.traits.is_endless or first.is_restarted or not is_under_way:
            return False
        if self._deliveries is None and not self._can_resume():
            return True
        if not self._receiving.acquire(blocking=False):
            return False  # this is a signal handler or another thread, and the loop is waiting
        try:
            self._next = self._next or self._receive()
            return self._next.delivery is None
        finally:
            self._receiving.release()

    def _can_resume(self) -> bool:
        with self.rank_state.up_to_date() as rank_state:
            return not why_not_resumable(self._links, rank_state.state_dict())

    def _take(self, step: int, is_skipped: bool = False) -> Any:
        """Returns the epoch's next batch and records it, or else begins the next epoch."""
        try:
            with self._receiving:
                delivery, reports = self._next or self._receive()
                self._next = None
                agreed, is_padding = self._agreed(delivery)
                counts: Counts = defaultdict(int)
                if agreed is None:
                    if delivery:
                        count_dropped(counts, "uneven", delivery.samples, delivery.sources)
                    self._end_epoch(self.rank_state.after(reports, counts))
                    return _END
                if is_padding:
                    counts["repeated"] = agreed.samples
                if is_skipped:
                    count_dropped(counts, SKIPPED, agreed.samples, agreed.sources)
                else:
                    count_delivered(counts, agreed.samples, agreed.sources)
                self.has_begun = True
                self.is_batch_unused = None
                if self.keeps_previous:
                    self.rank_state.keep_previous()
                self.rank_state.record(reports, counts, step)
                return agreed.item
        except BaseException:
            self._stop_reading()  # new workers go on from the state
            raise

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
        if self.is_restored:
            check_resumable(self._links, saved)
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
            if not self._passed_over:
                padding.item = as_filler(
                    padding.item
                )  # on every rank, so that all raise if one does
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
