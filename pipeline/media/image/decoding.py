"""Decodes an image to upright pixels, cropped and scaled."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from pipeline.base.errors import BrokenSample
from pipeline.base.limits import CLIP_PIXELS, DECODED_PIXELS, PIXELS, check_expansion
from pipeline.base.sample import Size
from pipeline.media import crop, resize
from pipeline.media.crop import Crop, Framing, Region, Turns, cropped_share
from pipeline.media.image import jpeg, png, webp
from pipeline.media.image.chunks import without_metadata
from pipeline.media.image.colour_tags import Conversion, conversion_for
from pipeline.media.image.header import read_header
from pipeline.media.image.opening import opened
from pipeline.media.resize import Allocate, Pixels, new_pixels
from pipeline.media.shape import turned

Colour = tuple[int, int, int]

_BITS_PER_SAMPLE, _SAMPLE_FORMAT, _SIGNED = 258, 339, 2  # from TIFF
_HIGHLIGHTS = 16  # a float image's highlights may be up to this many times as bright as white


class Method(NamedTuple):
    filter: str = "bicubic"  # "bicubic" returns RGB, and "nearest" the stored values
    background: Colour = (255, 255, 255)
    scaled_decode: bool = True
    colors: str = "srgb"  # or "stored"


class Decoded(NamedTuple):
    pixels: torch.Tensor  # [channels, height, width], or [channels, frames, height, width]
    crop: Crop
    orientation: int


class Placing(NamedTuple):
    """What decides the crop of an image or a clip."""

    size: Size | None  # of the output. None keeps the picture's own.
    framing: Framing
    first: Decoded | None = None  # an earlier picture of the sample, whose crop and flip it gets

    def crop_for(self, stored: Size, orientation: int) -> tuple[Crop, int]:
        """Returns the crop, and the orientation in which to take the picture."""
        if self.first is None:
            return crop.crop_of(turned(stored, orientation), self.size, self.framing), orientation
        # A labelling tool that ignores EXIF draws the mask on the photo as stored. So a mask that
        # has no orientation, and is closer to the photo's stored shape, takes the photo's.
        upright = self.first.crop.original_size
        raw = turned(upright, self.first.orientation)  # the photo's size as stored
        if orientation == 1 and cropped_share(stored, raw) < cropped_share(stored, upright):
            orientation = self.first.orientation
        own = turned(stored, orientation)
        if not crop.have_one_shape(own, upright):
            raise BrokenSample(
                f"it is {own} and the first image is {upright}, so the same crop would stretch "
                "it. To crop it separately, give it a stage of its own, with field="
            )
        return self.first.crop, orientation


def decode(
    data: bytes, placing: Placing, method: Method, allocate: Allocate = new_pixels
) -> Decoded:
    """A first image's box moves to the nearest whole pixels of a scaled JPEG decode."""
    stored, orientation = read_header(data)
    wanted, orientation = placing.crop_for(stored, orientation)
    _check_pixels(stored)
    if method.filter == "nearest":
        _check_memory(data, stored, 1)
        with opened(without_metadata(data)) as image:
            values = _stored_values(image)
        _check_size(values, stored, 1)
        return Decoded(nearest(values, wanted, orientation), wanted, orientation)
    # Crop and resize in the stored orientation. Rotate last, when there are far fewer pixels.
    region = wanted.region_in(stored, orientation)
    scaled, conversion = _pixels(data, stored, region, turned(wanted.size, orientation), method)
    if placing.first is None and scaled.grid > 1:
        region = box = crop.aligned(region, stored, scaled.grid)
        wanted = wanted._replace(box=crop.upright_box(box, stored, orientation))
    if scaled.factor > 1:
        region = crop.reduced_region(region, scaled.factor)
    _check_size(scaled.pixels, stored, scaled.factor)
    planes = allocate((3, *wanted.size))
    turns = crop.turns(orientation, wanted.is_flipped)
    resized = _bicubic(scaled.pixels, region, turns, planes)
    if conversion:  # last, when there are the fewest pixels
        planes[...] = conversion(resized)
    return Decoded(torch.from_numpy(planes), wanted, orientation)


