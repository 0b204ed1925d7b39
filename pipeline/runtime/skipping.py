"""Finds the stages that `Loader.skip` need not run.

They are the stages at the end of a chain that yield one item for each batch, whatever its files
hold. Each of them still counts the batches, since that number may seed its random draws.
"""

from pipeline.chain.links import Link, routes
from pipeline.chain.position import Position


def is_drop_refused(link: Link, position: Position) -> bool:
    """Whether a stage that leaves out a batch here would put ranks or workers out of step."""
    if not link.flow.kept_in_step_by:
        return False
    return position.world_size > 1 or (link.flow.is_split_late and position.workers > 1)


def passable_stages(links: list[Link], position: Position) -> frozenset[str]:
    passable = set()
    for route in routes(links):
        needs_lists = False  # a later converter takes anything else for a sample, and may drop it
        for link in reversed(route):
            if link.branches:
                continue  # a mix draws without looking at the items
            changes_form = link.traits.yields is not None
            if not _keeps_every_batch(link, position) or (changes_form and needs_lists):
                break
            passable.add(link.name)
            needs_lists = needs_lists or link.traits.converts
    return frozenset(passable)


def readers_of_headers(links: list[Link], passed_over: frozenset[str]) -> frozenset[str]:
    """Returns the reading stages after which no stage that runs looks beyond an image's header."""
    readers = set()
    for route in routes(links) if passed_over else ():
        for link in reversed(route):
            if link.traits.reads:
                readers.add(link.name)
            if not (link.branches or link.traits.needs_only_headers or link.name in passed_over):
                break
    return frozenset(readers)


def _keeps_every_batch(link: Link, position: Position) -> bool:
    traits = link.traits
    if traits.converts:
        return link.flow.has_batches and not link.flow.is_packed
    return traits.maps and (not traits.may_leave_out or is_drop_refused(link, position))
