"""What `decode_images` and `decode_videos` share: finding the field, the crop, and the counts."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from pipeline.core.arguments import check_int, one_of
from pipeline.core.context import Context
from pipeline.core.declared import State, Traits
from pipeline.core.errors import ArgumentError, BrokenSample, DataError
from pipeline.core.limits import PIXELS
from pipeline.core.sample import BUCKET, Sample, Size, as_sample, label
from pipeline.formats.crop import Box, cropped_share
from pipeline.formats.kinds import IMAGE_EXTENSIONS, field_extension
from pipeline.formats.sizes import size_in
from pipeline.stages.converting import Converter, SeededStage
from pipeline.stages.decoding.missing_images import MissingImages

_GEOMETRY = ("original_size", "crop_top_left", "crop_box")


class DecodingStage(SeededStage):
    traits = Traits(is_surveyed=False)

    def __init__(self, crop: str, field: str | None, seed: int) -> None:
        super().__init__()
        self.crop, self.field = one_of("crop", crop, ("center", "random")), field
        self.seed = check_int("seed", seed, minimum=None)

    def config(self) -> State:
        return {"crop": self.crop, "field": self.field, "seed": self.seed}


class Decoder(Converter):
    output: str  # the field that it fills
    takes: str  # what messages call its input

    def __init__(self, stage: DecodingStage, context: Context) -> None:
        super().__init__(context)
        self._field, self._seed, self._name = stage.field, stage.seed, f"{stage.kind}()"
        self._crops_at_random = stage.crop == "random"
        self._missing = MissingImages(self._name, self.takes, stage.field)
        self._has_warned = False

    def encoded_fields(self, sample: Sample) -> list[str]:
        raise NotImplementedError

    def decode(self, sample: Sample, field: str, place: float) -> Sample:
        """The fields to add. `place` is where to crop, from 0 to 1."""
        raise NotImplementedError

    def blank_fields(self, sample: Sample) -> Sample:
        raise NotImplementedError

    def convert_item(self, item: Any, convert: Callable[[Sample], Sample | None]) -> Any:
        is_batch = isinstance(item, list)
        samples = [as_sample(s, self._name) for s in (item if is_batch else [item])]
        self._missing.check(samples, [bool(self._field_of(s)) for s in samples], is_batch)
        return super().convert_item(item, self._convert_and_count)

    def _convert_and_count(self, sample: Sample) -> Sample:
        """Only now is the true size known: `bucket` may have gone by a stated one, or by none."""
        decoded = self.convert(sample)
        if (bucket := size_to_fill(sample)) is None:
            return decoded
        crop = cropped_share(decoded["original_size"], bucket)
        self.context.counts["decoded"] += 1
        self.context.counts["decoded_crop"] += crop
        self.context.note_largest("decoded_crop", crop)
        if complaint := self.wrong_size(sample, decoded["original_size"]):
            self.context.counts["wrong_size"] += 1
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"{complaint} stats() counts such samples as wrong_size.", stacklevel=1
                )
        return decoded

    def wrong_size(self, sample: Sample, size: Size) -> str | None:
        with suppress(BrokenSample):
            if (stated := size_in(sample)) and stated != size:
                return (
                    f"The height and width of {label(sample)} are given as {stated}, but its "
                    f"{self.output} is {size}. A bucket that is chosen by a wrong size crops more. "
                    "Check the order of fields=, or index the data again."
                )
        return None

    def convert(self, sample: Sample) -> Sample:
        if (field := self._field_of(sample)) is None:
            raise BrokenSample(self._missing.lack_in(sample))
        self._check_names_are_free(sample, field)
        place = self.chance(sample, "crop") if self._crops_at_random else 0.5
        return _without(sample, [field]) | self.decode(sample, field, place)

    def chance(self, sample: Sample, purpose: str) -> float:
        return self.seed_for(sample, self._seed, purpose) / 2**64

    def blank(self, sample: Sample) -> Sample:
        encoded = self.encoded_fields(sample) if self._field is None else [self._field]
        return _without(sample, encoded) | self.blank_fields(sample)

    def _field_of(self, sample: Sample) -> str | None:
        """Where the encoded picture is, or None if the sample lacks one."""
        wanted = self._field
        found = self.encoded_fields(sample) if wanted is None else [wanted] * (wanted in sample)
        if len(found) > 1:
            raise DataError(
                f"{label(sample)} has several {self.output}s, {found}. Choose one with field=."
            )
        if found and isinstance(sample[found[0]], bytes):
            return found[0]
        if not self.context.flow.has_payload or (found and isinstance(sample[found[0]], str)):
            raise ArgumentError(
                f"{self._name} needs encoded bytes, and {label(sample)} has none. Put fetch() "
                "before it, and name the field that fetch() fills, or none."
            )
        if early := found or (self._decoded_fields(sample) if wanted is None else []):
            raise ArgumentError(
                f"{self._name} needs encoded bytes, but the {early[0]} of {label(sample)} is "
                f"a {type(sample[early[0]]).__name__} already. Remove the stage that decodes it "
                "earlier, such as wds.decode()."
            )
        return None

    def _decoded_fields(self, sample: Sample) -> list[str]:
        return [
            name
            for name, value in sample.items()
            if isinstance(value, Image)
            or (
                isinstance(value, (torch.Tensor, np.ndarray))
                and (name in ("image", self.output) or field_extension(name) in IMAGE_EXTENSIONS)
            )
        ]

    def _check_names_are_free(self, sample: Sample, field: str) -> None:
        # Text there is the path that fetch() has followed, and the picture takes its place.
        output = self.output
        taken = [output] * (field != output and not isinstance(sample.get(output), str | None))
        names = (*_GEOMETRY, *["start_seconds"] * (output == "video"))
        geometry = [name for name in names if name in sample]
        # These describe the output. Once that has been renamed, they go on to describe the next.
        is_ours = set(_GEOMETRY) <= set(geometry) or any(map(torch.is_tensor, sample.values()))
        if taken := taken + geometry * (not is_ours):
            raise ArgumentError(
                f"{self._name} would overwrite the {taken[0]} of {label(sample)}. Rename that "
                "field before it, with wds.rename(), or with map_samples() inside batches."
            )


def size_to_fill(sample: Sample) -> Size | None:
    """The height and width of the sample's bucket."""
    bucket = sample.get(BUCKET)
    if bucket is None or isinstance(bucket, str):
        return None
    if (pixels := bucket[-2] * bucket[-1]) > PIXELS.value:
        PIXELS.check(pixels, f"The pixels of {bucket}, the bucket of {label(sample)}")
    return bucket[-2], bucket[-1]


def geometry(pixels: torch.Tensor, original_size: Size, box: Box) -> Sample:
    (height, width), (left, top, right, bottom) = pixels.shape[-2:], box
    top_left = round(top * height / (bottom - top)), round(left * width / (right - left))
    return dict(zip(_GEOMETRY, (original_size, top_left, box), strict=True))


def _without(sample: Sample, fields: list[str]) -> Sample:
    return {name: value for name, value in sample.items() if name not in fields}
