"""Lets a stage see the batches that will come after its current one."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from pipeline.runtime.context import Report
from pipeline.runtime.stream import Stream


class LookAhead(Stream):
    """A stream that can be read early. The reports on an item wait until its turn comes.

    So looking ahead leaves no trace in a state, and a resumed reader sees the same batches ahead.
    """

    def __init__(self, stream: Stream) -> None:
        self.context, self.runner = stream.context, stream.runner
        self.restore_samples = stream.restore_samples
        self._stream = stream
        self._items: Iterator[Any] = iter(())
        self._early: deque[tuple[Any, list[Report]]] = deque()  # read, but not yet yielded
        self._yielded: deque[Any] = deque()  # batches that the stage has not yet begun to convert
        self._due: list[Report] = []

    def __iter__(self) -> Iterator[Any]:
        self._items = iter(self._stream)
        try:
            while self._early or self._read_one():
                yield self._take()
            self._due += self._stream.reports()
        finally:
            self._items = iter(())  # so that the earlier stages close their files

    def _read_one(self) -> bool:
        for item in self._items:
            self._early.append((item, self._stream.reports()))
            return True
        return False

    def _take(self) -> Any:
        item, reports = self._early.popleft()
        self._due += reports
        if isinstance(item, list):
            self._yielded.append(item)
        return item

    def reports(self) -> list[Report]:
        due, self._due = self._due, []
        return due

    def begin_batch(self) -> None:
        """Notes that the stage is at its next batch. `fetch` takes batches long before that."""
        self._yielded.popleft()

    def coming(self) -> Iterator[Any]:
        yield from self._yielded
        at = 0
        while at < len(self._early) or self._read_one():
            yield self._early[at][0]
            at += 1
