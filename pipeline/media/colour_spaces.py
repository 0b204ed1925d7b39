"""Converts pixels to sRGB from a colour space that is given by its primaries and its curve.

PNG and AVIF can state a space in this way, in place of an ICC profile. The numbers that stand for
primaries and curves are those of ITU-T H.273.
"""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.media.resize import Pixels, new_pixels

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
_HLG_GAMMA = 1.2  # on a display of 1,000 nits
_LUMINANCE = np.array([0.2126, 0.7152, 0.0722], np.float32)
_STEPS = 1 << 14  # of linear light. The darkest level of sRGB is five such steps.
_KNEE = 0.5  # light up to this share of white is never dimmed to make room for highlights
_PIXELS_AT_ONCE = 1 << 14  # so that they stay in the cache, and BLAS starts no threads
_PIXELS_FOR_THE_PEAK = 100_000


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


def to_srgb(space: Space, planes: NDArray[np.uint8 | np.uint16]) -> Pixels:
    """Converts [3, ...], which is an image or all the frames of a clip.

    In 16 bits, the highest level is 255 x 256. HDR is mapped by the picture's own peak, so a clip
    must be converted at once, or it would flicker.
    """
    levels = planes.reshape(3, -1)
    light_by_level = _light_by_level(space, 8 * planes.itemsize)
    peak = _peak(space, light_by_level, levels) if space.curve in ("PQ", "HLG") else None
    matrix = _matrix_to_srgb(space.primaries)
    converted = new_pixels(levels.shape)
    for start in range(0, levels.shape[1], _PIXELS_AT_ONCE):
        part = slice(start, start + _PIXELS_AT_ONCE)
        light = matrix @ light_by_level.take(levels[:, part])
        if space.curve == "HLG":  # a display raises the contrast of the scene's light
            light *= (_LUMINANCE @ light).clip(1e-9) ** (_HLG_GAMMA - 1)
        if peak:
            light *= _dimming(light.max(axis=0), peak)
        steps = (light.clip(0, 1) * _STEPS + 0.5).astype(np.intp)
        converted[:, part] = _level_by_step().take(steps)
    return converted.reshape(planes.shape)


def _peak(space: Space, light_by_level: Floats, levels: NDArray[np.uint8 | np.uint16]) -> float:
    """Returns the light of the brightest pixels, but for one in a thousand. It is at least 1."""
    if levels.shape[1] > _PIXELS_FOR_THE_PEAK:  # even steps might all fall into a few columns
        levels = levels[:, np.random.default_rng(0).choice(levels.shape[1], _PIXELS_FOR_THE_PEAK)]
    level = np.quantile(levels.max(axis=0), 0.999, method="nearest")
    return max(1, float(light_by_level[level]) ** (_HLG_GAMMA if space.curve == "HLG" else 1))


def _dimming(brightness: Floats, peak: float) -> Floats:
    """Returns a factor for each pixel that brings the peak down to white, and keeps the hue.

    Above the knee, it follows Reinhard's curve. With a peak of 1 that is a straight line.
    """
    brightness = brightness.clip(_KNEE)
    excess = (brightness - _KNEE) / (1 - _KNEE)
    most = (peak - _KNEE) / (1 - _KNEE)
    compressed = excess * (1 + excess / most**2) / (1 + excess)
    return np.asarray((_KNEE + (1 - _KNEE) * compressed.clip(max=1)) / brightness)


@lru_cache(maxsize=64)
def _light_by_level(space: Space, bits: int) -> Floats:
    """Returns the linear light of each level. White is 1."""
    levels = np.linspace(0, 256, 1 << bits, endpoint=False).clip(max=255)
    signal = levels / 255 if space.is_full_range else ((levels - 16) / 219).clip(0, 1)
    if space.curve == "sRGB":
        light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    elif space.curve == "PQ":
        power = signal ** (1 / 78.84375)
        ratio = (power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)
        light = ratio ** (1 / 0.1593017578125) * 10_000 / _HDR_WHITE
    elif space.curve == "HLG":
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        scene = np.where(signal <= 0.5, signal**2 / 3, bright)
        light = scene * (1000 / _HDR_WHITE) ** (1 / _HLG_GAMMA)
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
