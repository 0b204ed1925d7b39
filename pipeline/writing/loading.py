"""Reads the unfinished shards for `write`, in workers, and ahead of the user's function."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.reduction import ForkingPickler
from threading import Thread
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from pipeline.base.errors import ArgumentError, PipelineError
from pipeline.base.sample import Sample, payload_bytes
from pipeline.loader.workers import shut_down
from pipeline.runtime.guards import add_note
from pipeline.writing.batches import samples_in
from pipeline.writing.file_formats import TAR, FileFormat
from pipeline.writing.handoff import Abandoned, Handoff
from pipeline.writing.output import Provenance
from pipeline.writing.routes import InputShard, ShardRun, SourceRoute
from pipeline.writing.tar_fields import as_tar_sample
from pipeline.writing.values import bytes_in
from pipeline.writing.watching import Origins

_AHEAD_BYTES, _AHEAD_PARTS = 64 << 20, 8  # parts count too, as a batch's size may be unknown
_PART_BYTES, _PART_ROWS = 4 << 20, 256
_SECONDS_TO_STOP = 5


@dataclass
class ShardPart:
    """The next part of a shard: a batch for the user's function, or else finished rows."""

    shard: int
    batch: Any = None
    samples: list[Any] = field(default_factory=list)
    provenance: Provenance | None = None  # only in the shard's last part
    error: BaseException | None = None  # sent as data, since DataLoader would rewrite its message

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker pickles on a thread that only prints an error, and we would wait for ever."""
        try:
            pickled = ForkingPickler.dumps(vars(self))
        except Exception as error:
            failure = ArgumentError(f"A worker cannot send what the chain yields: {error}")
            pickled = ForkingPickler.dumps({"shard": self.shard, "error": failure})
        return _received, (bytes(pickled),)


def _received(pickled: bytes) -> ShardPart:
    return ShardPart(**ForkingPickler.loads(pickled))


class ShardParts(IterableDataset[ShardPart]):
    """Each worker reads whole shards, one after another. With `as_rows` it also encodes them."""

    def __init__(
        self,
        inputs: Sequence[InputShard],
        origins: Origins,
        numbers: Sequence[int],
        as_rows: FileFormat | None,
    ) -> None:
        self._inputs = inputs
        self._origins = origins
        self._numbers = numbers
        self._as_rows = as_rows

    def __iter__(self) -> Iterator[ShardPart]:
        worker = get_worker_info()
        numbers = self._numbers
        if worker is not None and worker.dataset is self:
            numbers = numbers[worker.id :: worker.num_workers]
        for number in numbers:
            try:
                yield from self._parts_of(number)
            except PipelineError as error:
                add_note(error, f"Raised while reading {self._inputs[number].location.name}")
                yield ShardPart(number, error=error)
                return

    def _parts_of(self, number: int) -> Iterator[ShardPart]:
        shard = self._inputs[number]
        with self._origins.of(number).while_reading() as origin:
            run = ShardRun(shard)
            if self._as_rows is None:
                parts = (ShardPart(number, batch) for batch in run)
            else:
                groups = _rows_in(run, self._as_rows, shard.route)
                parts = (ShardPart(number, samples=rows) for rows in groups)
            for part in parts:
                run.count()
                yield part
            provenance = Provenance(origin.result(), run.dropped())
        yield ShardPart(number, provenance=provenance)

    def loaded(self, workers: int) -> Generator[ShardPart, None, None]:
        # Without its own generator, DataLoader would change the caller's random numbers.
        loader = DataLoader(self, None, num_workers=workers, generator=torch.Generator())
        parts = iter(loader)
        # A user's stage borrows the global generators, and need not be safe beside their function.
        shares_process = not workers and any(
            route.runs_users_code for route in {self._inputs[at].route for at in self._numbers}
        )
        ahead: Handoff[ShardPart] = Handoff(_AHEAD_BYTES)
        thread = Thread(target=_load_ahead, args=(parts, ahead), daemon=True)
        if not shares_process:
            thread.start()
        try:
            for part in parts if shares_process else ahead:
                if part.error is not None:
                    raise part.error
                yield part
        finally:
            ahead.abandon()
            if not shares_process:
                thread.join(_SECONDS_TO_STOP)  # it may be waiting for a store that has stalled
            if workers or not thread.is_alive():
                shut_down(parts)


def _rows_in(
    run: ShardRun, file_format: FileFormat, route: SourceRoute
) -> Iterator[list[Sample | None]]:
    """Yields many rows at a time, since each item that a worker sends has a cost."""
    has_columns = route.has_columns
    fetched = [field for stage in route.stages for field in stage.traits.fetches]
    rows = []
    nbytes = 0
    for item in run:
        for sample in samples_in(item):
            if file_format == TAR:
                sample = as_tar_sample(sample, has_columns, fetched)
            rows.append(file_format.row_of(sample))
            nbytes += bytes_in(rows[-1])
        if nbytes >= _PART_BYTES or len(rows) >= _PART_ROWS:
            yield rows
            rows = []
            nbytes = 0
    yield rows


def _load_ahead(parts: Iterator[ShardPart], ahead: Handoff[ShardPart]) -> None:
    with suppress(Abandoned):
        try:
            for part in parts:
                nbytes = payload_bytes(part.batch) + bytes_in(part.samples)
                ahead.put(part, max(nbytes, _AHEAD_BYTES // _AHEAD_PARTS))
        except BaseException as error:
            ahead.put(ShardPart(-1, error=error), 0)
        ahead.end()
