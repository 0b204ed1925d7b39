"""Trying again, under one deadline."""

import asyncio
import errno
import logging
import os
import random
import re
import ssl
import sys
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from pipeline.core.errors import NotFound, PipelineError, StorageError, log
from pipeline.storage.clients import transport_for
from pipeline.storage.file import replaced
from pipeline.storage.location import Location
from pipeline.storage.transport import Denied, Refusal, Setback, Transport

# Unlike `wait_for`, these start no task, which would cost as much as the read that it times.
if sys.version_info >= (3, 11):
    from asyncio import timeout
else:
    from async_timeout import timeout

T = TypeVar("T")

# S3 passes on the throttling of other services, such as KMS, with status 400.
_PASSING_CODE = re.compile(
    "Throttl|SlowDown|TooManyRequests|(Limit|Throughput)Exceeded"
    "|RequestTimeout|InProgress|PriorRequestNotComplete"
)
# Errors in the set-up, by name because their libraries are loaded only when needed.
_MISTAKES = {
    *("TypeError", "InvalidURL"),
    *("ParamValidationError", "PartialCredentialsError", "ProfileNotFound"),
}
_DEADLINES_OF_QUOTA = 4  # how long a read may wait for a quota, on top of its deadline
_jitter = random.SystemRandom()  # leaves the user's generators alone, and differs after a fork


class RetryPolicy:
    """The clock of one read. It runs out when nothing has gone well for the deadline."""

    _warned_at = float("-inf")

    def __init__(self, location: Location) -> None:
        self.location = location
        self.transport = transport_for(location)
        self.stall = min(10.0, location.storage.deadline / 8)
        self.progress()

    def progress(self) -> None:
        self._began, self._failures, self._excused = time.monotonic(), 0, 0.0
        self._setbacks = 0
        self._known_cause = ""  # of the last failure that was not a stall

    @property
    def _left(self) -> float:
        return self._began + self._excused + self.location.storage.deadline - time.monotonic()

    async def within(self, work: Awaitable[T], seconds: float | None = None) -> T:
        if seconds is None:
            # A store that is merely slow gets longer each time: much, if a try is all or nothing.
            growth = 1 / 8 if self.transport.shows_progress else 4
            seconds = self.stall * (1 + growth * self._failures)
        async with timeout(max(0.001, min(seconds, self._left))):
            return await work

    async def attempt(self, work: Callable[[], Awaitable[T]], seconds: float | None = None) -> T:
        while True:
            try:
                return await self.within(work(), seconds)
            except Exception as error:
                await self.recover(error, 0)

    async def recover(self, error: Exception, offset: int) -> None:
        """Wait before the next try, or raise if there should be none."""
        location = self.location
        may_pass = False
        if isinstance(error, Setback):
            self._setbacks += 1
            may_pass, error = self._setbacks < error.tries, error.cause
        if isinstance(error, PipelineError) and not may_pass:
            text = location.storage.scrubbed(str(error))
            raise type(error)(
                text if location.name in text else f"{location.name}: {text}"
            ) from None
        is_stall = isinstance(error, (asyncio.TimeoutError, TimeoutError))
        kind = "" if isinstance(error, (Refusal, PipelineError)) else f"{type(error).__name__}: "
        cause = "the transfer stalled" if is_stall else location.storage.scrubbed(f"{kind}{error}")
        if not may_pass and (fatal := _fatal(error, location, cause, self.transport.advice)):
            raise fatal from None
        # The last try has only what is left of the deadline, so its stall may hide the true cause.
        if not is_stall:
            self._known_cause = cause
        elif self._known_cause:
            cause = f"{self._known_cause}, and then {cause}"
        self._failures += 1
        pause = _jitter.uniform(0.5, 1) * min(self.stall, 0.025 * 2 ** min(self._failures, 20))
        if isinstance(error, Refusal):
            pause += (wait := error.wait)
            # A store that enforces a quota is not away. The Hub's window is a whole deadline long.
            if error.status == 429:
                most = _DEADLINES_OF_QUOTA * location.storage.deadline
                self._excused = min(self._excused + wait, most)
        if pause >= self._left:
            raise StorageError(
                f"Gave up on {location.name} at offset {offset} after {self._failures} tries in "
                f"{location.storage.deadline:g} s: {cause}{location.trail}. "
                "To wait longer, raise storage['deadline']."
            ) from None
        log.log(
            self._level(pause), "Trying %s again at offset %d: %s", location.name, offset, cause
        )
        await asyncio.sleep(pause)

    def _level(self, pause: float) -> int:
        """A long hold-up is worth a warning, once a minute for all reads together."""
        now = time.monotonic()
        is_long = now + pause - self._began > 3 * self.stall
        if not is_long or now < RetryPolicy._warned_at + 60:
            return logging.DEBUG
        RetryPolicy._warned_at = now
        return logging.WARNING


def _fatal(error: Exception, location: Location, cause: str, advice: str) -> StorageError | None:
    """The error to raise when trying again cannot help."""
    if isinstance(error, Refusal):
        if error.status >= 500 or error.status in (408, 429) or _PASSING_CODE.search(error.code):
            return None
        if error.status in (404, 410):
            return NotFound(f"{location.name} does not exist ({cause}){location.trail}")
        if error.status in (412, 416):
            return replaced(location)
        if error.status in (401, 403):
            return Denied(f"{location.name}: refused with {cause}. {advice}{location.trail}")
        cause = f"refused with {cause}. {Transport.advice}"
    elif lasting := _lasting_cause(error):
        cause = lasting
    elif not {kind.__name__ for kind in type(error).__mro__} & _MISTAKES:
        return None
    return StorageError(f"{location.name}: {cause}{location.trail}")


def _lasting_cause(error: BaseException | None) -> str:
    """Libraries report these as failures to connect, with the truth further down the chain."""
    while error is not None:
        if isinstance(error, ssl.SSLCertVerificationError) and hasattr(error, "verify_message"):
            return f"certificate verify failed: {error.verify_message}"
        if isinstance(error, ssl.SSLError) and "WRONG_VERSION_NUMBER" in str(error):
            return "the server does not speak TLS. Its URL may need http://, not https://"
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            return f"{os.strerror(error.errno)}. Raise the limit with `ulimit -n`"
        error = error.__cause__ or error.__context__
    return ""
