"""A pipeline as named links, each knowing its place."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from pipeline.core.declared import NOTHING, UNKNOWN, DeclaredStage, Traits


@dataclass(frozen=True)
class Flow:
    """What is known of the items at one point of a chain."""

    items: str = UNKNOWN
    has_payload: bool = True
    may_have_payload: bool = False  # even without `has_payload`. Then each address tells.
    has_passes: bool = True
    batch_size: str = ""
    is_packed: bool = False
    may_nest: bool = False  # they may be batches, or have been in one
    is_split: bool = False  # they differ from reader to reader
    is_split_late: bool = False
    kept_in_step_by: str = ""
    scheduled_by: str = ""  # the name of a mix whose weights change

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
        """What holds of one source holds of the mix, except that all must agree on two things."""
        return replace(
            Flow(*map(max, zip(*(vars(flow).values() for flow in flows), strict=True))),
            items=flows[0].items if len({flow.items for flow in flows}) == 1 else UNKNOWN,
            has_passes=all(flow.has_passes for flow in flows),
        )


@dataclass(frozen=True, eq=False)
class Link:
    name: str  # its key in a state
    source: str  # the path of mix names down to it
    stage: DeclaredStage
    traits: Traits
    flow: Flow  # what comes in
    earlier: tuple["Link", ...]  # in its own pipeline
    later: tuple[Traits, ...]  # of the stages that its items go on to
    branches: list[list["Link"]]  # a mix's sources
    is_dormant: bool  # in a source whose weight is zero, and which must not be touched
    is_restarted: bool  # by a mix above it, whenever it ends
    shares_state: bool  # all readers have one: it follows a late split, and no user's stage does

    @property
    def may_be_regrouped_later(self) -> bool:
        return any(traits.may_regroup for traits in self.later)

    @property
    def may_be_held_later(self) -> bool:
        return any(traits.holds or traits.may_regroup for traits in self.later)

    @property
    def is_stacked_later(self) -> bool:
        """Whether each batch is stacked as it is, before the next is made."""
        deciding = (t for t in self.later if t.stacks or t.holds or t.may_regroup or t.splits)
        return next(deciding, Traits()).stacks


def all_links(links: list[Link]) -> Iterator[Link]:
    for link in links:
        for branch in link.branches:
            yield from all_links(branch)
        yield link


def routes(links: list[Link]) -> Iterator[list[Link]]:
    """For each source, the links that its items go through."""
    if not links[0].branches:
        yield links
    for branch in links[0].branches:
        for route in routes(branch):
            yield route + links


def for_survey(links: list[Link], shards: int, only_sizes: bool = False) -> list[Link]:
    """The chain as it runs when a few samples of about that many shards are wanted."""
    changed = []
    for link in links:
        if link.traits.is_surveyed:
            stage = link.stage.for_survey(shards, bool(link.source))
            if only_sizes and all(
                later.keeps_sizes or not later.is_surveyed for later in link.later
            ):
                stage = stage.for_sizes()
            each = max(4, shards // (len(link.branches) or 1))
            branches = [for_survey(branch, each, only_sizes) for branch in link.branches]
            changed.append(replace(link, stage=stage, branches=branches))
    return changed
