"""Helpers for code that uses threads to wait on several slow operations at once."""

import asyncio
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from threading import Lock, Thread
from typing import Any, Generic, TypeVar

T = TypeVar("T")
_IDLE_SECONDS = 0.25  # a run of jobs reuses a thread, but a quiet process keeps none


class _Helpers:
    """Threads for short jobs that must start at once. A thread ends after a short idle time."""

    def __init__(self) -> None:
        self._idle: list[SimpleQueue[Callable[[], None]]] = []  # the idle threads' mailboxes
        os.register_at_fork(after_in_child=self._idle.clear)

    def run(self, work: Callable[[], None]) -> None:
        try:
            self._idle.pop().put(work)
        except IndexError:
            mailbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
            mailbox.put(work)
            Thread(target=self._serve, args=(mailbox,), daemon=True).start()

    def _serve(self, mailbox: SimpleQueue[Callable[[], None]]) -> None:
        while True:
            try:
                work = mailbox.get(timeout=_IDLE_SECONDS)
            except Empty:
                with suppress(ValueError):  # `run` has just taken this mailbox, so work is coming
                    self._idle.remove(mailbox)
                    return
            else:
                work()
                del work
                self._idle.append(mailbox)


on_a_thread = _Helpers().run


async def in_own_thread(work: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, for work that waits for the loop, and would fill its small pool."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    on_a_thread(run)
    return await asyncio.wrap_future(future)


def concurrently(work: Callable[..., T], *arguments: Iterable[Any], at_once: int = 16) -> list[T]:
    """Like `map`, but on threads. All threads end with the call, so a later fork is safe.

    Only Ctrl-C leaves them behind, as they may be waiting for a store. A standard pool would keep
    the process from ending until they have.
    """
    calls: list[tuple[Future[T], Any]] = [(Future(), own) for own in zip(*arguments, strict=False)]
    waiting = deque(calls)

    def serve() -> None:
        with suppress(IndexError):  # no call is left
            while True:
                future, own = waiting.popleft()
                try:
                    future.set_result(work(*own))
                except BaseException as error:
                    future.set_exception(error)

    threads = [Thread(target=serve, daemon=True) for _ in range(min(at_once, len(calls)))]
    try:
        for thread in threads:
            thread.start()
        for future, _ in calls:
            if future.exception() is not None:
                break
    finally:
        waiting.clear()
    for thread in threads:
        thread.join()
    return [future.result() for future, _ in calls]


_forking = Lock()
_at_work: set[Any] = set()  # a held lock for each thread that a fork must wait for


@contextmanager
def without_a_fork() -> Iterator[None]:
    """Makes a fork wait, or its child might copy a lock that this thread holds inside a codec."""
    working = Lock()
    with _forking:
        working.acquire()
        _at_work.add(working)
    try:
        yield
    finally:
        _at_work.remove(working)
        working.release()


def _before_fork() -> None:
    _forking.acquire()
    for working in _at_work.copy():
        with working:
            pass


os.register_at_fork(
    before=_before_fork, after_in_parent=_forking.release, after_in_child=_forking.release
)


class lazy(Generic[T]):
    """Like `cached_property`, but without the lock that all instances share before Python 3.12."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: Any = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value
