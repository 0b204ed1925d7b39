"""The roles that some stages have in a chain. A stage has a role if it has all of its methods."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from pipeline.base.batch_address import BATCH_ADDRESS, as_batch, real_samples, unmarked
from pipeline.base.sample import ShardPass
from pipeline.chain.declarations import Hashes, Likeness, State
from pipeline.chain.position import Position


@runtime_checkable
class ListingStage(Protocol):
    """A source that passes over a list."""

    def listed(self) -> Hashes: ...

    def has_same_options(self, then: State) -> bool:
        """Whether its `config()` equals a saved one, apart from the list."""

    def has_lower_lists(self) -> bool:
        """Whether it has further lists, which `config()` does not describe."""

    def likeness(
        self, then: State, opened: list[ShardPass], listed: Callable[[], Hashes | None]
    ) -> Likeness:
        """Compares it with a saved source, given that one's `config()`, shards and list."""

    def relocated(self, context: Any, listed: Callable[[], Hashes | None]) -> State | None:
        """Returns `context.state` as a place in the current lists, or None if they are the same."""

    def place(self, state: State) -> Any:
        """Returns the place in a state, in a form that does not depend on the other entries."""


def list_in(config: State) -> tuple[str, str] | None:
    """Returns what identifies the list, if this is the `config()` of a `ListingStage`."""
    return (config["entries"], config["location"]) if "entries" in config else None


@runtime_checkable
class ReadmittingStage(Protocol):
    """A stage at which held items re-enter: a reading stage, a split, a mix or `expand`."""

    def readmit(self, address: Any, states: list[State]) -> tuple[str, list[Any]]:
        """Takes back an item that was held in a state.

        Returns the name of the buffer through which the item re-enters the chain, and the addresses
        to put there. `states` holds this stage's distinct saved states if its items may nest, and
        is otherwise empty.
        """


def form_of(item: Any, was_batched: bool) -> dict[str, Any]:
    """Describes the items that pass a stage, so that `in_form` can give it back the like."""
    if isinstance(item, list):
        return {"batches": "lists"}
    if isinstance(item, dict) and BATCH_ADDRESS in item:
        return {"batches": "collated"}
    return {"marked": True} if was_batched else {}


def in_form(address: Any, forms: Sequence[dict[str, Any]]) -> list[Any]:
    """Returns a held item as one batch or as its samples, as the readers' `form_of` has found."""
    kinds = {form["batches"] for form in forms if "batches" in form}
    if kinds:
        return [as_batch(address, is_collated="collated" in kinds)]
    samples = real_samples(address)
    is_marked = any("marked" in form for form in forms)
    return samples if is_marked else list(map(unmarked, samples))


@runtime_checkable
class SplittingStage(ReadmittingStage, Protocol):
    """The early split or the late split."""

    def progress(self, state: State) -> int:
        """Returns how many input items it has assigned to readers."""

    def is_level(self, states: dict[int, State], layout: Position) -> bool:
        """Whether no reader still has to get an item that another one has passed."""

    def replay(
        self, items: Iterator[Any], states: list[State], layout: Position, decided: State
    ) -> Iterator[list[tuple[int, Any]]]:
        """Works out how the old `layout` would have assigned `items`.

        It starts from `states[0]`, the slowest reader's state, and yields a list of (reader,
        address) pairs for each item. `decided` is the stage's entry in the decisions.
        """


class Branch(NamedTuple):
    pipeline: Any
    has_weight: bool  # its weight is above 0 at some point in the run


@runtime_checkable
class MixingStage(ReadmittingStage, Protocol):
    """A first stage that draws from other chains."""

    def branches(self) -> dict[str, Branch]:
        """Returns its sources by name."""

    def branch_shares(self, states: list[State]) -> Sequence[float]:
        """Returns each source's wanted share, given the workers' current states."""

    def knows_form(self, source: str, states: list[State]) -> bool:
        """Whether `states` show if that source yields samples or batches."""


@runtime_checkable
class VersionedStage(Protocol):
    """A stage whose state holds versions of its data, to notice a change on a resume."""

    def relaxed(self, state: State) -> State:
        """Returns the saved state without that check, for loading with strict=False."""


@runtime_checkable
class ScheduledStage(Protocol):
    """A stage that must keep its place in a schedule, even if its state is reset."""

    def after_reset(self, state: State, delivered: int) -> State:
        """Returns the state to start from after a reset. `delivered` is the rank's sample count."""