def decode_frames(
    data: bytes, numbers: list[int], placing: Placing, method: Method, allocate: Allocate
) -> Decoded:
    """Decodes an animation's frames, in ascending order, to [channels, frames, height, width]."""
    stored, orientation = read_header(data)
    wanted, orientation = placing.crop_for(stored, orientation)
    height, width = wanted.size
    _check_pixels(stored)
    CLIP_PIXELS.check(len(numbers) * height * width, "Its frames' pixels", BrokenSample)
    decoded = (numbers[-1] + 1) * stored[0] * stored[1]
    DECODED_PIXELS.check(decoded, "The pixels decoded to reach its frames", BrokenSample)
    bare = without_metadata(data)
    with opened(bare) as image:
        frames = _frames_of(image, numbers)
        if method.filter == "nearest":
            _check_memory(data, stored, 1)
            masks = [nearest(_stored_values(frame), wanted, orientation) for frame in frames]
            return Decoded(torch.stack(masks, 1), wanted, orientation)
        region = wanted.region_in(stored, orientation)
        turns = crop.turns(orientation, wanted.is_flipped)
        video = allocate((3, len(numbers), height, width))
        planes = new_pixels((3, height, width))
        convert, unconverted = None, []
        for at, frame in enumerate(frames):
            pixels, conversion = _pixels_of(data, bare, frame, method)
            video[:, at] = _bicubic(pixels, region, turns, planes)
            if conversion:
                convert = conversion
                unconverted.append(at)
    if convert:  # all at once, or HDR would flicker
        strip = convert(video[:, unconverted].reshape(3, -1, width))
        video[:, unconverted] = strip.reshape(3, -1, height, width)
    return Decoded(torch.from_numpy(video), wanted, orientation)


def _frames_of(image: Image.Image, numbers: list[int]) -> Iterator[Image.Image]:
    first = 1 if image.info.get("default_image") else 0  # a PNG's still, for old viewers
    for number in numbers:
        image.seek(first + number)
        yield image


def _check_pixels(stored: Size) -> None:
    PIXELS.check(stored[0] * stored[1], "Its pixels", BrokenSample)


def _check_memory(data: bytes, stored: Size, channels: int) -> None:
    memory = stored[0] * (stored[1] * channels + 8)  # Pillow keeps a pointer to each row
    check_expansion(memory, len(data), "The memory for its pixels", BrokenSample)


def _check_size(pixels: Pixels, stored: Size, factor: int) -> None:
    if pixels.shape[:2] != jpeg.reduced(stored, factor):
        raise BrokenSample(f"its header says {stored}, but it decodes to {pixels.shape[:2]}")


def _pixels(
    data: bytes, stored: Size, region: Region, size: Size, method: Method
) -> tuple[jpeg.Scaled, Conversion | None]:
    """Returns the pixels of the whole image, and the conversion that they still need."""
    left, top, right, bottom = region
    reduction = min((bottom - top) / size[0], (right - left) / size[1])
    scaled = jpeg.decode(data, stored, region, reduction if method.scaled_decode else 1)
    if scaled:
        mode = "L" if scaled.pixels.shape[2] == 1 else "RGB"
        conversion = conversion_for(data, mode) if method.colors == "srgb" else None
        return scaled, conversion
    bare = without_metadata(data)
    with opened(bare) as image:
        pixels, conversion = _pixels_of(data, bare, image, method)
    return jpeg.Scaled(pixels), conversion


def _pixels_of(
    data: bytes, bare: bytes, image: Image.Image, method: Method
) -> tuple[Pixels, Conversion | None]:
    """Like `_pixels`, for the current frame of `image`. `bare` is `data` without its metadata."""
    channels = 1 if Image.getmodebase(image.mode) == "L" else 3
    _check_memory(data, image.size[::-1], 4 if image.has_transparency_data else channels)
    mode = image.mode if image.mode == "CMYK" else Image.getmodebase(image.mode)
    converts = method.colors == "srgb"
    conversion = conversion_for(data, mode, image.info.get("icc_profile")) if converts else None
    if not image.has_transparency_data:
        return _opaque(bare, image, keeps_inks=bool(conversion)), conversion
    layer = _as_rgba(bare, image)
    if conversion and layer.getchannel("A").getextrema() == (255, 255):  # as in screenshots
        return np.asarray(layer.convert("RGB")), conversion
    return _over(method.background, layer, conversion), None


def _as_rgba(bare: bytes, image: Image.Image) -> Image.Image:
    still = png.decode(bare)
    if still is not None:
        return Image.fromarray(still)
    if not _is_deep_grey(image):
        return image.convert("RGBA")
    layer = Image.fromarray(_as_8_bits(image)).convert("RGBA")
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


