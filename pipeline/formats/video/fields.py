"""Finds the fields of a sample that hold a clip."""

from contextlib import suppress

from pipeline.core.errors import BrokenSample
from pipeline.core.sample import Sample
from pipeline.formats.image_header import image_fields, opened
from pipeline.formats.kinds import SOUND_EXTENSIONS, VIDEO_EXTENSIONS, field_extension
from pipeline.formats.video.containers import container_of


def clip_fields(sample: Sample) -> list[str]:
    """Returns the fields that hold a clip, recognised by extension or else by their first bytes.

    An animated GIF counts both as an image and as a clip.
    """
    encoded = {name: value for name, value in sample.items() if type(value) is bytes}
    named = [name for name in encoded if field_extension(name) in VIDEO_EXTENSIONS]
    if found := [name for name in named if is_clip(name, encoded[name])]:
        return found
    # If the sample has images, check only those. Beside an image, a video container under an
    # unknown extension most likely holds audio.
    return [name for name in image_fields(encoded) or encoded if is_clip(name, encoded[name])]


def is_clip(field: str, data: bytes) -> bool:
    container = container_of(data)
    if container == "gif":
        with suppress(BrokenSample), opened(data) as image:
            return bool(getattr(image, "is_animated", False))
        return False
    if field_extension(field) in SOUND_EXTENSIONS:
        return False
    is_named = field_extension(field) in VIDEO_EXTENSIONS
    return bool(container) or (is_named and not image_fields({field: data}))
