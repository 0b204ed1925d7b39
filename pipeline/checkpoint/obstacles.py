"""Finds the reason, if there is one, why a chain's state cannot be saved."""

from collections.abc import Sequence

from pipeline.base.errors import StateError
from pipeline.chain.links import Link, routes
from pipeline.checkpoint.tracking import ReaderState


def obstacle_in(links: list[Link], readers: Sequence[ReaderState] = ()) -> str | None:
    """Returns the first obstacle that a stage declares, or has reported while running."""
    for route in routes(links):
        unrestorable = ""
        for link in () if route[0].is_dormant else route:
            seen = [reader[link.name] for reader in readers if link.name in reader]
            if obstacle := max(
                [link.traits.why_not_resumable, *(own.why_not_resumable for own in seen)]
            ):
                return f"{link.name} {obstacle}"
            if unrestorable and (link.traits.holds or any(own.buffers for own in seen)):
                return f"{link.name} holds items, but the earlier stage {unrestorable}"
            if why := max(
                [link.traits.why_not_restorable, *(own.why_not_restorable for own in seen)]
            ):
                unrestorable = f"{link.name} {why}"
    return None


def check_resumable(links: list[Link], readers: Sequence[ReaderState] = ()) -> None:
    if obstacle := obstacle_in(links, readers):
        raise StateError(f"This chain cannot resume exactly: {obstacle}")
