"""Runs a decoding stage's tasks on threads, for the current item and the next ones."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, Generic, NamedTuple, TypeVar

from pipeline.base.limits import DECODE_AHEAD_BYTES
from pipeline.base.sample import Sample, payload_bytes
from pipeline.base.threads import without_a_fork
from pipeline.runtime.context import Context
from pipeline.stages.stacking import RowAllocator
from pipeline.stages.working_ahead import WorksAhead

T = TypeVar("T")


class Task(NamedTuple):
    """A sample, and all that its decoding needs to know of its place in the stream."""

    sample: Sample
    number: int | None  # of its item, which seeds a sample that has no address
    rows: RowAllocator | None = None  # of its batch, if that will be stacked
    row: int = 0


class _Decoding(Generic[T]):
    """One item's tasks. Each thread takes the next of them, so a batch needs few futures."""

    def __init__(
        self, tasks: list[Task], decode: Callable[[Task], T], pool: Executor, threads: int
    ) -> None:
        self.unmeasured: dict[int, Sample] = {}  # the samples whose bytes only decoding tells
        self._decode = decode
        self._waiting = deque(enumerate(tasks))
        self._results: dict[int, T] = {}
        self._errors: dict[int, Exception] = {}
        self._runs = [pool.submit(self._run) for _ in range(min(threads, len(tasks)))]

    def _run(self) -> None:
        with without_a_fork():
            while True:
                try:
                    at, task = self._waiting.popleft()
                except IndexError:
                    return
                try:
                    self._results[at] = self._decode(task)
                except Exception as error:
                    self._errors[at] = error

    def take(self, at: int) -> T:
        """Waits for all tasks, and returns or raises what this one did."""
        while self._runs:
            self._runs.pop().result()
        if at in self._errors:
            raise self._errors.pop(at)
        return self._results.pop(at)

    def cancel(self) -> None:
        """A task that has begun runs to its end. It keeps the memory that it writes to."""
        self._waiting.clear()
        self._errors.clear()  # their tracebacks refer to this object


class DecodesAhead(WorksAhead[_Decoding[T]]):
    """Yields a decoding stage's input, while threads decode the current item and the next ones.

    The stages of one reader share their threads and the bound on memory, as a mix has many.

    Args:
        tasks_for: Takes an item, and the number that it has in the stage's count.
        length_of: Returns the bytes of a sample and its pixels, or 0 if only decoding tells.
    """

    def __init__(
        self,
        context: Context,
        threads: int,
        tasks_for: Callable[[Any, int], list[Task]],
        decode: Callable[[Task], T],
        length_of: Callable[[Any], int],
    ) -> None:
        super().__init__(context, threads, DECODE_AHEAD_BYTES.value)
        context.environment.threads.stages.add(context.name)
        self._tasks_for = tasks_for
        self._decode = decode
        self._length_of = length_of
        self._numbers = context.numbers_after(context.state.get("items", 0))
        self._pool: Executor | None = None

    def __iter__(self) -> Iterator[Any]:
        shared = self.context.environment.threads
        self.max_bytes //= len(shared.stages)
        unused = ThreadPoolExecutor(self.concurrency, "wds-pipeline decoder")
        self._pool = shared.pools.setdefault(self.concurrency, unused)
        try:
            yield from super().__iter__()
        finally:
            self._pool = None  # its threads end once no stage has it

    def begin(self, item: Any) -> tuple[_Decoding[T], list[int]]:
        assert self._pool is not None
        tasks = self._tasks_for(item, next(self._numbers))
        decoding = _Decoding(tasks, self._decode, self._pool, self.concurrency)
        lengths = [self._length_of(task.sample) for task in tasks]
        decoding.unmeasured = {at: task.sample for at, task in enumerate(tasks) if not lengths[at]}
        return decoding, lengths

    def cancel(self, work: _Decoding[T]) -> None:
        work.cancel()

    def result(self, at: int) -> T:
        """Returns the result for this sample of the current item."""
        assert self.current is not None
        result = self.current.take(at)
        if at in self.current.unmeasured:
            self.note_length(payload_bytes([self.current.unmeasured[at], result]))
        return result
