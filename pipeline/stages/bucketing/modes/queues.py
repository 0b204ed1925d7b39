"""The base of `bucket`'s runners. It holds samples in one buffer, with a queue for each lane."""

from bisect import bisect_right
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, count
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

from pipeline.base.batch_address import restore_members
from pipeline.base.errors import BrokenSample, DataError
from pipeline.base.sample import (
    ADDRESS,
    BUCKET,
    FPS,
    REPEAT,
    Sample,
    Size,
    as_sample,
    has_table_payload,
)
from pipeline.base.threads import lazy
from pipeline.interop.global_random import StageRandom
from pipeline.media.description import describe
from pipeline.media.image.header import upright_size
from pipeline.media.kinds import IMAGE
from pipeline.media.shape import Shape
from pipeline.runtime.context import Context, Runner
from pipeline.runtime.guards import FailureRun, StarvationGuard
from pipeline.stages.bucketing.measure import Measure
from pipeline.stages.bucketing.modes.queue import Queue, Slots
from pipeline.stages.bucketing.rules import BucketKey, Rules, crop_in
from pipeline.stages.bucketing.tables.buckets import Bucket
from pipeline.stages.per_sample import seed_of

_MAX_CACHED_SIZES = 50_000
_STATED_SIZE: Any = itemgetter("height", "width")


@dataclass(frozen=True)
class Options:
    """The arguments of `bucket` that control how batches are formed. `Rules` has the others."""

    buffer: int
    max_bytes: int
    drop_last: bool
    merge_leftovers: bool
    is_global: bool
    temperature: float | None


