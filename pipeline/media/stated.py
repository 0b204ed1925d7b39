"""The size and length that a sample states in its fields or its JSON."""

import json
import math
from contextlib import suppress
from typing import Any

from pipeline.base.compression import is_compressed, whole_content
from pipeline.base.errors import BrokenSample, DataError
from pipeline.base.sample import Sample, Size
from pipeline.base.text import check_json_member
from pipeline.media.shape import Shape


def stated_shape(sample: Sample, with_frames: bool) -> Shape | None:
    """Returns the `height` and `width` stated in the sample's fields, or else in its JSON.

    In either place, they may also be in the first entry of a list named `images`.
    """
    shape = _shape_in(sample, with_frames)
    if shape is not None:
        return shape
    for field in json_fields(sample):
        shape = _shape_in(json_in(sample, field), with_frames)
        if shape is not None:
            break
    return shape


def is_json(field: str) -> bool:
    return field == "json" or field.endswith((".json", "json.gz"))


def json_fields(sample: Sample) -> list[str]:
    """Returns the names of the JSON fields: `json` first, then others such as `mp4.json`."""
    return sorted(filter(is_json, sample), key=lambda field: field != "json")


def json_in(sample: Sample, field: str) -> Any:
    value = sample[field]
    try:
        if isinstance(value, bytes) and not value.startswith(b"{") and is_compressed(value):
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


def _shape_in(fields: Any, with_frames: bool) -> Shape | None:
    size = size_in(fields)
    if size is None:
        return None
    if with_frames:
        for name in ("num_frames", "frames"):
            frames = fields.get(name)
            if frames != "" and isinstance(frames, int | float | str):
                return with_length(size, frames, fields.get("fps"))
    return Shape(*size)


def with_length(size: Size, frames: Any, fps: Any = None) -> Shape:
    """Returns the shape for a stated frame count and rate. Raises BrokenSample if they are invalid.

    One frame means an image. Its rate is ignored, because lists that mix images and clips put
    anything there.
    """
    with suppress(TypeError, ValueError, ArithmeticError):
        count = float(frames)
        if count == 1:
            return Shape(*size)
        rate = None if fps in (None, "") else _rate(fps)
        if count > 1 and count == int(count) and (rate is None or 0 < rate < math.inf):
            return Shape(*size, int(count), rate, is_clip=True)
    raise BrokenSample(f"its length is given as {frames!r} frames at {fps!r} fps")


def _rate(fps: Any) -> float:
    """Parses a frame rate, including ffprobe's 30000/1001 and a decimal comma."""
    frames, _, seconds = str(fps).replace(",", ".").partition("/")
    return float(frames) / float(seconds or 1)


def as_size(height: Any, width: Any) -> Size:
    try:
        size = int(float(height)), int(float(width))
        if min(size) > 0 and size == (float(height), float(width)):
            return size
    except (TypeError, ValueError, OverflowError):
        pass
    raise BrokenSample(f"its size is given as {height!r} x {width!r}")
