"""The `decode_images` stage."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from pipeline.core.arguments import check_int, one_of
from pipeline.core.context import Context, Runner
from pipeline.core.declared import State, Traits
from pipeline.core.errors import ArgumentError, BrokenSample, DataError
from pipeline.core.limits import PIXELS
from pipeline.core.sample import BUCKET, Sample, Size, as_sample, label
from pipeline.formats.crop import cropped_share
from pipeline.formats.image import Colour, Decoded, decode
from pipeline.formats.image_header import image_fields
from pipeline.formats.kinds import IMAGE_EXTENSIONS, field_extension
from pipeline.formats.sizes import size_in
from pipeline.stages.converting import Converter, SeededStage
from pipeline.stages.decoding.missing_images import MissingImages, lack_of_image

_GEOMETRY = ("original_size", "crop_top_left", "crop_box")


class decode_images(SeededStage):
    """Replaces each sample's encoded image by `image`: uint8 CHW, upright RGB, bucket-sized.

    It goes after `bucket`. The image is scaled to cover the bucket and then cropped. It adds
    `original_size`, `crop_top_left` and `crop_box`. For a broken image a batch-mate stands in, with
    `__filler__` set.

    Args:
        crop: "center", or "random" for a crop that is seeded by the sample's address and pass.
        field: The encoded image, where a sample has several.
        seed: Part of the seed of random crops.
        background: The (red, green, blue) that transparency is laid over.
        scaled_decode: Whether a large JPEG may be decoded at a reduced size, where that will not
            show.

    Example:
        >>> samples = wds.DataPipeline(wp.shards("data/"), wp.split(), wp.read_tars())
        >>> data = samples.compose(wp.bucket(wp.Buckets([(32, 48)]), 4), wp.decode_images())
        >>> next(iter(data))[0]["image"].shape
        torch.Size([3, 32, 48])
    """

    kind = "decode_images"
    traits = Traits(is_surveyed=False)

    def __init__(
        self,
        crop: str = "center",
        field: str | None = None,
        *,
        seed: int = 0,
        background: Colour = (255, 255, 255),
        scaled_decode: bool = True,
    ) -> None:
        super().__init__()
        self.crop, self.field = one_of("crop", crop, ("center", "random")), field
        self.seed, self.scaled_decode = check_int("seed", seed, minimum=None), bool(scaled_decode)
        is_triple = isinstance(background, (tuple, list)) and len(background) == 3
        if not is_triple or any(check_int("background", level, 0) > 255 for level in background):
            raise ArgumentError(f"background is (red, green, blue), 0 to 255, not {background!r}")
        self.background: Colour = (background[0], background[1], background[2])

    def config(self) -> State:
        return {"crop": self.crop, "field": self.field, "seed": self.seed}

    def run(self, items: Any, context: Context) -> Runner:
        return _Decoder(self, context)


class _Decoder(Converter):
    def __init__(self, stage: decode_images, context: Context) -> None:
        super().__init__(context)
        self._stage = stage
        self._missing = MissingImages(stage.field)
        self._has_warned = False

    def convert_item(self, item: Any, convert: Callable[[Sample], Sample | None]) -> Any:
        is_batch = isinstance(item, list)
        samples = [as_sample(s, "decode_images()") for s in (item if is_batch else [item])]
        self._missing.check(samples, [bool(self._field_of(s)) for s in samples], is_batch)
        return super().convert_item(item, self._convert_and_count)

    def _convert_and_count(self, sample: Sample) -> Sample:
        """Only now is the true size known: `bucket` may have gone by a stated one, or by none."""
        decoded = self.convert(sample)
        if (bucket := _size_of(sample)) is None:
            return decoded
        size = decoded["original_size"]
        self.context.counts["decoded"] += 1
        self.context.counts["decoded_crop"] += cropped_share(size, bucket)
        with suppress(BrokenSample):
            if (stated := size_in(sample)) and stated != size:
                self._note_wrong_size(sample, stated, size)
        return decoded

    def _note_wrong_size(self, sample: Sample, stated: Size, size: Size) -> None:
        self.context.counts["wrong_size"] += 1
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"The height and width of {label(sample)} are given as {stated}, but its image is "
                f"{size}. A bucket that is chosen by a wrong size crops more. Check the order of "
                "fields=, or index the data again. stats() counts such samples as wrong_size.",
                stacklevel=1,
            )

    def convert(self, sample: Sample) -> Sample:
        stage, field, place = self._stage, self._field_of(sample), 0.5
        if field is None:
            raise BrokenSample(lack_of_image(sample, stage.field))
        _check_names_are_free(sample, field)
        if stage.crop == "random":
            place = self.seed_for(sample, stage.seed, "crop") / 2**64
        decoded = decode(
            sample[field], _size_of(sample), place, stage.background, stage.scaled_decode
        )
        return _with_image(sample, [field], decoded)

    def _field_of(self, sample: Sample) -> str | None:
        """Where the encoded image is, or None if the sample lacks one."""
        wanted = self._stage.field
        found = image_fields(sample) if wanted is None else [wanted] * (wanted in sample)
        if len(found) > 1:
            raise DataError(f"{label(sample)} has several images, {found}. Choose one with field=.")
        if found and isinstance(sample[found[0]], bytes):
            return found[0]
        if not self.context.flow.has_payload or (found and isinstance(sample[found[0]], str)):
            raise ArgumentError(
                f"decode_images() needs encoded bytes, and {label(sample)} has none. Put fetch() "
                "before it, and name the field that fetch() fills, or none."
            )
        if early := found or (_decoded_fields(sample) if wanted is None else []):
            raise ArgumentError(
                f"decode_images() needs encoded bytes, but the {early[0]} of {label(sample)} is "
                f"a {type(sample[early[0]]).__name__} already. Remove the stage that decodes it "
                "earlier, such as wds.decode()."
            )
        return None

    def blank(self, sample: Sample) -> Sample:
        height, width = size = _size_of(sample) or (64, 64)
        image = torch.tensor(self._stage.background, dtype=torch.uint8).repeat(height, width, 1)
        encoded = image_fields(sample) if self._stage.field is None else [self._stage.field]
        return _with_image(
            sample, encoded, Decoded(image.permute(2, 0, 1), size, (0, 0, width, height))
        )


def _decoded_fields(sample: Sample) -> list[str]:
    return [
        name
        for name, value in sample.items()
        if isinstance(value, Image)
        or (
            isinstance(value, (torch.Tensor, np.ndarray))
            and (name == "image" or field_extension(name) in IMAGE_EXTENSIONS)
        )
    ]


def _check_names_are_free(sample: Sample, field: str) -> None:
    # Text in `image` is the path that fetch() has followed, and the picture takes its place.
    taken = ["image"] * (field != "image" and not isinstance(sample.get("image"), str | None))
    geometry = [name for name in _GEOMETRY if name in sample]
    # These describe `image`. Once that has been renamed, they go on to describe the next.
    if 0 < len(geometry) < len(_GEOMETRY) and not any(map(torch.is_tensor, sample.values())):
        taken += geometry
    if taken:
        raise ArgumentError(
            f"decode_images() would overwrite the {taken[0]} of {label(sample)}. Rename that field "
            "before it, with wds.rename(), or with map_samples() inside batches."
        )


def _size_of(sample: Sample) -> Size | None:
    bucket = sample.get(BUCKET)
    if bucket is None or isinstance(bucket, str):
        return None
    if (pixels := bucket[0] * bucket[1]) > PIXELS.value:
        PIXELS.check(pixels, f"The pixels of {bucket}, the bucket of {label(sample)}")
    return bucket[0], bucket[1]


def _with_image(sample: Sample, replaced: list[str], decoded: Decoded) -> Sample:
    image, original_size, (left, top, right, bottom) = decoded
    _, height, width = image.shape
    return {name: value for name, value in sample.items() if name not in replaced} | {
        "image": image,
        "original_size": original_size,
        "crop_top_left": (
            round(top * height / (bottom - top)),
            round(left * width / (right - left)),
        ),
        "crop_box": decoded.box,
    }
