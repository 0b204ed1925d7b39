"""Lets a stage see its next items, and begin their work, without a trace in any state."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeVar

from pipeline.base.sample import count_samples
from pipeline.runtime.context import Context, Report, Stream
from pipeline.runtime.counts import sources_in

Work = TypeVar("Work")
_END: Any = object()


class _Early(NamedTuple):
    item: Any  # or _END
    reports: list[Report]
    sources: list[str]  # of its samples that have no label, the newest first


class LookAhead(Stream):
    """A stream that can be read early. An item's reports, and an error, wait for their turn.

    So a state never skips an item that was only read, and a resumed reader sees the same ahead.
    """

    def __init__(self, stream: Stream) -> None:
        self.context = stream.context
        self.runner = stream.runner
        self.restore_samples = stream.restore_samples
        self._stream = stream
        self._items: Iterator[Any] = iter(())
        self._early: deque[_Early] = deque()  # read, but not yet yielded
        self._due: list[Report] = []
        self._is_ahead = False  # whether the stream's latest reports have been taken early
        # The error is popped as it is raised. A variable would form a cycle with its traceback.
        self._error: list[Exception] = []

    @staticmethod
    def before(context: Context) -> "LookAhead":
        """Makes the stage's upstream a LookAhead, unless it is one, and returns it."""
        assert context.upstream is not None
        if not isinstance(context.upstream, LookAhead):
            context.upstream = LookAhead(context.upstream)
        return context.upstream

    def __iter__(self) -> Iterator[Any]:
        self._items = map(_copied, self._stream)
        try:
            while self._has_next():
                yield self._take()
            self._take()
            if self._error:
                raise self._error.pop()
        finally:
            self._items = iter(())  # so that the earlier stages close their files
            self._early.clear()
            self._error.clear()

    def _has_next(self) -> bool:
        if not self._early:
            item = next(self._items, _END)
            # A report for each sample would be slow. One for each batch makes sums of floats round
            # as they do when the batches are read early.
            self._is_ahead = isinstance(item, list)
            self._early.append(_Early(item, self._stream.reports() if self._is_ahead else [], []))
        return self._early[0].item is not _END

    def _take(self) -> Any:
        item, reports, sources = self._early.popleft()
        self._due += reports
        if sources:
            self.context.environment.unlabelled.note(reversed(sources))
        return item

    def reports(self) -> list[Report]:
        due, self._due = self._due, []
        return due if self._is_ahead else due + self._stream.reports()

    def peek(self, start: int) -> Iterator[Any]:
        """Yields the items after the current one, but for the first `start`, until any error."""
        at = start
        while True:
            if at == len(self._early):
                self._read_early()
            if self._early[at].item is _END:
                return
            yield self._early[at].item
            at += 1

    def coming(self) -> Iterator[Any]:
        """Like `peek`, for a result that depends on the items, and so cannot ignore an error."""
        yield from self.peek(0)
        if self._error:
            raise self._error.pop()

    def _read_early(self) -> None:
        if not self._is_ahead:
            self._due += self._stream.reports()
            self._is_ahead = True
        try:
            item = next(self._items, _END)
        except Exception as error:
            self._error.append(error)
            self._early.append(_Early(_END, [], []))
            return
        sources = []
        if self.context.is_mixed and item is not _END:  # a drop is charged to the newest source
            unlabelled = count_samples(item) - len(sources_in(item))
            sources = self.context.environment.unlabelled.claim(unlabelled, newest=True)
        self._early.append(_Early(item, self._stream.reports(), sources))


def _copied(item: Any) -> Any:
    """A user's stage may change a dict or a list that it has yielded, and yield it again."""
    if type(item) is list:
        return list(map(_copied, item))
    return item.copy() if type(item) is dict else item


@dataclass
class _Begun(Generic[Work]):
    work: Work  # on one item
    lengths: list[int]  # as `WorksAhead.begin` returns them


class WorksAhead(Generic[Work]):
    """Yields a stage's input, and begins the work on later items while the stage is at one.

    Behind the current item it queues two samples for each of `concurrency`, in whole items, so that
    the work continues while the consumer is busy. All begun items take about `max_bytes` at most.
    """

    def __init__(self, context: Context, concurrency: int, max_bytes: int) -> None:
        self.context = context
        self.concurrency = concurrency
        self.max_bytes = max_bytes
        self.current: Work | None = None  # the work on the item that was last yielded
        self._upstream = LookAhead.before(context)
        self._largest = 0  # the bytes of the largest result: the estimate for an unknown length

    def begin(self, item: Any) -> tuple[Work, list[int]]:
        """Starts the work. Returns it with the bytes that each sample takes, or 0 if unknown."""
        raise NotImplementedError

    def cancel(self, work: Work) -> None:
        raise NotImplementedError

    def note_length(self, length: int) -> None:
        """Takes the true bytes of a sample for which `begin` did not know them."""
        self._largest = max(self._largest, length, 1)

    def __iter__(self) -> Iterator[Any]:
        return self._in_order(self._upstream, self._upstream.peek)

    def over(self, items: Iterable[Any]) -> Iterator[Any]:
        """Like iterating, but over these items."""
        rest = deque(items)
        each = (rest.popleft() for _ in range(len(rest)))
        return self._in_order(each, lambda start: islice(rest, start, None))

    def _in_order(
        self, items: Iterable[Any], peek: Callable[[int], Iterator[Any]]
    ) -> Iterator[Any]:
        window: deque[_Begun[Work]] = deque()  # the current item's is first
        try:
            for item in items:
                if not window:
                    window.append(_Begun(*self.begin(item)))
                # Refill in groups, which takes less CPU time than starting samples one by one.
                if len(window) <= 1 + 3 * self.concurrency // 2 and self._has_room(window):
                    for later in peek(len(window) - 1):
                        window.append(_Begun(*self.begin(later)))
                        if not self._has_room(window):
                            break
                self.current = window[0].work
                yield item
                self.current = None
                window.popleft()
        finally:
            self.current = None
            for begun in window:
                self.cancel(begun.work)

    def _has_room(self, window: deque[_Begun[Work]]) -> bool:
        """Whether another item may be begun, if it is as large as the mean of those in `window`."""
        lengths = [length for begun in window for length in begun.lengths]
        samples_ahead = len(lengths) - len(window[0].lengths)
        if max(samples_ahead, len(window) - 1) >= 2 * self.concurrency:
            return False
        # Until some result has been measured, one of unknown length may take all the room.
        expected = sum(lengths) + lengths.count(0) * (self._largest or self.max_bytes)
        return expected * (1 + 1 / len(window)) <= self.max_bytes
