"""Scales grey images of more than 8 bits down to 8. Pillow's `convert` would clip them instead."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_BITS_PER_SAMPLE, _SAMPLE_FORMAT, _SIGNED = 258, 339, 2
_HIGHLIGHTS = 16  # a float image's highlights may be up to this many times as bright as white


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def as_8_bits(image: Image.Image) -> NDArray[np.uint8]:
    values, tags = np.asarray(image), getattr(image, "tag_v2", {})
    bits = tags.get(_BITS_PER_SAMPLE, (16,))[0]
    is_signed = tags.get(_SAMPLE_FORMAT, (1,))[0] == _SIGNED
    if image.mode == "F":
        # A float image does not say which value is white, so guess among 1, 255 and 65535.
        values = np.nan_to_num(values, nan=0, posinf=0, neginf=0)
        white = next((w for w in (1, 255) if values.max() <= _HIGHLIGHTS * w), 65535)
    elif bits == 32:
        values = values if is_signed else values.view(np.uint32)
        # Pillow saves 16-bit data in 32 bits, so assume 16 bits unless a value needs more.
        white = 65535 if values.max() <= 65535 else 2 ** (32 - is_signed) - 1
    else:
        white = 2 ** (bits - is_signed) - 1
    levels: NDArray[np.uint8] = np.rint(values.clip(0, white) * (255 / white)).astype(np.uint8)
    return levels
