"""Predicts the shapes that a mix with changing weights yields, identically on every rank.

The mix's own clock cannot be used, because each rank has read ahead by a different amount. So the
forecast keeps its own clock for each mix. It advances that clock by the number of draws that the
delivered samples must have taken.
"""

import math
from collections.abc import Iterator, Sequence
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
    # For each source, the expected samples for each lane from one draw. If the source is a nested
    # mix, the entry is that mix and its number of draws for each draw of this one.
    sources: list["Shares | tuple[_Mix, float]"]


class ExpectedShares:
    """`rates` holds the expected number of samples for each lane from one draw of the top mix."""

    def __init__(self, rules: Rules, lanes: Sequence[BucketKey], context: Context) -> None:
        assert rules.survey is not None
        self._rules, self._lanes, self._context = rules, lanes, context
        self._surveys = rules.survey._sources
        self._root = self._mix_in(context.link.earlier, "", 1)
        state, position = context.state, context.position
        if "clocks" in state:
            self._set_clocks(state["clocks"])
        elif "delivered" in state and context.flow.is_split and position.world_size > 1:
            # Each rank has reset this stage separately, and `delivered` is the only number that
            # they all share. So replay the clocks up to it.
            self._set_clocks({})
            for _ in range(_CATCH_UP_STEPS):
                self.advance(state["delivered"] / position.workers / _CATCH_UP_STEPS)
        else:  # at the start, and on a new layout, the mixes' own clocks are the same on all ranks
            saved = context.environment.saved
            states = {
                own.name: saved.get(own.name, NO_STATE).state for own in _mixes_in(self._root)
            }
            self._set_clocks({name: own.get("clock", 0) for name, own in states.items()})

    def _mix_in(self, links: Sequence[Link], prefix: str, readers: int) -> _Mix:
        first, position = links[0], self._context.position
        assert isinstance(first.stage, mix)
        among = {"ranks": position.world_size, "workers": position.workers}
        readers *= math.prod(among[kind] for link in links for kind in link.traits.splits)
        sources: list[Shares | tuple[_Mix, float]] = []
        for name, branch in zip(first.stage.branches(), first.branches, strict=True):
            path = prefix + name
            if branch[0].is_dormant:
                sources.append(np.zeros(len(self._lanes)))
            elif path not in self._surveys:
                raise ArgumentError(
                    f"The survey has not seen the source {path!r}. Run survey() again on this "
                    "chain, with an n that is large enough to reach every source."
                )
            elif isinstance(inner := branch[0].stage, mix):
                draws = sum(self._draws_of(f"{path}/{below}") for below in inner.branches())
                each = draws / self._draws_of(path)
                sources.append((self._mix_in(branch, f"{path}/", readers), each))
            else:
                counts = self._rules.counts_in(self._surveys[path].survey)
                found = np.array([counts.get(lane, 0.0) for lane in self._lanes])
                sources.append(found / self._draws_of(path))
        tick = readers * (position.workers if first.flow.is_split else 1)
        return _Mix(first.name, first.stage, tick, sources)

    def _draws_of(self, path: str) -> int:
        return self._surveys[path].draws if path in self._surveys else 0

    def advance(self, samples: float) -> bool:
        """Advances the clocks by that many samples. Returns whether `rates` has changed."""
        before, draws = self.rates, samples / (math.fsum(self.rates) or 1)
        self._set_clocks(
            {n: self.clocks.get(n, 0) + draws * pace for n, pace in self._paces.items()}
        )
        return not np.array_equal(before, self.rates)

    def _set_clocks(self, clocks: dict[str, float]) -> None:
        self.clocks, self._paces = clocks, dict[str, float]()
        self.rates = self._rates_of(self._root, 1.0)

    def _rates_of(self, own: _Mix, draws: float) -> Shares:
        """Returns the samples for each lane from `draws` draws of a mix, and records its pace."""
        self._paces[own.name] = draws * own.tick
        shares = normalised(own.stage.plan.weights(self.clocks.get(own.name, 0))) * draws
        rates = np.zeros(len(self._lanes))
        # Add in a loop, because a matrix product rounds differently on different processors.
        for share, source in zip(shares.tolist(), own.sources, strict=True):
            if isinstance(source, tuple):
                rates += self._rates_of(source[0], share * source[1])
            elif share:
                rates += share * source
        return rates


def _mixes_in(own: _Mix) -> Iterator[_Mix]:
    yield own
    for source in own.sources:
        if isinstance(source, tuple):
            yield from _mixes_in(source[0])
