"""The `mix` stage."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

from pipeline.base.arguments import check_int, check_optional_int, known_names, one_of
from pipeline.base.batch_address import first_leaf
from pipeline.base.errors import ArgumentError
from pipeline.chain.declarations import Hashes, Probing, State
from pipeline.chain.roles import Branch, MixingStage, in_form
from pipeline.chain.traits import SOURCE_TRAITS
from pipeline.interop.linking import stages_of
from pipeline.runtime.context import Context, Runner
from pipeline.stages.builtin_stage import BuiltinStage
from pipeline.stages.mixing.mixer import Mixer, backlog_of
from pipeline.stages.mixing.plan import STRATEGIES, Plan
from pipeline.stages.mixing.weights import Weight, WeightCurves
from pipeline.stages.round_robin import normalised


class mix(BuiltinStage, MixingStage):
    """Draws from several named chains by weight, and sets `__source__` to the name.

    It must be the first stage of its chain. All ranks draw from the same source at each step,
    without communicating, unless `strategy` or `agree` says otherwise. See docs/mixing.md.

    Args:
        sources: A dict of `{name: chain}`. The chains may yield shards, samples or batches.
        weights: A dict of `{name: weight}`, which sets each source's share of the yielded items.
            By default all weights are equal. A weight that changes is a list of `(clock, weight)`
            points. The clock counts the items that the mix has yielded on this rank in this epoch,
            or with `Loader(steps=)` in the whole run.
        strategy: How the next source is chosen. "weighted" spreads the sources evenly by weight,
            and "random" draws them at random by weight. "turn" rotates through the sources, and
            "staggered" rotates with an offset by rank. "pinned" gives each local rank one source.
            The last three ignore weights, except that they skip a source whose weight is 0.
        seed: Seeds the draws.
        on_end: What to do when a source ends: "continue" without it, "stop" the mix, or "restart"
            the source.
        agree: If set, only groups of this many consecutive ranks draw the same source at each step.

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
            raise ArgumentError("mix() takes a dict of one or more {name: chain}")
        for name, source in sources.items():
            if not isinstance(name, str) or not name:
                raise ArgumentError(f"A source's name must be a non-empty string, not {name!r}")
            stages_of(source)
        weights = dict.fromkeys(sources, 1) if weights is None else weights
        if not isinstance(weights, Mapping):
            raise ArgumentError(f"weights must be a dict of {{name: weight}}, not {weights!r}")
        known_names("weights", weights, sources)
        missing = [name for name in sources if name not in weights]
        if missing:
            raise ArgumentError(
                f"weights has no entry for {missing}. Use a weight of 0 to leave a source out."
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
                "strategy='pinned' never changes a rank's source, so its weights must be constant"
            )
        self.traits = replace(
            SOURCE_TRAITS,
            yields=None,  # whatever its sources yield
            differs_by_reader=self.plan.differs_by_rank,
            ties_to_nodes=strategy == "pinned",
            is_endless=on_end == "restart",
            has_schedule=not self.plan.curves.constant,
        )

    def config(self) -> State:
        plan = self.plan
        return {
            "weights": [[name, points] for name, points in plan.curves.points.items()],
            "strategy": plan.strategy,
            "seed": plan.seed,
            "on_end": plan.on_end,
            "agree": plan.agree,
        }

    def renamed(self, state: State, new_name: Callable[[str], str]) -> State:
        state = state | {"ended": [new_name(path) for path in state.get("ended", ())]}
        if "forms" in state:
            state["forms"] = {new_name(path): form for path, form in state["forms"].items()}
        if state.get("schedule"):
            credits = state["schedule"]["credits"]
            state["schedule"] = {
                "credits": {new_name(path): credit for path, credit in credits.items()},
                "hand": [new_name(path) for path in state["schedule"]["hand"]],
            }
        return state

    def as_saved(self, then: State, listed: Hashes | None) -> "mix":
        """Returns the mix of those saved sources that had a weight."""
        weights = {}
        for name, points in then["weights"]:
            if any(weight for _, weight in points):
                weights[name] = points
        old = copy(self)
        old._sources = dict.fromkeys(weights)
        old.plan = Plan(
            WeightCurves(weights), then["strategy"], then["seed"], then["on_end"], then["agree"]
        )
        return old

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
        merged: State = {"clock": max(state.get("clock", 0) for state in states)}
        for state in states:
            if "forms" in state:
                merged["forms"] = merged.get("forms", {}) | state["forms"]
        return merged

    def knows_form(self, source: str, states: list[State]) -> bool:
        return any(source in state.get("forms", {}) for state in states)

    def readmit(self, address: Any, states: list[State]) -> tuple[str, list[Any]]:
        source = first_leaf(address)[0].source
        forms = [state["forms"][source] for state in states if source in state.get("forms", {})]
        return backlog_of(source), in_form(address, forms)

    def for_survey(self, probing: Probing) -> "mix":
        unpinned = copy(self)
        if self.plan.strategy == "pinned":
            unpinned.plan = replace(self.plan, strategy="turn")
        return unpinned

    def evenly(self) -> "mix":
        """Returns a copy that rotates through all sources whose weight is ever above 0."""
        weights = {name: int(branch.has_weight) for name, branch in self.branches().items()}
        even = copy(self)
        even.plan = replace(self.plan, curves=WeightCurves(weights), strategy="turn")
        return even

    def run(self, items: None, context: Context) -> Runner:
        return Mixer(self.plan, context)
