"""`temperature=`: rare buckets come more often than their share, from a reservoir."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from pipeline.core.errors import ArgumentError
from pipeline.core.guards import StarvationGuard
from pipeline.core.sample import REPEAT, Sample, address_of
from pipeline.core.stage import Context, Saved, Stream
from pipeline.stages.bucketing.holding import Options
from pipeline.stages.bucketing.queue import Entry, Queue
from pipeline.stages.bucketing.rules import Lane, Rules
from pipeline.stages.bucketing.scheduled import Scheduled
from pipeline.stages.mixing.weights import tempered

_READ_PER_STEP = 4  # batches' worth, before repeats fill the rest
_SEARCH_FACTOR = 8  # times the reading that should find a first whole batch


class Balancing(Scheduled):
    """Each lane has an equal part of the buffer, for fresh samples first and then for used ones."""

    def __init__(self, rules: Rules, options: Options, upstream: Stream, context: Context) -> None:
        super().__init__(rules, options, upstream, context)
        self._room = options.buffer // len(self.lanes)
        self._byte_room = options.max_bytes // len(self.lanes)
        largest = max(queue.batch_size for queue in self.lanes)
        if self._room < largest:
            raise ArgumentError(
                f"Balancing {len(self.lanes)} buckets needs buffer={largest * len(self.lanes)} or "
                "more, a batch for each. Or leave rare buckets out with min_share=."
            )
        self._used: dict[Lane, dict[Hashable, Entry]] = {queue.lane: {} for queue in self.lanes}
        self._bytes = dict.fromkeys(self._used, 0)
        self._reservoir = self.journal("reservoir")
        self._steps = self._owed = 0  # owed: samples read, less samples delivered
        self._searched: list[int] = []

    def frequencies(self, natural: Sequence[float]) -> Sequence[float]:
        assert self.options.temperature is not None
        return tempered(natural, self.options.temperature)

    def queue_for(self, lane: Lane) -> Queue | str:
        return self.queues.get(lane, "not in the survey")

    def __iter__(self) -> Iterator[list[Sample]]:
        self._take_back()
        arrivals = self.sort(self.upstream)
        while True:
            number = self.schedule.draw()
            queue = self.lanes[number]
            has_ended = not self._read_for(number, arrivals)
            if has_ended and self._owed < queue.batch_size:
                break  # a finite stream gives as many samples as it had
            if queue.entries or self._used[queue.lane]:
                yield self._emit(queue)
        self._owed = 0
        for queue in self.lanes:
            if entries := queue.take_oldest(len(queue.entries)):
                self.release(entries)
                self.drop("leftover", len(entries))

    def _read_for(self, number: int, arrivals: Iterator[Queue]) -> bool:
        queue = self.lanes[number]
        used, size = self._used[queue.lane], queue.batch_size
        budget, search = _READ_PER_STEP * size, 0
        if number not in self._searched:
            self._searched = [*self._searched, number]
            search = int(_SEARCH_FACTOR * size / self.shares[number])
        guard = StarvationGuard(f"this reader finds no sample for {queue.lane}. Raise min_share=")
        while len(queue.entries) < size:
            distinct = len(queue.entries) + len(used)
            if budget <= 0 and distinct and (distinct >= size or search <= 0):
                break
            if (target := next(arrivals, None)) is None:
                return False
            if not distinct:
                guard.miss(target.entries[-1][2])
            budget, search, self._owed = budget - 1, search - 1, self._owed + 1
            self._admit(target)
        return True

    def _admit(self, queue: Queue) -> None:
        """Make room for the queue's newest entry, or skip it."""
        lane, used, newest = queue.lane, self._used[queue.lane], queue.entries[-1]
        self._bytes[lane] += newest[5]
        if newest[1] in used:
            self._forget(lane, newest[1])
        while used and self._is_over(queue):
            self._forget(lane, next(iter(used)))
        is_waiting_already = len(queue.identities) < len(queue.entries)
        if is_waiting_already or self._is_over(queue):
            queue.entries.pop()
            if not is_waiting_already:
                queue.identities.remove(newest[1])
            self._bytes[lane] -= newest[5]
            self.release([newest])
            self.drop("balance")

    def _is_over(self, queue: Queue) -> bool:
        count = len(queue.entries) + len(self._used[queue.lane])
        is_heavy = self._bytes[queue.lane] > self._byte_room and count > queue.batch_size
        return count > self._room or is_heavy

    def _emit(self, queue: Queue) -> list[Sample]:
        lane, used, size = queue.lane, self._used[queue.lane], queue.batch_size
        fresh = queue.take_oldest(size)
        self.release(fresh)
        # The longest unused come first; with too few distinct ones, round and round.
        pool = [*used.values(), *fresh]
        repeats = [pool[at % len(pool)] for at in range(size - len(fresh))]
        for entry in (*repeats, *fresh):
            self._remember(lane, entry)
        self._steps, self._owed = self._steps + 1, self._owed - size
        self.counts["repeated"] += len(repeats)
        # Copies, since later stages may change what they get. A repeat has seeds of its own.
        marks: list[Sample] = [{}] * len(fresh) + [
            {REPEAT: self._steps * size + at} for at in range(len(repeats))
        ]
        copies = [
            (*e[:2], e[2] | mark, *e[3:]) for e, mark in zip(fresh + repeats, marks, strict=True)
        ]
        return self.batch(lane.bucket, copies)

    def _remember(self, lane: Lane, entry: Entry) -> None:
        if entry[1] in self._used[lane]:
            self._forget(lane, entry[1])
            self._bytes[lane] += entry[5]
        slot, self.arrivals = self.arrivals, self.arrivals + 1
        self._used[lane][entry[1]] = (slot, *entry[1:])
        if self._reservoir is not None:
            self._reservoir[slot] = address_of(entry[2])

    def _forget(self, lane: Lane, identity: Hashable) -> None:
        entry = self._used[lane].pop(identity)
        self._bytes[lane] -= entry[5]
        if self._reservoir is not None:
            self._reservoir[entry[0]] = None

    def _take_back(self) -> None:
        addresses = self.restored.pop("reservoir", [])
        if self._reservoir is not None:
            self._reservoir.update(dict.fromkeys(range(len(addresses))))
        counts = self.counts.copy()  # these were delivered long ago, so none counts as dropped
        for queue in self.sort(filter(None, self.upstream.revive(addresses) if addresses else ())):
            self.release(entries := queue.take_oldest(1))
            self._remember(queue.lane, entries[0])
        self.counts = counts
        self.take_back_held()
        for queue in self.lanes:
            kept = (*queue.entries, *self._used[queue.lane].values())
            self._bytes[queue.lane] = sum(entry[5] for entry in kept)

    def cursor(self) -> dict[str, Any]:
        ours = {"steps": self._steps, "owed": self._owed, "searched": self._searched}
        return {**super().cursor(), **ours}

    def restore(self, saved: Saved) -> None:
        super().restore(saved)
        self._steps, self._owed, self._searched = map(
            saved.cursor.__getitem__, ("steps", "owed", "searched")
        )
