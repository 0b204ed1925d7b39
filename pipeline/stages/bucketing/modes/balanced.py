"""`bucket(temperature=)`: makes rare buckets more frequent by repeating their samples."""

from collections import Counter
from collections.abc import Iterator, Sequence

from pipeline.base.errors import ArgumentError
from pipeline.base.sample import Sample
from pipeline.runtime.context import Context
from pipeline.stages.bucketing.modes.queues import Queue
from pipeline.stages.bucketing.modes.scheduled import SHORT_SEARCH, Scheduled
from pipeline.stages.bucketing.rules import Rules
from pipeline.stages.round_robin import Shares, normalised

# A step reads at most this many batches' worth of samples. Repeats fill the rest of its batch.
READ_PER_STEP = 4
# A queue's first step searches the stream for a whole batch. It gives up after this many times the
# number of samples that the queue's share predicts.
_SEARCH_FACTOR = 8


class Balanced(Scheduled):
    """Gives each queue an equal part of the buffer.

    A queue uses its part for fresh samples first. Delivered samples fill the rest, to be repeated.
    """

    def __init__(self, rules: Rules, context: Context) -> None:
        super().__init__(rules, context, rules.surveyed)
        queues = len(self.queues)
        self._room = rules.buffer // queues
        self._byte_room = rules.max_bytes // queues
        largest = max(queue.batch_size for queue in self.numbered)
        if self._room < largest:
            raise ArgumentError(
                f"Balancing {queues} buckets needs buffer={largest * queues} or more, to hold one "
                "batch for each. Or drop rare buckets with min_share=."
            )
        self._fresh_bytes: Counter[Queue] = Counter()
        # These keys are stored. `owed` is the number of samples read minus the number delivered.
        # `searched` lists the queues that have had their first step. `due`, used only when
        # weights change, is the number of samples that must still be read to keep the pace.
        self._state = context.state
        self._state.update({"steps": 0, "owed": 0, "searched": []} | context.state)

    def update_shares(self, rates: Sequence[float]) -> Shares:
        turns = super().update_shares(rates)
        wanted = normalised(turns * [queue.batch_size for queue in self.numbered]).tolist()
        need = max(own / share for own, share in zip(wanted, self.shares, strict=True) if share)
        self._pace = min(need, READ_PER_STEP)  # samples to read for each sample yielded
        return turns

    def __iter__(self) -> Iterator[list[Sample]]:
        self.sort_restored()
        for queue in self.numbered:
            self._fresh_bytes[queue] = self.buffer.bytes_in(queue.waiting)
        arrivals = self.sort(self.upstream)
        while True:
            number = self.schedule.draw()
            queue = self.numbered[number]
            has_ended = not self._read_for(number, arrivals)
            if has_ended and self._state["owed"] < queue.batch_size:
                break  # yield no more samples than a finite stream had
            if queue.waiting or self.pool.used[queue]:
                yield self._emit(queue)
        self._state["owed"] = 0
        for queue in self.numbered:
            self.release(queue.take_oldest(), "leftover")

    def _read_for(self, number: int, arrivals: Iterator[Queue]) -> bool:
        """Reads samples for the next batch of queue `number`. Returns False if the stream ends."""
        state = self._state
        queue = self.numbered[number]
        used = self.pool.used[queue]
        size = queue.batch_size
        budget = READ_PER_STEP * size
        search = 0
        if self.expected:
            # A mix's clock counts the samples read, so all ranks must read at one known pace.
            budget = 0
            state["due"] = state.get("due", 0) + self._pace * size
            while state["due"] >= 1:
                if not self._admit_next(arrivals):
                    return False
        if number not in state["searched"]:
            state["searched"] = [*state["searched"], number]
            if not self.expected:
                search = int(_SEARCH_FACTOR * size / self.shares[number])
        searching = self.search(queue, arrivals)
        read = 0
        while len(queue.waiting) < size:
            if read == max(search, SHORT_SEARCH) and not queue.waiting and not used:
                for spare in self.spares_for(queue):
                    self.pool.add(spare)
            distinct = len(queue.waiting) + len(used)
            if read >= budget and distinct and (distinct >= size or read >= search):
                break
            if not self._admit_next(arrivals if distinct else searching):
                return False
            read += 1
        return True

    def _admit_next(self, arrivals: Iterator[Queue]) -> bool:
        """Reads one sample, and makes room for it or skips it. Returns False if the stream ends."""
        queue = next(arrivals, None)
        if queue is None:
            return False
        self._state["owed"] += 1
        if self.expected:
            self._state["due"] -= 1
        slot = queue.newest
        nbytes = self.buffer.bytes_in([slot])
        self._fresh_bytes[queue] += nbytes
        self.pool.discard(queue, queue.waiting[slot])
        while self.pool.used[queue] and self._is_overfull(queue):
            self.pool.discard_oldest(queue)
        if queue.copies or self._is_overfull(queue):
            self._fresh_bytes[queue] -= nbytes
            self.release(queue.take_newest(), "balance")
        return True

    def _is_overfull(self, queue: Queue) -> bool:
        """Whether the queue exceeds its part of the buffer. It may always hold one batch."""
        count = len(queue.waiting) + len(self.pool.used[queue])
        nbytes = self._fresh_bytes[queue] + self.pool.nbytes[queue]
        return count > self._room or (nbytes > self._byte_room and count > queue.batch_size)

    def _emit(self, queue: Queue) -> list[Sample]:
        size = queue.batch_size
        slots = queue.take_oldest(size)
        self._fresh_bytes[queue] -= self.buffer.bytes_in(slots)
        released = self.with_repeats(size, self.use(slots), list(self.pool.used[queue].values()))
        self._state["owed"] -= size
        self.follow_weights(self._pace * size)
        return self.batch(queue.key.bucket, released)
