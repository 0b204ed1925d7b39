"""The `decode_videos` stage."""

import math
from typing import Any

import torch

from pipeline.base.arguments import one_of
from pipeline.base.errors import ArgumentError, BrokenSample
from pipeline.base.limits import CLIP_PIXELS
from pipeline.base.sample import BUCKET, FPS, Sample, address_of, label, loader_of
from pipeline.chain.declarations import State
from pipeline.media.crop import Crop, Framing, crop_of
from pipeline.media.description import Describer
from pipeline.media.image import decoding as image
from pipeline.media.kinds import IMAGE, VIDEO
from pipeline.media.video.decoding import Excerpt, decode
from pipeline.media.video.track import pyav
from pipeline.runtime.context import Context, Runner
from pipeline.stages.decoding.decoder import Decoder, DecodingStage, size_to_fill
from pipeline.stages.decoding.inputs import GEOMETRY, Inputs, decoded_tensors

_PLACES = {"first": 0.0, "middle": 0.5}


class decode_videos(DecodingStage):
    """Decodes each sample's clip to upright sRGB frames, and resizes and crops them.

    The encoded field is replaced by `video`, a uint8 tensor of `[3, frames, height, width]`. An
    image becomes a clip of one frame. The stage also adds `start_seconds`, `original_size`,
    `crop_top_left` and `crop_box`. It needs PyAV, from the `video` extra.

    Put it after `bucket`. The sample's bucket sets the number of frames and their size, and the
    bucket table's `fps` sets the rate at which they are sampled. If the bucket gives no length or
    no size, the clip keeps its own.

    A broken sample is dropped. Inside a batch, a stand-in replaces it and has `__filler__` set.
    See docs/video.md#decoding.

    Args:
        start: Which part of the clip to take: "first", "middle" or "random". A random start is
            seeded by the sample's address, pass and epoch. If an earlier `decode_videos` has
            decoded another clip of the sample, "middle" and "random" take that clip's start.
        crop: "center" or "random". All frames of a clip get the same crop.
        field: The field to decode, if a sample has several clips.
        seed: Seeds the random starts and crops.
        colors: "srgb" converts HDR and other colour spaces to sRGB, and puts transparent pixels
            over white, as a player does. "stored" keeps the file's values.

    Example:
        >>> samples = wds.DataPipeline(wp.shards("data/"), wp.split(), wp.read_tars())
        >>> table = wp.Buckets([(32, 48)]).with_frames([1, 17], fps=16)
        >>> next(iter(samples.compose(wp.bucket(table, 4), wp.decode_videos())))[0]["video"].shape
        torch.Size([3, 1, 32, 48])
    """

    kind = "decode_videos"

    def __init__(
        self,
        start: str = "random",
        crop: str = "center",
        field: str | None = None,
        seed: int = 0,
        *,
        colors: str = "srgb",
    ) -> None:
        super().__init__(crop, field, seed, colors)
        self.start = one_of("start", start, ("random", *_PLACES))
        pyav()

    def config(self) -> State:
        return super().config() | {"start": self.start}

    def run(self, items: Any, context: Context) -> Runner:
        return _VideoDecoder(self, context)


class _VideoDecoder(Decoder):
    notes = (*GEOMETRY, "start_seconds")

    def __init__(self, stage: decode_videos, context: Context) -> None:
        has_payload = context.flow.has_payload
        inputs = Inputs(
            "decode_videos()", "video", "image or clip", _encoded_fields, has_payload, stage.field
        )
        super().__init__(stage, inputs, context)
        self._start = stage.start
        self._colors = stage.colors

    def decode(
        self, sample: Sample, found: dict[str, str], framing: Framing
    ) -> tuple[Sample, Crop]:
        data = sample[found["video"]]
        size = size_to_fill(sample)
        frames = _frames_to_fill(sample)
        allocate = self.allocator("video")
        start = self._earlier_start(sample)
        if VIDEO.fields_in({found["video"]: data}):
            loader = loader_of(sample)
            if frames == 1 and isinstance(loader, Describer):
                loader.check_length_was_known(sample)
            place = _PLACES[self._start] if self._start in _PLACES else self.chance(sample, "start")
            excerpt = Excerpt(frames, sample.get(FPS), place, start)
            clip = decode(data, excerpt.choose, size, framing, allocate, self._colors)
            return {"video": clip.video, "start_seconds": clip.start_seconds}, clip.crop
        if frames not in (None, 1):
            raise BrokenSample(f"it is an image, and its bucket needs {frames} frames")
        method = image.Method(colors=self._colors)
        still = image.decode(
            data, size, framing, method, lambda shape: allocate((3, 1, *shape[1:]))[:, 0]
        )
        return {"video": still.image[:, None], "start_seconds": start or 0.0}, still.crop

    def _earlier_start(self, sample: Sample) -> float | None:
        """Returns the start of a clip that an earlier stage decoded, if this one must share it."""
        clips = [tensor for tensor in decoded_tensors(sample) if tensor.ndim == 4]
        if "start_seconds" in sample and not clips:  # then the field is the user's own
            raise self.inputs.would_overwrite(sample, "start_seconds")
        if self._start == "first":
            return None
        if "start_seconds" in sample:
            return float(sample["start_seconds"])
        if any(clip.dtype == torch.uint8 and len(clip) == 3 for clip in clips):
            raise ArgumentError(
                f"decode_videos() must start where the decoded clip of {label(sample)} starts, but "
                'the sample has no start_seconds. Keep that field, or pass start="first".'
            )
        return None

    def chance(self, sample: Sample, purpose: str) -> float:
        # Without an address and a pass, a draw depends on how many samples this stage has seen.
        # An earlier stage has seen more if it dropped any, so read the draw off its crop.
        is_counted = not (address_of(sample) and self.context.flow.has_passes)
        has_notes = all(name in sample for name in self.notes)
        if purpose == "crop" and is_counted and has_notes:
            return _place_of_crop(sample)
        return super().chance(sample, purpose)


def _place_of_crop(sample: Sample) -> float:
    """Returns where the sample's `crop_box` lies, from 0 to 1, on the axis where it can move."""
    height, width = sample["original_size"]
    left, top, _, _ = sample["crop_box"]
    _, _, columns, rows = crop_of((height, width), size_to_fill(sample), Framing(0, 0)).box
    if height - rows > width - columns:
        return float((top + 0.5) / (height - rows + 1))
    return float((left + 0.5) / (width - columns + 1))


def _encoded_fields(sample: Sample) -> list[str]:
    return VIDEO.fields_in(sample) or IMAGE.fields_in(sample)


def _frames_to_fill(sample: Sample) -> int | None:
    bucket = sample.get(BUCKET)
    if bucket is None or isinstance(bucket, str) or len(bucket) < 3:
        return None
    pixels = math.prod(bucket)
    if pixels > CLIP_PIXELS.value:
        CLIP_PIXELS.check(pixels, f"The pixels of {bucket}, the bucket of {label(sample)}")
    return int(bucket[0])
