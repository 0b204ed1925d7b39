"""A chain as a list of links. A link is a stage with its name and its place in the chain."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

from pipeline.chain.declarations import Decisions, DeclaredStage, Probing
from pipeline.chain.traits import BATCHES, NOTHING, UNKNOWN, Traits


@dataclass(frozen=True)
class Flow:
    """What is known about the items at one point in a chain."""

    items: str = UNKNOWN
    has_payload: bool = True
    may_have_payload: bool = False  # a column may have added bytes; see ShardPass.has_payload
    has_passes: bool = True  # False after a stock source, which does not number its passes
    batch_size: str = ""
    is_packed: bool = False
    may_nest: bool = False  # items may be batches, or samples taken out of batches
    is_split: bool = False  # each reader has different items
    is_split_late: bool = False
    kept_in_step_by: str = ""  # names the stage that gave all ranks one shape, for errors
    scheduled_by: str = ""  # the name of a mix whose weights change

    @property
    def has_batches(self) -> bool:
        return self.items == BATCHES or bool(self.batch_size)

    def after(self, name: str, traits: Traits) -> "Flow":
        return Flow(
            items=traits.yields or self.items,
            has_payload=self.has_payload if traits.has_payload is None else traits.has_payload,
            may_have_payload=self.may_have_payload or traits.may_add_payload,
            has_passes=self.has_passes and not (traits.is_stock and traits.takes == NOTHING),
            batch_size=traits.batch_size or self.batch_size,
            is_packed=traits.packs or (self.is_packed and not traits.batch_size),
            may_nest=self.may_nest or traits.may_regroup or bool(traits.batch_size),
            is_split=self.is_split or bool(traits.splits),
            is_split_late=self.is_split_late or traits.splits_late,
            kept_in_step_by=traits.keeps_in_step or self.kept_in_step_by,
            scheduled_by=name if traits.has_schedule else self.scheduled_by,
        )

    @staticmethod
    def mixed(flows: Sequence["Flow"]) -> "Flow":
        """Returns the flow out of a mix, given the flows of its sources.

        A text is set if any source sets it, since `max` prefers any text to an empty one.
        """
        kinds = {flow.items for flow in flows}
        return Flow(
            items=flows[0].items if len(kinds) == 1 else UNKNOWN,
            has_payload=any(flow.has_payload for flow in flows),
            may_have_payload=any(flow.may_have_payload for flow in flows),
            has_passes=all(flow.has_passes for flow in flows),
            batch_size=max(flow.batch_size for flow in flows),
            is_packed=any(flow.is_packed for flow in flows),
            may_nest=any(flow.may_nest for flow in flows),
            is_split=any(flow.is_split for flow in flows),
            is_split_late=any(flow.is_split_late for flow in flows),
            kept_in_step_by=max(flow.kept_in_step_by for flow in flows),
            scheduled_by=max(flow.scheduled_by for flow in flows),
        )


@dataclass(frozen=True, eq=False)
class Link:
    name: str  # the stage's key in a saved state
    source: str  # the name of its source in a mix, such as "a/b" if mixes are nested
    stage: DeclaredStage
    traits: Traits
    flow: Flow  # the stage's input
    earlier: tuple["Link", ...]  # the links before this one, within the same source
    later: tuple[Traits, ...]  # the traits of all later stages, including those after a mix
    branches: list[list["Link"]]  # a mix's sources
    is_dormant: bool  # its source has weight 0, so its data must not be accessed
    is_restarted: bool  # an enclosing mix restarts its source whenever that ends
    # All readers have the same state. That holds from the late split on, unless a user's stage
    # follows the split.
    shares_state: bool

    @property
    def output(self) -> Flow:
        return self.flow.after(self.name, self.traits)

    @property
    def is_before_late_split(self) -> bool:
        return any(traits.splits_late for traits in self.later)

    def states_on_a_rank(self, workers: int) -> int:
        """Returns how many states a rank's workers report: one each, or one that they share."""
        for traits in reversed(self.later):
            if traits.may_regroup:
                return workers
            if traits.splits_late:
                return 1
        return 1 if self.shares_state else workers

    def copies(self, ranks: int, workers: int) -> int:
        """Returns how many of the job's states count each item. Before a split, that is several."""
        copies = 1
        if any("ranks" in traits.splits for traits in self.later):
            copies *= ranks
        if any("workers" in traits.splits for traits in self.later):
            copies *= self.states_on_a_rank(workers)
        return copies

    @property
    def may_be_regrouped_later(self) -> bool:
        return any(traits.may_regroup for traits in self.later)

    @property
    def may_be_held_later(self) -> bool:
        return any(traits.holds or traits.may_regroup for traits in self.later)

    @property
    def is_stacked_later(self) -> bool:
        """Whether a later stage stacks each batch unchanged, before the next batch is made."""
        for traits in self.later:
            if traits.stacks or traits.holds or traits.may_regroup or traits.splits:
                return traits.stacks
        return False


def all_links(links: Sequence[Link]) -> Iterator[Link]:
    for link in links:
        for branch in link.branches:
            yield from all_links(branch)
        yield link


def routes(links: list[Link]) -> Iterator[list[Link]]:
    """Yields, for each source, all the links that its items go through."""
    if not links[0].branches:
        yield links
    for branch in links[0].branches:
        for route in routes(branch):
            yield route + links


def source_of(name: str) -> str:
    """Returns the source in whose own chain the stage with this name is."""
    return name.rpartition("/")[0]


def is_within(path: str, source: str) -> bool:
    """Whether a stage's name or a source's path lies inside that source, at any depth."""
    return not source or f"{path}/".startswith(f"{source}/")


@runtime_checkable
class DecidingStage(Protocol):
    """A stage that settles something once for a whole run."""

    def decide(self, link: Link, decisions: Decisions) -> None:
        """Adds to `decisions`, for this stage or earlier ones. It may read some of the data.

        It runs once, before the first sample, and must give the same result on every rank. It
        must not replace an entry that is already there.
        """


def decide(links: list[Link], kept: Decisions | None = None) -> Decisions:
    """Lets each stage make its decisions. Those in `kept` stay as they are."""
    decisions = dict(kept or {})
    for link in all_links(links):
        if isinstance(link.stage, DecidingStage) and not link.is_dormant:
            link.stage.decide(link, decisions)
    return decisions


def for_survey(links: list[Link], probing: Probing, only_sizes: bool = False) -> list[Link]:
    """Returns the chain as a survey runs it."""
    changed = []
    for link in links:
        if not link.traits.is_surveyed:
            continue
        are_kept = all(later.keeps_sizes or not later.is_surveyed for later in link.later)
        stage = link.stage.for_survey(probing._replace(only_sizes=only_sizes and are_kept))
        branches = []
        for branch in link.branches:
            branches.append(for_survey(branch, _share_of(probing, len(link.branches)), only_sizes))
        changed.append(replace(link, stage=stage, branches=branches))
    return changed


def _share_of(probing: Probing, sources: int) -> Probing:
    samples = max(1, probing.samples // sources)
    run = min(probing.run, max(1, samples // 4))
    return Probing(samples, run, max(4, probing.shards // sources), is_in_mix=True)
