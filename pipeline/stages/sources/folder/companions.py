"""Finds images that may be masks, thumbnails or halves of pairs, rather than samples.

Names cannot prove what an image is for. So nothing is paired here: the user is told what was seen.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from pipeline.base.threads import lazy
from pipeline.media.file_types import extension_of
from pipeline.stages.sources.folder.grouping import ROLE, stem_of

_IMAGE = re.compile(r"images?|imgs?|photos?|rgb|videos?|clips?")
_HALF_OF_PAIR = re.compile(
    r"(?<![a-z])(inputs?|outputs?|sources?|src|targets?|gt|[lh][qr]|refs?|before|after)(?![a-z])"
)
_NUMBER = re.compile(r"\d+")
_SEPARATORS = re.compile(r"[\W_]+")
# Parallel folders are few. Many folders with the same names in each are classes, views or frames.
_MOST_PARALLEL = 20
_FEWEST_UNLIKELY_NAMES = 10


class Picture(NamedTuple):
    file: str  # a sample's main file
    has_caption: bool
    has_row: bool


class Companions(NamedTuple):
    """Pictures that seem to belong to others. `example` is one of them, and `owner` its other.

    `owner` is empty if that is missing.
    """

    files: list[str]
    example: str
    owner: str
    are_named_so: bool  # their names say that they are masks or the like
    are_secondary: bool  # otherwise the owners could as well belong to them


def companions_among(pictures: Sequence[Picture], folder: str = "") -> list[Companions]:
    """`pictures` are all below `folder`, whose own name is no sign of anything."""
    found = list(_named_for_a_role(pictures, len(folder)))
    known = {file for companions in found for file in companions.files}
    if known:
        pictures = [picture for picture in pictures if picture.file not in known]
    return found + list(_in_parallel(pictures, folder))


def _core(file: str) -> str:
    """Returns what `img_01.jpg`, `01.jpg.png` and `01-mask.png` have in common."""
    name = stem_of(file).rpartition("/")[2].lower().removesuffix(".jpg").removesuffix(".png")
    return _SEPARATORS.sub("", _IMAGE.sub("", ROLE.sub("", name)))


def _named_for_a_role(pictures: Sequence[Picture], start: int) -> Iterator[Companions]:
    """Finds pictures without a caption, whose path is another's with a word such as "mask"."""
    by_roles: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for file, has_caption, has_row in pictures:
        words = [] if has_caption or has_row else ROLE.findall(file[start:].lower())
        if words:
            # All sizes count as one role, or each thumbnail would be reported alone.
            by_roles[tuple(_NUMBER.sub("", word) for word in words)].append(file)
    wanted = {_core(file) for files in by_roles.values() for file in files}
    namesakes: dict[str, list[str]] = defaultdict(list)
    for picture in pictures if wanted else ():
        core = _core(picture.file)
        if core in wanted:
            namesakes[core].append(picture.file)

    for roles, files in by_roles.items():
        plainer: dict[str, list[str]] = {}
        for file in files:
            core = _core(file)
            if core not in plainer:
                plainer[core] = [n for n in namesakes[core] if _roles_in(n[start:]) < len(roles)]
            if plainer[core]:
                # The others count too: a mask whose image was deleted is still a mask.
                yield Companions(files, file, closest(file, plainer[core]), True, True)
                break
        else:
            strays = [file for file in files if extension_of(stem_of(file)) in roles]
            if strays:  # such as `a.mask.png`
                yield Companions(strays, strays[0], "", True, True)


def _roles_in(path: str) -> int:
    return len(ROLE.findall(path.lower()))


def closest(file: str, others: Sequence[str]) -> str:
    """Returns the path that has the most folders in common with `file`."""
    folders = set(file.split("/")[:-1])
    return max(others, key=lambda other: len(folders.intersection(other.split("/")[:-1])))


class _Series:
    """The pictures in one subfolder, or those of one type directly in a folder."""

    def __init__(self, folder: str, subfolder: str, pictures: list[Picture]) -> None:
        self.subfolder = subfolder
        self.pictures = pictures
        self.extensions = {extension_of(picture.file) for picture in pictures}
        self.has_captions = 2 * sum(picture.has_caption for picture in pictures) > len(pictures)
        self.has_rows = 2 * sum(picture.has_row for picture in pictures) > len(pictures)
        name = subfolder.lower()
        self.is_for_images = bool(_IMAGE.search(name))
        self.is_for_role = bool(ROLE.fullmatch(name.strip("_/")))
        self.words = _HALF_OF_PAIR.findall(name) + ROLE.findall(name)
        self._start = len(folder + subfolder)

    @lazy
    def by_name(self) -> dict[str, str]:
        return {stem_of(picture.file)[self._start :]: picture.file for picture in self.pictures}

    @property
    def standing(self) -> tuple[bool, ...]:
        """The higher it is, the surer that these are the training images."""
        is_described = self.has_captions or self.has_rows
        return is_described, not self.is_for_role, not self.subfolder, self.is_for_images


def _in_parallel(pictures: Sequence[Picture], folder: str) -> Iterator[Companions]:
    """Compares the series in `folder` with each other, and then looks into each subfolder."""
    groups: dict[tuple[str, str], list[Picture]] = defaultdict(list)
    for picture in pictures:
        slash = picture.file.find("/", len(folder))
        if slash < 0:
            groups["", extension_of(picture.file)].append(picture)
        else:
            groups[picture.file[len(folder) : slash + 1], ""].append(picture)

    reported: set[_Series] = set()
    if 1 < len(groups) <= _MOST_PARALLEL:
        every = [_Series(folder, subfolder, own) for (subfolder, _), own in groups.items()]
        every.sort(key=lambda own: (own.standing, "png" not in own.extensions), reverse=True)
        for main, other in combinations(every, 2):
            companions = None if reported & {main, other} else _compared(main, other)
            if companions:
                reported.add(other)
                yield companions
    explained = {series.subfolder for series in reported}
    for (subfolder, _), own in groups.items():
        if subfolder and subfolder not in explained:
            yield from _in_parallel(own, folder + subfolder)


def _compared(main: _Series, other: _Series) -> Companions | None:
    # In one folder, `1.txt` is the caption of `1.jpg` and of `1.png` alike, and so proves nothing.
    if other.has_rows or (other.has_captions and (main.subfolder or other.subfolder)):
        return None
    owners, files = main.by_name, other.by_name
    shared = [name for name in files if name in owners]
    if len(shared) > 1 and 2 * len(shared) >= max(len(owners), len(files)):
        is_alike = (
            (main.has_captions, main.has_rows) == (other.has_captions, other.has_rows)
            and (main.words, main.is_for_images) == (other.words, other.is_for_images)
            and main.extensions & other.extensions
        )
        # Folders of classes are often numbered alike.
        if is_alike and _may_agree_by_chance(shared):
            return None
        example, owner = files[shared[0]], owners[shared[0]]
    elif other.is_for_role and not main.is_for_role:
        example, owner = other.pictures[0].file, main.pictures[0].file
    else:
        return None
    every = [picture.file for picture in other.pictures if not picture.has_row]
    return Companions(every, example, owner, False, main.standing > other.standing)


def _may_agree_by_chance(names: list[str]) -> bool:
    """Whether the names are few, or are just counted up, as `1`, `2`, `3` and `frame_001` are."""
    if len(names) < _FEWEST_UNLIKELY_NAMES:
        return True
    texts = {_NUMBER.sub("", name) for name in names}
    largest = max(int(number) for name in names for number in _NUMBER.findall(name) or "0")
    return 2 * len(texts) <= len(names) and largest <= 10 * len(names)
