"""Samples that have been delivered, kept so that a short bucket can repeat them."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from pipeline.base.sample import Sample
from pipeline.runtime.buffer import RESERVOIR, Buffer
from pipeline.runtime.context import Context
from pipeline.stages.bucketing.modes.queues import Placement
from pipeline.stages.bucketing.rules import BucketKey


class Used(NamedTuple):
    identity: Hashable
    sample: Sample
    placement: Placement


class RepeatPool:
    """Keeps each sample under the lane that it waited in, even if another lane borrowed it.

    A resume can compute that lane from the sample alone.
    """

    def __init__(self, context: Context) -> None:
        self._context, self._slots = context, dict[tuple[BucketKey, Hashable], int]()
        # By lane and identity, the least recently used first.
        self.used: dict[BucketKey, dict[Hashable, Used]] = defaultdict(dict)
        self.nbytes: Counter[BucketKey] = Counter()
        self.total_bytes = 0

    @property
    def _buffer(self) -> Buffer:
        """Created on first use, so that a chain that never repeats saves no reservoir."""
        return self._context.buffer(RESERVOIR, restore=False)

    def add(self, used: Used) -> None:
        lane, buffer = used.placement.queue.lane, self._buffer
        self.discard(lane, used.identity)
        self.used[lane][used.identity] = used
        slot = self._slots[lane, used.identity] = buffer.append(used.sample)
        self.nbytes[lane] += buffer.bytes_in([slot])
        self.total_bytes = buffer.nbytes

    def discard(self, lane: BucketKey, identity: Hashable) -> None:
        if self.used[lane].pop(identity, None):
            slot, buffer = self._slots.pop((lane, identity)), self._buffer
            self.nbytes[lane] -= buffer.bytes_in([slot])
            buffer.take([slot])
            self.total_bytes = buffer.nbytes

    def discard_oldest(self, lane: BucketKey | None = None) -> None:
        """Discards the least recently used sample of `lane`, or by default of all lanes."""
        if lane:
            self.discard(lane, next(iter(self.used[lane])))
        else:
            self.discard(*next(iter(self._slots)))
