"""One rank's stream of batches, epoch after epoch, with its ledger kept in step."""

from collections.abc import Generator
from contextlib import closing
from inspect import GEN_CLOSED, getgeneratorstate
from typing import Any

from pipeline.core.errors import DataError
from pipeline.core.position import Position
from pipeline.loading.collective import Roll, as_filler
from pipeline.loading.fingerprint import Fingerprint
from pipeline.loading.ledger import Ledger
from pipeline.loading.workers import Delivery, Workers

_END: Any = object()


class Run:
    def __init__(
        self,
        workers: Workers,
        position: Position,
        fingerprint: Fingerprint,
        ledger: Ledger,
        can_resume: bool,
    ) -> None:
        self.position, self.fingerprint, self.ledger = position, fingerprint, ledger
        self.epoch = 0
        self.has_begun = False  # a batch has gone out since the epoch was started or restored
        self.is_restored = False
        self._can_resume = can_resume
        self._workers = workers
        self._uneven = "allow"
        self._roll: Roll | None = None
        self._batches: Generator[Any, None, None] | None = None

    def keep_even(self, uneven: str, roll: Roll) -> None:
        self._uneven, self._roll = uneven, roll

    def start_epoch(self, epoch: int) -> None:
        self._stop_batches()
        self.epoch, self.ledger = epoch, self.ledger.next_epoch()
        self.has_begun = self.is_restored = False

    def restore(self, epoch: int, ledger: Ledger) -> None:
        self.close()
        self.epoch, self.ledger = epoch, ledger
        self.has_begun, self.is_restored = False, True

    def batches(self) -> Generator[Any, None, None]:
        """The rest of the current epoch."""
        self._stop_batches()
        self._batches = self._rest_of_epoch()
        return self._batches

    def next_batch(self) -> Any:
        """The next batch, in this epoch or the next."""
        while True:
            if self._batches is None or getgeneratorstate(self._batches) == GEN_CLOSED:
                if self.has_begun and not self._can_resume:
                    self.start_epoch(self.epoch + 1)
                self._batches = self._rest_of_epoch()
            is_whole_epoch = not (self.has_begun or self.is_restored)
            if (batch := next(self._batches, _END)) is not _END:
                return batch
            if is_whole_epoch:
                raise DataError("The pipeline gives this rank nothing, so steps= cannot be met")

    def _rest_of_epoch(self) -> Generator[Any, None, None]:
        ledger = self.ledger
        with closing(self._workers.run(self.epoch, ledger.saved(), ledger.turn)) as deliveries:
            while (batch := self._agreed(self._next_delivery(deliveries))) is not _END:
                self.has_begun = True
                yield batch
        self._batches = None
        self.start_epoch(self.epoch + 1)

    def _next_delivery(self, deliveries: Generator[Delivery, None, None]) -> Delivery | None:
        for delivery in deliveries:
            self.ledger.apply(delivery.worker, delivery.reports)
            if not delivery.is_last:
                return delivery
        return None

    def _agreed(self, delivery: Delivery | None) -> Any:
        """What this rank yields at this step, given who else still has data."""
        counts, roll = self.ledger.counts, self._roll
        present = roll.call(delivery is not None) if roll else [delivery is not None]
        if not any(present) or (self._uneven == "stop" and not all(present)):
            if delivery is not None:
                counts["dropped", "uneven"] += delivery.samples
            return _END
        if roll and not all(present):
            item, samples = roll.share(
                delivery and (delivery.item, delivery.samples), present.index(True)
            )
            filler = as_filler(item)  # on every rank, so that a refusal reaches them all
            if delivery is None:
                counts["repeated"] += samples
                counts["delivered"] += samples
                return filler
        assert delivery is not None
        counts["delivered"] += delivery.samples
        return delivery.item

    def _stop_batches(self) -> None:
        if self._batches is not None:
            self._batches.close()
            self._batches = None

    def close(self) -> None:
        self._stop_batches()
        self._workers.stop()
