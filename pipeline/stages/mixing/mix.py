"""The `mix` stage."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

from pipeline.core.arguments import check_int, check_optional_int, known_names, one_of
from pipeline.core.context import Context, Runner
from pipeline.core.declared import NOTHING, Branch, DeclaredStage, State, Traits
from pipeline.core.errors import ArgumentError
from pipeline.interop.linking import stages_of
from pipeline.stages.mixing.mixer import Mixer
from pipeline.stages.mixing.plan import STRATEGIES, Plan
from pipeline.stages.mixing.weights import Weight, WeightCurves
from pipeline.stages.schedule import normalised


class mix(DeclaredStage):
    """Draws from named pipelines by weight, and sets `__source__`.

    It is a first stage. All ranks take the same source at each step, without talking, unless
    `strategy` or `agree` says otherwise.

    Args:
        sources: A dict of {name: pipeline}. They may yield shards, samples or batches.
        weights: A dict of {name: share of what is yielded}. A share is a number, or a list of
            (clock, weight) points. By default all are equal.
        strategy: "weighted" spreads the sources evenly, "random" flips coins, and "turn" rotates.
            "staggered" rotates with an offset by rank. "pinned" gives each local rank one source.
        seed: The seed of the draws.
        on_end: When a source ends, whether to "continue" without it, "stop", or "restart" it.
        agree: Limits the agreement to groups of this many ranks.

    Example:
        >>> samples = wds.DataPipeline(wp.shards("data/"), wp.split(), wp.read_tars())
        >>> data = wds.DataPipeline(wp.mix({"web": samples, "art": samples}, {"web": 3, "art": 1}))
        >>> sorted(sample["__source__"] for sample in wp.Loader(data, steps=4))
        ['art', 'web', 'web', 'web']
    """

    kind = "mix"

    def __init__(
        self,
        sources: Mapping[str, Any],
        weights: Mapping[str, Weight] | None = None,
        strategy: str = "weighted",
        seed: int = 0,
        *,
        on_end: str = "continue",
        agree: int | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(sources, Mapping) or not sources:
            raise ArgumentError("mix() takes a dict of one or more {name: pipeline}")
        for name, source in sources.items():
            if not isinstance(name, str) or not name:
                raise ArgumentError(f"A source's name must be text, not {name!r}")
            stages_of(source)
        weights = dict.fromkeys(sources, 1) if weights is None else weights
        if not isinstance(weights, Mapping):
            raise ArgumentError(f"weights must be a dict of {{name: share}}, not {weights!r}")
        known_names("weights", weights, sources)
        if missing := [name for name in sources if name not in weights]:
            raise ArgumentError(
                f"weights has no entry for {missing}. Give 0 to leave a source out."
            )
        self._sources = dict(sources)
        self.plan = Plan(
            WeightCurves({name: weights[name] for name in sources}),
            one_of("strategy", strategy, STRATEGIES),
            check_int("seed", seed, minimum=None),
            one_of("on_end", on_end, ("continue", "stop", "restart")),
            check_optional_int("agree", agree),
        )
        if strategy == "pinned" and not self.plan.curves.constant:
            raise ArgumentError(
                "strategy='pinned' keeps each rank's source, so it takes no schedule"
            )
        self.traits = Traits(
            takes=NOTHING,
            differs_by_reader=self.plan.differs_by_rank,
            ties_to_nodes=strategy == "pinned",
            is_endless=on_end == "restart",
            has_schedule=not self.plan.curves.constant,
        )

    def config(self) -> State:
        plan = self.plan
        return {
            "weights": [*map(list, plan.curves.points.items())],
            "strategy": plan.strategy,
            "seed": plan.seed,
            "on_end": plan.on_end,
            "agree": plan.agree,
        }

    def branches(self) -> dict[str, Branch]:
        points = self.plan.curves.points
        return {
            name: Branch(source, any(weight for _, weight in points[name]))
            for name, source in self._sources.items()
        }

    def branch_shares(self, states: list[State]) -> Sequence[float]:
        return list(normalised(self.plan.weights(self.merge_states(states)["clock"])))

    def merge_states(self, states: list[State]) -> State:
        """On a new layout a mix keeps its draw count, because weight schedules depend on it."""
        return {"clock": max(state.get("clock", 0) for state in states)}

    def for_survey(self, shards: int, is_in_mix: bool) -> "mix":
        unpinned = copy(self)
        if self.plan.strategy == "pinned":
            unpinned.plan = replace(self.plan, strategy="turn")
        return unpinned

    def evenly(self) -> "mix":
        """Taking in turn the sources that have a weight at any time."""
        weights = {name: int(branch.has_weight) for name, branch in self.branches().items()}
        even = copy(self)
        even.plan = replace(self.plan, curves=WeightCurves(weights), strategy="turn")
        return even

    def run(self, items: None, context: Context) -> Runner:
        return Mixer(self.plan, context)
