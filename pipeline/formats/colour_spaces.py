"""Converts pixels to sRGB from a colour space that is given by its primaries and its curve.

PNG and AVIF can state a space in this way, in place of an ICC profile. The numbers that stand for
primaries and curves are those of ITU-T H.273.
"""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.formats.resize import Pixels

Floats = NDArray[np.floating]
Primaries = tuple[float, ...]  # the x and y of white, red, green and blue

_D65, _ILLUMINANT_C = (0.3127, 0.3290), (0.310, 0.316)
_P3 = (0.680, 0.320, 0.265, 0.690, 0.150, 0.060)
_SRGB: Primaries = (*_D65, 0.640, 0.330, 0.300, 0.600, 0.150, 0.060)
_PRIMARIES: dict[int, Primaries] = {
    4: (*_ILLUMINANT_C, 0.670, 0.330, 0.210, 0.710, 0.140, 0.080),
    5: (*_D65, 0.640, 0.330, 0.290, 0.600, 0.150, 0.060),
    6: (*_D65, 0.630, 0.340, 0.310, 0.595, 0.155, 0.070),
    7: (*_D65, 0.630, 0.340, 0.310, 0.595, 0.155, 0.070),
    8: (*_ILLUMINANT_C, 0.681, 0.319, 0.243, 0.692, 0.145, 0.049),
    9: (*_D65, 0.708, 0.292, 0.170, 0.797, 0.131, 0.046),
    11: (0.314, 0.351, *_P3),
    12: (*_D65, *_P3),
    22: (*_D65, 0.630, 0.340, 0.295, 0.605, 0.155, 0.077),
}
# Browsers show the curves of standard video, such as BT.709's, as sRGB's.
_CURVES: dict[int, str | float] = {4: 2.2, 5: 2.8, 8: 1.0, 16: "PQ", 17: 2.6, 18: "HLG"}
_BRADFORD = np.array(
    [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]
)
_HDR_WHITE = 203  # in nits, from ITU-R BT.2408
_STEPS = 1 << 14  # of linear light. The darkest level of sRGB is five such steps.


class Space(NamedTuple):
    primaries: Primaries = _SRGB
    curve: str | float = "sRGB"  # "sRGB", "PQ", "HLG" or an exponent
    is_full_range: bool = True


def from_code_points(primaries: int, curve: int, is_full_range: bool = True) -> Space:
    return Space(_PRIMARIES.get(primaries, _SRGB), _CURVES.get(curve, "sRGB"), is_full_range)


def from_png_chunks(gamma: float, primaries: Primaries) -> Space:
    """Returns the space that gAMA and cHRM state. Values that make no sense are ignored."""
    exponent = 1 / gamma if 0.05 < gamma < 20 else None
    if _are_possible(primaries) and _differ_from_srgb(primaries):
        return Space(primaries, exponent or "sRGB")
    # Writers say sRGB with a gamma of about 2.2. libpng allows 5%.
    if exponent and abs(exponent / 2.2 - 1) > 0.05:
        return Space(curve=exponent)
    return Space()


def _differ_from_srgb(primaries: Primaries) -> bool:
    return any(abs(own - usual) > 0.002 for own, usual in zip(primaries, _SRGB, strict=True))


@lru_cache(maxsize=64)
def _are_possible(primaries: Primaries) -> bool:
    """Whether the three primaries enclose white."""
    if primaries[1] < 0.1 or max(primaries) > 1:
        return False
    try:
        return bool((_to_xyz(primaries).sum(axis=0) > 0).all())
    except np.linalg.LinAlgError:
        return False


def to_srgb(space: Space, planes: Pixels) -> Pixels:
    """Converts [3, height, width]."""
    light = _light_by_level(space).take(planes.reshape(3, -1))
    light = _matrix_to_srgb(space.primaries) @ light
    if space.curve == "HLG":  # a display raises the contrast of the scene's light
        light *= (np.float32([0.2126, 0.7152, 0.0722]) @ light).clip(0) ** 0.2
    if space.curve in ("PQ", "HLG"):  # dim what is brighter than white, and keep its hue
        light /= light.max(axis=0).clip(1)
    steps = (light.clip(0, 1) * _STEPS + 0.5).astype(np.uint16)
    return _level_by_step().take(steps).reshape(planes.shape)


@lru_cache(maxsize=64)
def _light_by_level(space: Space) -> Floats:
    """Returns the linear light of each of the 256 levels. White is 1."""
    levels = np.arange(256)
    signal = levels / 255 if space.is_full_range else ((levels - 16) / 219).clip(0, 1)
    if space.curve == "sRGB":
        light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    elif space.curve == "PQ":
        power = signal ** (1 / 78.84375)
        ratio = (power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)
        light = ratio ** (1 / 0.1593017578125) * 10_000 / _HDR_WHITE
    elif space.curve == "HLG":
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(signal <= 0.5, signal**2 / 3, bright) * (1000 / _HDR_WHITE) ** (1 / 1.2)
    else:
        light = signal ** float(space.curve)
    return np.asarray(light, np.float32)


@cache
def _level_by_step() -> Pixels:
    light = np.linspace(0, 1, _STEPS + 1)
    signal = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return np.asarray(np.rint(255 * signal), np.uint8)


@lru_cache(maxsize=64)
def _matrix_to_srgb(primaries: Primaries) -> Floats:
    """The matrix between linear lights. It maps the space's white to sRGB's, as ICC does."""
    source, target = (_BRADFORD @ _to_xyz(each) for each in (primaries, _SRGB))
    adapted = source * (target.sum(axis=1) / source.sum(axis=1))[:, None]
    return np.linalg.solve(target, adapted).astype(np.float32)


def _to_xyz(primaries: Primaries) -> Floats:
    x, y = np.array(primaries[::2]), np.array(primaries[1::2])
    points = np.stack([x, y, 1 - x - y])
    white, corners = points[:, 0] / y[0], points[:, 1:]
    return np.asarray(corners * np.linalg.solve(corners, white))
