"""Decides what a clip's frames need, to look in sRGB as they do in a player."""

from typing import Any

from pipeline.base.errors import BrokenSample
from pipeline.media.colour_spaces import Space, from_code_points

_DOLBY_VISION = ("dvh1", "dvhe")  # the profiles that any player can show also state a curve

# Numbers from ITU-T H.273.
_UNSPECIFIED = 2
_TELEVISION_PRIMARIES = (5, 6, 7, 22)  # BT.601's and their like, which are close to BT.709's
_PAL = (5, 5)  # its curve is a gamma of 2.8 on paper, but it is made and shown like BT.709's
_BT709_PRIMARIES, _BT2020_PRIMARIES, _BT2020_MATRIX = 1, 9, 9


def space_of(frame: Any, codec_tag: str) -> Space | None:
    """Returns the colour space to convert from. Ordinary video counts as sRGB, and gives None."""
    primaries, curve = frame.color_primaries, frame.color_trc
    if codec_tag in _DOLBY_VISION and curve == _UNSPECIFIED:  # it would come out green and purple
        raise BrokenSample(
            "it is Dolby Vision profile 5, whose colours we cannot convert. Convert it to HDR10"
        )
    if (primaries, curve) == _PAL:
        return None
    if primaries in _TELEVISION_PRIMARIES:
        primaries = _BT709_PRIMARIES
    if primaries == _UNSPECIFIED and frame.colorspace == _BT2020_MATRIX:
        primaries = _BT2020_PRIMARIES
    space = from_code_points(primaries, curve)
    return None if space == Space() else space
