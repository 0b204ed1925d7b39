"""Errors for streams that keep failing or fall out of step, and notes on users' exceptions."""

import math
import sys
from typing import Any

from pipeline.base.errors import DataError, PipelineError, log, shortened, warn
from pipeline.base.limits import FAILURE_PERCENT, FAILURES_IN_A_ROW
from pipeline.base.sample import Sample, ShardPass, address_of, field_names, label
from pipeline.chain.links import Link

# The passes without output, and the items in them, after which a stage counts as starved.
_PATIENCE = 200
# A large dataset would take too long to go through so often, so this many items are enough too.
_HOPELESS_MISSES = 50_000


class StarvationGuard:
    """Raises when a stage yields nothing for many passes in a row.

    One empty pass proves nothing, because a reader gets different shards in the next pass.
    """

    def __init__(self, complaint: str, passes: int = _PATIENCE) -> None:
        self.complaint = complaint
        self._passes = max(passes, _PATIENCE)
        self._since: ShardPass | None = None
        self.misses = 0  # the stage resets this to 0 whenever it yields
        self._fields: list[str] = []  # the fields of the first sample that was dropped

    def miss(self, item: Any) -> None:
        if not self.misses and isinstance(item, dict):
            self._fields = field_names(item)
        address = address_of(item)
        if address:
            self.miss_in(address[0])

    def miss_in(self, shard: ShardPass) -> None:
        if not self.misses or self._since is None:
            self._since = shard
        self.misses += 1
        passes = shard.pass_number - self._since.pass_number
        # With more readers than samples, many passes go by between two items.
        is_starved = passes >= self._passes and self.misses >= _PATIENCE
        is_hopeless = passes >= 2 and self.misses > _HOPELESS_MISSES
        if shard.source == self._since.source and (is_starved or is_hopeless):
            where = f" of source {shard.source!r}" if shard.source else ""
            raise DataError(f"{passes} passes{where} in a row yielded no sample: {self._why()}")

    def at_the_end(self) -> None:
        """Warns that a finite stream yielded nothing. Other readers may still have had data."""
        if self.misses:
            warn(f"This reader's {self.misses} item(s) yielded no sample: {self._why()}")

    def _why(self) -> str:
        if self._fields:
            return f"{self.complaint}. The fields seen are {self._fields}"
        return self.complaint


class FailureRun:
    """Logs each broken sample, and raises after too many in a row."""

    def __init__(self) -> None:
        self.length = 0  # the stage resets this to 0 after a good sample
        self.last = ""

    def add(self, sample: Sample, error: PipelineError) -> None:
        log.warning("Left out %s: %s", label(sample), error)
        self.length += 1
        self.last = f"Cannot use {label(sample)}: {error}"
        FAILURES_IN_A_ROW.check(
            self.length, f"Broken samples in a row, the last being {label(sample)} ({error})"
        )


class LastingShare:
    """Raises when the share of samples that fail in some way stays over its limit.

    It counts the failures beyond that share, and sound samples lower the count again. So a burst
    passes, as long as it is no worse than a run of failures may be.
    """

    def __init__(self, complaint: str) -> None:
        self._complaint = complaint  # what has happened to such samples, and the cure
        self._samples = self._failures = 0  # since the share was last within the limit

    def add(self, samples: int, failures: int = 0, last_failure: str = "") -> None:
        if not (failures or self._failures):
            return
        self._samples += samples
        self._failures += failures
        excess = self._failures - self._samples * FAILURE_PERCENT.value / 100
        if excess <= 0:
            self._samples = self._failures = 0
        elif excess > FAILURES_IN_A_ROW.value:
            FAILURE_PERCENT.check(
                math.ceil(100 * self._failures / self._samples),
                f"{last_failure} {self._failures} of the last {self._samples} samples "
                f"{self._complaint}. Their percentage",
            )


def check_may_drop(link: Link) -> None:
    """Raises for a stage that regroups samples, if a drop would put the ranks out of step."""
    if link.flow.kept_in_step_by and not link.flow.is_split_late:
        raise DataError(
            f"{link.name} drops samples after {link.flow.kept_in_step_by}, "
            "which puts ranks out of step. Move it before that stage."
        )


def note_sample(error: Exception, function: str, item: Any) -> None:
    """Adds the current sample or batch to an exception from a user's function, as a note."""
    if isinstance(item, list) and item and isinstance(item[0], dict):
        what = f"the batch that begins with {label(item[0])}"
    elif isinstance(item, dict) and item.get("__key__") is not None:
        what = f"{label(item)}, whose fields are {field_names(item)}"
    else:
        return
    add_note(error, shortened(f"Raised in {function}, on {what}"))


def add_note(error: Exception, note: str) -> None:
    if sys.version_info >= (3, 11):
        error.add_note(note)
    elif len(error.args) == 1 and error.args[0] == str(error):
        error.args = (f"{error}\n{note}",)  # a second argument would print as a tuple
    else:
        error.args = (*error.args, note)
