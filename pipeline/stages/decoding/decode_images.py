"""The `decode_images` stage."""

from typing import Any

import torch

from pipeline.core.arguments import check_int
from pipeline.core.context import Context, Runner
from pipeline.core.errors import ArgumentError
from pipeline.core.sample import Sample
from pipeline.formats.image import Colour, decode
from pipeline.formats.image_header import image_fields
from pipeline.stages.decoding.decoder import Decoder, DecodingStage, geometry, size_to_fill


class decode_images(DecodingStage):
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

    def __init__(
        self,
        crop: str = "center",
        field: str | None = None,
        *,
        seed: int = 0,
        background: Colour = (255, 255, 255),
        scaled_decode: bool = True,
    ) -> None:
        super().__init__(crop, field, seed)
        self.scaled_decode = bool(scaled_decode)
        is_triple = isinstance(background, (tuple, list)) and len(background) == 3
        if not is_triple or any(check_int("background", level, 0) > 255 for level in background):
            raise ArgumentError(f"background is (red, green, blue), 0 to 255, not {background!r}")
        self.background: Colour = (background[0], background[1], background[2])

    def run(self, items: Any, context: Context) -> Runner:
        return _ImageDecoder(self, context)


class _ImageDecoder(Decoder):
    output = takes = "image"

    def __init__(self, stage: decode_images, context: Context) -> None:
        super().__init__(stage, context)
        self._stage = stage

    def encoded_fields(self, sample: Sample) -> list[str]:
        return image_fields(sample)

    def decode(self, sample: Sample, field: str, place: float) -> Sample:
        stage, size = self._stage, size_to_fill(sample)
        decoded = decode(sample[field], size, place, stage.background, stage.scaled_decode)
        return {"image": decoded.image, **geometry(*decoded)}

    def blank_fields(self, sample: Sample) -> Sample:
        height, width = size = size_to_fill(sample) or (64, 64)
        colour = torch.tensor(self._stage.background, dtype=torch.uint8)
        image = colour.repeat(height, width, 1).permute(2, 0, 1)
        return {"image": image, **geometry(image, size, (0, 0, width, height))}
