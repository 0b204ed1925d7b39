"""The stage contract: a Stage describes, and its Stream holds the state."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from inspect import isgenerator
from multiprocessing.context import get_spawning_popen
from typing import Any, ClassVar, NamedTuple
from weakref import WeakKeyDictionary

from torch.utils.data._utils.collate import default_collate_fn_map

from pipeline.core.epochs import EpochCounter
from pipeline.core.errors import ArgumentError, StateError, log
from pipeline.core.position import Position, find_position
from pipeline.core.sample import Sample, ShardPass, ShardSlice, count_samples

# So that DataLoader(batch_size=) can collate samples with their addresses, as torch documents it.
default_collate_fn_map[ShardPass] = lambda shard_passes, **_: list(shard_passes)

# What changed on a shelf of addresses: slot to address, or to None once it is empty.
Journal = dict[int, Any]
# Counters are named by a string, or by ("dropped", reason).
Counts = dict[Any, float]


class Saved(NamedTuple):
    """A stream's whole state: a little plain data, and shelves of addresses."""

    cursor: dict[str, Any]
    shelves: dict[str, list[Any]]


class Report(NamedTuple):
    """A stream's state as of now, given as changes where it is large."""

    name: str
    cursor: dict[str, Any]
    shelves: dict[str, Journal | list[Any]]  # a list replaces the shelf
    counts: Counts  # since the last report


@dataclass(frozen=True)
class Context:
    """All that a stream may depend on, beside its stage's arguments and its input."""

    position: Position = field(default_factory=Position)
    epoch: int = 0
    source: str = ""  # the path of mix names down to this chain
    name: str = ""  # this stream's key in a state
    tracking: bool = False  # someone collects reports
    saved: Mapping[str, Saved] = field(default_factory=dict)
    endless: bool = False  # a mix restarts this source whenever it ends
    survey_width: int = 0  # in a survey, how many shards to look at


class Stream(ABC):
    """One reader's run of one stage.

    `__iter__` is a generator, started once. Whenever it yields, attributes hold all its state.
    """

    divided = False  # differs from reader to reader, because a split stands upstream
    has_payload = True  # False while samples are addresses only
    per_rank_batches = False
    shift: int | None = None  # how far a changed shard list has moved a restored source's place

    def __init__(self, upstream: "Stream | None", context: Context) -> None:
        self.context = context
        self.counts: Counts = defaultdict(int)
        self.journals: dict[str, Journal] = {}
        self._upstream = upstream
        if upstream is not None:
            self.divided, self.has_payload = upstream.divided, upstream.has_payload
            self.per_rank_batches = upstream.per_rank_batches

    @abstractmethod
    def __iter__(self) -> Iterator[Any]: ...

    def cursor(self) -> dict[str, Any]:
        """Where the stream stands, as JSON data. `held` tells how many samples it buffers."""
        return {}

    def restore(self, saved: Saved) -> None:  # noqa: B027 - most streams have no state
        """Take up a saved state. Shelves restart their slot numbers from 0."""

    def revive(self, addresses: Sequence[Any]) -> list[Sample | None]:
        """What this stream once yielded for these addresses; None for what is gone.

        It neither moves the stream nor counts.
        """
        return self.upstream.revive(addresses)

    def warm_up(self) -> None:
        """Start in the background what the first item will need."""
        if self._upstream is not None:
            self._upstream.warm_up()

    def changing_mix(self) -> str | None:
        """The name of a mix upstream whose weights follow a schedule, if there is one."""
        return self._upstream.changing_mix() if self._upstream else None

    @property
    def upstream(self) -> "Stream":
        assert self._upstream is not None
        return self._upstream

    def lineage(self) -> Iterator["Stream"]:
        stream: Stream | None = self
        while stream is not None:
            yield stream
            stream = stream._upstream

    def num_samples(self, item: Any) -> int:
        """The number of samples in the item that was just yielded."""
        return count_samples(item)

    def journal(self, shelf: str) -> Journal | None:
        """Where to note changes to a shelf, or None when nobody would collect them."""
        return self.journals.setdefault(shelf, {}) if self.context.tracking else None

    def shelves(self) -> dict[str, Journal | list[Any]]:
        return {shelf: _emptied(changes) for shelf, changes in self.journals.items() if changes}

    def reports(self) -> list[Report]:
        """What has changed here and upstream since the last call."""
        reports: list[Report] = []
        if self.context.tracking:
            self.report(reports)
        return reports

    def report(self, reports: list[Report]) -> None:
        """Append this stream's report and those of the streams that feed it."""
        self.report_inputs(reports)
        cursor, shelves = self.cursor(), self.shelves()
        if cursor or shelves or self.counts:
            reports.append(Report(self.context.name, cursor, shelves, _emptied(self.counts)))

    def report_inputs(self, reports: list[Report]) -> None:
        if self._upstream is not None:
            self._upstream.report(reports)

    def drop(self, reason: str, samples: int = 1) -> None:
        self.counts["dropped", reason] += samples

    def take_back(self, shelf: str, addresses: Sequence[Any]) -> list[Any]:
        """The items of a restored shelf, which is emptied so that they can be put on it afresh."""
        if (journal := self.journal(shelf)) is not None:
            journal.update(dict.fromkeys(range(len(addresses))))
        return self.revive_held(addresses)

    def revive_held(self, addresses: Sequence[Any]) -> list[Any]:
        items = self.upstream.revive(addresses) if addresses else []
        for item, address in zip(items, addresses, strict=True):
            if item is None:
                self.lose_on_resume(address)
        return [item for item in items if item is not None]

    def lose_on_resume(self, address: Any) -> None:
        """Account for a held sample or shard that the chain no longer gives."""
        name = "/".join(address[0].name)
        if address[0].tag:
            raise StateError(
                f"{self.context.name} held data of {name} that the stages before it no longer "
                "give. If the data or a filter has changed, load the state with strict=False."
            )
        if isinstance(address, ShardSlice):
            log.warning("%s is no longer listed, and is left out", name)
        else:
            self.drop("gone on resume")


