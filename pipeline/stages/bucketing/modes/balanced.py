"""`bucket(temperature=)`: makes rare buckets more frequent by repeating their samples."""

from collections import Counter
from collections.abc import Iterator, Sequence

from pipeline.base.errors import ArgumentError
from pipeline.base.sample import Sample
from pipeline.media.shape import Shape
from pipeline.runtime.context import Context
from pipeline.stages.bucketing.modes.queue import Queue
from pipeline.stages.bucketing.modes.queues import Options
from pipeline.stages.bucketing.modes.scheduled import SHORT_SEARCH, Scheduled
from pipeline.stages.bucketing.rules import BucketKey, Rules
from pipeline.stages.round_robin import Shares, normalised

# A step reads at most this many batches' worth of samples. Repeats fill the rest of its batch.
_READ_PER_STEP = 4
# A lane's first step searches the stream for a whole batch. It gives up after this many times the
# number of samples that the lane's share predicts.
_SEARCH_FACTOR = 8


class Balanced(Scheduled):
    """Gives each lane an equal part of the buffer.

    A lane uses its part for fresh samples first. Delivered samples fill the rest, as its reservoir.
    """

    def __init__(self, rules: Rules, options: Options, context: Context) -> None:
        super().__init__(rules, options, context, rules.surveyed)
        self._room = options.buffer // len(self.lanes)
        self._byte_room = options.max_bytes // len(self.lanes)
        largest = max(queue.batch_size for queue in self.lanes)
        if self._room < largest:
            raise ArgumentError(
                f"Balancing {len(self.lanes)} buckets needs buffer={largest * len(self.lanes)} or "
                "more, to hold one batch for each. Or drop rare buckets with min_share=."
            )
        self._fresh_bytes: Counter[BucketKey] = Counter()
        # These keys are stored. `owed` is the number of samples read minus the number delivered.
        # `searched` lists the lanes that have had their first step. `due`, used only with a
        # forecast, is the number of samples that must still be read to keep the pace.
        self._state = context.state
        self._state.update({"steps": 0, "owed": 0, "searched": []} | context.state)

    def update_shares(self, rates: Sequence[float]) -> Shares:
        turns = super().update_shares(rates)
        wanted = normalised(turns * [queue.batch_size for queue in self.lanes]).tolist()
        need = max(own / share for own, share in zip(wanted, self.shares, strict=True) if share)
        self._pace = min(need, _READ_PER_STEP)  # samples to read for each sample yielded
        return turns

    def queue_for(self, lane: BucketKey, size: Shape | None, can_crop: bool) -> Queue | str:
        return self.queues.get(lane, "not in the survey")

    def __iter__(self) -> Iterator[list[Sample]]:
        self.sort_restored()
        self._fresh_bytes = Counter({q.lane: self.buffer.bytes_in(q.waiting) for q in self.lanes})
        arrivals = self.sort(self.upstream)
        while True:
            number = self.schedule.draw()
            queue = self.lanes[number]
            has_ended = not self._read_for(number, arrivals)
            if has_ended and self._state["owed"] < queue.batch_size:
                break  # yield no more samples than a finite stream had
            if queue.waiting or self.reservoir.used[queue.lane]:
                yield self._emit(queue)
        self._state["owed"] = 0
        for queue in self.lanes:
            self.release(queue.take_oldest(), "leftover")

    def _read_for(self, number: int, arrivals: Iterator[Queue]) -> bool:
        """Reads samples for the next batch of lane `number`. Returns False if the stream ends."""
        queue, state = self.lanes[number], self._state
        used, size = self.reservoir.used[queue.lane], queue.batch_size
        budget, search = _READ_PER_STEP * size, 0
        if self.forecast:
            # A mix's clock counts the samples read, so all ranks must read at one known pace.
            state["due"], budget = state.get("due", 0) + self._pace * size, 0
            while state["due"] >= 1:
                if not self._admit_next(arrivals):
                    return False
        if number not in state["searched"]:
            state["searched"] = [*state["searched"], number]
            search = 0 if self.forecast else int(_SEARCH_FACTOR * size / self.shares[number])
        searching = self.search(queue, arrivals)
        until_spares = max(search, SHORT_SEARCH)
        while len(queue.waiting) < size:
            if until_spares == 0 and not queue.waiting and not used:
                for spare in self.spares_for(queue):
                    self.reservoir.add(spare)
            distinct = len(queue.waiting) + len(used)
            if budget <= 0 and distinct and (distinct >= size or search <= 0):
                break
            if not self._admit_next(arrivals if distinct else searching):
                return False
            budget, search, until_spares = budget - 1, search - 1, until_spares - 1
        return True

    def _admit_next(self, arrivals: Iterator[Queue]) -> bool:
        """Reads one sample, and makes room for it or skips it. Returns False if the stream ends."""
        if (queue := next(arrivals, None)) is None:
            return False
        self._state["owed"] += 1
        if self.forecast:
            self._state["due"] -= 1
        lane, used, slot = queue.lane, self.reservoir.used[queue.lane], queue.newest
        nbytes, identity = self.buffer.bytes_in([slot]), queue.waiting[slot]
        self._fresh_bytes[lane] += nbytes
        self.reservoir.discard(lane, identity)
        while used and self._is_overfull(queue):
            self.reservoir.discard_oldest(lane)
        if queue.copies or self._is_overfull(queue):
            self._fresh_bytes[lane] -= nbytes
            self.release(queue.take({slot: identity}), "balance")
        return True

    def _is_overfull(self, queue: Queue) -> bool:
        """Whether the lane exceeds its part of the buffer. It may always hold one batch."""
        count = len(queue.waiting) + len(self.reservoir.used[queue.lane])
        nbytes = self._fresh_bytes[queue.lane] + self.reservoir.nbytes[queue.lane]
        return count > self._room or (nbytes > self._byte_room and count > queue.batch_size)

    def _emit(self, queue: Queue) -> list[Sample]:
        lane, size = queue.lane, queue.batch_size
        slots = queue.take_oldest(size)
        self._fresh_bytes[lane] -= self.buffer.bytes_in(slots)
        released = self.with_repeats(size, self.use(slots), [*self.reservoir.used[lane].values()])
        self._state["owed"] -= size
        self.follow_weights(self._pace * size)
        return self.batch(lane.bucket, released)
