"""How a mix chooses its next source. A choice depends on the draw count, and never on timing."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from itertools import islice, tee

import numpy as np

from pipeline.base.errors import ArgumentError
from pipeline.base.seeds import derive, draws
from pipeline.chain.position import Position
from pipeline.runtime.context import Context
from pipeline.stages.mixing.weights import WeightCurves
from pipeline.stages.round_robin import Shares, WeightedRoundRobin, normalised

STRATEGIES = ("weighted", "random", "turn", "staggered", "pinned")
_PHASES = 1000  # the seed picks one of this many starting points in the weighted schedule


class CoinFlips:
    """Draws each source at random, with its share as the probability."""

    def __init__(self, seed: int, drawn: int) -> None:
        self._numbers = draws(seed, drawn)

    def set_shares(self, shares: Shares) -> None:
        self._active: list[int] = np.flatnonzero(shares).tolist()
        self._bounds = (shares[self._active].cumsum()[:-1] * 2.0**64).tolist()

    def draw(self) -> int:
        return self._active[bisect_right(self._bounds, next(self._numbers))]

    def peek(self, count: int) -> list[int]:
        self._numbers, ahead = tee(self._numbers)
        return [self._active[bisect_right(self._bounds, number)] for number in islice(ahead, count)]


class Rotation:
    """Takes the sources in turn, and skips those whose share is 0."""

    def __init__(self, start: int) -> None:
        self._at = start - 1

    def set_shares(self, shares: Shares) -> None:
        self._active: list[int] = np.flatnonzero(shares).tolist()

    def draw(self) -> int:
        self._at += 1
        return self._active[self._at % len(self._active)]

    def peek(self, count: int) -> list[int]:
        return [self._active[(self._at + step) % len(self._active)] for step in range(1, count + 1)]


@dataclass(frozen=True)
class Plan:
    curves: WeightCurves
    strategy: str
    seed: int
    on_end: str
    agree: int | None

    @property
    def differs_by_rank(self) -> bool:
        return self.agree is not None or self.strategy in ("staggered", "pinned")

    def weights(self, clock: float) -> Shares:
        """Returns the weights at `clock`. The strategies that ignore weights get only 0 and 1."""
        weights = self.curves.at(clock)
        return weights if self.strategy in ("weighted", "random") else np.sign(weights)

    def weights_over_ranks(self, clock: float, position: Position) -> Shares:
        """Like `weights`, except that a pinned source weighs as much as it has ranks on a node."""
        weights = self.weights(clock)
        if self.strategy != "pinned":
            return weights
        _, per_node = position.nodes("strategy='pinned'")
        node = replace(position, world_size=per_node)
        pins = [self.pin(replace(node, rank=rank))[0] for rank in range(per_node)]
        return np.bincount(pins, minlength=len(weights)).astype(np.float64)

    def chooser(
        self, context: Context, worker: int, draws: int
    ) -> WeightedRoundRobin | CoinFlips | Rotation:
        group = context.position.rank // (self.agree or 1) if self.differs_by_rank else 0
        seed = derive(self.seed, context.origin, context.epoch, worker, group)
        if self.strategy == "weighted":
            return WeightedRoundRobin(
                normalised(self.weights(0)), seed % _PHASES, in_blocks=self.curves.constant
            )
        return CoinFlips(seed, draws) if self.strategy == "random" else Rotation(draws + group)

    def pin(self, position: Position) -> tuple[int, Position]:
        """Returns this rank's source, and its position among the ranks that share that source."""
        sources = np.flatnonzero(self.weights(0)).tolist()
        size = self.agree or 1
        _, per_node = position.nodes("strategy='pinned'")
        if len(sources) * size > per_node:
            raise ArgumentError(
                f"strategy='pinned' would never read some of the {len(sources)} sources, because "
                f"a node has only {per_node} rank(s). Use 'staggered', which rotates the sources."
            )
        pins = [rank % per_node // size % len(sources) for rank in range(position.world_size)]
        peers = [rank for rank, pin in enumerate(pins) if pin == pins[position.rank]]
        among_peers = replace(
            position,
            rank=peers.index(position.rank),
            world_size=len(peers),
            ranks_per_node=pins[:per_node].count(pins[position.rank]),
        )
        return sources[pins[position.rank]], among_peers
