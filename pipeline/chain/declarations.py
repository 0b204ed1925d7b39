"""What a stage is to its chain: the contract of all stages, and what each declares beyond it.

Four classes share the work. `Contract` has the three methods that a user writes, and `Stage` adds
the way in which webdataset calls them. `DeclaredStage` adds what Loader needs to know, so that it
need not know any stage by name. `BuiltinStage` is both a `Stage` and a `DeclaredStage`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum, IntEnum, auto
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.base.sample import Sample, ShardPass
from pipeline.chain.position import Position
from pipeline.chain.traits import Traits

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


class Contract:
    """What a chain needs of a stage. `Stage` adds the way in which webdataset calls one."""

    def run(self, items: Any, context: Any) -> Iterable[Any]:
        """Yields this stage's output. At every yield, `context` must hold all of its state.

        `run` is called at the start of each epoch. It is also called after a resume, with the
        state and the buffers restored.

        Args:
            items: An iterator over the previous stage's output.
            context: The stage's state on this worker. `context.state` is a small dict of JSON data.
                `context.buffer(name)` holds samples or batches, with `append`, `pop`, `len`,
                indexing and iteration. `context.drop(reason, samples=1)` counts dropped samples.
                `context.observe(name, value)` adds to a mean that `stats()` reports.
        """
        raise NotImplementedError(f"{type(self).__name__} must define run(self, items, context)")

    def restore_sample(self, sample: dict[str, Any]) -> dict[str, Any] | None:
        """Returns this stage's output for one input sample, to refill a later stage's buffer.

        Define it if a later stage holds items, or else `state_dict()` raises. A stage that does
        not change samples, such as a filter, just returns `sample`.

        Args:
            sample: The sample as this stage received it. A batch is restored sample by sample.
        """
        raise NotImplementedError

    def merge_states(self, states: list[dict[str, Any]]) -> dict[str, Any]:
        """Returns the state that each worker starts with after a resume on a different layout.

        Define it if the stage uses `context.state`, or else such a resume raises.

        Args:
            states: The `context.state` of every old worker on every rank.
        """
        raise NotImplementedError


class DeclaredStage(Contract):
    """The stage of a link: a built-in stage, or the wrapper of a stock stage or a user's stage."""

    kind: str  # stored states and seeds depend on it
    traits = Traits()

    def config(self) -> State:
        """Returns the arguments that decide the order. States store them, so omit secrets."""
        return {}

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

    def relocated(self, context: Any, listed: Callable[[], Hashes | None]) -> State | None:
        """Returns `context.state` as a place in the current lists, or None if they are the same."""
        raise NotImplementedError

    def place(self, state: State) -> Any:
        """Returns the place in a state, in a form that does not depend on the other entries."""
        raise NotImplementedError
