"""Decides which loose files belong to the same sample, from their names alone."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import filterfalse, islice
from typing import NamedTuple

import numpy as np

from pipeline.base.errors import DataError
from pipeline.formats.tar.names import is_metadata
from pipeline.media.file_types import extension_named, extension_of
from pipeline.media.kinds import (
    IMAGE_EXTENSIONS,
    MEDIA_EXTENSIONS,
    PICTURE_EXTENSIONS,
    VIDEO_EXTENSIONS,
)
from pipeline.stages.sources.folder.members import UNKNOWN_EXTENSION

CAPTION_EXTENSIONS = ("txt", "caption")
KOHYA_NAME = re.compile(r"(\d+)(?:_(.*))?", re.S)
SIZE = re.compile(r"\d{2,5}x\d{2,5}")
# In lower case, the words that mark an image as being about another one, or a copy of some size.
ROLE = re.compile(
    r"(?<![a-z])(?:mask[a-z]*|[a-z]*label(?:s|ids)?|segment[a-z]*|segm?s?|annotations?|mattes?"
    r"|trimaps?|groundtruths?|gt(?:fine|coarse)|depths?|normals|canny|edges|(?:open|dense)?poses?"
    rf"|control(?:s|net)?|cond|condition[a-z]*|thu?mb(?:s|nl|nails?)?|previews?|{SIZE.pattern})"
    r"(?![a-z])"
)
_RUN_FILES = 1000  # about this many are grouped at a time, to save memory
_SEPARATOR = re.compile(r"[._ -]")
# A size, maybe after a range of frames, and then words.
_SUFFIX = re.compile(
    rf"(?:(?:\d+-\d+_)?{SIZE.pattern}(?:[._-]|$))?((?:[a-z]+\d{{0,3}}(?:[._-]|$))*)"
)
# What follows a dot that is just part of an image's name: `v1.2 final.jpg`, `Wait...what.jpg`.
_NO_FIELD = re.compile(r"\W|\d+[.\s]")


class Group(NamedTuple):
    stem: str
    # The main image or clip. None if there is no main one, as for `0.txt` with `0.source.png` and
    # `0.target.png`.
    image: str | None
    files: dict[str, str]  # by field, including the main image


def stem_of(file: str) -> str:
    stem, dot, extension = file.rpartition(".")
    return stem if dot and "/" not in extension else file


def key_for(stem: str) -> str:
    # In a tar, a key ends at the first dot, and a name like __x__ is skipped as metadata.
    key = stem.replace(".", "_")
    return f"x{key}" if ("__" in key or "Pax" in key) and is_metadata(key) else key


def owners_by_suffix(file: str) -> list[tuple[str, str]]:
    """Returns the stems that the file may belong to, the longest first, each with its field.

    For `a_0640x0480_flux.npz` they are its own stem with `npz`, `a_0640x0480` with `flux.npz`, and
    `a` with `flux.npz`. A size is no part of a field, and nor is the `jpg` in `a.jpg.txt`.
    """
    extension = extension_named(file)
    stem = stem_of(file) if extension else file
    extension = extension or UNKNOWN_EXTENSION
    owners = [(stem, extension)]
    if extension_of(stem) in PICTURE_EXTENSIONS:
        return [*owners, (stem_of(stem), extension)]
    for separator in reversed(list(_SEPARATOR.finditer(stem, stem.rfind("/") + 2))):
        suffix = _SUFFIX.fullmatch(stem[separator.end() :].lower())
        if suffix and suffix[0]:
            field = f"{suffix[1]}.{extension}" if suffix[1] else extension
            owners.append((stem[: separator.start()], field))
    return owners


def is_among(in_order: np.ndarray, value: int) -> bool:
    place = in_order.searchsorted(in_order.dtype.type(value))
    return bool(place < len(in_order) and int(in_order[place]) == value)


def independent_runs(files: Sequence[str]) -> list[range]:
    """Cuts the sorted files into runs that can be grouped separately, which saves much memory.

    No sample spans two runs. This relies on the fact that all files of a sample begin with the stem
    of one of them, followed by a dot.
    """
    stems = np.sort(np.fromiter(map(hash, map(stem_of, files)), np.int64, len(files)))

    def may_belong_together(one: str, other: str) -> bool:
        shared = posixpath.commonprefix((one, other))
        owners = (hash(shared[:at]) for at, letter in enumerate(shared) if letter == ".")
        return any(is_among(stems, owner) for owner in owners)

    runs, start = [], 0
    while start < len(files):
        stop = min(start + _RUN_FILES, len(files))
        while stop < len(files) and may_belong_together(files[stop - 1], files[stop]):
            stop += 1
        runs.append(range(start, stop))
        start = stop
    return runs


def _splits(file: str) -> Iterator[tuple[str, str]]:
    """Yields (owner, field) for each dot in the file's base name, the longest owner first."""
    start, at = file.rfind("/") + 1, len(file)
    while (at := file.rfind(".", start, at)) > start:
        if file[at + 1 : at + 2] != " ":  # as in `St. Louis.txt`
            yield file[:at], file[at + 1 :].lower()


