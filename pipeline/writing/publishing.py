"""Encodes and writes the open shards of `write` on threads, so that `fn` need not wait."""

from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from pipeline.base.errors import PipelineError
from pipeline.base.sample import Sample
from pipeline.runtime.guards import add_note
from pipeline.writing.file_formats import FileFormat, repeated_key
from pipeline.writing.handoff import Abandoned, Handoff
from pipeline.writing.indexing import Summary
from pipeline.writing.output import Output, Provenance
from pipeline.writing.output_folder import OutputFolder
from pipeline.writing.values import bytes_in

_WAITING_BYTES = 16 << 20  # for each open shard
_SAMPLE_OVERHEAD = 512  # in bytes, so that tiny samples fill the buffer too


class _OpenOutput:
    def __init__(
        self, output: Output, to_encode: FileFormat | None, pool: ThreadPoolExecutor
    ) -> None:
        self._to_encode = to_encode
        self._without_values = 0
        self.waiting: Handoff[list[Any]] = Handoff(_WAITING_BYTES)
        self.provenance: Provenance | None = None
        self.published: Future[Summary] = pool.submit(self._publish, output)

    def _publish(self, output: Output) -> Summary:
        try:
            return output.publish(self._rows(), self._final_provenance)
        except PipelineError as error:
            add_note(error, f"Raised while writing {output.location.name}")
            raise
        finally:
            self.waiting.abandon()

    def _rows(self) -> Iterator[Sample]:
        keys: set[str] = set()
        for samples in self.waiting:
            for row in map(self._to_encode.row_of, samples) if self._to_encode else samples:
                if row is None:
                    self._without_values += 1
                    continue
                # A conversion keeps such samples, but these are for `join`, which would refuse.
                if self._to_encode:
                    if row["__key__"] in keys:
                        raise repeated_key(row["__key__"])
                    keys.add(row["__key__"])
                yield row

    def _final_provenance(self) -> Provenance:
        assert self.provenance is not None
        if self._without_values:
            self.provenance.dropped["no value"] = self._without_values
        return self.provenance


class Publisher:
    """Use it in a `with` block. On an error, the shards that have ended are still published.

    It takes the results of `fn` if it has a format `to_encode` them in, and otherwise rows.
    """

    def __init__(self, folder: OutputFolder, readers: int, to_encode: FileFormat | None) -> None:
        self._folder = folder
        self._readers = readers
        self._to_encode = to_encode
        self._pool = ThreadPoolExecutor(2 * readers + 1)
        self._open: dict[int, _OpenOutput] = {}
        self._closing: deque[tuple[int, Future[Summary]]] = deque()
        self.taken = 0  # samples, including those of open shards
        self.written = 0
        self.samples = 0
        self.dropped: Counter[str] = Counter()

    def __enter__(self) -> "Publisher":
        return self

    def add(self, number: int, samples: list[Any]) -> None:
        if number not in self._open:
            output = self._folder.output_of(number)
            self._open[number] = _OpenOutput(output, self._to_encode, self._pool)
        self.taken += len(samples)
        opened = self._open[number]
        try:
            opened.waiting.put(samples, bytes_in(samples) + _SAMPLE_OVERHEAD * len(samples))
        except Abandoned:
            raise opened.published.exception() or Abandoned() from None
        while self._closing and self._closing[0][1].done():
            self._wait_for_oldest()

    def close(self, number: int, provenance: Provenance) -> None:
        opened = self._open.pop(number)
        opened.provenance = provenance
        opened.waiting.end()
        self._closing.append((number, opened.published))
        if len(self._closing) > self._readers:
            self._wait_for_oldest()

    def _wait_for_oldest(self) -> None:
        number, published = self._closing.popleft()
        summary = published.result()
        self._folder.index.add(number, summary)
        self.written += 1
        self.samples += summary.samples
        self.dropped.update(summary.contents.dropped)

    def __exit__(self, error_type: object, *_: object) -> None:
        for opened in self._open.values():
            opened.waiting.abandon()
        self._pool.shutdown()
        while self._closing and error_type is None:
            self._wait_for_oldest()
