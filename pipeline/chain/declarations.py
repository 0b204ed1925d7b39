"""What built-in stages declare beyond `Stage`, so that Loader need not know them by name."""

from collections.abc import Callable, Iterator, Sequence
from enum import Enum, IntEnum, auto
from multiprocessing.context import get_spawning_popen
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.base.errors import ArgumentError
from pipeline.base.sample import Sample, ShardPass
from pipeline.chain.contract import Contract
from pipeline.chain.epochs import EpochCounter
from pipeline.chain.position import Position, find_position
from pipeline.chain.traits import Traits

if TYPE_CHECKING:
    from pipeline.chain.links import Link
    from pipeline.runtime.context import Context

State = dict[str, Any]
# What the stages have decided at the start of a run, as JSON by stage name. All readers share it,
# and a saved state keeps it. A state from release 0.2 or earlier has no decisions.
Decisions = dict[str, State]
# These entries belong to the run, and not to one stage.
ORIGINS = "#origins"  # for each stage that was renamed on a resume, the name that seeds it
DORMANT = "#dormant"  # the last `config()` of each stage whose source has a weight of 0
STEPS = "#steps"  # present if the run counts steps, so that weight schedules outlast an epoch
Hashes = NDArray[np.uint64]  # one for each entry of a source's list, in the list's order


class Change(Enum):
    """What happens to a stage's saved state when the stage's configuration has changed."""

    KEEP = auto()
    REASSIGN = auto()  # a source's list has changed, so its place must be found again
    RESET = auto()  # discard it, and send the held items through the chain again
    UPGRADE = auto()  # like RESET, but caused by a new release, so strict=True allows it
    REFUSE = auto()


class Likeness(IntEnum):
    """Whether a source reads the same data as a saved one."""

    OTHER = auto()
    MAYBE = auto()  # enough if it also has the same name
    SAME = auto()


class Probing(NamedTuple):
    """How a survey reads one source: in short runs, from all over its shards."""

    samples: int  # about how many the survey will take
    run: int  # the consecutive samples to read at each place
    shards: int  # how many shards to spread the runs over
    is_in_mix: bool = False

    @property
    def first_look(self) -> int:
        """The survey may stop after this many samples, to start again with shorter runs."""
        return self.samples // 8


class Branch(NamedTuple):
    pipeline: Any
    has_weight: bool  # its weight is above 0 at some point in the run


class DeclaredStage(Contract):
    """The base class of the built-in stages.

    An instance holds only its arguments, so it can be pickled and used in several chains.
    """

    kind: str  # stored states and seeds depend on it
    traits = Traits()
    epochs: EpochCounter | None = None
    parents_position: Position | None = None

    def __init__(self) -> None:
        self.epochs = EpochCounter()

    def config(self) -> State:
        """Returns the arguments that decide the order. States store them, so omit secrets."""
        return {}

    def decide(self, link: "Link", decisions: Decisions) -> None:
        """Adds to `decisions`, for this stage or earlier ones. It may read some of the data.

        It runs once, before the first sample, and must give the same result on every rank. It
        must not replace an entry that is already there.
        """

    def on_change(self, then: State, now: State) -> Change:
        """Decides what happens to the saved state, given the saved and the current `config()`.

        `then` is empty if the state has no configuration for this stage.
        """
        return Change.KEEP

    def after_reset(self, state: State, delivered: int) -> State:
        """Returns the state to start from after a reset. `delivered` is the rank's sample count."""
        return {}

    def relaxed(self, state: State) -> State:
        """Returns the saved state, modified for loading with strict=False."""
        return state

    def renamed(self, state: State, new_name: Callable[[str], str]) -> State:
        """Returns the saved state, with new names for the sources that it mentions."""
        return state

    def as_saved(self, then: State, listed: Hashes | None) -> "DeclaredStage | None":
        """Returns the stage with the saved `config()` and list, if it can be made again."""
        return None

    def for_survey(self, probing: Probing) -> "DeclaredStage":
        """Returns the stage to run in its place in a survey."""
        return self

    def for_sizes(self) -> "DeclaredStage":
        """Returns the stage to run in its place, if later stages need only the images' sizes."""
        return self

    def restore_sample(self, sample: Sample) -> Sample | None:
        return sample

    def merge_states(self, states: list[State]) -> State:
        return {}

    def branches(self) -> dict[str, Branch]:
        """For a mix: returns its sources by name."""
        return {}

    def branch_shares(self, states: list[State]) -> Sequence[float]:
        """For a mix: returns each source's wanted share, given the workers' current states."""
        return []

    def readmit(self, address: Any, states: list[State]) -> tuple[str, list[Any]]:
        """For a reading stage, a split or a mix: takes back an item that was held in a state.

        Returns the name of the buffer through which the item re-enters the chain, and the addresses
        to put there.

        A plain address must map to exactly one address, with the same shard and offset. All plain
        addresses of one source must go to the same buffer. `states` holds this stage's distinct
        saved states if its items may nest, and is otherwise empty.
        """
        raise NotImplementedError

    def knows_form(self, source: str, states: list[State]) -> bool:
        """For a mix: whether `states` show if that source yields samples or batches."""
        raise NotImplementedError

    def progress(self, state: State) -> int:
        """For a split: returns how many input items it has assigned to readers."""
        raise NotImplementedError

    def is_level(self, states: dict[int, State], layout: Position) -> bool:
        """For a split: whether no reader still has to get an item that another one has passed."""
        return len({self.progress(state) for state in states.values()}) == 1

    def replay(
        self, items: Iterator[Any], states: list[State], layout: Position, decided: State
    ) -> Iterator[list[tuple[int, Any]]]:
        """For a split: works out how the old `layout` would have assigned `items`.

        It starts from `states[0]`, the slowest reader's state, and yields a list of (reader,
        address) pairs for each item. `decided` is the stage's entry in the decisions.
        """
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() is None:
            return self.__dict__
        # A spawned worker has no process group, so pickle the parent's position with the stage.
        try:
            return {**self.__dict__, "parents_position": find_position()}
        except ArgumentError:  # Loader may have been given a rank; if not, the worker raises
            return self.__dict__

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.config().items())
        return f"{self.kind}({arguments})"


class ListingStage(DeclaredStage):
    """A source that passes over a list."""

    @staticmethod
    def list_in(config: State) -> tuple[str, str] | None:
        """Returns what identifies the list, if this is the `config()` of such a source."""
        return (config["entries"], config["location"]) if "entries" in config else None

    def listed(self) -> Hashes:
        raise NotImplementedError

    def has_same_options(self, then: State) -> bool:
        """Whether its `config()` equals a saved one, apart from the list."""
        raise NotImplementedError

    def has_lower_lists(self) -> bool:
        """Whether it has further lists, which `config()` does not describe."""
        return False

    def likeness(
        self, then: State, opened: list[ShardPass], listed: Callable[[], Hashes | None]
    ) -> Likeness:
        """Compares it with a saved source, given that one's `config()`, shards and list."""
        raise NotImplementedError

    def relocated(self, context: "Context", listed: Callable[[], Hashes | None]) -> State | None:
        """Returns `context.state` as a place in the current lists, or None if they are the same."""
        raise NotImplementedError

    def place(self, state: State) -> Any:
        """Returns the place in a state, in a form that does not depend on the other entries."""
        raise NotImplementedError
