"""Waiting for several slow things at once."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from threading import RLock
from typing import Any, Generic, TypeVar

T = TypeVar("T")
# The sources of a mix are restored at once. Users' functions need not be written for that.
ONE_AT_A_TIME = RLock()


def concurrently(work: Callable[..., T], *arguments: Iterable[Any], at_once: int = 16) -> list[T]:
    """Like `map`. No thread outlives the call, so it is safe to fork afterwards."""
    pool = ThreadPoolExecutor(at_once)
    try:
        return list(pool.map(work, *arguments))
    finally:
        pool.shutdown(cancel_futures=True)


class lazy(Generic[T]):
    """`cached_property`, whose lock before Python 3.12 makes all instances wait for each other."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: Any = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value
