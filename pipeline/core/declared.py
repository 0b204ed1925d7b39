"""What a stage inside this package adds to the contract, so that Loader knows none by name."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple

from pipeline.core.epochs import EpochCounter
from pipeline.core.errors import ArgumentError
from pipeline.core.position import Position, find_position
from pipeline.core.sample import Sample
from pipeline.core.stage import Stage

State = dict[str, Any]

# The kinds of item. After a user's function the kind is unknown, and is checked as items arrive.
SHARDS, SAMPLES, BATCHES, UNKNOWN, NOTHING = "shards", "samples", "batches", "unknown", "nothing"
EVERY_READER = ("ranks", "workers")


@dataclass(frozen=True)
class Traits:
    takes: str | None = None  # None for anything, NOTHING for a source
    yields: str | None = None  # None for what it takes
    has_payload: bool | None = None  # False for addresses without bytes, None for as it came
    may_add_payload: bool = False  # from a table, whose binary columns show only as it is read
    fetches: tuple[str, ...] = ()  # the fields with the paths that it loads, or "" for the address
    batch_size: str = ""  # "per rank" or "global", if it makes batches
    packs: bool = False  # it makes batches up to a budget, whose number of samples varies
    stacks: bool = False  # it makes one tensor of each field of a batch
    splits: tuple[str, ...] = ()  # among "ranks", "workers" or both
    keeps_in_step: str = ""  # if it gives all ranks one shape, what errors call it
    reorders: bool = False  # it may leave items out, or change their order
    holds: bool = False  # it has a buffer, so the stages before it must be able to restore
    may_regroup: bool = False  # a user's stage: it may hold, join, part or drop items
    is_surveyed: bool = True  # False if a survey leaves it out
    keeps_sizes: bool = False  # a survey finds the same with it and without
    differs_by_reader: bool = False
    ties_to_nodes: bool = False
    is_stock: bool = False  # it knows neither passes nor Loader's rank
    is_endless: bool = False
    has_schedule: bool = False  # the shares of its sources change over time
    obstacle: str = ""  # why a chain with it cannot resume, and the fix
    restore_obstacle: str = ""  # why no buffer after it can be saved, and the fix

    @property
    def reads(self) -> bool:
        """Whether samples enter the chain here."""
        return self.yields == SAMPLES and self.takes in (SHARDS, NOTHING)

    @property
    def splits_late(self) -> bool:
        return bool(self.splits) and self.takes == BATCHES


class Change(Enum):
    """What becomes of a stage's state when it is loaded under another configuration."""

    KEEP = auto()
    REDEAL = auto()  # it is kept, but all ranks' work is best dealt out again
    RESET = auto()  # what it held goes through the chain again
    UPGRADE = auto()  # as RESET, but a new release is the cause, so strict=True allows it
    REFUSE = auto()


class Branch(NamedTuple):
    pipeline: Any
    has_weight: bool  # at any time


class DeclaredStage(Stage):
    """It holds arguments only, so that it can be shared and pickled."""

    kind: str  # stored states and seeds depend on it
    traits = Traits()
    epochs: EpochCounter | None = None
    parents_position: Position | None = None

    def __init__(self) -> None:
        self.epochs = EpochCounter()

    def config(self) -> State:
        """The arguments that decide the order, without secrets. The keys are stored."""
        return {}

    def on_change(self, then: State, now: State) -> Change:
        """`then` is empty if the state was saved without this stage's configuration."""
        return Change.KEEP

    def after_reset(self, state: State, delivered: int) -> State:
        """What it starts from when a change has reset it. The rank has `delivered` samples."""
        return {}

    def relaxed(self, state: State) -> State:
        """The state as strict=False loads it."""
        return state

    def for_survey(self, shards: int, is_in_mix: bool) -> "DeclaredStage":
        """This stage as it runs in a survey of about that many shards."""
        return self

    def for_sizes(self) -> "DeclaredStage":
        """This stage as it runs when nothing after it wants more of an image than its size."""
        return self

    def restore_sample(self, sample: Sample) -> Sample | None:
        return sample

    def merge_states(self, states: list[State]) -> State:
        return {}

    def branches(self) -> dict[str, Branch]:
        """The pipelines that it draws from."""
        return {}

    def branch_shares(self, states: list[State]) -> Sequence[float]:
        """The share that it wants of each, in the workers' current states."""
        return []

    def readmit(self, address: Any, states: list[State]) -> tuple[str, list[Any]]:
        """For a reader or a split: the buffer through which a held item enters the chain again,
        and its addresses there.

        A plain address must give one, with the same shard and offset, and all those of a source
        must go to one buffer. Only a split whose items may nest gets `states`, without copies.
        """
        raise NotImplementedError

    def progress(self, state: State) -> int:
        """For a split: the number of items that it has dealt."""
        raise NotImplementedError

    def replay(
        self, items: Iterator[Any], states: list[State], layout: Position
    ) -> Iterator[list[tuple[int, Any]]]:
        """For a split: each item's (reader, address) pairs, from the first of `states` on."""
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() is None:
            return self.__dict__
        # A spawned worker has no process group, so it takes its rank along.
        try:
            return {**self.__dict__, "parents_position": find_position()}
        except ArgumentError:  # Loader(rank=) may know better; if not, the worker raises it
            return self.__dict__

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.config().items())
        return f"{self.kind}({arguments})"


class ContractStage(DeclaredStage):
    """One of ours whose `run` gets what a user's gets, and is checked as a user's is."""
