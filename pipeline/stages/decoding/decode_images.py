"""The `decode_images` stage."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pipeline.base.arguments import check_int, number
from pipeline.base.errors import ArgumentError
from pipeline.base.sample import Sample, Size, is_reserved
from pipeline.chain.declarations import State
from pipeline.chain.links import all_links
from pipeline.media.crop import Crop, Framing
from pipeline.media.image.decoding import Colour, Method, Placing, decode
from pipeline.media.image.header import upright_size
from pipeline.media.image_lists import is_pattern
from pipeline.media.kinds import IMAGE
from pipeline.runtime.context import Context, Runner
from pipeline.stages.bucketing.tables.buckets import Buckets
from pipeline.stages.decoding.decoder import Decoder, DecodingStage, naming, size_to_fill
from pipeline.stages.decoding.decoding_threads import Task
from pipeline.stages.decoding.further_images import FurtherDecoder
from pipeline.stages.decoding.inputs import Inputs


class decode_images(DecodingStage):
    """Decodes each sample's image to upright sRGB, and resizes and crops it.

    The encoded field is replaced by `image`, a uint8 tensor of `[3, height, width]`. The stage also
    adds `original_size`, `crop_top_left` and `crop_box`. It raises rather than overwrite a field of
    your own, except for a path in `image`.

    The output has the size of the sample's bucket, or else `size`. The image is scaled to cover
    that size, and the excess is cropped. With neither, the image keeps its own size.

    A broken sample is dropped. Inside a batch, a stand-in replaces it and has `__filler__` set.
    See docs/decoding.md.

    Args:
        crop: "center" or "random". A random crop is seeded by the sample's address, pass and epoch.
        field: The field to decode, if a sample has several images. It may leave out the extension.
        into: Decodes `field` apart from the main image, into the field of this name. The bucket
            does not apply, and no other field is written. A pattern such as "ref*", or a field that
            holds a list, gives a list of images in natural order, which may be empty. See
            docs/decoding.md#further-images.
        fields: Several images to decode, as `{name: "bicubic" or "nearest"}`. All get the first
            image's crop and flip, so they must have its aspect ratio. Each is stored under the name
            that you give, which may leave out the extension. "nearest" keeps the values and
            channels of a mask or a depth map.
        size: The output size for samples without a bucket: the side of a square, a
            `(height, width)`, or a `Buckets`, from which each image takes its nearest size.
        flip: The probability of mirroring a sample left to right. It adds the field `flipped`.
        scale: `(low, high)`, to zoom in at random. The crop's area is multiplied by a factor drawn
            from this range.
        seed: Seeds the random crops, flips and scales.
        background: The `(red, green, blue)` colour behind transparent pixels.
        scaled_decode: Whether a large JPEG may be decoded at a reduced size, if the loss would not
            be visible.
        colors: "srgb" converts colour profiles, gamma and HDR to sRGB, as a viewer does. "stored"
            keeps the file's values. A "nearest" field is never converted.
        threads: How many threads decode at once. Items, counters and states are the same for any
            number, so it may change on a resume. See docs/decoding.md#threads.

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
        into: str | None = None,
        fields: Mapping[str, str] | None = None,
        size: int | Sequence[int] | Buckets | None = None,
        flip: float | None = None,
        scale: Sequence[float] | None = None,
        seed: int = 0,
        background: Colour = (255, 255, 255),
        scaled_decode: bool = True,
        colors: str = "srgb",
        threads: int = 1,
    ) -> None:
        super().__init__(crop, field, fields, size, flip, seed, colors, threads)
        _check_into(field, into)
        self.into = into
        if field and into:  # a survey runs it, since it changes which image gives the size
            self.traits = replace(
                self.traits, decodes=False, further_images=field, is_surveyed=True
            )
        self.scale = None if scale is None else _checked_scale(scale)
        self.background = _checked_colour(background)
        self.scaled_decode = bool(scaled_decode)
        self.methods = {
            name: Method(filter, self.background, self.scaled_decode, self.colors)
            for name, filter in (self.fields or {"image": "bicubic"}).items()
        }

    def config(self) -> State:
        into = {} if self.into is None else {"into": self.into}
        return super().config() | into | {"scale": self.scale}

    def settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {}
        if self.background != (255, 255, 255):
            settings["background"] = self.background
        if not self.scaled_decode:
            settings["scaled_decode"] = False
        return settings

    def run(self, items: Any, context: Context) -> Runner:
        if self.into is None:
            return _ImageDecoder(self, context)
        return FurtherDecoder(self, self.nearest_size, self.methods["image"], context)

    def nearest_size(self, data: bytes) -> Size | None:
        if self.table is None:
            return None
        height, width = upright_size(data)
        nearest: Size = self.table.nearest(height=height, width=width)
        return nearest


class _ImageDecoder(Decoder):
    def __init__(self, stage: decode_images, context: Context) -> None:
        names = tuple(stage.fields or ())
        has_payload = context.flow.has_payload
        inputs = Inputs(
            "decode_images()", "image", "image", IMAGE.fields_in, has_payload, stage.field, names
        )
        super().__init__(stage, inputs, context)
        self._stage = stage
        self._twins = 0  # the earlier stages that would draw the same numbers
        for link in all_links(list(context.link.earlier)):
            other = link.stage
            if isinstance(other, decode_images) and other.seed == stage.seed and not other.into:
                self._twins += 1

    def chance(self, task: Task, purpose: str) -> float:
        """Differs from the draws of any earlier `decode_images`, even if it has the same seed."""
        return super().chance(task, f"{purpose} {self._twins}" if self._twins else purpose)

    def decode(self, task: Task, found: dict[str, str], framing: Framing) -> tuple[Sample, Crop]:
        sample = task.sample
        images = {}
        first = None
        for name, method in self._stage.methods.items():
            data = sample[found[name]]
            with naming(found, name):
                size = None if first else size_to_fill(sample) or self._stage.nearest_size(data)
                placing = Placing(size, framing, first)
                decoded = decode(data, placing, method, self.allocator(task, name))
            images[name] = decoded.pixels
            first = first or decoded
        assert first is not None
        return images, first.crop


def _check_into(field: Any, into: Any) -> None:
    if into is None:
        if isinstance(field, str) and is_pattern(field):
            raise ArgumentError(f"The pattern {field!r} gives a list. Name its field with into=.")
    elif not (isinstance(field, str) and field):
        raise ArgumentError('into= needs field=, a name or a pattern such as "ref*"')
    elif not (isinstance(into, str) and into) or is_reserved(into):
        raise ArgumentError(f"into must be the name of a field of your own, not {into!r}")


def _checked_scale(scale: Any) -> tuple[float, float]:
    with suppress(TypeError, ValueError):
        low, high = (number("scale", share, 0, 1) for share in scale)
        if 0 < low <= high:
            return low, high
    raise ArgumentError(f"scale must be (low, high), with 0 < low <= high <= 1, not {scale!r}")


def _checked_colour(background: Any) -> Colour:
    is_triple = isinstance(background, (tuple, list)) and len(background) == 3
    if not is_triple or any(check_int("background", level, 0) > 255 for level in background):
        raise ArgumentError(f"background must be (red, green, blue), 0 to 255, not {background!r}")
    return background[0], background[1], background[2]