def _emptied(changes: dict[Any, Any]) -> dict[Any, Any]:
    taken = dict(changes)
    changes.clear()
    return taken


class Stage(ABC):
    """A step of a `wds.DataPipeline`: arguments only, so it can be shared and pickled."""

    kind: ClassVar[str]
    is_source: ClassVar[bool] = False

    def __init__(self) -> None:
        self._epochs = EpochCounter()
        self._parents_position: Position | None = None

    @abstractmethod
    def open(self, upstream: Any, context: Context) -> Stream:
        """A new stream over `upstream`, which is None for a source."""

    def describe(self) -> dict[str, Any]:
        """The arguments that decide the order, as JSON data without secrets."""
        return {}

    def obstacle(self) -> str | None:
        """Why a chain with this stage cannot resume exactly, and the fix."""
        return None

    def branches(self) -> dict[str, tuple[Any, bool]]:
        """The pipelines that this stage draws from, and whether each ever has a weight."""
        return {}

    def check_place(self, is_first: bool) -> None:
        if is_first and not self.is_source:
            raise ArgumentError(f"{self.kind} needs a stage before it, such as shards()")
        if self.is_source and not is_first:
            raise ArgumentError(f"{self.kind} must be the first stage of its pipeline")

    def __call__(self, items: Iterator[Any] | None = None) -> Iterator[Any]:
        """How webdataset runs a stage. `Loader` builds the chain itself instead."""
        self.check_place(is_first=items is None)
        position = (self._parents_position or find_position()).in_this_worker()
        context = Context(position, self._epochs.begin())
        upstream = None if items is None else _stream_behind(items, context)
        taken = [stream.context.name for stream in upstream.lineage()] if upstream else []
        stream = self.open(upstream, replace(context, name=unique_name("", self.kind, taken)))
        output = iter(stream)
        _STREAMS[output] = stream
        return output

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() is None:
            return self.__dict__
        # A spawned worker has no process group, so it takes its rank along.
        try:
            return {**self.__dict__, "_parents_position": find_position()}
        except ArgumentError:  # Loader(rank=) may know better; if not, the worker raises it
            return self.__dict__

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.describe().items())
        return f"{self.kind}({arguments})"


def unique_name(source: str, kind: str, taken: Collection[str]) -> str:
    name = base = f"{source}/{kind}" if source else kind
    count = 1
    while name in taken:
        count += 1
        name = f"{base}#{count}"
    return name


class _Outside(Stream):
    """An iterator that webdataset hands us from a stock stage."""

    def __init__(self, items: Iterator[Any], context: Context) -> None:
        super().__init__(None, context)
        self._items = items

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)


# webdataset passes on bare iterators; this finds the stream behind one of ours.
_STREAMS: WeakKeyDictionary[Iterator[Any], Stream] = WeakKeyDictionary()


def _stream_behind(items: Iterator[Any], context: Context) -> Stream:
    return (
        _STREAMS.pop(items)
        if isgenerator(items) and items in _STREAMS
        else _Outside(items, context)
    )