def _opaque(bare: bytes, image: Image.Image, keeps_inks: bool) -> Pixels:
    """Decodes a whole image to RGB, to one channel of grey, or with `keeps_inks` to CMYK."""
    if _is_deep_grey(image):
        return _as_8_bits(image)[..., None]
    still = webp.decode(bare, image.size[::-1]) if image.format == "WEBP" else png.decode(bare)
    if still is not None:
        return still
    image.load()  # the mode is not final until the image is loaded
    if image.mode == "1":
        return np.asarray(image.convert("L"))[..., None]
    is_plain = image.mode in ("RGB", "L") or (keeps_inks and image.mode == "CMYK")
    return np.atleast_3d(np.asarray(image if is_plain else image.convert("RGB")))


def _bicubic(pixels: Pixels, region: Region, turns: Turns, planes: Pixels) -> Pixels:
    """Resizes into `planes` and returns them. For CMYK it returns a copy, with black added."""
    if pixels.shape[2] == 4:
        inks, black = (np.ascontiguousarray(part) for part in np.split(pixels, [3], axis=2))
        black = _bicubic(black, region, turns, new_pixels(planes.shape))
        return np.concatenate([_bicubic(inks, region, turns, planes), black[:1]])
    as_stored = new_pixels(planes.swapaxes(1, 2).shape) if turns.transpose else planes
    resize.resize_into(as_stored, pixels, region, turns.left_right, turns.top_bottom)
    if turns.transpose:
        planes[...] = as_stored.swapaxes(1, 2)
    return planes


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _as_8_bits(image: Image.Image) -> Pixels:
    """Scales a deep grey image down. Pillow's `convert` would clip it instead."""
    values = np.asarray(image)
    tags = getattr(image, "tag_v2", {})
    bits = tags.get(_BITS_PER_SAMPLE, (16,))[0]
    is_signed = tags.get(_SAMPLE_FORMAT, (1,))[0] == _SIGNED
    largest = 2 ** (bits - 1 if is_signed else bits) - 1
    if image.mode == "F":
        # A float image does not say which value is white, so guess among 1, 255 and 65535.
        values = np.nan_to_num(values, nan=0, posinf=0, neginf=0)
        white = next((w for w in (1, 255) if values.max() <= _HIGHLIGHTS * w), 65535)
    elif bits == 32:
        values = values if is_signed else values.view(np.uint32)
        # Pillow saves 16-bit data in 32 bits, so assume 16 bits unless a value needs more.
        white = 65535 if values.max() <= 65535 else largest
    else:
        white = largest
    levels: Pixels = np.rint(values.clip(0, white) * (255 / white)).astype(np.uint8)
    return levels


def _stored_values(image: Image.Image) -> NDArray[Any]:
    """Decodes a mask or a depth map, as [height, width, channels]. A palette gives its indices."""
    complaint = _why_values_would_change(image)
    if complaint:
        raise BrokenSample(f"{complaint}, so its values cannot be kept. Save it as a grey PNG")
    # One bit becomes 0 and 255, because PNG optimisers store a mask of 0 and 255 in one bit.
    return np.atleast_3d(np.asarray(image.convert("L") if image.mode == "1" else image))


def _why_values_would_change(image: Image.Image) -> str | None:
    for codec, _, _, arguments in getattr(image, "tile", ()):
        raw_mode, *more = arguments if isinstance(arguments, tuple) else (arguments,)
        has_channels = len(image.getbands()) > 1
        if has_channels and ";16" in str(raw_mode):
            return "it has several channels of 16 bits"
        kept = (255,) if has_channels else (255, 65535)
        if codec.startswith("ppm") and more and more[-1] not in kept:
            return f"Pillow rescales a PGM or PPM whose largest value is {more[-1]}"
    return None


def nearest(values: NDArray[Any], wanted: Crop, orientation: int) -> torch.Tensor:
    """Resizes to [channels, height, width]. Each pixel takes the value under its centre."""

    def centres(start: float, stop: float, count: int) -> NDArray[np.intp]:
        return (start + (np.arange(count) + 0.5) * ((stop - start) / count)).astype(np.intp)

    left, top, right, bottom = wanted.region_in(values.shape[:2], orientation)
    size, turns = turned(wanted.size, orientation), crop.turns(orientation, wanted.is_flipped)
    picked = values.take(centres(top, bottom, size[0]), 0).take(centres(left, right, size[1]), 1)
    if picked.dtype.kind in "iu" and picked.itemsize > 1:
        picked = picked.astype(np.int32)  # torch has few operations for uint16
    image = torch.from_numpy(picked).permute(2, 0, 1)
    image = resize.mirrored(image, turns.left_right, turns.top_bottom)
    return image.transpose(1, 2) if turns.transpose else image
