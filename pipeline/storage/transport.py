"""One request to a remote store, with no retries and no checks: `transfer` adds those."""

import asyncio
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from fsspec.asyn import get_loop

from pipeline.core.errors import StorageError

T = TypeVar("T")
Reading = Callable[[int], Awaitable[bytes]]
Page = tuple[list[str], str | None]  # URLs, and the token for the next page


@dataclass(eq=False)
class Refusal(Exception):
    """The store answered with an error status."""

    status: int
    code: str = ""
    until: float = 0  # the end of the pause that it asks for, on the monotonic clock

    @property
    def wait(self) -> float:
        return max(0, self.until - time.monotonic())

    def __str__(self) -> str:
        asked = f", which asks to wait {self.wait:.0f} s" if self.wait else ""
        return f"status {self.status} {self.code}".strip() + asked


@dataclass(eq=False)
class Setback(Exception):
    """A failure that would be final, but which the transport has reason to try again."""

    cause: Exception
    tries: float = math.inf


class Denied(StorageError):
    """The store does not let these credentials do this."""


@dataclass
class Reply:
    status: int
    headers: Mapping[str, str]  # looked up in lower case
    read: Reading | None = None
    close: Callable[[], object] = lambda: None


class Transport(ABC):
    advice = "Check the credentials, the endpoint and the region"  # when a request is refused
    shows_progress = True  # if not, a slow call cannot be told from a stalled one
    variables: tuple[str, ...] = ()  # when one of these changes, a new transport is made

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = options

    @abstractmethod
    async def head(self, url: str) -> Reply: ...

    @abstractmethod
    async def get(self, url: str, start: int, stop: int | None, tag: str) -> Reply:
        """Ask for bytes [start, stop) of the version `tag`, if one is given."""

    async def list_page(self, prefix: str, deep: bool, token: str | None) -> Page:
        """Some URLs, among which are those that start with `prefix`.

        Unless `deep`, they are of one level, where a folder's ends in a slash.
        """
        raise StorageError("This store cannot list its files. Name them, or use a brace pattern.")

    async def put(self, url: str, data: bytes) -> None:
        raise StorageError("This store cannot be written to.")

    async def delete(self, url: str) -> None:
        raise StorageError("This store cannot be written to.")


def to_the_last_byte(read: Reading, response: Any) -> Reading:
    """When a connection breaks, aiohttp raises at once and keeps back what had arrived.

    It has no public way to get at those bytes. Without the private one they are fetched again.
    """

    async def salvaging(count: int) -> bytes:
        try:
            return await read(count)
        except Exception:
            arrived = getattr(getattr(response, "content", None), "_read_nowait", None)
            if arrived and (data := arrived(count)):
                return bytes(data)
            raise

    return salvaging


def range_header(start: int, stop: int | None) -> str:
    return f"bytes={start}-{'' if stop is None else stop - 1}"


def in_background(work: Coroutine[Any, Any, T]) -> Future[T]:
    """Run on fsspec's I/O thread, which it starts anew in each process."""
    return asyncio.run_coroutine_threadsafe(work, get_loop())


def wait_for(work: Coroutine[Any, Any, T]) -> T:
    future = in_background(work)
    try:
        return future.result()
    finally:
        future.cancel()  # on Ctrl-C
