"""The `shuffle` stage."""

from collections.abc import Iterator
from typing import Any

from pipeline.core.arguments import check_int
from pipeline.core.sample import ADDRESS, NO_ADDRESS, address_of, count_samples, payload_bytes
from pipeline.core.seeds import derive, draws
from pipeline.core.stage import Context, Saved, Stage, Stream


class shuffle(Stage):
    """A shuffle buffer of at most `size` items and `max_bytes`, which a state can restore.

    A pass that fits in the buffer goes out whole before the next one comes in, so a small dataset
    is seen evenly.
    """

    kind = "shuffle"

    def __init__(self, size: int, seed: int = 0, max_bytes: int = 2 << 30) -> None:
        super().__init__()
        self.size, self.max_bytes = check_int("size", size), check_int("max_bytes", max_bytes)
        self.seed = check_int("seed", seed, minimum=None)

    def describe(self) -> dict[str, Any]:
        return {"size": self.size, "seed": self.seed, "max_bytes": self.max_bytes}

    def open(self, upstream: Stream, context: Context) -> Stream:
        return upstream if context.survey_width else _Shuffle(self, upstream, context)


class _Shuffle(Stream):
    def __init__(self, stage: shuffle, upstream: Stream, context: Context) -> None:
        super().__init__(upstream, context)
        self._stage = stage
        self._items: list[Any] = []
        self._weights: list[int] = []  # each item's bytes
        self._bytes = 0
        self._journal = self.journal("held")
        self._restored: list[Any] = []
        self._held_before = self._drawn = 0
        self._only_pass: list[Any] | None = []  # [source, pass] while the buffer has never filled
        self._draining = False  # all but the first item

    def __iter__(self) -> Iterator[Any]:
        stage, context = self._stage, self.context
        reader = (context.position.rank, context.position.worker) if self.divided else ()
        seed = derive(stage.seed, context.name, context.epoch, reader)
        self._draw = draw = draws(seed, self._drawn).__next__
        self._take_back()
        yield from self._overflow()
        items, weights, journal = self._items, self._weights, self._journal
        size, max_bytes, has_payload = stage.size, stage.max_bytes, self.has_payload
        for item in self.upstream:
            if len(items) < size or self._only_pass is not None:
                self._add(item)
                self._watch_passes(item)
                yield from self._overflow()
                continue
            slot = draw() % size
            self._drawn += 1
            chosen, items[slot] = items[slot], item
            if journal is not None:
                journal[slot] = (
                    item.get(ADDRESS, NO_ADDRESS) if type(item) is dict else address_of(item)
                )
            if has_payload:
                weight = payload_bytes(item)
                self._bytes += weight - weights[slot]
                weights[slot] = weight
            yield chosen
            if self._bytes > max_bytes:
                yield from self._overflow()
        while items:
            yield self._take(0)

    def _add(self, item: Any) -> None:
        self._items.append(item)
        self._weights.append(payload_bytes(item) if self.has_payload else 0)
        self._bytes += self._weights[-1]
        self._note(len(self._items) - 1)

    def _watch_passes(self, item: Any) -> None:
        if self._only_pass is None:
            return
        address = address_of(item)
        this_pass = [address[0].source, address[0].pass_number] if address else None
        if this_pass and self._only_pass and this_pass != self._only_pass:
            if this_pass[0] == self._only_pass[0]:
                self._swap(0, len(self._items) - 1)
                self._draining = True
            else:
                this_pass = None  # several sources, whose passes do not end together
        self._only_pass = this_pass

    def _overflow(self) -> Iterator[Any]:
        while self._draining and len(self._items) > 1:
            yield self._take(1)
        self._draining = False
        while len(self._items) > self._stage.size or self._bytes > self._stage.max_bytes:
            self._only_pass = None
            yield self._take(0)

    def _take(self, lowest: int) -> Any:
        last = len(self._items) - 1
        self._swap(lowest + self._draw() % (last + 1 - lowest), last)
        self._drawn += 1
        self._bytes -= self._weights.pop()
        if self._journal is not None:
            self._journal[last] = None
        return self._items.pop()

    def _swap(self, one: int, other: int) -> None:
        for column in (self._items, self._weights):
            column[one], column[other] = column[other], column[one]
        self._note(one)
        self._note(other)

    def _note(self, slot: int) -> None:
        if self._journal is not None:
            self._journal[slot] = address_of(self._items[slot])

    def _take_back(self) -> None:
        for item in self.take_back("held", self._restored):
            self._add(item)
        self._restored = []

    def _held(self) -> int:
        if self._restored:  # not taken back yet
            return self._held_before
        items = self._items
        are_samples = not items or (isinstance(items[0], dict) and count_samples(items[0]) == 1)
        return len(items) if are_samples else sum(map(count_samples, items))

    def cursor(self) -> dict[str, Any]:
        return {
            "held": self._held(),
            "drawn": self._drawn,
            "only_pass": self._only_pass,
            "draining": self._draining,
        }

    def restore(self, saved: Saved) -> None:
        self._restored, cursor = saved.shelves.get("held", []), saved.cursor
        self._held_before, self._drawn = cursor["held"], cursor["drawn"]
        self._only_pass, self._draining = cursor["only_pass"], cursor["draining"]
