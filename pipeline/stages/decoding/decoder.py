"""The base classes of `decode_images` and `decode_videos`: crop choices, crop fields and stats."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from pipeline.base.arguments import check_int, one_of
from pipeline.base.errors import BrokenSample
from pipeline.base.limits import PIXELS
from pipeline.base.sample import BUCKET, Sample, Size, as_sample, label
from pipeline.chain.declarations import State
from pipeline.chain.traits import Traits
from pipeline.media.crop import Crop, Framing, cropped_share, have_one_shape
from pipeline.media.resize import Allocate, new_pixels
from pipeline.media.stated import size_in
from pipeline.runtime.context import Context
from pipeline.runtime.guards import LastingShare
from pipeline.stages.decoding.inputs import GEOMETRY, Inputs
from pipeline.stages.decoding.missing_images import MissingImages
from pipeline.stages.per_sample import Converter, SeededStage
from pipeline.stages.stacking import Rows


class DecodingStage(SeededStage):
    traits = Traits(is_surveyed=False)
    flip: float | None = None
    scale: tuple[float, float] | None = None

    def __init__(self, crop: str, field: str | None, seed: int, colors: str = "srgb") -> None:
        super().__init__()
        self.crop, self.field = one_of("crop", crop, ("center", "random")), field
        self.seed = check_int("seed", seed, minimum=None)
        self.colors = one_of("colors", colors, ("srgb", "stored"))

    def config(self) -> State:
        return {"crop": self.crop, "field": self.field, "seed": self.seed, "colors": self.colors}

    def framing(self, chance: Callable[[str], float]) -> Framing:
        """Chooses a sample's crop and flip.

        `chance(purpose)` returns a random number from 0 to 1, seeded by the sample and the purpose.
        """
        down = across = chance("crop") if self.crop == "random" else 0.5
        area = 1.0
        if self.scale:
            low, high = self.scale
            area = low + (high - low) * chance("scale")
            # A full-sized box can move along one axis only. A smaller box needs a second number.
            across = chance("across") if self.crop == "random" else 0.5
        return Framing(down, across, area, bool(self.flip and chance("flip") < self.flip))


class Decoder(Converter):
    notes: tuple[str, ...] = GEOMETRY  # the fields that the stage adds to describe its outputs

    def __init__(self, stage: DecodingStage, inputs: Inputs, context: Context) -> None:
        super().__init__(context)
        self._base, self.inputs, self._missing = stage, inputs, MissingImages(inputs)
        self.notes += ("flipped",) * (stage.flip is not None)
        self._has_warned, self._is_stacked = False, context.link.is_stacked_later
        self._rows: dict[str, Rows] | None = None  # by output, while a batch is being decoded
        self._misplaced = LastingShare("lost much of their area because of a wrong size")

    def decode(
        self, sample: Sample, found: dict[str, str], framing: Framing
    ) -> tuple[Sample, Crop]:
        """Returns the outputs and their crop. `found` maps each output to its encoded field."""
        raise NotImplementedError

    def allocator(self, output: str) -> Allocate:
        """Returns the allocator for an output. If possible, it returns rows of the final batch."""
        return new_pixels if self._rows is None else self._rows[output]

    def is_cropped(self, sample: Sample) -> bool:
        return not isinstance(sample.get(BUCKET), str | None)

    def convert_item(self, item: Any, convert: Callable[[Sample], Sample | None]) -> Any:
        is_batch, has_payload = isinstance(item, list), self.context.flow.has_payload
        samples = [as_sample(s, self.inputs.stage) for s in (item if is_batch else [item])]
        found = [bool(self.inputs.find(sample, has_payload)) for sample in samples]
        self._missing.check(samples, found, is_batch)
        # Without a size to fill, the outputs may differ in shape, so they cannot share a block.
        if self._is_stacked and is_batch and samples and self.is_cropped(samples[0]):
            self._rows = defaultdict(lambda: Rows(len(samples)))
        try:
            return super().convert_item(item, self._convert_and_count)
        finally:
            self._rows = None

    def _convert_and_count(self, sample: Sample) -> Sample:
        """Decodes a sample, and counts its crop in the stats.

        Only decoding reveals the true size. `bucket` may have used a stated size, or none.
        """
        decoded, crop = self._decoded(sample)
        if not self.is_cropped(sample):
            return decoded
        self.context.counts["decoded"] += 1
        self.context.counts["decoded_crop"] += crop.lost_share
        self.context.note_largest("decoded_crop", crop.lost_share)
        complaint = self.wrong_size(sample, crop.original_size)
        if complaint and _is_in_a_wrong_bucket(sample, crop):
            self._misplaced.add(1, 1, complaint)
        else:
            self._misplaced.add(1)
        if complaint:
            self.context.counts["wrong_size"] += 1
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"{complaint} stats() counts such samples as wrong_size.", stacklevel=1
                )
        return decoded

    def wrong_size(self, sample: Sample, size: Size) -> str | None:
        """Returns a warning if the sample's stated size differs from `size`, its true size."""
        with suppress(BrokenSample):
            if (stated := size_in(sample)) and stated != size:
                return (
                    f"The height and width of {label(sample)} are given as {stated}, but its "
                    f"{self.inputs.output} is {size}. A wrong size can select a bucket that "
                    "crops more. Check the order of the columns in read_records(fields=), or index "
                    "the data again."
                )
        return None

    def convert(self, sample: Sample) -> Sample:
        return self._decoded(sample)[0]

    def convert_out_of_turn(self, sample: Sample) -> Sample:
        self._rows = None  # the broken samples may have used them up
        return self.convert(sample)

    def _decoded(self, sample: Sample) -> tuple[Sample, Crop]:
        if (found := self.inputs.find(sample, self.context.flow.has_payload)) is None:
            raise BrokenSample(self.inputs.why_missing(sample))
        self.inputs.check_names_are_free(sample, found.values(), self.notes)
        framing = self._base.framing(lambda purpose: self.chance(sample, purpose))
        outputs, crop = self.decode(sample, found, framing)
        return _without(sample, found.values()) | outputs | self._notes_on(crop), crop

    def chance(self, sample: Sample, purpose: str) -> float:
        return self.seed_for(sample, self._base.seed, purpose) / 2**64

    def _notes_on(self, crop: Crop) -> Sample:
        notes = dict(zip(GEOMETRY, (crop.original_size, crop.top_left, crop.box), strict=True))
        return notes if self._base.flip is None else notes | {"flipped": crop.is_flipped}


def size_to_fill(sample: Sample) -> Size | None:
    """The height and width of the sample's bucket."""
    bucket = sample.get(BUCKET)
    if bucket is None or isinstance(bucket, str):
        return None
    if (pixels := bucket[-2] * bucket[-1]) > PIXELS.value:
        PIXELS.check(pixels, f"The pixels of {bucket}, the bucket of {label(sample)}")
    return bucket[-2], bucket[-1]


def _is_in_a_wrong_bucket(sample: Sample, crop: Crop) -> bool:
    """Whether the sample states a wrong aspect ratio, and its bucket crops over 30% of it."""
    if size_to_fill(sample) and cropped_share(crop.original_size, crop.size) > 0.3:
        with suppress(BrokenSample):
            return not have_one_shape(size_in(sample) or crop.original_size, crop.original_size)
    return False


def _without(sample: Sample, fields: Collection[str]) -> Sample:
    return {name: value for name, value in sample.items() if name not in fields}