class Placement(NamedTuple):
    """The queue in which samples of one size and group wait, and what they have in common."""

    queue: Queue
    size: Shape | None
    crop: float
    own_lane: BucketKey  # differs from `queue.lane` if the sample's own lane is not scheduled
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

    def __init__(self, rules: Rules, options: Options, context: Context) -> None:
        super().__init__(context)
        self.rules, self.options = rules, options
        self._measure = rules.measure.seeded(StageRandom(context))
        self.buffer = context.buffer("held", restore=False)
        if context.flow.batch_size:
            context.why_not_restorable = (
                "overwrites the __bucket__ that an earlier bucket() set. Use only one bucket()."
            )
        self.queues: dict[BucketKey, Queue] = {}
        self._slots, self._draws = count(), count()
        self.placed: dict[int, Placement] = {}  # by slot
        # Two caches, for speed. In both, a string is the reason for dropping such samples.
        self._placements: dict[Any, Placement | str] = {}
        self._lanes: dict[Any, list[tuple[BucketKey | str, float]]] = {}
        self._fetched = [field for traits in context.link.later for field in traits.fetches]
        self._fps = rules.buckets._layers.fps
        self._failures = FailureRun()
        self._starvation = StarvationGuard("bucket() drops every sample")

    @property
    def is_full(self) -> bool:
        options = self.options
        return len(self.buffer.items) >= options.buffer or self.buffer.nbytes > options.max_bytes

    @lazy
    def _size_decides(self) -> bool:
        """Whether the size alone, from an image's header or an address, decides the placement."""
        rules = self.rules
        if self.moves_samples and not self.context.flow.has_payload:
            return False  # an address may point to a latent, which must not be moved
        return rules.measure == Measure() and not (rules.only_bucket or rules.is_random)

    def sort(self, samples: Iterable[Any], patience: float | None = None) -> Iterator[Queue]:
        """Puts each sample in its queue, and yields that queue.

        With `patience`, it yields only if the queue is due or the buffer is full. The speed of the
        late split depends on this loop, so `Queue.is_due` and `is_full` are inlined.
        """
        placements, placed, buffer, slots = self._placements, self.placed, self.buffer, self._slots
        most, max_bytes = self.options.buffer, self.options.max_bytes
        flow = self.context.flow
        without_payload = _size_of_record if flow.may_have_payload else _STATED_SIZE
        quick_size = _size_of_image if flow.has_payload else without_payload
        size_decides = self._size_decides
        slot, follows_drop, is_bare = None, False, buffer.holds_bare_addresses
        for sample in samples:
            try:
                placement = placements.get(quick_size(sample)) if size_decides else None
            except (LookupError, TypeError, AttributeError, DataError):  # _place() handles these
                placement = None
            if type(placement) is not Placement and (placement := self._place(sample)) is None:
                follows_drop = True
                continue
            if follows_drop:
                self._failures.length, self._starvation.misses, follows_drop = 0, 0, False
            slot, address = next(slots), sample.get(ADDRESS, ())
            if is_bare:
                buffer.items[slot], buffer.delta[slot] = sample, address
            else:
                buffer.put(slot, sample)
            placed[slot], queue = placement, placement.queue
            identity = address[0].uid + address[3] if address else _identity(sample, slot)
            queue.waiting[slot] = identity
            queue.identities.add(identity)
            if (
                patience is None
                or (distinct := len(queue.identities)) >= queue.batch_size
                or distinct < len(queue.waiting) >= patience * queue.batch_size
                or len(placed) >= most
                or buffer.nbytes > max_bytes
            ):
                yield queue
        if slot is None and samples is self.context.upstream and not self.context.environment.saved:
            self._starvation.at_the_end()

    def _place(self, sample: Any) -> Placement | None:
        """Returns the sample's placement. Returns None if the sample is dropped, and counts it."""
        measure, sample = self._measure, as_sample(sample, "bucket()")
        try:
            size = None if self.rules.only_bucket else measure.size_of(sample)
            group = measure.group_of(sample)
        except BrokenSample as error:
            self._failures.add(sample, error)
            self.context.drop("broken")
            return None
        if (group, size) not in self._lanes:
            if len(self._lanes) >= _MAX_CACHED_SIZES:
                self._lanes.clear()
                self._placements.clear()
                self.forget_empty_queues()
            self._lanes[group, size] = self.rules.lanes_of(group, size)
        lane = self._draw_lane(sample, self._lanes[group, size])
        can_crop = size is None or not self.moves_samples or self.can_crop(sample)
        if lane == "unsized" and not self.rules.skip_unsized:
            raise describe(sample).unsized()
        key: Hashable = (lane, size, can_crop)
        if self._size_decides and can_crop and size:
            key = size.size
        if key not in self._placements:
            self._placements[key] = self._placement(lane, size, can_crop)
        if not isinstance(placement := self._placements[key], str):
            return placement
        self._failures.length = 0
        self.drop(placement, 1)
        if not self._starvation.misses:
            self._starvation.complaint = f"bucket() drops every sample, the first as {placement!r}"
        self._starvation.miss(sample)
        return None

    def drop(self, reason: str, samples: int) -> None:
        self.context.drop(reason, samples=samples)

    def can_crop(self, sample: Sample) -> bool:
        return self.rules.measure.can_crop(sample, self._fetched)

    def _draw_lane(
        self, sample: Sample, lanes: list[tuple[BucketKey | str, float]]
    ) -> BucketKey | str:
        if len(lanes) == 1:
            return lanes[0][0]
        # The count is not saved. `seed_of` uses it only for samples without an address or a pass,
        # and such a chain cannot resume anyway.
        seed = seed_of(sample, self.context, next(self._draws), "level")
        bounds = list(accumulate(chance for _, chance in lanes[:-1]))
        return lanes[bisect_right(bounds, seed / 2**64)][0]

    def _placement(
        self, lane: BucketKey | str, size: Shape | None, can_crop: bool
    ) -> Placement | str:
        queue = lane if isinstance(lane, str) else self.queue_for(lane, size, can_crop)
        if isinstance(lane, str) or isinstance(queue, str):
            return str(queue)
        return Placement(queue, size, crop_in(queue.lane.bucket, size), lane, can_crop)

    def queue_for(self, lane: BucketKey, size: Shape | None, can_crop: bool) -> Queue | str:
        """Returns the queue for a lane's samples, or the reason for dropping them."""
        return self.queues.get(lane) or self.new_queue(lane)

    def new_queue(self, lane: BucketKey) -> Queue:
        queue = self.queues[lane] = Queue(lane, self.rules.batch_size_of(lane))
        return queue

    def by_age(self) -> list[Queue]:
        """Returns the non-empty queues, ordered by their oldest sample."""
        filled = [queue for queue in self.queues.values() if queue.waiting]
        return sorted(filled, key=lambda queue: next(iter(queue.waiting)))

    def forget_empty_queues(self) -> None:
        """A hook to free memory, for subclasses whose number of lanes is unbounded."""

    def sort_restored(self) -> None:
        for _ in self.sort(self.context.buffer("held").refill()):
            pass

    def release(self, slots: Slots, dropped_as: str | None = None) -> Released:
        """Removes samples from the buffer. The caller has already taken them from their queues."""
        if dropped_as and slots:
            self.drop(dropped_as, len(slots))
        samples = self.buffer.take(slots)
        if len(set(slots.values())) < len(slots):
            _mark_copies(samples, slots)
        return Released(samples, list(map(self.placed.pop, slots)))

    def count_moved(self, queue: Queue, released: Released) -> None:
        """Counts the samples from other lanes, and gives them their crops in this one."""
        for at, placement in enumerate(released.placements):
            if placement.queue is not queue:
                crop = crop_in(queue.lane.bucket, placement.size)
                released.placements[at] = placement._replace(crop=crop)
            if placement.own_lane != queue.lane:
                self.context.counts["borrowed"] += 1

    def batch(self, bucket: Bucket, released: Released) -> list[Sample]:
        """Labels the samples with their bucket, and records their crops for `stats()`."""
        for sample in released.samples:
            sample[BUCKET] = bucket
            if self._fps:
                sample[FPS] = self._fps
            elif FPS in sample:  # set by an earlier bucket()
                del sample[FPS]
        crops = list(map(attrgetter("crop"), released.placements))
        self.context.counts["bucketed"] += len(crops)
        self.context.counts["crop"] += sum(crops)
        self.context.note_largest("crop", max(crops))
        return released.samples

    def restore_samples(self, addresses: Sequence[Any]) -> list[Any]:
        return restore_members(addresses, self.upstream.restore_samples)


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
    return slot if key is None else (sample.get("__url__"), key)
