"""Opens an image with Pillow, and says why if Pillow refuses it."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from typing import Any

from PIL import Image, UnidentifiedImageError

from pipeline.base.errors import BrokenSample, PipelineError
from pipeline.base.limits import PIXELS
from pipeline.media.file_types import why_unreadable
from pipeline.media.image.signatures import START


@cache
def _formats() -> list[str]:
    """The formats that Pillow may open. Some of the others, such as EPS, run another program."""
    Image.init()
    wanted = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
    return [name for name in wanted if name in Image.OPEN]


@contextmanager
def opened(data: bytes) -> Iterator[Image.Image]:
    """Takes a file `without_metadata`. Any error inside the `with` block becomes a BrokenSample."""
    try:
        with _without_bomb_warnings(), Image.open(io.BytesIO(data), formats=_formats()) as image:
            _use_one_thread(image, data)
            yield image
    except PipelineError:
        raise
    except Exception as error:  # Pillow's decoders raise nearly anything
        raise BrokenSample(_why_refused(data, error)) from None


@contextmanager
def _without_bomb_warnings() -> Iterator[None]:
    """PIXELS is our limit. On threads, `catch_warnings` would undo others' changes of filters."""
    filters: Any = warnings.filters
    ours = "ignore", None, Image.DecompressionBombWarning, None, 0
    filters.insert(0, ours)
    try:
        yield
    finally:
        with suppress(ValueError):  # someone has reset the filters
            filters.remove(ours)


def _why_refused(data: bytes, error: Exception) -> str:
    if isinstance(error, UnidentifiedImageError):
        match = START.match(data)
        if match is None:
            return why_unreadable(data, "image")
        if match.lastgroup == "avif" and "AVIF" not in _formats():
            return "it is an AVIF image, which needs Pillow 11.3 or later"
        return f"a broken image (Pillow cannot read its {match.lastgroup} header)"
    if isinstance(error, MemoryError):  # also for a row of over 2**31 bits
        return "it is too large or too wide for Pillow"
    if isinstance(error, Image.DecompressionBombError):
        return (
            f"it has more than {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels. If that is expected, "
            f"raise PIL.Image.MAX_IMAGE_PIXELS and {PIXELS.variable}"
        )
    return f"a broken image ({str(error) or type(error).__name__})"


def _use_one_thread(image: Image.Image, data: bytes) -> None:
    """Pillow gives an AVIF a thread for each core. Its setting for that is the whole process's."""
    if type(image).__module__ == "PIL.AvifImagePlugin":
        vars(image)["_decoder"] = import_module("PIL._avif").AvifDecoder(data, "auto", 1)
