"""`temperature=`: rare buckets come more often than their share, from a reservoir."""

from collections import Counter
from collections.abc import Iterator

from pipeline.core.buffer import RESERVOIR
from pipeline.core.context import Context
from pipeline.core.errors import ArgumentError
from pipeline.core.guards import StarvationGuard
from pipeline.core.sample import REPEAT, Sample
from pipeline.stages.bucketing.holding import Options, Released
from pipeline.stages.bucketing.queue import Queue
from pipeline.stages.bucketing.reservoir import Reservoir, Used
from pipeline.stages.bucketing.rules import Lane, Rules
from pipeline.stages.bucketing.scheduled import Scheduled

_READ_PER_STEP = 4  # batches' worth, before repeats fill the rest
_SEARCH_FACTOR = 8  # times the reading that should find a first whole batch


class Balancing(Scheduled):
    """Each lane has an equal part of the buffer, for fresh samples first and then for used ones."""

    def __init__(self, rules: Rules, options: Options, context: Context) -> None:
        super().__init__(rules, options, context, rules.surveyed)
        self._room = options.buffer // len(self.lanes)
        self._byte_room = options.max_bytes // len(self.lanes)
        largest = max(queue.batch_size for queue in self.lanes)
        if self._room < largest:
            raise ArgumentError(
                f"Balancing {len(self.lanes)} buckets needs buffer={largest * len(self.lanes)} or "
                "more, a batch for each. Or leave rare buckets out with min_share=."
            )
        self._reservoir = Reservoir(context.buffer(RESERVOIR, restore=False))
        self._fresh_bytes: Counter[Lane] = Counter()
        # `owed` is the samples read, less those delivered.
        self._state = context.state
        self._state.update({"steps": 0, "owed": 0, "searched": []} | context.state)

    def queue_for(self, lane: Lane) -> Queue | str:
        return self.queues.get(lane, "not in the survey")

    def __iter__(self) -> Iterator[list[Sample]]:
        self.sort_restored()
        arrivals = self.sort(self.upstream)
        while True:
            number = self.schedule.draw()
            queue = self.lanes[number]
            has_ended = not self._read_for(number, arrivals)
            if has_ended and self._state["owed"] < queue.batch_size:
                break  # a finite stream gives as many samples as it had
            if queue.waiting or self._reservoir.used[queue.lane]:
                yield self._emit(queue)
        self._state["owed"] = 0
        for queue in self.lanes:
            self.release(queue.take_oldest(), "leftover")

    def _read_for(self, number: int, arrivals: Iterator[Queue]) -> bool:
        queue, state = self.lanes[number], self._state
        used, size = self._reservoir.used[queue.lane], queue.batch_size
        budget, search = _READ_PER_STEP * size, 0
        if number not in state["searched"]:
            state["searched"] = [*state["searched"], number]
            search = int(_SEARCH_FACTOR * size / self.shares[number])
        guard = StarvationGuard(f"this reader finds no sample for {queue.lane}. Raise min_share=")
        while len(queue.waiting) < size:
            distinct = len(queue.waiting) + len(used)
            if budget <= 0 and distinct and (distinct >= size or search <= 0):
                break
            if (target := next(arrivals, None)) is None:
                return False
            if not distinct:
                guard.miss(self.buffer.items[target.newest])
            budget, search, state["owed"] = budget - 1, search - 1, state["owed"] + 1
            self._admit(target)
        return True

    def _admit(self, queue: Queue) -> None:
        """Make room for the queue's newest sample, or skip it."""
        lane, used, slot = queue.lane, self._reservoir.used[queue.lane], queue.newest
        nbytes, identity = self.buffer.bytes_in([slot]), queue.waiting[slot]
        self._fresh_bytes[lane] += nbytes
        self._reservoir.discard(lane, identity)
        while used and self._is_over(queue):
            self._reservoir.discard(lane, next(iter(used)))
        if queue.copies or self._is_over(queue):
            self._fresh_bytes[lane] -= nbytes
            self.release(queue.take({slot: identity}), "balance")

    def _is_over(self, queue: Queue) -> bool:
        count = len(queue.waiting) + len(self._reservoir.used[queue.lane])
        nbytes = self._fresh_bytes[queue.lane] + self._reservoir.nbytes[queue.lane]
        return count > self._room or (nbytes > self._byte_room and count > queue.batch_size)

    def _take(self, queue: Queue, count: int) -> list[Used]:
        slots = queue.take_oldest(count)
        self._fresh_bytes[queue.lane] -= self.buffer.bytes_in(slots)
        return list(map(Used, slots.values(), *self.release(slots)))

    def _emit(self, queue: Queue) -> list[Sample]:
        lane, size, state = queue.lane, queue.batch_size, self._state
        fresh = self._take(queue, size)
        # The longest unused come first; with too few distinct ones, round and round.
        pool = [*self._reservoir.used[lane].values(), *fresh]
        repeats = [pool[at % len(pool)] for at in range(size - len(fresh))]
        for used in (*repeats, *fresh):
            self._reservoir.add(lane, used)
        state["steps"], state["owed"] = state["steps"] + 1, state["owed"] - size
        self.context.counts["repeated"] += len(repeats)
        # Copies, since later stages may change what they get. A repeat has seeds of its own.
        samples = [dict(used.sample) for used in fresh]
        samples += [u.sample | {REPEAT: n} for n, u in enumerate(repeats, state["steps"] * size)]
        return self.batch(lane.bucket, Released(samples, [u.placement for u in fresh + repeats]))

    def sort_restored(self) -> None:
        fresh = self.context.buffer("held").refill()
        counts = self.context.counts.copy()  # these were delivered, so none counts as dropped
        for queue in self.sort(self.context.buffer(RESERVOIR).refill()):
            self._reservoir.add(queue.lane, *self._take(queue, 1))
        self.context.counts = counts
        for _ in self.sort(fresh):
            pass
        self._fresh_bytes = Counter({q.lane: self.buffer.bytes_in(q.waiting) for q in self.lanes})
