"""Leaving a host alone for as long as it asks."""

import re
import time
from collections.abc import Mapping
from dataclasses import replace
from email.utils import mktime_tz, parsedate_tz

from pipeline.storage.transport import Refusal

# As the Hugging Face Hub sends it: no requests remain, and the quota is renewed in t seconds.
_QUOTA_SPENT = re.compile(r";\s*r=0\s*;\s*t=(\d+)")


class Pauses:
    """What one request is told holds for all, since each further one would only spend quota."""

    def __init__(self) -> None:
        self._refusals: dict[object, Refusal] = {}

    def check(self, host: object) -> None:
        """Refuse in the host's stead while its pause lasts."""
        if (last := self._refusals.get(host)) and last.wait:
            raise replace(last)

    def refusal(self, host: object, status: int, code: str, headers: Mapping[str, str]) -> Refusal:
        if status not in (429, 503) or (seconds := _seconds_asked(headers)) <= 0:
            return Refusal(status, code)
        self._refusals = {other: last for other, last in self._refusals.items() if last.wait}
        self._refusals[host] = Refusal(status, code, time.monotonic() + seconds)
        return replace(self._refusals[host])


def _seconds_asked(headers: Mapping[str, str]) -> float:
    after = headers.get("retry-after", "")
    if re.fullmatch(r"\d+(\.\d+)?", after):
        return float(after)
    if date := parsedate_tz(after):
        return mktime_tz(date) - time.time()
    return max(map(float, _QUOTA_SPENT.findall(headers.get("ratelimit", ""))), default=0)
