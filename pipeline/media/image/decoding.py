"""Decodes an image to upright pixels, cropped and scaled."""

from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from pipeline.base.errors import BrokenSample
from pipeline.base.limits import PIXELS, check_expansion
from pipeline.base.sample import Size
from pipeline.media import crop, resize
from pipeline.media.crop import Crop, Framing, Region
from pipeline.media.image import mask, scaled_decoding, webp
from pipeline.media.image.colour_tags import Conversion, conversion_for
from pipeline.media.image.deep_grey import as_8_bits, is_deep_grey
from pipeline.media.image.header import Header, opened, read_header
from pipeline.media.image.jpeg import reduced
from pipeline.media.image.scaled_decoding import Scaled
from pipeline.media.resize import Allocate, Pixels, new_pixels
from pipeline.media.shape import turned

Colour = tuple[int, int, int]


class Method(NamedTuple):
    filter: str = "bicubic"  # "bicubic" returns RGB, and "nearest" the stored values
    background: Colour = (255, 255, 255)
    scaled_decode: bool = True
    colors: str = "srgb"  # or "stored"


class Decoded(NamedTuple):
    image: torch.Tensor  # [channels, height, width]
    crop: Crop
    orientation: int


def decode(
    data: bytes,
    size: Size | None,
    framing: Framing,
    method: Method,
    allocate: Allocate = new_pixels,
) -> Decoded:
    header = read_header(data)
    wanted = crop.crop_of(turned(*header), size, framing)
    return _cut_out(data, header, wanted, method, allocate, may_move=True)


def decode_like(first: Decoded, data: bytes, method: Method, allocate: Allocate) -> torch.Tensor:
    """Decodes another image of a sample with the same crop, flip and output size as `first`."""
    stored, orientation = read_header(data)
    # A labelling tool that ignores EXIF draws the mask on the photo as stored. So a mask that has
    # no orientation, and is closer to the photo's stored shape, takes the photo's orientation.
    upright = first.crop.original_size
    raw = turned(upright, first.orientation)  # the photo's size as stored
    if orientation == 1 and crop.cropped_share(stored, raw) < crop.cropped_share(stored, upright):
        orientation = first.orientation
    own = turned(stored, orientation)
    if not crop.have_one_shape(own, upright):
        raise BrokenSample(
            f"it is {own} and the first image is {upright}, so the same crop would stretch it. To "
            "crop it separately, give it its own decode_images(field=)"
        )
    header = Header(stored, orientation)
    return _cut_out(data, header, first.crop, method, allocate, may_move=False).image


def _cut_out(
    data: bytes, header: Header, wanted: Crop, method: Method, allocate: Allocate, may_move: bool
) -> Decoded:
    """Decodes the `wanted` crop of an image.

    With `may_move`, the box moves to the nearest whole pixels of a scaled JPEG decode. The result
    holds the box that was used.
    """
    stored, orientation = header
    PIXELS.check(stored[0] * stored[1], "Its pixels", BrokenSample)
    # Crop and resize in the stored orientation. Rotate last, when there are far fewer pixels.
    frame, size = (turned(s, orientation) for s in (wanted.original_size, wanted.size))
    box = crop.stored_box(wanted.box, frame, orientation)
    region = crop.in_proportion(box, frame, stored)
    turns = crop.turns(orientation, wanted.is_flipped)
    if method.filter == "nearest":
        _check_memory(data, stored, 1)
        values = _checked(mask.values_in(data), stored, 1)
        image = _turned(mask.nearest(values, region, size), turns)
    else:
        (pixels, factor, grid), conversion = _pixels(data, stored, region, size, method)
        if may_move:
            region = box = crop.aligned(box, stored, grid)
            wanted = wanted._replace(box=crop.upright_box(box, stored, orientation))
        _checked(pixels, stored, factor)
        region = crop.reduced_region(region, factor)
        planes = allocate((3, *wanted.size))
        resized = _bicubic(pixels, region, turns, planes)
        if conversion:  # last, when there are the fewest pixels
            planes[...] = conversion(resized)
        image = torch.from_numpy(planes)
    return Decoded(image, wanted, orientation)


def _check_memory(data: bytes, stored: Size, channels: int) -> None:
    memory = stored[0] * stored[1] * channels
    check_expansion(memory, len(data), "The memory for its pixels", BrokenSample)