def grouped(files: Sequence[str], described: Collection[str] = ()) -> list[Group]:
    """Groups each image with the files that begin with its name: `0.png`, `0.txt`, `0.mask.png`.

    An image whose name extends another's is still a separate sample in three cases:

    - It has its own caption file.
    - It is in `described`, which holds the files that are samples whatever their names are.
    - What it adds is not a field's name, as in `v1.2.jpg` or `St. Louis.jpg`.

    Clips follow the same rules, except that `0.mp4` and its thumbnail `0.jpg` are one sample.
    """
    kinds = {file: extension_of(file) for file in files}
    images = _pictures(kinds, described)
    captioned = {stem_of(file) for file, kind in kinds.items() if kind in CAPTION_EXTENSIONS}
    owners: set[str] = set()
    own_images: set[str] = set()
    places: dict[str, tuple[str, str]] = {}  # the owner and the field of each other image
    for image in sorted(images, key=lambda image: image.count(".")):
        is_own = image in described or image in captioned or stem_of(image) in captioned
        place = None if is_own else _owner_of(image, owners, captioned)
        if place:
            places[image] = place
            owner, _ = place
            owners.add(owner)
        else:
            own_images.add(image)
            owners.update((image, stem_of(image)))

    belongings: dict[str, dict[str, str]] = defaultdict(dict)
    for file in filterfalse(own_images.__contains__, files):
        candidates = [places[file]] if file in places else _splits(file)
        for owner, field in candidates:
            if owner in owners:
                other = belongings[owner].setdefault(field, file)
                if other != file:
                    raise DataError(f"{file} and {other} would both be the {field}. Rename one.")
                break

    groups = [_group_of(image, kinds[image], belongings) for image in images if image in own_images]
    taken = own_images.union(group.stem for group in groups)
    groups += [Group(stem, None, own) for stem, own in belongings.items() if stem not in taken]
    return groups


def _owner_of(image: str, owners: set[str], captioned: set[str]) -> tuple[str, str] | None:
    for owner, field in islice(_splits(image), 1, None):
        if (owner in owners or owner in captioned) and not _NO_FIELD.match(field):
            return owner, field
    return None


def _pictures(kinds: dict[str, str], described: Collection[str]) -> list[str]:
    """Returns the images and clips that could be the main file of a sample.

    If a clip and an image have the same stem, the image is the main file, unless only the clip has
    a metadata row.
    """
    clips = [file for file, kind in kinds.items() if kind in VIDEO_EXTENSIONS]
    led_by_clips = {stem_of(clip) for clip in clips if clip in described}
    images = []
    for file, kind in kinds.items():
        if file in described:
            if kind not in VIDEO_EXTENSIONS:
                images.append(file)
        elif kind in IMAGE_EXTENSIONS and stem_of(file) not in led_by_clips:
            images.append(file)
    taken = {*images, *map(stem_of, images)} if clips else ()
    return images + [clip for clip in clips if clip in described or stem_of(clip) not in taken]


def _group_of(image: str, kind: str, belongings: dict[str, dict[str, str]]) -> Group:
    stem = stem_of(image)
    if kind not in MEDIA_EXTENSIONS:
        kind = UNKNOWN_EXTENSION
        stem = stem if extension_named(image) else image
    shared = belongings.get(stem, {})
    own = belongings.get(image, {}) if image != stem else {}
    if own:  # if `cat.jpg.txt` exists too, `cat.txt` becomes the field `shared.txt`
        shared = {f"shared.{name}" if name in own else name: file for name, file in shared.items()}
    return Group(stem, image, {kind: image, **shared, **own})
