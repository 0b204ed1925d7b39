"""Converts pixels to sRGB from an ICC profile, with Little CMS."""

import hashlib
import io
from itertools import product

import numpy as np
from PIL import Image, ImageCms

from pipeline.media.resize import Pixels

Transform = ImageCms.ImageCmsTransform

# The largest profiles in use, for printing, have under 4 MB. libpng ignores those over this size.
MOST_BYTES = 8_000_000
_MOST_TRANSFORMS = 64
_MODES = {b"GRAY": "L", b"RGB ": "RGB", b"CMYK": "CMYK"}
_TAG_TABLE_END = 132 + 12 * 100  # Little CMS reads at most 100 tags
_transforms: dict[bytes, Transform | None] = {}  # by the profile's digest


def transform_for(profile: bytes) -> Transform | None:
    """Returns None if the profile is sRGB. Also if it is damaged, since viewers then ignore it."""
    digest = hashlib.sha256(profile).digest()
    try:
        return _transforms[digest]
    except KeyError:
        if len(_transforms) >= _MOST_TRANSFORMS:
            _transforms.clear()
        _transforms[digest] = transform = _build(profile)
        return transform


def _build(profile: bytes) -> Transform | None:
    mode = _MODES.get(profile[16:20])
    if mode is None or len(profile) > MOST_BYTES:
        return None
    # Hide the optional floating-point tables. Their parts may overlap, so they can unpack to
    # thousands of times the profile's size.
    profile = profile[:_TAG_TABLE_END].replace(b"D2B", b"d2b") + profile[_TAG_TABLE_END:]
    try:
        srgb = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    return None if _changes_nothing(transform) else transform


def _changes_nothing(transform: Transform) -> bool:
    """Recognises sRGB by its effect, as it comes in many profiles that differ in their rounding."""
    if transform.input_mode == "CMYK":
        return False
    colours: list[tuple[int, ...]] = [(level,) * 3 for level in range(256)]
    if transform.input_mode == "RGB":
        # Next to a bright channel, a dark one magnifies the rounding. So none of these is dark.
        colours += product((64, 128, 192, 255), repeat=3)
    planes = np.array(colours, np.uint8).T[:, None]
    return bool(np.abs(to_srgb(transform, planes).astype(int) - planes).max() <= 2)


def to_srgb(transform: Transform, planes: Pixels) -> Pixels:
    """Converts [channels, height, width] to three channels. Grey is read from the first."""
    mode = transform.input_mode
    bands = [Image.fromarray(plane) for plane in planes[: Image.getmodebands(mode)]]
    converted = transform.apply(Image.merge(mode, bands))
    return np.stack([np.asarray(band) for band in converted.split()])
