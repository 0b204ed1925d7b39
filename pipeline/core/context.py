"""What the framework keeps for one stage on one reader."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from pipeline.core.buffer import BACKLOG, RESERVOIR, Buffer
from pipeline.core.chain import Link
from pipeline.core.declared import State
from pipeline.core.errors import StateError, log
from pipeline.core.nesting import BatchAddress, Restore, first_leaf, samples_at
from pipeline.core.position import Position
from pipeline.core.sample import ShardSlice, count_samples

if TYPE_CHECKING:
    from pipeline.core.stream import Stream

# Counters are named by a string, or by a pair such as ("dropped", reason).
# They are added up, except that of those whose pair starts with LARGEST, the largest is kept.
LARGEST = "largest"
OBSERVED, OBSERVATIONS = "observed", "observations"  # the sum and the number behind a mean
Counts = dict[Any, float]
_RESTORED_AT_ONCE = 256


class StageState(NamedTuple):
    """All that is saved of one stage on one reader."""

    state: State
    buffers: dict[str, Any]  # lists of addresses; in a report, deltas
    held: int = 0
    obstacle: str = ""  # these two are as in Traits, but were found as it ran
    restore_obstacle: str = ""


NO_STATE = StageState({}, {})


class Report(NamedTuple):
    name: str
    now: StageState
    counts: Counts  # since the last report


@dataclass(frozen=True)
class Environment:
    """What all stages of one reader share."""

    position: Position = field(default_factory=Position)
    epoch: int = 0
    saved: Mapping[str, StageState] = field(default_factory=dict)
    is_tracked: bool = False  # someone collects reports
    seconds: dict[str, float] = field(default_factory=dict)  # by stage, those before it included


class Context:
    def __init__(self, link: Link, upstream: "Stream | None", environment: Environment) -> None:
        self.link, self.name, self.flow = link, link.name, link.flow
        self.environment, self.upstream = environment, upstream
        self.position, self.epoch = environment.position, environment.epoch
        saved = environment.saved.get(link.name, NO_STATE)
        self.state = dict(saved.state)  # reports share its values, so replace and never alter them
        self.buffers = {
            name: Buffer(name, link.flow, environment.is_tracked, held)
            for name, held in saved.buffers.items()
        }
        self.counts: Counts = defaultdict(int)
        self.dropped = 0
        self.unbuffered = 0  # samples that a foreign stage has taken and not accounted for
        self.last_size: int | None = None  # the samples in the last item, if it cannot tell
        self.obstacle = self.restore_obstacle = ""
        # A stage that reads ahead, or has several inputs, puts their reports here when it is time.
        self.due: list[Report] | None = None

    def buffer(self, name: str, restore: bool = True) -> Buffer:
        """The buffer of this name, filled as it was saved unless `restore` is False."""
        if name not in self.buffers:
            self.buffers[name] = Buffer(name, self.flow, self.environment.is_tracked)
        elif restore and self.upstream and self.buffers[name].unrestored:
            self._restore(name, self.upstream.restore_samples)
        return self.buffers[name]

    def drain_backlog(self, restore: Restore) -> Iterator[Any]:
        """A resume on fewer readers can hand one many buffers' worth, so a few come at a time."""
        backlog = self.buffer(BACKLOG, restore=False)
        while backlog.items or backlog.unrestored:
            self.start_backlog(restore)
            for slot in list(backlog.items):
                yield from backlog.take([slot])

    def start_backlog(self, restore: Restore) -> bool:
        """Have its next items at hand. Returns whether others are still to be restored."""
        backlog = self.buffers.get(BACKLOG)
        if backlog and backlog.unrestored and not backlog.items:
            self._restore(BACKLOG, restore, _RESTORED_AT_ONCE)
        return bool(backlog and backlog.unrestored)

    def pass_on(self, reports: list[Report]) -> None:
        assert self.due is not None
        self.due += reports

    def drop(self, reason: str, *, samples: int = 1) -> None:
        self.counts["dropped", reason] += samples
        self.dropped += samples

    def note_largest(self, name: str, value: float) -> None:
        self.counts[LARGEST, name] = max(self.counts[LARGEST, name], value)

    @property
    def held(self) -> int:
        return sum(buffer.num_held for buffer in self.buffers.values())

    def _restore(self, name: str, restore: Restore, count: int | None = None) -> None:
        buffer = self.buffers[name]
        addresses = list(islice(buffer.unrestored, count))
        for address, item in zip(addresses, restore(addresses), strict=True):
            buffer.restore_next(item)
            if name != RESERVOIR and (item is None or type(address) is BatchAddress):
                lost = samples_at(address) - (0 if item is None else count_samples(item))
                if lost or item is None:
                    self._lose(first_leaf(address), lost)
                    self.counts["read"] += lost * (name == BACKLOG)

    def _lose(self, address: Any, samples: int) -> None:
        """Account for held samples, or a shard, that the chain no longer gives."""
        name = "/".join(address[0].name)
        if address[0].tag:
            raise StateError(
                f"{self.name} held data of {name} that the stages before it no longer "
                "give. If the data or a filter has changed, load the state with strict=False."
            )
        if isinstance(address, ShardSlice):
            log.warning("%s is no longer listed, and is left out", name)
        else:
            self.drop("gone on resume", samples=samples)


class Runner:
    """What one of our stages may return from `run` in place of a generator, to do more than one."""

    shift: int | None = None  # how far a changed shard list has moved a restored source's place

    def __init__(self, context: Context) -> None:
        self.context = context

    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError

    @property
    def upstream(self) -> "Stream":
        assert self.context.upstream is not None
        return self.context.upstream

    def state_dict(self) -> State:
        """Its state now, for when keeping `context.state` up to date would cost too much."""
        return dict(self.context.state)

    def restore_samples(self, addresses: Sequence[Any]) -> list[Any]:
        """What it once yielded for these addresses, and None for what is gone. Nothing counts."""
        items = self.upstream.restore_samples(addresses)
        return [item and self.context.link.stage.restore_sample(item) for item in items]

    def warm_up(self) -> None:
        """Prepare what the first item will need. A mix does this for many sources at once."""
        if self.context.upstream is not None:
            self.context.start_backlog(self.restore_samples)
            for name in [name for name in self.context.buffers if name != BACKLOG]:
                self.context.buffer(name)
            self.context.upstream.runner.warm_up()
