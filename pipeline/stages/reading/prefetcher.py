"""Produces an iterator's next items on a background thread, on request."""

from collections import deque
from collections.abc import Generator, Iterator
from threading import Condition
from typing import Generic, TypeVar

from pipeline.base.threads import on_a_thread

T = TypeVar("T")


class Prefetcher(Generic[T]):
    """Yields the items of `bursts` in order, whichever thread produced them.

    If `bursts` raises, the error is raised after all earlier items have been yielded.
    """

    def __init__(self, bursts: Generator[list[T], None, None]) -> None:
        self.ready: deque[T] = deque()
        self.has_ended = False
        self._bursts, self._error = bursts, list[Exception]()
        self._made = self._goal = 0
        self._is_running, self._changed = False, Condition()

    def __iter__(self) -> Iterator[T]:
        ready = self.ready
        while True:
            while ready:
                yield ready.popleft()
            if self._is_running:
                with self._changed:
                    self._changed.wait_for(lambda: ready or not self._is_running)
            elif not self.has_ended:
                self._make()
            elif self._error and not ready:
                raise self._error.pop()
            elif not ready:
                return

    def expect(self, count: int) -> None:
        """Starts producing in the background, until the next `count` items are ready."""
        if (lacking := count - len(self.ready)) > 0:
            self._goal = self._made + lacking
            self.start()

    def start(self) -> None:
        """Starts producing at least one more burst in the background."""
        with self._changed:
            if not (self._is_running or self.has_ended):
                self._is_running = True
                on_a_thread(self._work)

    def _work(self) -> None:
        while True:
            self._make()
            with self._changed:
                self._changed.notify()
                if self.has_ended or self._made >= self._goal:
                    self._is_running = False
                    return

    def _make(self) -> None:
        try:
            burst = next(self._bursts)
        except StopIteration:
            self.has_ended = True
        except Exception as error:
            self._error.append(error)
            self.has_ended = True
        else:
            self._made += len(burst)
            self.ready += burst
            burst.clear()  # the generator may still refer to the list, and keep its items alive

    def close(self) -> None:
        """Stops producing.

        A burst in progress runs to its end. The generator is then closed when it is freed.
        """
        with self._changed:
            self.has_ended = True
            if not self._is_running:
                self._bursts.close()
