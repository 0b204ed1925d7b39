"""The `decode_videos` stage."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from pipeline.base.arguments import check_int, one_of
from pipeline.base.errors import ArgumentError, BrokenSample
from pipeline.base.limits import CLIP_PIXELS, MEMBER_BYTES
from pipeline.base.sample import BUCKET, FPS, WINDOW, Sample, Size, address_of, label, loader_of
from pipeline.chain.declarations import State
from pipeline.media.crop import Crop, Framing, crop_of
from pipeline.media.description import Describer, Description
from pipeline.media.image.decoding import Method, Placing
from pipeline.media.kinds import IMAGE, VIDEO
from pipeline.media.video.decoding import OpenClip, open_clip
from pipeline.media.video.excerpts import Excerpt, Numbers, frames_at, shared_window
from pipeline.media.video.sound import decode_sound, own_rate
from pipeline.media.video.time_window import Seconds, TimeWindow
from pipeline.media.video.track import pyav
from pipeline.runtime.context import Context, Runner
from pipeline.stages.bucketing.tables.buckets import Buckets, table_of
from pipeline.stages.decoding.decoder import Decoder, DecodingStage, naming, size_to_fill
from pipeline.stages.decoding.decoding_threads import Task
from pipeline.stages.decoding.inputs import GEOMETRY, Inputs, decoded_tensors

_PLACES = {"first": 0.0, "middle": 0.5}
_SOUND = ("audio", "has_audio")


class decode_videos(DecodingStage):
    """Decodes each sample's clip to upright sRGB frames, and resizes and crops them.

    The encoded field is replaced by `video`, a uint8 tensor of `[3, frames, height, width]`. An
    image becomes a clip of one frame. The stage also adds `start_seconds`, `original_size`,
    `crop_top_left` and `crop_box`. It needs PyAV, from the `video` extra.

    The sample's bucket, or else `size`, sets the number of frames and their size. The table's `fps`
    sets the rate at which they are sampled. Without a length or a size, the clip keeps its own. If
    the sample has a `__window__`, all frames and sound come from that part of the clip.

    A broken sample is dropped. Inside a batch, a stand-in replaces it and has `__filler__` set.
    See docs/video.md#decoding.

    Args:
        start: Which part of the clip to take: "first", "middle" or "random". A random start is
            seeded by the sample's address, pass and epoch. If an earlier `decode_videos` has
            decoded another clip of the sample, "middle" and "random" take that clip's start.
        crop: "center" or "random". All frames of a clip get the same crop.
        field: The field to decode, if a sample has several clips.
        seed: Seeds the random starts, crops and flips.
        fields: Several clips to decode, as `{name: "bicubic" or "nearest"}`. All get the first
            clip's times, crop and flip, so they must have its aspect ratio. Each is stored under
            the name that you give, which may leave out the extension. "nearest" keeps the values
            of a mask or a depth map. See docs/video.md#control-clips-and-masks.
        size: The output size for samples without a bucket: the side of a square, a
            `(height, width)`, a `(frames, height, width)`, or a `Buckets`, which may have frames.
        flip: The probability of mirroring a sample left to right, which also swaps the channels of
            its sound. It adds the field `flipped`.
        audio: A sample rate, to add the sound of the frames as `audio`, in float32
            `[2, round(frames / fps * rate)]`. If there is none, `audio` is zeros and `has_audio` is
            False. See docs/video.md#sound.
        colors: "srgb" converts HDR and other colour spaces to sRGB, and puts transparent pixels
            over white, as a player does. "stored" keeps the file's values.
        threads: How many clips are decoded at once. Items, counters and states are the same for
            any number, so it may change on a resume. See docs/decoding.md#threads.

    Example:
        >>> samples = wds.DataPipeline(wp.shards("data/"), wp.split(), wp.read_tars())
        >>> table = wp.Buckets([(32, 48)]).with_frames([1, 17], fps=16)
        >>> next(iter(samples.compose(wp.bucket(table, 4), wp.decode_videos())))[0]["video"].shape
        torch.Size([3, 1, 32, 48])
    """

    kind = "decode_videos"
    notes: tuple[str, ...] = (*GEOMETRY, "start_seconds")
    has_frames = True

    def __init__(
        self,
        start: str = "random",
        crop: str = "center",
        field: str | None = None,
        seed: int = 0,
        *,
        fields: Mapping[str, str] | None = None,
        size: int | Sequence[int] | Buckets | None = None,
        flip: float | None = None,
        audio: int | None = None,
        colors: str = "srgb",
        threads: int = 1,
    ) -> None:
        self.audio = None if audio is None else check_int("audio, a sample rate,", audio, 1000)
        if audio:
            self.notes += _SOUND  # first, since `fields` is checked against the notes
        super().__init__(crop, field, fields, size, flip, seed, colors, threads)
        self.start = one_of("start", start, ("random", *_PLACES))
        self.methods = {
            name: Method(filter, colors=self.colors)
            for name, filter in (self.fields or {"video": "bicubic"}).items()
        }
        pyav()

    def config(self) -> State:
        return super().config() | {"start": self.start}

    def settings(self) -> dict[str, Any]:
        return {"audio": self.audio} if self.audio else {}

    def run(self, items: Any, context: Context) -> Runner:
        return _VideoDecoder(self, context)


class _VideoDecoder(Decoder):
    def __init__(self, stage: decode_videos, context: Context) -> None:
        names = tuple(stage.fields or ())
        has_payload = context.flow.has_payload
        inputs = Inputs(
            "decode_videos()", "video", "image or clip", _files_in, has_payload, stage.field, names
        )
        super().__init__(stage, inputs, context)
        self._stage = stage

    def decode(self, task: Task, found: dict[str, str], framing: Framing) -> tuple[Sample, Crop]:
        sample = task.sample
        main = next(iter(found))  # it decides the times and the crop, and has the sound
        start = self._earlier_start(sample)
        outputs: Sample = {}
        with ExitStack() as files:
            clips, window = self._opened(sample, found, files)
            shared, shortest = shared_window(window, {n: c.seconds for n, c in clips.items()})
            with naming(found, shortest):
                frames, size, fps = self._target(sample, found[main], clips[main], shared)
                place = _PLACES.get(self._stage.start, self.chance(task, "start"))
                chosen = _chosen(sample, clips[main], Excerpt(frames, fps, place, start, shared))
            with naming(found, main):
                allocate = self.allocator(task, main)
                first = clips[main].decode(chosen, Placing(size, framing), allocate)
                moments = clips[main].seconds[chosen]
                if self._stage.audio:
                    outputs |= self._sound(sample, clips[main], moments, fps, window, framing)
            outputs[main] = first.pixels
            for name in list(found)[1:]:
                with naming(found, name):
                    chosen = frames_at(moments, clips[name].seconds, window)
                    placing = Placing(size, framing, first)
                    allocate = self.allocator(task, name)
                    outputs[name] = clips[name].decode(chosen, placing, allocate).pixels
        if fps:
            outputs[FPS] = fps
        outputs["start_seconds"] = (start or 0.0) if clips[main].is_still else float(moments[0])
        return outputs, first.crop

    def _opened(
        self, sample: Sample, found: dict[str, str], files: ExitStack
    ) -> tuple[dict[str, OpenClip], TimeWindow | None]:
        """Opens each input. Only a clip parses `__window__`, so an image may have any value."""
        clips: dict[str, OpenClip] = {}
        window = None
        for name, method in self._stage.methods.items():
            data = sample[found[name]]
            if not VIDEO.fields_in({found[name]: data}):
                clips[name] = OpenClip(data, method)
                continue
            window = TimeWindow.parse(sample.get(WINDOW))
            wants_sound = bool(self._stage.audio) and not clips
            with naming(found, name):
                clips[name] = files.enter_context(open_clip(data, method, window, wants_sound))
        return clips, window

    def _target(
        self, sample: Sample, field: str, clip: OpenClip, window: TimeWindow | None
    ) -> tuple[int | None, Size | None, float | None]:
        """Returns the frames, the size and the rate of the output. None keeps the clip's own."""
        size = size_to_fill(sample)
        if size or self._stage.table is None:
            return _frames_to_fill(sample), size, sample.get(FPS)
        table = table_of(self._stage.table)
        shape = Description({field: clip.data}).shape(field, with_frames=True)
        assert shape is not None
        if window and shape.is_clip:
            shape = window.shape_in(shape, clip.seconds)
        choices = table.choices(shape)
        if not choices:
            raise BrokenSample(
                f"it has {shape.frames_at(table.fps)} frame(s), which is too few for size="
            )
        bucket, _ = choices[0]
        return bucket[0] if table.has_frames else None, bucket[-2:], table.fps

    def _sound(
        self,
        sample: Sample,
        clip: OpenClip,
        moments: Seconds,
        fps: float | None,
        window: TimeWindow | None,
        framing: Framing,
    ) -> Sample:
        for name in _SOUND:
            if name in sample:
                raise self.inputs.would_overwrite(sample, name)
        rate, fps = self._stage.audio, fps or own_rate(clip)
        assert rate is not None
        length = round(len(moments) / fps * rate) if fps else 0
        nbytes = 2 * 4 * length  # two channels of float32
        MEMBER_BYTES.check(nbytes, "The bytes of its sound", BrokenSample)
        span = TimeWindow(float(moments[0]), window.end if window else math.inf)
        wave = decode_sound(clip, span, length, rate)
        if wave is None:
            return {"audio": torch.zeros(2, length, dtype=torch.float32), "has_audio": False}
        audio = torch.from_numpy(wave)
        return {"audio": audio.flip(0) if framing.is_flipped else audio, "has_audio": True}

    def _earlier_start(self, sample: Sample) -> float | None:
        """Returns the start of a clip that an earlier stage decoded, if this one must share it."""
        clips = _decoded_clips(sample)
        if "start_seconds" in sample and not clips:  # then the field is the user's own
            raise self.inputs.would_overwrite(sample, "start_seconds")
        if self._stage.start == "first":
            return None
        if "start_seconds" in sample:
            return float(sample["start_seconds"])
        if any(clip.dtype == torch.uint8 and len(clip) == 3 for clip in clips):
            raise ArgumentError(
                f"decode_videos() must start where the decoded clip of {label(sample)} starts, but "
                'the sample has no start_seconds. Keep that field, or pass start="first".'
            )
        return None

    def chance(self, task: Task, purpose: str) -> float:
        sample = task.sample
        # Without an address and a pass, a draw depends on how many samples this stage has seen.
        # An earlier stage has seen more if it dropped any, so read the draw off its result.
        is_counted = not (address_of(sample) and self.context.flow.has_passes)
        if is_counted and all(name in sample for name in decode_videos.notes):
            if purpose == "crop":
                return _place_of_crop(sample)
            if purpose == "flip" and "flipped" in sample:
                return 0.0 if sample["flipped"] else 1.0
        return super().chance(task, purpose)


