"""Finds the fields of a sample that hold a clip."""

from contextlib import suppress

from pipeline.base.errors import BrokenSample
from pipeline.base.sample import Sample
from pipeline.media.image.header import image_fields, opened
from pipeline.media.kinds import SOUND_EXTENSIONS, VIDEO_EXTENSIONS, field_extension
from pipeline.media.video.containers import apertures, container_of


def clip_fields(sample: Sample) -> list[str]:
    """Returns the fields that hold a clip, recognised by extension or else by their first bytes.

    An animated GIF counts both as an image and as a clip. Beside another clip, it is a preview.
    """
    encoded = {name: value for name, value in sample.items() if type(value) is bytes}
    clips = [name for name, data in encoded.items() if is_clip(name, data)]
    named = [name for name in clips if field_extension(name) in VIDEO_EXTENSIONS]
    return named or [name for name in clips if container_of(encoded[name]) != "gif"] or clips


def is_clip(field: str, data: bytes) -> bool:
    container = container_of(data)
    if container == "gif":
        with suppress(BrokenSample), opened(data) as image:
            return bool(getattr(image, "is_animated", False))
        return False
    if field_extension(field) in SOUND_EXTENSIONS:
        return False
    if field_extension(field) in VIDEO_EXTENSIONS:
        return bool(container) or not image_fields({field: data})
    # A file with no video track holds sound. One whose tracks are unreadable is a broken clip.
    return bool(container) and apertures(data) != []
