"""The table of media kinds. Whatever measures or skims a sample's files goes through it."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from pipeline.base.limits import MEMBER_BYTES
from pipeline.base.sample import Sample, field_extension
from pipeline.media.arrays import fields as arrays
from pipeline.media.file_types import UNDECODABLE, UNDECODABLE_CLIPS, undecodable_extension
from pipeline.media.image import header as images
from pipeline.media.image import signatures
from pipeline.media.shape import Shape
from pipeline.media.video import containers as clips
from pipeline.media.video.track import why_no_pyav

Read = Callable[[int, int], bytes]  # takes an offset in a file, and a length

START_BYTES = 4 << 10  # enough to recognise any file


@dataclass(frozen=True, eq=False)
class Kind:
    """How to recognise, measure and skim one kind of file."""

    extensions: frozenset[str]
    # Takes a field's name and its value. Raises BrokenSample for bad data.
    measure: Callable[[str, Any], Shape]
    # A sample has the shape of its files that can be cropped. The others count only if the user
    # names them.
    can_crop: bool
    has_frames: bool = False
    # Recognises a file whose name does not give its kind. `starts` makes it from a pattern for each
    # format, keyed by the usual extension.
    start: re.Pattern[bytes] | None = None
    # Takes the fields that look like this kind and their sample. Returns those that really are.
    confirm: Callable[[list[str], Sample], list[str]] = lambda fields, _: fields
    # Takes a field's name, a way to read its file, the file's start and its length. Returns a few
    # bytes that `measure` finds the same shape in, or None if the whole file must be read.
    skim: Callable[[str, Read, bytes, int], bytes | None] | None = None
    # The extensions that `measure` cannot handle after `skim`, and that are slow to measure.
    without_header: frozenset[str] = frozenset()

    def fields_in(self, sample: Sample) -> list[str]:
        """Returns the fields that hold a file of this kind, by their extensions or their bytes.

        Beside a bare extension such as `jpg`, bytes do not count. Beside `mask.png` they do.
        """
        named, extensions = [], self.extensions
        for name, value in sample.items():
            if not isinstance(value, bytes):
                continue
            if name in extensions or ("." in name and name.rpartition(".")[2] in extensions):
                named.append(name)
        found = self.confirm(named, sample) if named else []
        if self.start is None or not extensions.isdisjoint(found):
            return found
        alike = []
        for name, value in sample.items():
            if isinstance(value, bytes) and (name in found or self.start.match(value)):
                alike.append(name)
        return found if alike == found else self.confirm(alike, sample)


def _images_among(fields: list[str], sample: Sample) -> list[str]:
    """Leaves out a clip that has an image's name. Anything else with one is a broken image.

    So is a clip if PyAV is missing, or one stray file would stop a run on images.
    """
    found = []
    for field in fields:
        is_clip = not signatures.START.match(sample[field]) and clips.clips_among([field], sample)
        if not is_clip or why_no_pyav():
            found.append(field)
    return found


IMAGE = Kind(
    signatures.EXTENSIONS,
    images.measure,
    can_crop=True,
    start=signatures.START,
    confirm=_images_among,
    skim=images.skim,
)
VIDEO = Kind(
    clips.EXTENSIONS.union(UNDECODABLE_CLIPS),
    clips.measure,
    can_crop=True,
    has_frames=True,
    start=clips.START,
    confirm=clips.clips_among,
    skim=clips.skim,
)
ARRAY = Kind(
    arrays.EXTENSIONS,
    arrays.measure,
    can_crop=False,
    start=arrays.START,
    skim=arrays.skim,
    without_header=arrays.ARCHIVES,
)
KINDS = (IMAGE, VIDEO, ARRAY)

IMAGE_KINDS = [kind for kind in KINDS if kind.can_crop and not kind.has_frames]
CLIP_KINDS = [kind for kind in KINDS if kind.can_crop and kind.has_frames]
ARRAY_KINDS = [kind for kind in KINDS if not kind.can_crop]

IMAGE_EXTENSIONS = {extension for kind in IMAGE_KINDS for extension in kind.extensions}
VIDEO_EXTENSIONS = {extension for kind in CLIP_KINDS for extension in kind.extensions}
VIDEO_EXTENSIONS -= set(UNDECODABLE_CLIPS)
ARRAY_EXTENSIONS = {extension for kind in ARRAY_KINDS for extension in kind.extensions}
PICTURE_EXTENSIONS = IMAGE_EXTENSIONS | VIDEO_EXTENSIONS
_KNOWN_EXTENSIONS = PICTURE_EXTENSIONS | ARRAY_EXTENSIONS | set(UNDECODABLE)
MEDIA_EXTENSIONS = _KNOWN_EXTENSIONS | {"wav", "mp3", "flac", "ogg"}
# `fetch` puts a file whose path has no extension under "bin".
_MAY_HAVE_A_SIZE = _KNOWN_EXTENSIONS | {"bin"}


def extension_for(data: bytes) -> str | None:
    """Returns the usual extension for a file of any kind, or for an image that we cannot decode.

    `data` is the file, or its first `START_BYTES`.
    """
    for kind in KINDS:
        match = kind.start.match(data) if kind.start else None
        if match and kind.confirm([""], {"": data}):
            return match.lastgroup
    return undecodable_extension(data)


def kind_of(field: str, value: Any, with_frames: bool) -> Kind:
    """Returns the kind to measure a file as. An animation is a clip only `with_frames`."""
    for kind in ARRAY_KINDS:
        if field_extension(field) in kind.extensions:
            return kind
    for kind in CLIP_KINDS + IMAGE_KINDS if with_frames else IMAGE_KINDS + CLIP_KINDS:
        if kind.fields_in({field: value}):
            return kind
    return IMAGE  # Pillow may know it, and otherwise says what is wrong


def is_array(field: Any) -> bool:
    return isinstance(field, str) and field_extension(field) in ARRAY_EXTENSIONS


def has_header(field: str) -> bool:
    """Whether the field's extension shows that a skimmed file is enough to measure it."""
    extension = field_extension(field)
    return any(extension in kind.extensions - kind.without_header for kind in KINDS)


def skimmed(field: str, read: Read, length: int) -> bytes | None:
    """Returns a few bytes in which the same shape is found as in the whole file.

    Returns None if the whole file must be read.
    """
    start = read(0, START_BYTES)
    kinds = [kind for kind in KINDS if kind.can_crop and kind.start and kind.start.match(start)]
    kinds += [kind for kind in KINDS if field_extension(field) in kind.extensions]
    if length > MEMBER_BYTES.value and clips.container_of(start) != "mov":
        return None  # only an mp4 can be read in parts, so the limit holds for the rest
    if not kinds:
        return start
    if kinds[0].skim is None:
        return None
    return kinds[0].skim(field, read, start, length)


def fields_named(name: str, fields: Collection[str]) -> list[str]:
    """Returns the fields that a user's `name` refers to.

    The name may leave out the extension, so "mask" finds `mask.png`. If nothing else matches,
    "image" finds a field that is a bare image extension, such as `jpg`. "video" finds one such as
    `mp4`, or else an image.
    """
    if name in fields:
        return [name]
    found = []
    for field in fields:
        stem, _, extension = field.rpartition(".")
        if stem == name and extension in _MAY_HAVE_A_SIZE:
            found.append(field)
    if not found and name == "video":
        found = [field for field in fields if field in VIDEO_EXTENSIONS]
    if not found and name in ("image", "video"):
        return [field for field in fields if field in IMAGE_EXTENSIONS]
    return found
