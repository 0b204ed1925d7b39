"""Predicts the shapes that a mix with changing weights yields, identically on every rank.

The mix's own clock cannot be used, because each rank has read ahead by a different amount. So
`ExpectedShares` keeps its own clock for each mix. It advances that clock by the number of draws
that the delivered samples must have taken.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipeline.base.errors import ArgumentError
from pipeline.chain.links import Link
from pipeline.runtime.context import NO_STATE, Context
from pipeline.stages.bucketing.rules import BucketKey, Rules
from pipeline.stages.mixing.mix import mix
from pipeline.stages.round_robin import Shares, normalised

_CATCH_UP_STEPS = 1000


class _Mix(NamedTuple):
    name: str
    stage: mix
    tick: int  # how far the mix's clock advances for each of its items that reaches this reader
    draws: float  # how often it draws for each draw of the mix that it is in
    # For each source, a nested mix, or else the expected samples for each key from one draw.
    sources: list["Shares | _Mix"]


class ExpectedShares:
    """`rates` holds the expected number of samples for each key from one draw of the top mix."""

    def __init__(self, rules: Rules, keys: Sequence[BucketKey], context: Context) -> None:
        assert rules.survey is not None
        self._rules = rules
        self._keys = keys
        self._position = position = context.position
        self._surveys = rules.survey.sources
        self._shares: dict[str, Shares] = {}
        self._root = self._mix_in(context.link.earlier, prefix="", readers=1, draws=1.0)
        state = context.state
        self._set_clocks(state.get("clocks", {}))
        if "clocks" in state:
            return
        if "delivered" in state and context.flow.is_split and position.world_size > 1:
            # Each rank has reset this stage separately, and `delivered` is the only number that
            # they all share. So replay the clocks up to it.
            for _ in range(_CATCH_UP_STEPS):
                self.advance(state["delivered"] / position.workers / _CATCH_UP_STEPS)
        else:  # at the start, and on a new layout, the mixes' own clocks are the same on all ranks
            saved = context.environment.saved
            self._set_clocks(
                {name: saved.get(name, NO_STATE).state.get("clock", 0) for name in self._paces}
            )

    def _mix_in(self, links: Sequence[Link], prefix: str, readers: int, draws: float) -> _Mix:
        first = links[0]
        assert isinstance(first.stage, mix)
        among = {"ranks": self._position.world_size, "workers": self._position.workers}
        readers *= math.prod(among[kind] for link in links for kind in link.traits.splits)
        sources: list[Shares | _Mix] = []
        for name, branch in zip(first.stage.branches(), first.branches, strict=True):
            path = prefix + name
            source = branch[0].stage
            if branch[0].is_dormant:
                sources.append(np.zeros(len(self._keys)))
            elif path not in self._surveys:
                raise ArgumentError(
                    f"The survey has not seen the source {path!r}. Run survey() again on this "
                    "chain, with an n that is large enough to reach every source."
                )
            elif isinstance(source, mix):
                below = sum(self._draws_of(f"{path}/{inner}") for inner in source.branches())
                each = below / self._draws_of(path)
                sources.append(self._mix_in(branch, f"{path}/", readers, each))
            else:
                counts = self._rules.counts_in(self._surveys[path])
                found = np.array([counts.get(key, 0.0) for key in self._keys])
                sources.append(found / self._draws_of(path))
                self._shares[branch[0].source] = found / (math.fsum(found) or 1)
        tick = readers * (self._position.workers if first.flow.is_split else 1)
        return _Mix(first.name, first.stage, tick, draws, sources)

    def shares_in(self, source: str) -> Shares:
        """Returns each key's share of the samples that the survey found in a source."""
        return self._shares[source]

    def _draws_of(self, path: str) -> int:
        return self._surveys[path].draws if path in self._surveys else 0

    def advance(self, samples: float) -> bool:
        """Advances the clocks by that many samples. Returns whether `rates` has changed."""
        before = self.rates
        draws = samples / (math.fsum(self.rates) or 1)
        self._set_clocks(
            {n: self.clocks.get(n, 0) + draws * pace for n, pace in self._paces.items()}
        )
        return not np.array_equal(before, self.rates)

    def _set_clocks(self, clocks: dict[str, float]) -> None:
        self.clocks = clocks
        self._paces: dict[str, float] = {}  # for each mix, its ticks for one draw of the top mix
        self.rates = self._rates_of(self._root, 1.0)

    def _rates_of(self, own: _Mix, draws: float) -> Shares:
        """Returns the samples for each key from `draws` draws of a mix, and records its pace."""
        self._paces[own.name] = draws * own.tick
        shares = normalised(own.stage.plan.weights(self.clocks.get(own.name, 0))) * draws
        rates = np.zeros(len(self._keys))
        # Add in a loop, because a matrix product rounds differently on different processors.
        for share, source in zip(shares.tolist(), own.sources, strict=True):
            if isinstance(source, _Mix):
                rates += self._rates_of(source, share * source.draws)
            elif share:
                rates += share * source
        return rates
