"""The base of `bucket`'s runners. It holds samples in one buffer, with a queue for each key."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import count, islice
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

from pipeline.base.batch_address import restore_members
from pipeline.base.errors import BrokenSample, DataError
from pipeline.base.sample import (
    ADDRESS,
    BUCKET,
    FPS,
    GROUP,
    PART,
    REPEAT,
    Sample,
    Size,
    as_sample,
    has_table_payload,
)
from pipeline.interop.global_random import StageRandom
from pipeline.media.description import describe
from pipeline.media.image.header import upright_size
from pipeline.media.kinds import IMAGE
from pipeline.media.shape import Shape
from pipeline.runtime.context import Context, Runner
from pipeline.runtime.guards import FailureRun, StarvationGuard
from pipeline.stages.bucketing.measure import Measure
from pipeline.stages.bucketing.rules import BucketKey, Rules, crop_in
from pipeline.stages.bucketing.tables.table import Bucket
from pipeline.stages.per_sample import seed_of

NOT_SURVEYED = "not in the survey"
_MAX_CACHED_SIZES = 50_000
_STATED_SIZE: Any = itemgetter("height", "width")

# Maps each sample's slot in the buffer to its identity, the oldest first. A sample has the same
# identity in every pass. An object for each sample would double the garbage collector's work.
Slots = dict[int, Hashable]


class Queue:
    """The samples that wait for a batch of one key."""

    __slots__ = ("batch_size", "identities", "key", "waiting")

    def __init__(self, key: BucketKey, batch_size: int) -> None:
        self.key = key
        self.batch_size = batch_size
        self.waiting: Slots = {}
        self.identities: set[Hashable] = set()

    @property
    def fullness(self) -> float:
        return len(self.waiting) / self.batch_size

    @property
    def copies(self) -> int:
        """The number of waiting samples that duplicate another, as from a later pass."""
        return len(self.waiting) - len(self.identities)

    @property
    def newest(self) -> int:
        """The slot of the sample that arrived last."""
        return next(reversed(self.waiting))

    def is_due(self, patience: float) -> bool:
        """Whether it can fill a batch, or has copies and holds at least `patience` batches."""
        if len(self.identities) >= self.batch_size:
            return True
        return self.copies > 0 and len(self.waiting) >= patience * self.batch_size

    def take_newest(self) -> Slots:
        return self._take({self.newest: self.waiting[self.newest]})

    def take_oldest(self, count: int | None = None) -> Slots:
        if count is not None and count < len(self.waiting):
            return self._take(dict(islice(self.waiting.items(), count)))
        taken = self.waiting
        self.waiting = {}
        self.identities = set()
        return taken

    def take_distinct(
        self,
        count: int,
        excluding: Collection[Hashable] = (),
        accepts: Callable[[int], bool] | None = None,
    ) -> Slots:
        """Takes up to `count` distinct samples, the oldest first.

        It skips the identities in `excluding`, and the slots for which `accepts` returns False.
        """
        if not (excluding or self.copies or accepts):
            return self.take_oldest(count)
        slots: Slots = {}
        taken = set(excluding)
        for slot, identity in self.waiting.items():
            if len(slots) >= count:
                break
            if identity not in taken and (accepts is None or accepts(slot)):
                slots[slot] = identity
                taken.add(identity)
        return self._take(slots)

    def _take(self, slots: Slots) -> Slots:
        had_copies = self.copies
        for slot in slots:
            del self.waiting[slot]
        self.identities.difference_update(slots.values())
        if had_copies:
            self.identities.update(self.waiting.values())
        return slots


class Placement(NamedTuple):
    """The queue in which samples of one size and group wait, and what they have in common."""

    queue: Queue
    size: Shape | None
    crop: float
    own_key: BucketKey  # differs from `queue.key` if the sample's own bucket is not scheduled
    can_crop: bool


class Released(NamedTuple):
    """Samples that have been removed from the buffer, and the placement of each."""

    samples: list[Sample]
    placements: list[Placement]


class QueueRunner(Runner):
    """Sorts incoming samples into queues. Subclasses choose the next batch.

    A state holds only the buffer. A resume rebuilds the queues by sorting the samples again.
    """

    moves_samples = False  # whether a sample may end up in a bucket other than its own

    def __init__(self, rules: Rules, context: Context) -> None:
        super().__init__(context)
        self.rules = rules
        self.buffer = context.buffer("held", restore=False)
        if context.flow.batch_size:
            context.why_not_restorable = (
                "overwrites the __bucket__ that an earlier bucket() set. Use only one bucket()."
            )
        self.queues: dict[BucketKey, Queue] = {}
        self.placed: dict[int, Placement] = {}  # by slot
        self._measure = rules.measure.seeded(StageRandom(context))
        self._slots = count()
        self._draws = count()
        # What becomes of each kind of sample: a placement, the reason for dropping it, or a list
        # of these with their probabilities.
        self._outcomes: dict[Hashable, Any] = {}
        self._fetched = [field for traits in context.link.later for field in traits.fetches]
        self._failures = FailureRun()
        self._starvation = StarvationGuard("bucket() drops every sample")
        # Whether the size alone, from an image's header or an address, decides the placement. An
        # address may point to a latent, which must not be moved.
        self._size_decides = (
            rules.measure == Measure()
            and not (rules.only_bucket or rules.table.has_frames or rules.table.is_random)
            and (context.flow.has_payload or not self.moves_samples)
        )

    def sort(self, samples: Iterable[Any], patience: float | None = None) -> Iterator[Queue]:
        """Puts each sample in its queue, and yields that queue.

        With `patience`, it yields only if the queue is due or the buffer is full. The speed of the
        late split depends on this loop, so it uses local names, and inlines those two checks.
        """
        outcomes, placed, buffer, slots = self._outcomes, self.placed, self.buffer, self._slots
        most, max_bytes = self.rules.buffer, self.rules.max_bytes
        flow = self.context.flow
        without_payload = _size_of_record if flow.may_have_payload else _STATED_SIZE
        quick_size = _size_of_image if flow.has_payload else without_payload
        size_decides = self._size_decides
        is_bare = buffer.holds_bare_addresses
        slot = None
        follows_drop = False
        for sample in samples:
            try:
                placement = outcomes.get(quick_size(sample)) if size_decides else None
            except (LookupError, TypeError, AttributeError, DataError):  # _place() handles these
                placement = None
            if type(placement) is not Placement:
                placement = self._place(sample)
                if placement is None:
                    follows_drop = True
                    continue
            if follows_drop:
                self._failures.length = self._starvation.misses = 0
                follows_drop = False
            slot = next(slots)
            address = sample.get(ADDRESS, ())
            if is_bare:
                buffer.items[slot] = sample
                buffer.delta[slot] = address
            else:
                buffer.put(slot, sample)
            placed[slot] = placement
            queue = placement.queue
            identity = address[0].uid + address[3] if address else _identity(sample, slot)
            queue.waiting[slot] = identity
            queue.identities.add(identity)
            if patience is None:
                yield queue
                continue
            distinct = len(queue.identities)
            if (
                distinct >= queue.batch_size
                or distinct < len(queue.waiting) >= patience * queue.batch_size
                or len(placed) >= most
                or buffer.nbytes > max_bytes
            ):
                yield queue
        if slot is None and samples is self.context.upstream and self.context.should_yield:
            self._starvation.at_the_end()

    def _place(self, sample: Any) -> Placement | None:
        """Returns the sample's placement. Returns None if the sample is dropped, and counts it."""
        rules = self.rules
        sample = as_sample(sample, "bucket()")
        size = None
        try:
            if not rules.only_bucket:
                size = self._measure.size_of(sample, rules.table.has_frames)
            group = self._measure.group_of(sample)
        except BrokenSample as error:
            self._failures.add(sample, error)
            self.context.drop("broken", sample)
            return None
        can_crop = size is None or not self.moves_samples or self.can_crop(sample)
        kind = size.size if self._size_decides and can_crop and size else (group, size, can_crop)
        if kind not in self._outcomes:
            if len(self._outcomes) >= _MAX_CACHED_SIZES:
                self._outcomes.clear()
                self.forget_empty_queues()
            outcomes = [
                (self._outcome(key, size, can_crop), chance)
                for key, chance in rules.by_shape(group, size)
            ]
            self._outcomes[kind] = outcomes if len(outcomes) > 1 else outcomes[0][0]
        outcome = self._outcomes[kind]
        if isinstance(outcome, list):
            outcome = self._draw(sample, outcome)
        if isinstance(outcome, Placement):
            return outcome
        if outcome == "unsized" and not rules.skip_unsized:
            raise describe(sample).unsized()
        self._failures.length = 0
        self.drop(outcome, [sample])
        if not self._starvation.misses:
            self._starvation.complaint = f"bucket() drops every sample, the first as {outcome!r}"
        self._starvation.miss(sample)
        return None

    def _outcome(self, key: BucketKey | str, size: Shape | None, can_crop: bool) -> Placement | str:
        if isinstance(key, str):
            return key
        if self.rules.min_share and key not in self.rules.surveyed:
            return "min_share"
        queue = self.queues.get(key) or self.queue_for_new(key, size, can_crop)
        if queue is None:
            return NOT_SURVEYED
        return Placement(queue, size, crop_in(queue.key.bucket, size), key, can_crop)

    def _draw(self, sample: Sample, outcomes: list[tuple[Any, float]]) -> Any:
        # The count is not saved. `seed_of` uses it only for samples without an address or a pass,
        # and such a chain cannot resume anyway.
        drawn = seed_of(sample, self.context, next(self._draws), "level") / 2**64
        bound = 0.0
        for outcome, chance in outcomes:
            bound += chance
            if drawn < bound:
                return outcome
        return outcomes[-1][0]  # rounding has left the sum just below 1

    def queue_for_new(self, key: BucketKey, size: Shape | None, can_crop: bool) -> Queue | None:
        """Returns where the samples of a key without a queue wait, or None to drop them."""
        return None

    def forget_empty_queues(self) -> None:
        """A hook to free memory, for subclasses whose number of queues is unbounded."""

    def drop(self, reason: str, samples: list[Sample]) -> None:
        self.context.drop(reason, samples, samples=len(samples))

    def can_crop(self, sample: Sample) -> bool:
        return self.rules.measure.can_crop(sample, self._fetched)

    def by_age(self) -> list[Queue]:
        """Returns the non-empty queues, ordered by their oldest sample."""
        filled = [queue for queue in self.queues.values() if queue.waiting]
        return sorted(filled, key=lambda queue: next(iter(queue.waiting)))

    def release(self, slots: Slots, dropped_as: str | None = None) -> Released:
        """Removes samples from the buffer. The caller has already taken them from their queues."""
        samples = self.buffer.take(slots)
        if dropped_as and samples:
            self.drop(dropped_as, samples)
        if len(set(slots.values())) < len(slots):
            _mark_copies(samples, slots)
        return Released(samples, list(map(self.placed.pop, slots)))

    def count_moved(self, queue: Queue, released: Released) -> None:
        """Counts the samples from other buckets, and gives them their crops in this one."""
        for at, placement in enumerate(released.placements):
            if placement.queue is not queue:
                crop = crop_in(queue.key.bucket, placement.size)
                released.placements[at] = placement._replace(crop=crop)
            if placement.own_key != queue.key:
                self.context.counts["borrowed"] += 1

    def batch(self, bucket: Bucket, released: Released) -> list[Sample]:
        """Labels the samples with their bucket, and records their crops for `stats()`."""
        fps = self.rules.table.fps
        group = released.placements[0].queue.key.group
        for sample in released.samples:
            sample[BUCKET] = bucket
            if group is not None:
                sample[GROUP] = group
            if fps:
                sample[FPS] = fps
            elif FPS in sample:  # set by an earlier bucket()
                del sample[FPS]
        crops = list(map(attrgetter("crop"), released.placements))
        self.context.counts["bucketed"] += len(crops)
        self.context.counts["crop"] += sum(crops)
        self.context.note_largest("crop", max(crops))
        return released.samples

    def restore_samples(self, addresses: Sequence[Any]) -> list[Any]:
        return restore_members(addresses, self._restore_with_groups)

    def _restore_with_groups(self, addresses: Sequence[Any]) -> list[Any]:
        samples = self.upstream.restore_samples(addresses)
        for sample in filter(None, samples):
            with suppress(BrokenSample):
                group = self._measure.group_of(sample)
                if group is not None:
                    sample[GROUP] = group
        return samples


def _mark_copies(samples: list[Sample], slots: Slots) -> None:
    """Marks the samples that are already in the batch, because they came in several passes.

    Their mark is True and not a number, since they count as read and a resume must deliver them.
    """
    seen = set()
    for at, identity in enumerate(slots.values()):
        if identity in seen:
            samples[at] = samples[at] | {REPEAT: True}
        seen.add(identity)


def _size_of_record(sample: Sample) -> Any:
    return _size_of_image(sample) if has_table_payload(sample) else _STATED_SIZE(sample)


def _size_of_image(sample: Sample) -> Size | None:
    """A shortcut for `describe(sample).shape()`, if the sample has exactly one image."""
    fields = IMAGE.fields_in(sample)
    return upright_size(sample[fields[0]]) if len(fields) == 1 else None


def _identity(sample: Sample, slot: int) -> Hashable:
    """Identifies a sample that has no address."""
    key = sample.get("__key__")
    return slot if key is None else (sample.get("__url__"), key, sample.get(PART))