def _chosen(sample: Sample, clip: OpenClip, excerpt: Excerpt) -> Numbers:
    if clip.is_still:
        if excerpt.frames not in (None, 1):
            raise BrokenSample(f"it is an image, and its bucket needs {excerpt.frames} frames")
        return np.zeros(1, np.intp)
    loader = loader_of(sample)
    if _frames_to_fill(sample) == 1 and isinstance(loader, Describer):
        loader.check_length_was_known(sample)
    return excerpt.choose(clip.seconds)


def _decoded_clips(sample: Sample) -> list[torch.Tensor]:
    return [tensor for tensor in decoded_tensors(sample) if tensor.ndim == 4]


def _place_of_crop(sample: Sample) -> float:
    """Returns where the sample's `crop_box` lies, from 0 to 1, on the axis where it can move."""
    height, width = sample["original_size"]
    left, top, _, _ = sample["crop_box"]
    size = size_to_fill(sample)
    clips = _decoded_clips(sample)
    if size is None and clips:  # the earlier stage had `size=`
        size = clips[0].shape[-2], clips[0].shape[-1]
    _, _, columns, rows = crop_of((height, width), size, Framing(0, 0)).box
    if height - rows > width - columns:
        return float((top + 0.5) / (height - rows + 1))
    return float((left + 0.5) / (width - columns + 1))


def _files_in(sample: Sample) -> list[str]:
    return VIDEO.fields_in(sample) or IMAGE.fields_in(sample)


def _frames_to_fill(sample: Sample) -> int | None:
    bucket = sample.get(BUCKET)
    if bucket is None or isinstance(bucket, str) or len(bucket) < 3:
        return None
    pixels = math.prod(bucket)
    if pixels > CLIP_PIXELS.value:
        CLIP_PIXELS.check(pixels, f"The pixels of {bucket}, the bucket of {label(sample)}")
    return int(bucket[0])
