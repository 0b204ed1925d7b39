"""Yields one rank's batches, epoch after epoch, and updates its state with each batch."""

from collections import defaultdict
from collections.abc import Generator
from contextlib import closing
from inspect import GEN_CLOSED, getgeneratorstate
from time import perf_counter
from typing import Any

from pipeline.base.errors import ArgumentError, DataError
from pipeline.base.threads import lazy
from pipeline.chain.declarations import Decisions
from pipeline.chain.links import Link, all_links
from pipeline.chain.position import Position
from pipeline.chain.process_group import broadcast
from pipeline.checkpoint.fingerprint import fingerprint_of, share_of_lists
from pipeline.checkpoint.stored import Parked
from pipeline.checkpoint.tracking import (
    RankState,
    ReaderState,
    start_of_next_epoch,
    why_not_resumable,
)
from pipeline.loader.collective import as_filler, who_has_data
from pipeline.loader.stats import dropped_in
from pipeline.loader.workers import Delivery, Workers
from pipeline.runtime.context import STAND_INS, Counts, Environment, Report, open_chain
from pipeline.runtime.guards import LastingShare

_END: Any = object()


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
        self._step = 0  # what the state's step becomes with the next batch
        self.has_begun = False  # whether a batch was yielded since the epoch began or was restored
        self.is_restored = False
        self.waiting = 0.0
        self.seconds: dict[str, float] = defaultdict(float)
        self._uneven = uneven
        self.even_group: Any = None  # the ranks that must end together, if any
        self._batches: Generator[Any, None, None] | None = None

    def follow(self, decisions: Decisions) -> None:
        # Opening the chain here raises its errors early, and lets workers inherit what it loads.
        open_chain(self._links, Environment(self.position, decisions=decisions))
        self.decisions = decisions

    @property
    def epoch(self) -> int:
        return self.rank_state.epoch

    @lazy
    def lists(self) -> dict[str, Any]:
        return share_of_lists(self._links, self.position)

    def _next_start(self, readers: list[ReaderState]) -> ReaderState:
        if not any(readers):  # set_epoch() before the first batch
            return {}
        return start_of_next_epoch(self._links, readers, self.decisions or {}, self._has_steps)

    def start_epoch(self, epoch: int) -> None:
        self._stop_batches()
        self.rank_state = self.rank_state.in_epoch(epoch, self._next_start)
        self.has_begun = self.is_restored = False

    def restore(self, rank_state: RankState) -> None:
        self.close()
        self.rank_state = rank_state
        self.has_begun, self.is_restored = False, True

    def batches(self) -> Generator[Any, None, None]:
        """Yields the rest of the current epoch."""
        self._stop_batches()
        self._batches = self._rest_of_epoch()
        return self._batches

    def next_batch(self, step: int) -> Any:
        """Returns the next batch, starting a new epoch if needed, and records it as `step`."""
        self._step = step
        while True:
            if self._batches is None or getgeneratorstate(self._batches) == GEN_CLOSED:
                if self.has_begun and not self._can_resume():
                    self.start_epoch(self.epoch + 1)
                self._batches = self._rest_of_epoch()
            is_whole_epoch = not (self.has_begun or self.is_restored)
            batch = next(self._batches, _END)
            if batch is not _END:
                return batch
            if is_whole_epoch:
                dropped = dropped_in(self.rank_state.counts)
                message = "The chain gives this rank nothing, so steps= cannot be met"
                raise DataError(f"{message}. It has dropped {dropped}." if dropped else message)
            self._check_next_epoch()

    def _check_next_epoch(self) -> None:
        """Raises if this rank would leave the others' schedule by starting an epoch on its own."""
        if self.position.world_size == 1:
            return
        for link in all_links(self._links):
            if link.traits.follows_schedule:
                raise ArgumentError(
                    "This rank's data has ended, and with steps= it would start the next epoch "
                    f"before the others, so {link.traits.keeps_in_step} could not keep them in "
                    "step. Make the source endless: remove passes=, or mix with on_end='restart'."
                )

    def _can_resume(self) -> bool:
        with self.rank_state.up_to_date() as rank_state:
            return not why_not_resumable(self._links, rank_state.state_dict())

    def _rest_of_epoch(self) -> Generator[Any, None, None]:
        with self.rank_state.up_to_date() as rank_state:
            epoch, saved, turn = rank_state.epoch, rank_state.state_dict(), rank_state.turn
        with closing(self._workers.run(epoch, saved, turn, self.decisions)) as deliveries:
            while True:
                delivery, reports = self._next_delivery(deliveries)
                batch, counts = self._agreed(delivery)
                if batch is _END:
                    break
                self.has_begun = True
                rank_state.record(reports, counts, self._step)
                yield batch
        self.rank_state = rank_state.in_epoch(
            rank_state.epoch + 1, self._next_start, reports, delivery.samples if delivery else 0
        )
        self._batches = None
        self.has_begun = self.is_restored = False
        # The stages check this too, but they start again with every epoch.
        counts = self.rank_state.counts
        share = LastingShare("were replaced by stand-ins. Filter them out before the batching")
        share.add(int(counts.get("delivered", 0)), int(counts.get(STAND_INS, 0)), "In all epochs,")

    def _next_delivery(
        self, deliveries: Generator[Delivery, None, None]
    ) -> tuple[Delivery | None, list[tuple[int, list[Report]]]]:
        """Returns the next delivery that holds an item, and all reports that arrived up to it."""
        started = perf_counter()
        reports = []
        while delivery := next(deliveries, None):
            reports.append((delivery.worker, delivery.reports))
            for name, seconds in delivery.seconds.items():
                self.seconds[name] += seconds
            if not delivery.is_last:
                break
        self.waiting += perf_counter() - started
        return delivery, reports

    def _agreed(self, delivery: Delivery | None) -> tuple[Any, Counts]:
        """Applies `uneven=`. Returns what this rank yields at this step, and the counts to add."""
        group, has_item = self.even_group, delivery is not None
        present = [has_item] if group is None else who_has_data(has_item, group)
        if not any(present) or (self._uneven == "stop" and not all(present)):
            return _END, {}
        if not all(present):
            offer = (delivery.item, delivery.samples) if delivery else None
            item, samples = broadcast(offer, present.index(True), group)
            filler = as_filler(item)  # on every rank, so that all raise if one does
            if delivery is None:
                return filler, {"repeated": samples, "delivered": samples}
        assert delivery is not None
        return delivery.item, {"delivered": delivery.samples}

    def _stop_batches(self) -> None:
        if self._batches is not None:
            self._batches.close()
            self._batches = None

    def close(self) -> None:
        self._stop_batches()
        self._workers.stop()
