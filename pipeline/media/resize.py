"""Crops and resizes pixels into planes, with the C kernel if it is available, else with torch."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.nn.functional import interpolate

from pipeline.media.crop import Region

Pixels = NDArray[np.uint8]
Allocate = Callable[[tuple[int, ...]], Pixels]  # returns an array of this shape to write into

_BICUBIC = Image.Resampling.BICUBIC
_MOST_REDUCTION = 32  # the kernel's limit, because its sums have 16 bits

kernel: Callable[[Pixels, Region, Pixels, bool, bool], None] | None
try:
    from pipeline.media._resize import resize as kernel
except ModuleNotFoundError:
    kernel, _why_not = None, "the C kernel was not built. Install a C compiler, then reinstall"
except ImportError as error:
    kernel, _why_not = None, str(error)


def new_pixels(shape: tuple[int, ...]) -> Pixels:
    # Not torch.empty: numpy asks for huge pages, which are much quicker to fill.
    return np.empty(shape, np.uint8)


def in_use() -> str:
    return "the C kernel (AVX2)" if kernel else f"torch, since {_why_not}"


def resize_into(
    planes: Pixels, pixels: Pixels, region: Region, left_right: bool, top_bottom: bool
) -> None:
    """Fills [3, height, width] from a region of [height, width, 3 or 1], mirrored as asked."""
    if _is_whole(region):
        # torch's filter sees no pixels outside the crop. Cut them off, so that the kernel matches.
        pixels = inside(pixels, region)
        region = 0, 0, pixels.shape[1], pixels.shape[0]
    left, top, right, bottom = region
    _, height, width = planes.shape
    suits_kernel = max((bottom - top) / height, (right - left) / width) <= _MOST_REDUCTION
    method = kernel if kernel and suits_kernel else _with_torch
    method(pixels, region, planes, left_right, top_bottom)


def _is_whole(region: Region) -> bool:
    left, top, right, bottom = region
    return not (left % 1 or top % 1 or right % 1 or bottom % 1)


def inside(pixels: Pixels, region: Region) -> Pixels:
    left, top, right, bottom = map(int, region)
    return pixels[top:bottom, left:right]


def mirrored(image: torch.Tensor, left_right: bool, top_bottom: bool) -> torch.Tensor:
    axes = [axis for axis, mirrors in ((-1, left_right), (-2, top_bottom)) if mirrors]
    return image.flip(axes) if axes else image


def _with_torch(
    pixels: Pixels, region: Region, planes: Pixels, left_right: bool, top_bottom: bool
) -> None:
    _, height, width = planes.shape
    if not _is_whole(region):
        pixels = _with_pillow(pixels, region, height, width)
    # torch's vectorised code wants uint8 that is contiguous with channels last.
    image = torch.from_numpy(np.require(pixels, requirements=["C", "W"])[None]).permute(0, 3, 1, 2)
    if pixels.shape[:2] != (height, width):
        image = interpolate(image, (height, width), mode="bicubic", antialias=True)
    torch.from_numpy(planes).copy_(mirrored(image, left_right, top_bottom)[0])


def _with_pillow(pixels: Pixels, region: Region, height: int, width: int) -> Pixels:
    """Resizes a region whose edges cut through pixels, which torch cannot do.

    It resizes horizontally and then vertically, as torch does. In a single call Pillow may use
    either order, and the difference shows at hard edges.
    """
    left, top, right, bottom = region
    reach = 2 * max(1, (bottom - top) / height) + 1
    first = max(0, int(top - reach))
    rows = pixels[first : int(bottom + reach)]
    image = Image.fromarray(rows[..., 0] if rows.shape[2] == 1 else rows)
    image = image.resize((width, len(rows)), _BICUBIC, (left, 0, right, len(rows)))
    image = image.resize((width, height), _BICUBIC, (0, top - first, width, bottom - first))
    return np.atleast_3d(np.asarray(image))
