"""The base classes of `decode_images` and `decode_videos`: crop choices, crop fields and stats."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from numbers import Integral
from typing import Any

from pipeline.base.arguments import check_int, number, one_of
from pipeline.base.errors import ArgumentError, BrokenSample, warn
from pipeline.base.limits import CLIP_PIXELS, PIXELS
from pipeline.base.sample import BUCKET, Sample, Size, as_sample, is_reserved, label, payload_bytes
from pipeline.chain.declarations import State
from pipeline.chain.links import all_links
from pipeline.chain.traits import CONVERTER_TRAITS
from pipeline.media.crop import Crop, Framing, cropped_share, have_one_shape
from pipeline.media.image.header import upright_size
from pipeline.media.kinds import IMAGE
from pipeline.media.resize import Allocate, new_pixels
from pipeline.media.stated import size_in
from pipeline.runtime.context import Context
from pipeline.runtime.guards import LastingShare
from pipeline.stages.bucketing.tables.buckets import Buckets, table_of
from pipeline.stages.decoding.decoding_threads import DecodesAhead, Task
from pipeline.stages.decoding.inputs import GEOMETRY, Inputs
from pipeline.stages.per_sample import Converter, SeededStage, seed_of
from pipeline.stages.stacking import RowAllocator

_CENTRED = Framing()
_MUCH_CROP = 0.3  # a smaller loss is no more than `bucket` allows for a borrowed sample


class DecodingStage(SeededStage):
    traits = replace(CONVERTER_TRAITS, is_surveyed=False, decodes=True)
    notes: tuple[str, ...] = GEOMETRY  # the fields that the stage adds to describe its outputs
    has_frames = False  # whether its sizes may have a length
    into: str | None = None
    scale: tuple[float, float] | None = None

    def __init__(
        self,
        crop: str,
        field: str | None,
        fields: Mapping[str, str] | None,
        size: int | Sequence[int] | Buckets | None,
        flip: float | None,
        seed: int,
        colors: str,
        threads: int,
    ) -> None:
        super().__init__()
        self.crop = one_of("crop", crop, ("center", "random"))
        if field is not None and fields is not None:
            raise ArgumentError("Pass field= for one file or fields= for several, not both")
        self.field = field
        self.fields = None if fields is None else _checked_fields(fields, self.notes)
        self.table = None if size is None else _as_table(size, self.has_frames)
        self.flip = None if flip is None else number("flip, a probability,", flip, 0, 1)
        self.seed = check_int("seed", seed, minimum=None)
        self.colors = one_of("colors", colors, ("srgb", "stored"))
        self.threads = check_int("threads", threads)

    def config(self) -> State:
        return {
            "crop": self.crop,
            "field": self.field,
            "seed": self.seed,
            "colors": self.colors,
            "fields": list(self.fields.items()) if self.fields else None,  # their order matters
            "size": repr(self.table) if self.table else None,
            "flip": self.flip,
        }


def _checked_fields(fields: Any, notes: Sequence[str]) -> dict[str, str]:
    if not (isinstance(fields, Mapping) and fields and all(isinstance(n, str) for n in fields)):
        raise ArgumentError(
            f'fields must be a dict such as {{"jpg": "bicubic", "mask": "nearest"}}, not {fields!r}'
        )
    for name, filter in fields.items():
        if name in notes or name == "flipped" or is_reserved(name):
            raise ArgumentError(f"fields cannot include {name!r}, which is a reserved name")
        one_of(f"fields[{name!r}]", filter, ("bicubic", "nearest"))
    return dict(fields)


def _as_table(size: Any, may_have_frames: bool) -> Buckets:
    sides: Any = (size, size) if isinstance(size, Integral) else size
    if isinstance(size, Buckets):
        buckets = size
    elif may_have_frames and isinstance(sides, Sequence) and len(sides) == 3:
        buckets = Buckets([sides[1:]]).with_frames(sides[:1])
    else:
        buckets = Buckets([sides])
    table = table_of(buckets)
    if table.is_orientation or table.is_random or (table.has_frames and not may_have_frames):
        refused = "Orientations and" if may_have_frames else "Orientations, frames and"
        raise ArgumentError(
            f"size= needs a bucket table that maps each sample to one size, but got {table!r}. "
            f"{refused} keep= are for bucket()."
        )
    for *frames, height, width in table.sizes:
        what = f"The pixels of size={(*frames, height, width)}"
        PIXELS.check(height * width, what)
        CLIP_PIXELS.check(math.prod(frames) * height * width, what)
    return buckets


class Decoder(Converter):
    """Runs a `DecodingStage`.

    `decoded` has no side effects, so it may run early and on any thread. All else runs in turn.
    """

    def __init__(self, stage: DecodingStage, inputs: Inputs, context: Context) -> None:
        super().__init__(context)
        self._base = stage
        self.inputs = inputs
        for link in all_links(context.link.earlier):
            if isinstance(link.stage, DecodingStage) and link.stage.into:
                inputs.further.add(link.stage.into)
        self.notes = stage.notes
        if stage.flip is not None:
            self.notes += ("flipped",)
        self._has_warned = False
        self._is_stacked = context.link.is_stacked_later
        self._misplaced = LastingShare("lost much of their area because of a wrong size")
        self._threads = None
        if stage.threads > 1:
            self._threads = DecodesAhead(
                context, stage.threads, self._tasks_for, self.decoded, self.length_of
            )

    def decode(self, task: Task, found: dict[str, str], framing: Framing) -> tuple[Sample, Crop]:
        """Returns the outputs and their crop. `found` maps each output to its encoded field."""
        raise NotImplementedError

    def allocator(self, task: Task, output: str) -> Allocate:
        """Returns the allocator for an output. If possible, it returns a row of the final batch."""
        # Without a size to fill, the outputs may differ in shape, so they cannot share a block.
        if task.rows and self.is_cropped(task.sample):
            return partial(task.rows, output, task.row)
        return new_pixels

    def is_cropped(self, sample: Sample) -> bool:
        bucket = sample.get(BUCKET)
        if bucket is None or isinstance(bucket, str):
            return bool(self._base.table or self._base.scale)
        return True

    def length_of(self, sample: Any) -> int:
        """Returns the bytes of the sample and its pixels, or 0 if only decoding tells."""
        bucket = sample.get(BUCKET) if isinstance(sample, dict) else None
        if not isinstance(bucket, tuple) or self._base.into:
            return 0
        outputs = len(self._base.fields) if self._base.fields else 1
        return payload_bytes(sample) + 3 * math.prod(bucket) * outputs

    def items(self) -> Iterable[Any]:
        return self._threads or self.upstream

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from super().__iter__()
        finally:
            self._threads = None  # it refers to this runner, and would keep earlier stages open

    def _tasks_for(self, item: Any, number: int | None) -> list[Task]:
        if not isinstance(item, list):
            return [Task(item, number)]
        rows = RowAllocator(len(item)) if self._is_stacked else None
        return [Task(sample, number, rows, row) for row, sample in enumerate(item)]

    def convert_item(self, item: Any, convert: Callable[[Sample], Sample | None]) -> Any:
        is_batch = isinstance(item, list)
        samples = [as_sample(s, self.inputs.stage) for s in (item if is_batch else [item])]
        self.inputs.check_supply(samples, is_batch)
        if self._threads and self._threads.current:
            results = map(self._threads.result, count())
        else:
            results = map(self.decoded, self._tasks_for(item, self.context.state.get("items")))

        def convert_next(sample: Sample) -> Sample:
            decoded, crop = next(results)
            if crop and self.is_cropped(sample):
                self._count(sample, crop)
            return decoded

        return super().convert_item(item, convert_next)

    def convert(self, sample: Sample) -> Sample:
        """Decodes a sample out of turn, as a stand-in or on a resume. It is not counted."""
        decoded, _ = self.decoded(Task(sample, self.context.state.get("items")))
        return decoded

    def decoded(self, task: Task) -> tuple[Sample, Crop | None]:
        """Returns the new sample, and the crop of its main image."""
        sample = task.sample
        found = self.inputs.find(sample)
        if found is None:
            raise BrokenSample(self.inputs.why_missing(sample))
        self.inputs.check_names_are_free(sample, found.values(), self.notes)
        outputs, crop = self.decode(task, found, self.framing(task))
        decoded = dict(sample)
        for name in found.values():
            decoded.pop(name, None)  # two outputs may come from one field
        decoded.update(
            outputs,
            original_size=crop.original_size,
            crop_top_left=crop.top_left,
            crop_box=crop.box,
        )
        if self._base.flip is not None:
            decoded["flipped"] = crop.is_flipped
        return decoded, crop

    def chance(self, task: Task, purpose: str) -> float:
        """Returns a random number from 0 to 1, seeded by the sample and the purpose."""
        return seed_of(task.sample, self.context, task.number, self._base.seed, purpose) / 2**64

    def framing(self, task: Task, which: str = "") -> Framing:
        """`which` gives each of several images its own crop. All of them get the same flip."""
        stage = self._base
        if stage.crop == "center" and not (stage.scale or stage.flip):
            return _CENTRED
        down = across = self.chance(task, f"crop{which}") if stage.crop == "random" else 0.5
        area = 1.0
        if stage.scale:
            low, high = stage.scale
            area = low + (high - low) * self.chance(task, f"scale{which}")
            # A full-sized box can move along one axis only. A smaller box needs a second number.
            across = self.chance(task, f"across{which}") if stage.crop == "random" else 0.5
        is_flipped = self.chance(task, "flip") < stage.flip if stage.flip else False
        return Framing(down, across, area, is_flipped)

    def _count(self, sample: Sample, crop: Crop) -> None:
        """Only decoding reveals the true size. `bucket` may have used a stated size, or none."""
        self.context.counts["decoded"] += 1
        self.context.counts["decoded_crop"] += crop.lost_share
        self.context.note_largest("decoded_crop", crop.lost_share)
        size = crop.original_size
        stated = self.wrong_size(sample, size)
        if stated is None:
            self._misplaced.add(1)
            return
        complaint = (
            f"The height and width of {label(sample)} are given as {stated}, but its "
            f"{self.inputs.output} is {size}. A wrong size can select a bucket that crops more. "
            "Check the order of the columns in read_records(fields=), or index the data again."
        )
        loses_much = size_to_fill(sample) and cropped_share(size, crop.size) > _MUCH_CROP
        if loses_much and not have_one_shape(stated, size):
            self._misplaced.add(1, 1, complaint)
        else:
            self._misplaced.add(1)
        self.context.counts["wrong_size"] += 1
        if not self._has_warned:
            self._has_warned = True
            warn(f"{complaint} stats() counts such samples as wrong_size.")

    def wrong_size(self, sample: Sample, size: Size) -> Size | None:
        """Returns the sample's stated size if it differs from `size`, its true size."""
        try:
            stated = size_in(sample)
        except BrokenSample:
            return None
        if stated in (None, size):
            return None
        if self._base.fields or self._base.has_frames:
            with suppress(BrokenSample):  # the stated size may be that of a mask or a thumbnail
                if stated in [upright_size(sample[name]) for name in IMAGE.fields_in(sample)]:
                    return None
        return stated


class naming:
    """Says which of several fields is broken. A generator would take three times as long."""

    def __init__(self, found: dict[str, str], output: str) -> None:
        self._found = found
        self._output = output

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if isinstance(error, BrokenSample) and len(self._found) > 1:
            raise BrokenSample(f"in its {self._found[self._output]}: {error}") from None


def size_to_fill(sample: Sample) -> Size | None:
    """The height and width of the sample's bucket."""
    bucket = sample.get(BUCKET)
    if bucket is None or isinstance(bucket, str):
        return None
    height, width = bucket[-2:]
    if height * width > PIXELS.value:
        PIXELS.check(height * width, f"The pixels of {bucket}, the bucket of {label(sample)}")
    return height, width