def _checked(pixels: Pixels, stored: Size, factor: int) -> Pixels:
    if pixels.shape[:2] != reduced(stored, factor):
        raise BrokenSample(f"its header says {stored}, but it decodes to {pixels.shape[:2]}")
    return pixels


def _pixels(
    data: bytes, stored: Size, region: Region, size: Size, method: Method
) -> tuple[Scaled, Conversion | None]:
    """Returns the pixels of the whole image, and the conversion that they still need."""
    left, top, right, bottom = region
    reduction = min((bottom - top) / size[0], (right - left) / size[1])
    jpeg = scaled_decoding.decode(data, stored, region, reduction if method.scaled_decode else 1)
    converts = method.colors == "srgb"
    if jpeg:
        mode = "L" if jpeg.pixels.shape[2] == 1 else "RGB"
        return jpeg, conversion_for(data, mode) if converts else None
    with opened(data) as image:
        channels = 1 if Image.getmodebase(image.mode) == "L" else 3
        _check_memory(data, stored, 4 if image.has_transparency_data else channels)
        mode = image.mode if image.mode == "CMYK" else Image.getmodebase(image.mode)
        conversion = conversion_for(data, mode, image.info.get("icc_profile")) if converts else None
        if not image.has_transparency_data:
            return Scaled(_opaque(data, image, keeps_inks=bool(conversion))), conversion
        layer = _as_rgba(image)
        if conversion and layer.getchannel("A").getextrema() == (255, 255):  # as in screenshots
            return Scaled(np.asarray(layer.convert("RGB"))), conversion
        return Scaled(_over(method.background, layer, conversion)), None


def _as_rgba(image: Image.Image) -> Image.Image:
    if not is_deep_grey(image):
        return image.convert("RGBA")
    layer = Image.fromarray(as_8_bits(image)).convert("RGBA")
    layer.putalpha(Image.fromarray(np.asarray(image) != image.info["transparency"]))
    return layer


def _over(background: Colour, layer: Image.Image, conversion: Conversion | None) -> Pixels:
    """Puts a transparent image on the background. That is in sRGB, so it converts first."""
    colours = layer
    if conversion:
        planes = conversion(np.stack([np.asarray(band) for band in layer.split()[:3]]))
        colours = Image.merge("RGB", [Image.fromarray(plane) for plane in planes])
    canvas = Image.new("RGB", layer.size, background)
    canvas.paste(colours, mask=layer)
    return np.asarray(canvas)


def _opaque(data: bytes, image: Image.Image, keeps_inks: bool) -> Pixels:
    """Decodes a whole image to RGB, to one channel of grey, or with `keeps_inks` to CMYK."""
    if is_deep_grey(image):
        return as_8_bits(image)[..., None]
    if image.format == "WEBP" and (still := webp.decode(data, image.size[::-1])) is not None:
        return still
    image.load()  # the mode is not final until the image is loaded
    if image.mode == "1":
        return np.asarray(image.convert("L"))[..., None]
    is_plain = image.mode in ("RGB", "L") or (keeps_inks and image.mode == "CMYK")
    return np.atleast_3d(np.asarray(image if is_plain else image.convert("RGB")))


def _bicubic(
    pixels: Pixels, region: Region, turns: tuple[bool, bool, bool], planes: Pixels
) -> Pixels:
    """Resizes into `planes` and returns them. For CMYK it returns a copy, with black added."""
    if pixels.shape[2] == 4:
        inks, black = (np.ascontiguousarray(part) for part in np.split(pixels, [3], axis=2))
        black = _bicubic(black, region, turns, new_pixels(planes.shape))
        return np.concatenate([_bicubic(inks, region, turns, planes), black[:1]])
    left_right, top_bottom, transpose = turns
    as_stored = new_pixels(planes.swapaxes(1, 2).shape) if transpose else planes
    resize.resize_into(as_stored, pixels, region, left_right, top_bottom)
    if transpose:
        planes[...] = as_stored.swapaxes(1, 2)
    return planes


def _turned(image: torch.Tensor, turns: tuple[bool, bool, bool]) -> torch.Tensor:
    left_right, top_bottom, transpose = turns
    image = resize.mirrored(image, left_right, top_bottom)
    return image.transpose(1, 2) if transpose else image
