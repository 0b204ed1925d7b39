"""What a stage declares, so that Loader need not know any stage by name.

What only a few stages do is in `roles.py`.
"""

from collections.abc import Callable, Iterable
from enum import Enum, IntEnum, auto
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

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
    only_sizes: bool = False  # the later stages need nothing but the images' sizes

    @property
    def first_look(self) -> int:
        """The survey may stop after this many samples, to start again with shorter runs."""
        return self.samples // 8


class DeclaredStage:
    """The stage of a link: a built-in stage, or the wrapper of a stock stage or a user's stage."""

    kind: str  # stored states and seeds depend on it
    traits: Traits

    def run(self, items: Any, context: Any) -> Iterable[Any]:
        """Returns the stage's output. At every yield, `context` must hold all of its state.

        It gets the previous stage's `Stream`, or None if there is none, and its own `Context`.
        """
        raise NotImplementedError

    def config(self) -> State:
        """Returns the arguments that decide the order. States store them, so omit secrets."""
        return {}

    def settings(self) -> dict[str, Any]:
        """Returns what else decides the stage's output, with users' functions as they are.

        A state may go on with other settings, but what `write` has stored is then stale.
        """
        return {}

    def on_change(self, then: State, now: State) -> Change:
        """Decides what happens to the saved state, given the saved and the current `config()`.

        `then` is empty if the state has no configuration for this stage.
        """
        return Change.KEEP

    def renamed(self, state: State, new_name: Callable[[str], str]) -> State:
        """Returns the saved state, with new names for the sources that it mentions."""
        return state

    def as_saved(self, then: State, listed: Hashes | None) -> "DeclaredStage | None":
        """Returns the stage with the saved `config()` and list, if it can be made again."""
        return None

    def for_survey(self, probing: Probing) -> "DeclaredStage":
        """Returns the stage to run in its place in a survey."""
        return self

    def merge_states(self, states: list[State]) -> State:
        """Returns what each reader starts with on a different layout, given all the old states."""
        return {}
