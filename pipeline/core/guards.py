"""Turn a stream that would go on failing for ever into an error."""

import sys
import warnings
from typing import Any

from pipeline.core.errors import DataError, PipelineError, log
from pipeline.core.limits import FAILURES_IN_A_ROW
from pipeline.core.sample import Sample, ShardPass, address_of, field_names, label


class StarvationGuard:
    """Notices pass after pass going by while a stage lets nothing through.

    One dry pass proves nothing, because a reader gets other shards in the next.
    """

    def __init__(self, complaint: str) -> None:
        self.complaint = complaint
        self._since: ShardPass | None = None
        self.misses = 0  # the owner zeroes this whenever something gets through
        self._fields: list[str] = []  # of the first sample that was refused

    def miss(self, item: Any) -> None:
        if not self.misses and isinstance(item, dict):
            self._fields = field_names(item)
        if address := address_of(item):
            self.miss_in(address[0])

    def miss_in(self, shard: ShardPass) -> None:
        if not self.misses or self._since is None:
            self._since = shard
        self.misses += 1
        passes = shard.pass_number - self._since.pass_number
        if shard.source == self._since.source and passes >= (2 if self.misses > 50_000 else 200):
            where = f" of source {shard.source!r}" if shard.source else ""
            raise DataError(f"Nothing came of {passes} passes{where} in a row: {self._why()}")

    def at_the_end(self) -> None:
        """For a finite stream of which nothing got through. Other readers may have had better."""
        if self.misses:
            message = f"Nothing came of this reader's {self.misses} item(s): {self._why()}"
            warnings.warn(message, stacklevel=1)

    def _why(self) -> str:
        return self.complaint + f". The fields seen are {self._fields}" * bool(self._fields)


class FailureRun:
    """Logs broken samples by name, and gives up when they are all that comes."""

    def __init__(self) -> None:
        self.length = 0  # the owner zeroes this after a good sample
        self.last = ""

    def add(self, sample: Sample, error: PipelineError) -> None:
        log.warning("Left out %s: %s", label(sample), error)
        self.length += 1
        self.last = f"Cannot use {label(sample)}: {error}"
        FAILURES_IN_A_ROW.check(
            self.length, f"Broken samples in a row, the last being {label(sample)} ({error})"
        )


def note_sample(error: Exception, function: str, item: Any) -> None:
    """Add to an exception from a user's function what it was working on. Its type stays."""
    if isinstance(item, list) and item and isinstance(item[0], dict):
        what = f"the batch that begins with {label(item[0])}"
    elif isinstance(item, dict) and item.get("__key__") is not None:
        what = f"{label(item)}, whose fields are {field_names(item)}"
    else:
        return
    note = f"Raised in {function}, on {what}"
    if sys.version_info >= (3, 11):
        error.add_note(note)
    else:
        error.args = (*error.args, note)
