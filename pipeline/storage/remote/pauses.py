"""Stops requests to a host for as long as it asks, with `Retry-After` or `RateLimit`."""

import re
import time
from collections.abc import Mapping
from dataclasses import replace
from email.utils import mktime_tz, parsedate_tz

from pipeline.storage.remote.transport import HttpStatusError

# The Hugging Face Hub's RateLimit header: no requests remain, and the quota renews in t seconds.
_QUOTA_SPENT = re.compile(r";\s*r=0\s*;\s*t=(\d+)")


class Pauses:
    """Applies one request's pause to all requests, because more of them would only spend quota."""

    def __init__(self) -> None:
        self._refusals: dict[object, HttpStatusError] = {}

    def check(self, host: object) -> None:
        """Raises the host's last refusal again if its pause has not ended."""
        if (last := self._refusals.get(host)) and last.wait:
            raise replace(last)

    def refusal(
        self, host: object, status: int, code: str, headers: Mapping[str, str]
    ) -> HttpStatusError:
        """Returns the exception for an error status, and records any pause that it asks for."""
        if status not in (429, 503) or (seconds := _seconds_asked(headers)) <= 0:
            return HttpStatusError(status, code)
        self._refusals = {other: last for other, last in self._refusals.items() if last.wait}
        self._refusals[host] = HttpStatusError(status, code, time.monotonic() + seconds)
        return replace(self._refusals[host])


def _seconds_asked(headers: Mapping[str, str]) -> float:
    after = headers.get("retry-after", "")
    if re.fullmatch(r"\d+(\.\d+)?", after):
        return float(after)
    if date := parsedate_tz(after):
        return mktime_tz(date) - time.time()
    return max(map(float, _QUOTA_SPENT.findall(headers.get("ratelimit", ""))), default=0)
