"""Finds a sample's size: from its image or clip, or as stated in its fields or its JSON."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from PIL.Image import Image

from pipeline.base.compression import is_compressed, whole_content
from pipeline.base.errors import BrokenSample, DataError
from pipeline.base.sample import Sample, Size, label
from pipeline.base.text import check_json_member
from pipeline.media.image.header import image_fields, upright_size
from pipeline.media.shape import Clip
from pipeline.media.video.fields import clip_fields
from pipeline.media.video.track import NeedsPyAV, probe

T = TypeVar("T")

# Increase this whenever a change may give a sample a different size. Sidecars and states record
# it, so that sizes found under older rules are detected.
SIZE_RULES = 4


class AmbiguousSize(DataError):
    """The sample is not broken, but has no single size. For example, its images differ in size."""


def flat(size: Size | Clip) -> Size:
    return size[-2], size[-1]


def flat_size(sample: Sample, clip: Size | Clip | None = None) -> Size | None:
    """Returns the (height, width) that a bucket table without frames uses.

    A stated size takes priority over a clip's own size, so that chains of release 0.1 keep their
    buckets. Pass the clip's size as `clip` if it is known, to avoid probing the clip again.
    """
    if size := size_of_image(sample) or size_of_decoded(sample) or stated_size(sample):
        return size
    try:
        clip = clip or _size_of_clip(sample)
    except NeedsPyAV:
        return None
    return clip and flat(clip)


def full_size(sample: Sample) -> Size | Clip | None:
    """Returns the size that a bucket table with frames uses.

    A clip takes priority over an image in the same sample, which is assumed to be its thumbnail.
    """
    found = _size_of_clip(sample) or size_of_image(sample) or size_of_decoded(sample)
    return found or _stated(sample, _full_size_in)


def has_picture(sample: Sample) -> bool:
    return bool(image_fields(sample) or size_of_decoded(sample) or clip_fields(sample))


def _size_of_clip(sample: Sample) -> Clip | None:
    clips = {name: probe(sample[name]) for name in clip_fields(sample)}
    if len(set(clips.values())) > 1:
        raise AmbiguousSize(
            f"The clips in {label(sample)}, {list(clips)}, differ in length or size. "
            "Say which one counts, with size='<field>'."
        )
    return next(iter(clips.values()), None)


def sizes_of_images(sample: Sample) -> dict[str, Size]:
    """The upright size in the header of each of the sample's images."""
    return {name: upright_size(sample[name]) for name in image_fields(sample)}


def size_of_image(sample: Sample) -> Size | None:
    names = image_fields(sample)
    if len(names) == 1:
        return upright_size(sample[names[0]])
    sizes = sizes_of_images(sample)
    if len(set(sizes.values())) > 1:
        raise sizes_differ(sample, sizes)
    return next(iter(sizes.values()), None)


def sizes_differ(sample: Sample, sizes: Mapping[str, Size]) -> DataError:
    return AmbiguousSize(
        f"The images in {label(sample)} differ in size: {sizes}. "
        "Say which one counts, with size='<field>'."
    )


def size_of_decoded(sample: Sample) -> Size | None:
    """The size of an image that `wds.decode("pil")` has opened."""
    images = (value for value in sample.values() if isinstance(value, Image))
    return next(((image.height, image.width) for image in images), None)


def stated_size(sample: Sample) -> Size | None:
    """Returns the `height` and `width` stated in the sample's fields, or else in its JSON.

    In either place, they may also be in the first entry of a list named `images`.
    """
    return _stated(sample, size_in)


def _stated(sample: Sample, find: Callable[[Any], T | None]) -> T | None:
    stated = (find(json_in(sample, name)) for name in json_fields(sample))
    return find(sample) or next(filter(None, stated), None)


def json_fields(sample: Sample) -> Iterator[str]:
    """Yields the names of the JSON fields: `json` first, then others such as `mp4.json`."""
    if "json" in sample:
        yield "json"
    yield from (name for name in sample if name.endswith((".json", "json.gz")))


def json_in(sample: Sample, field: str) -> Any:
    value = sample[field]
    try:
        if isinstance(value, bytes) and is_compressed(value):
            value = whole_content(iter([value]), value, field)
        if isinstance(value, bytes):
            check_json_member(value)
        return json.loads(value) if isinstance(value, (bytes, str)) else value
    except (ValueError, RecursionError, DataError) as error:
        raise BrokenSample(f"its {field} is not valid ({error})") from None


def size_in(fields: Any) -> Size | None:
    if not isinstance(fields, dict):
        return None
    height, width = fields.get("height"), fields.get("width")
    if height is not None and width is not None:
        return as_size(height, width)
    images = fields.get("images")
    return size_in(images[0]) if isinstance(images, list) and images else None


def _full_size_in(fields: Any) -> Size | Clip | None:
    if (size := size_in(fields)) is None:
        return None
    frames = (fields.get(name) for name in ("num_frames", "frames"))
    count = next((n for n in frames if n != "" and isinstance(n, (int, float, str))), None)
    return size if count is None else stated_length(count, fps=fields.get("fps"), size=size)


def stated_length(frames: Any, *, fps: Any, size: Size) -> Size | Clip:
    """Returns the size for a stated frame count and rate. Raises BrokenSample if they are invalid.

    One frame means an image. Its rate is ignored, because lists that mix images and clips put
    anything there.
    """
    with suppress(TypeError, ValueError, ArithmeticError):
        if (count := float(frames)) == 1:
            return size
        rate = None if fps in (None, "") else _rate(fps)
        if count > 1 and count == int(count) and (rate is None or 0 < rate < math.inf):
            return Clip(int(count), rate, *size)
    raise BrokenSample(f"its length is given as {frames!r} frames at {fps!r} fps")


def _rate(fps: Any) -> float:
    """Parses a frame rate, including ffprobe's 30000/1001 and a decimal comma."""
    frames, _, seconds = str(fps).replace(",", ".").partition("/")
    return float(frames) / float(seconds or 1)


def size_from_row(row: Sequence[Any]) -> Size | Clip:
    """Parses a size as indexes and surveys store it. Raises ValueError or TypeError if invalid."""
    if len(row) == 2:
        height, width = row
        if type(height) is type(width) is int and min(height, width) > 0:
            return height, width
    elif (clip := Clip(*row)).is_sound:
        return clip
    raise ValueError(f"{row} is not a size")


def as_size(height: Any, width: Any) -> Size:
    try:
        size = int(float(height)), int(float(width))
        if min(size) > 0 and size == (float(height), float(width)):
            return size
    except (TypeError, ValueError, OverflowError):
        pass
    raise BrokenSample(f"its size is given as {height!r} x {width!r}")
