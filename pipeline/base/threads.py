"""Helpers for code that uses threads to wait on several slow operations at once."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from threading import Thread
from typing import Any, Generic, TypeVar

T = TypeVar("T")


def on_a_thread(work: Callable[[], None]) -> None:
    Thread(target=work, daemon=True).start()


def concurrently(work: Callable[..., T], *arguments: Iterable[Any], at_once: int = 16) -> list[T]:
    """Like `map`, but on threads. All threads end with the call, so a later fork is safe."""
    pool = ThreadPoolExecutor(at_once)
    try:
        return list(pool.map(work, *arguments))
    finally:
        pool.shutdown(cancel_futures=True)


class lazy(Generic[T]):
    """Like `cached_property`, but without the lock that all instances share before Python 3.12."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: Any = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value
