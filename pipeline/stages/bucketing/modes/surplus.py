"""How many samples each bucket holds beyond its fair part of the buffer.

Buckets with a surplus lend first. Borrowing from any neighbour would leave that neighbour short in
turn, and the error would spread through the table.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pipeline.stages.bucketing.modes.queue import Queue


class Surplus:
    """Counts again only the queues that have changed, since a table may have thousands."""

    def __init__(self, lanes: Sequence[Queue]) -> None:
        self._lanes = lanes
        self._numbers = {queue: number for number, queue in enumerate(lanes)}
        self._held = np.zeros(len(lanes), np.int64)
        self.changed = set(lanes)

    def set_shares(self, shares: Sequence[float]) -> None:
        """The fair parts follow the square roots of the shares, as a queue's fluctuations do."""
        roots = [math.sqrt(share) for share in shares]
        self._parts = np.array(roots) / math.fsum(roots)

    def by_lane(self) -> NDArray[np.int64]:
        for queue in self.changed:
            self._held[self._numbers[queue]] = len(queue.waiting)
        self.changed.clear()
        surplus: NDArray[np.int64] = self._held - (self._parts * self._held.sum()).astype(np.int64)
        return surplus

    def fullest(self) -> Queue:
        """Returns the queue with the largest surplus, of those that hold any sample."""
        surplus = self.by_lane()
        surplus[self._held == 0] = np.iinfo(np.int64).min
        return self._lanes[int(surplus.argmax())]
