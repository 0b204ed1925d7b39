"""The base classes of `decode_images` and `decode_videos`: crop choices, crop fields and stats."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

from pipeline.base.arguments import check_int, number, one_of
from pipeline.base.errors import ArgumentError, BrokenSample, warn
from pipeline.base.limits import CLIP_PIXELS, PIXELS
from pipeline.base.sample import BUCKET, Sample, Size, as_sample, is_reserved, label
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
from pipeline.stages.decoding.inputs import GEOMETRY, Inputs
from pipeline.stages.per_sample import Converter, SeededStage
from pipeline.stages.stacking import RowAllocator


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
        self._blocks: dict[str, RowAllocator] | None = None  # by output, during a batch
        self._misplaced = LastingShare("lost much of their area because of a wrong size")

    def decode(
        self, sample: Sample, found: dict[str, str], framing: Framing
    ) -> tuple[Sample, Crop]:
        """Returns the outputs and their crop. `found` maps each output to its encoded field."""
        raise NotImplementedError

    def allocator(self, output: str) -> Allocate:
        """Returns the allocator for an output. If possible, it returns rows of the final batch."""
        return new_pixels if self._blocks is None else self._blocks[output]

    def is_cropped(self, sample: Sample) -> bool:
        has_bucket = not isinstance(sample.get(BUCKET), str | None)
        return has_bucket or bool(self._base.table or self._base.scale)

    def convert_item(self, item: Any, convert: Callable[[Sample], Sample | None]) -> Any:
        is_batch = isinstance(item, list)
        samples = [as_sample(s, self.inputs.stage) for s in (item if is_batch else [item])]
        self.inputs.check_supply(samples, is_batch)
        # Without a size to fill, the outputs may differ in shape, so they cannot share a block.
        if self._is_stacked and is_batch and samples and self.is_cropped(samples[0]):
            self._blocks = defaultdict(lambda: RowAllocator(len(samples)))
        try:
            return super().convert_item(item, partial(self.convert, is_counted=True))
        finally:
            self._blocks = None

    def convert_out_of_turn(self, sample: Sample) -> Sample:
        self._blocks = None  # the broken samples may have used up their rows
        return self.convert(sample)

    def convert(self, sample: Sample, is_counted: bool = False) -> Sample:
        found = self.inputs.find(sample)
        if found is None:
            raise BrokenSample(self.inputs.why_missing(sample))
        self.inputs.check_names_are_free(sample, found.values(), self.notes)
        outputs, crop = self.decode(sample, found, self.framing(sample))
        if is_counted and self.is_cropped(sample):
            self._count(sample, crop)
        decoded = {name: value for name, value in sample.items() if name not in found.values()}
        decoded.update(
            outputs,
            original_size=crop.original_size,
            crop_top_left=crop.top_left,
            crop_box=crop.box,
        )
        if self._base.flip is not None:
            decoded["flipped"] = crop.is_flipped
        return decoded

    def chance(self, sample: Sample, purpose: str) -> float:
        """Returns a random number from 0 to 1, seeded by the sample and the purpose."""
        return self.seed_for(sample, self._base.seed, purpose) / 2**64

    def framing(self, sample: Sample, which: str = "") -> Framing:
        """`which` gives each of several images its own crop. All of them get the same flip."""
        stage = self._base
        down = across = self.chance(sample, f"crop{which}") if stage.crop == "random" else 0.5
        area = 1.0
        if stage.scale:
            low, high = stage.scale
            area = low + (high - low) * self.chance(sample, f"scale{which}")
            # A full-sized box can move along one axis only. A smaller box needs a second number.
            across = self.chance(sample, f"across{which}") if stage.crop == "random" else 0.5
        is_flipped = self.chance(sample, "flip") < stage.flip if stage.flip else False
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
        loses_much = size_to_fill(sample) and cropped_share(size, crop.size) > 0.3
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


@contextmanager
def naming(found: dict[str, str], output: str) -> Iterator[None]:
    """Says which of several fields is broken."""
    try:
        yield
    except BrokenSample as error:
        where = f"in its {found[output]}: " if len(found) > 1 else ""
        raise BrokenSample(f"{where}{error}") from None


def size_to_fill(sample: Sample) -> Size | None:
    """The height and width of the sample's bucket."""
    bucket = sample.get(BUCKET)
    if bucket is None or isinstance(bucket, str):
        return None
    height, width = bucket[-2:]
    if height * width > PIXELS.value:
        PIXELS.check(height * width, f"The pixels of {bucket}, the bucket of {label(sample)}")
    return height, width
