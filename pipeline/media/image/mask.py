"""Decodes masks and depth maps, whose pixel values must not change."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from pipeline.base.errors import BrokenSample
from pipeline.base.sample import Size
from pipeline.media.crop import Region
from pipeline.media.image.header import opened


def values_in(data: bytes) -> NDArray[Any]:
    """Returns the stored values, as [height, width, channels]. For a palette, the indices."""
    with opened(data) as image:
        complaint = _why_values_would_change(image)
        # One bit becomes 0 and 255, because PNG optimisers store a mask of 0 and 255 in one bit.
        values = np.asarray(image.convert("L") if image.mode == "1" else image)
    if complaint:
        raise BrokenSample(f"{complaint}, so its values cannot be kept. Save it as a grey PNG")
    return np.atleast_3d(values)


def _why_values_would_change(image: Image.Image) -> str | None:
    for codec, _, _, arguments in getattr(image, "tile", ()):
        raw_mode, *more = arguments if isinstance(arguments, tuple) else (arguments,)
        has_channels = len(image.getbands()) > 1
        if has_channels and ";16" in str(raw_mode):
            return "it has several channels of 16 bits"
        if codec.startswith("ppm") and more and more[-1] not in (255, 65535 * (not has_channels)):
            return f"Pillow rescales a PGM or PPM whose largest value is {more[-1]}"
    return None


def nearest(values: NDArray[Any], region: Region, size: Size) -> torch.Tensor:
    """Resizes to [channels, height, width]. Each pixel takes the value under its centre."""

    def centres(start: float, stop: float, count: int) -> NDArray[np.intp]:
        return (start + (np.arange(count) + 0.5) * ((stop - start) / count)).astype(np.intp)

    left, top, right, bottom = region
    picked = values.take(centres(top, bottom, size[0]), 0).take(centres(left, right, size[1]), 1)
    if picked.dtype.kind in "iu" and picked.itemsize > 1:
        picked = picked.astype(np.int32)  # torch has few operations for uint16
    return torch.from_numpy(picked).permute(2, 0, 1)
