"""The base classes of `decode_images` and `decode_videos`: crop choices, crop fields and stats."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from pipeline.base.arguments import check_int, one_of
from pipeline.base.errors import BrokenSample, warn
from pipeline.base.limits import PIXELS
from pipeline.base.sample import BUCKET, Sample, Size, as_sample, label
from pipeline.chain.declarations import State
from pipeline.chain.links import all_links
from pipeline.chain.traits import CONVERTER_TRAITS
from pipeline.media.crop import Crop, Framing, cropped_share, have_one_shape
from pipeline.media.resize import Allocate, new_pixels
from pipeline.media.stated import size_in
from pipeline.runtime.context import Context
from pipeline.runtime.guards import LastingShare
from pipeline.stages.decoding.inputs import GEOMETRY, Inputs
from pipeline.stages.per_sample import Converter, SeededStage
from pipeline.stages.stacking import RowAllocator


class DecodingStage(SeededStage):
    traits = replace(CONVERTER_TRAITS, is_surveyed=False, decodes=True)
    into: str | None = None
    flip: float | None = None
    scale: tuple[float, float] | None = None

    def __init__(self, crop: str, field: str | None, seed: int, colors: str) -> None:
        super().__init__()
        self.crop = one_of("crop", crop, ("center", "random"))
        self.field = field
        self.seed = check_int("seed", seed, minimum=None)
        self.colors = one_of("colors", colors, ("srgb", "stored"))

    def config(self) -> State:
        return {"crop": self.crop, "field": self.field, "seed": self.seed, "colors": self.colors}


class Decoder(Converter):
    notes: tuple[str, ...] = GEOMETRY  # the fields that the stage adds to describe its outputs

    def __init__(self, stage: DecodingStage, inputs: Inputs, context: Context) -> None:
        super().__init__(context)
        self._base = stage
        self.inputs = inputs
        for link in all_links(context.link.earlier):
            if isinstance(link.stage, DecodingStage) and link.stage.into:
                inputs.further.add(link.stage.into)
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
        return not isinstance(sample.get(BUCKET), str | None)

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
        return None if stated == size else stated


def size_to_fill(sample: Sample) -> Size | None:
    """The height and width of the sample's bucket."""
    bucket = sample.get(BUCKET)
    if bucket is None or isinstance(bucket, str):
        return None
    height, width = bucket[-2:]
    if height * width > PIXELS.value:
        PIXELS.check(height * width, f"The pixels of {bucket}, the bucket of {label(sample)}")
    return height, width
