"""Turn a stream that would go on failing for ever into an error."""

from typing import Any

from pipeline.core.errors import DataError, PipelineError, log
from pipeline.core.limits import FAILURES_IN_A_ROW
from pipeline.core.sample import Sample, Visit, address_of, label


class Drought:
    """Notices pass after pass going by while a stage lets nothing through.

    One dry pass proves nothing, because a reader gets other shards in the next.
    """

    def __init__(self, complaint: str) -> None:
        self._complaint = complaint
        self._since: Visit | None = None
        self.misses = 0  # the owner zeroes this whenever something gets through

    def miss(self, item: Any) -> None:
        if address := address_of(item):
            self.miss_in(address[0])

    def miss_in(self, visit: Visit) -> None:
        if not self.misses or self._since is None:
            self._since = visit
        self.misses += 1
        passes = visit.pass_number - self._since.pass_number
        if visit.source == self._since.source and passes >= (2 if self.misses > 50_000 else 200):
            where = f" of source {visit.source!r}" if visit.source else ""
            raise DataError(f"Nothing came of {passes} passes{where} in a row: {self._complaint}")


class FailureRun:
    """Logs broken samples by name, and gives up when they are all that comes."""

    def __init__(self) -> None:
        self.length = 0  # the owner zeroes this after a good sample

    def add(self, sample: Sample, error: PipelineError) -> None:
        log.warning("Left out %s: %s", label(sample), error)
        self.length += 1
        FAILURES_IN_A_ROW.check(
            self.length, f"Broken samples in a row, the last being {label(sample)} ({error})"
        )
