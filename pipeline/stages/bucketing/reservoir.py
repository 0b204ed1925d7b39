"""Samples that have been delivered, kept so that a short bucket can repeat them."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from pipeline.core.buffer import Buffer
from pipeline.core.sample import Sample
from pipeline.stages.bucketing.holding import Placement
from pipeline.stages.bucketing.rules import Lane


class Used(NamedTuple):
    identity: Hashable
    sample: Sample
    placement: Placement


class Reservoir:
    def __init__(self, buffer: Buffer) -> None:
        self._buffer, self._slots = buffer, dict[tuple[Lane, Hashable], int]()
        self.used: dict[Lane, dict[Hashable, Used]] = defaultdict(dict)  # longest unused first
        self.nbytes: Counter[Lane] = Counter()

    def add(self, lane: Lane, used: Used) -> None:
        self.discard(lane, used.identity)
        self.used[lane][used.identity] = used
        slot = self._slots[lane, used.identity] = self._buffer.append(used.sample)
        self.nbytes[lane] += self._buffer.bytes_in([slot])

    def discard(self, lane: Lane, identity: Hashable) -> None:
        if self.used[lane].pop(identity, None):
            slot = self._slots.pop((lane, identity))
            self.nbytes[lane] -= self._buffer.bytes_in([slot])
            self._buffer.take([slot])
