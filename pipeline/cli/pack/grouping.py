"""Which loose files belong together, by their names alone."""

import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from pipeline.core.errors import DataError
from pipeline.formats.kinds import IMAGE_EXTENSIONS, VIDEO_EXTENSIONS, extension_of

CAPTION_EXTENSIONS = ("txt", "caption")


class Group(NamedTuple):
    stem: str
    image: str | None  # or the clip. None for `0.txt` with `0.source.png` and `0.target.png`
    files: dict[str, str]  # by field, the image included


def stem_of(file: str) -> str:
    return posixpath.splitext(file)[0]


def _splits(file: str) -> Iterator[tuple[str, str]]:
    """(owner, field) at each dot of the file's own name, the longest owner first."""
    start, at = file.rfind("/") + 1, len(file)
    while (at := file.rfind(".", start, at)) > start:
        yield file[:at], file[at + 1 :].lower()


def grouped(files: Sequence[str], described: Collection[str] = ()) -> list[Group]:
    """Each image with the files that begin with its name: `0.png`, `0.txt` and `0.mask.png`.

    An image is a sample of its own if it has a caption, is among those `described` elsewhere, or
    differs from the shorter name only by a number, as `v1.2.jpg` does from `v1.jpg`. A clip is
    treated as an image is, except that `0.mp4` and `0.jpg`, its thumbnail, are one sample.
    """
    images = _pictures(files, described)
    captioned = {stem_of(file) for file in files if extension_of(file) in CAPTION_EXTENSIONS}
    owners, own_images, place = set[str](), set[str](), dict[str, tuple[str, str]]()
    for image in sorted(images, key=lambda image: image.count(".")):
        is_own = image in described or image in captioned or stem_of(image) in captioned
        belongs = (
            (owner, field)
            for owner, field in list(_splits(image))[1:]
            if (owner in owners or owner in captioned) and not field.partition(".")[0].isdigit()
        )
        if not is_own and (found := next(belongs, None)):
            place[image] = found
            owners.add(found[0])
        else:
            own_images.add(image)
            owners.update((image, stem_of(image)))

    belongings: dict[str, dict[str, str]] = defaultdict(dict)
    for file in files:
        found = place.get(file) or next((s for s in _splits(file) if s[0] in owners), None)
        if found and file not in own_images:
            owner, field = found
            if (other := belongings[owner].setdefault(field, file)) != file:
                raise DataError(f"{file} and {other} would both be the {field}. Rename one.")

    groups = [_group_of(image, belongings) for image in images if image in own_images]
    taken = {name for image in own_images for name in (image, stem_of(image))}
    return groups + [
        Group(stem, None, own) for stem, own in belongings.items() if stem not in taken
    ]


def _pictures(files: Sequence[str], described: Collection[str]) -> list[str]:
    """Of a clip and an image of one name, the image leads, unless only the clip is described."""
    clips = [file for file in files if extension_of(file) in VIDEO_EXTENSIONS]
    led_by_clips = {stem_of(clip) for clip in clips if clip in described}
    images = [
        file
        for file in files
        if extension_of(file) in IMAGE_EXTENSIONS
        and (file in described or stem_of(file) not in led_by_clips)
    ]
    taken = {name for image in images for name in (stem_of(image), image)}
    return images + [clip for clip in clips if clip in described or stem_of(clip) not in taken]


def _group_of(image: str, belongings: dict[str, dict[str, str]]) -> Group:
    shared, own = belongings.get(stem_of(image), {}), belongings.get(image, {})
    # Beside `cat.jpg.txt`, `cat.txt` is kept under another name.
    kept = {f"shared.{field}" if field in own else field: file for field, file in shared.items()}
    return Group(stem_of(image), image, {extension_of(image): image, **kept, **own})
