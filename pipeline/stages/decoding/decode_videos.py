"""The `decode_videos` stage."""

from typing import Any

import torch

from pipeline.core.arguments import one_of
from pipeline.core.context import Context, Runner
from pipeline.core.declared import State
from pipeline.core.errors import BrokenSample
from pipeline.core.limits import CLIP_PIXELS
from pipeline.core.sample import BUCKET, FPS, Sample, Size, address_of, label
from pipeline.formats import image
from pipeline.formats.image_header import image_fields
from pipeline.formats.video.decoding import Window, decode
from pipeline.formats.video.fields import clip_fields, is_clip
from pipeline.formats.video.track import pyav
from pipeline.stages.decoding.decoder import Decoder, DecodingStage, geometry, size_to_fill

_WHITE = (255, 255, 255)
_PLACES = {"first": 0.0, "middle": 0.5}


class decode_videos(DecodingStage):
    """Replaces each sample's clip or image by `video`: uint8 [3, frames, height, width], upright.

    It goes after `bucket`, and takes the frames nearest to start + i / fps, at the table's rate. An
    image is one frame. It adds what `decode_images` adds, and `start_seconds`. For a broken clip a
    batch-mate stands in, with `__filler__` set. It needs the extra `video`.

    Args:
        start: "first", "middle", or "random" for a start that is seeded by the sample's address
            and pass.
        crop: "center", or "random" for a crop that is seeded likewise. All frames get the same.
        field: The encoded clip, where a sample has several.
        seed: Part of the seed of random starts and crops.

    Example:
        >>> samples = wds.DataPipeline(wp.shards("data/"), wp.split(), wp.read_tars())
        >>> table = wp.Buckets([(32, 48)]).with_frames([1, 17], fps=16)
        >>> next(iter(samples.compose(wp.bucket(table, 4), wp.decode_videos())))[0]["video"].shape
        torch.Size([3, 1, 32, 48])
    """

    kind = "decode_videos"

    def __init__(
        self, start: str = "random", crop: str = "center", field: str | None = None, seed: int = 0
    ) -> None:
        super().__init__(crop, field, seed)
        self.start = one_of("start", start, ("random", *_PLACES))
        pyav()

    def config(self) -> State:
        return super().config() | {"start": self.start}

    def run(self, items: Any, context: Context) -> Runner:
        return _VideoDecoder(self, context)


class _VideoDecoder(Decoder):
    output, takes = "video", "image or clip"

    def __init__(self, stage: decode_videos, context: Context) -> None:
        super().__init__(stage, context)
        self._start = stage.start

    def encoded_fields(self, sample: Sample) -> list[str]:
        return clip_fields(sample) or image_fields(sample)

    def decode(self, sample: Sample, field: str, place: float) -> Sample:
        data, size, frames = sample[field], size_to_fill(sample), _frames_to_fill(sample)
        if is_clip(field, data):
            start = (
                self.chance(sample, "start") if self._start == "random" else _PLACES[self._start]
            )
            video, original_size, box, seconds = decode(
                data, Window(frames, sample.get(FPS), start), size, place
            )
            return {"video": video, **geometry(video, original_size, box), "start_seconds": seconds}
        if frames not in (None, 1):
            raise BrokenSample(f"it is an image, and its bucket needs {frames} frames")
        still = image.decode(data, size, place, _WHITE, scaled_decode=True)
        return {
            "video": still.image[:, None].contiguous(),
            **geometry(*still),
            "start_seconds": 0.0,
        }

    def wrong_size(self, sample: Sample, size: Size) -> str | None:
        address = address_of(sample)
        indexed = address and address[0].indexed
        if (
            indexed
            and not indexed.knows_clips
            and clip_fields(sample)
            and _frames_to_fill(sample) == 1
        ):
            return (
                f"The sidecar of {label(sample)} does not tell its length, so the clip was taken "
                "for an image. Run `wds-pipeline index` again."
            )
        return super().wrong_size(sample, size)

    def blank_fields(self, sample: Sample) -> Sample:
        height, width = size = size_to_fill(sample) or (64, 64)
        video = torch.full((3, _frames_to_fill(sample) or 1, *size), 255, dtype=torch.uint8)
        return {
            "video": video,
            **geometry(video, size, (0, 0, width, height)),
            "start_seconds": 0.0,
        }


def _frames_to_fill(sample: Sample) -> int | None:
    bucket = sample.get(BUCKET)
    if bucket is None or isinstance(bucket, str) or len(bucket) < 3:
        return None
    if (pixels := bucket[0] * bucket[1] * bucket[2]) > CLIP_PIXELS.value:
        CLIP_PIXELS.check(pixels, f"The pixels of {bucket}, the bucket of {label(sample)}")
    return int(bucket[0])
