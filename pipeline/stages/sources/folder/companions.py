"""Finds images that may be masks, thumbnails or halves of pairs, rather than samples.

Names cannot prove what an image is for. So nothing is paired here: the user is told what was seen.
These are the signs, among images with no caption and no row:

- A word such as `mask`, `depth` or `thumb` in a folder's name, unless it is one of many classes.
- Such a word in a file's name, if another file has that name without it, or many names have it.
- Another file's name plus a size, or in many names plus the same word.
- Two folders with mostly the same names, and other file types, other captions, or names such as
  `images` and `target`. Classes, such as `cat/1.jpg` and `dog/1.jpg`, are not a sign.
- Two folders that share many names which are not just counted up.

These count even with captions: a folder called just `masks` or the like with mostly another's
names, and mostly the same names as two types in one folder.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from pipeline.base.threads import lazy
from pipeline.media.file_types import extension_of
from pipeline.stages.sources.folder.grouping import KOHYA_NAME, ROLE, SIZE, stem_of

_IMAGE = re.compile(r"images?|imgs?|photos?|rgb|videos?|clips?")
_SPLIT = re.compile(r"train(ing)?|val(id(ation)?)?|test|maps?")
_INPUT = re.compile(r"(?<![a-z])(inputs?|sources?|src|l[qr]|low|refs?|before)(?![a-z])")
_OUTPUT = re.compile(r"(?<![a-z])(outputs?|targets?|gt|h[qr]|high|after)(?![a-z])")
_NUMBER = re.compile(r"\d+")
_WORD = re.compile(r"[^\W\d_]+")
_SEPARATORS = re.compile(r"[\W_]+")
_BEFORE_A_WORD = re.compile(r"[._ -](?=[^\W\d_])")
_USUAL_SHARE = 0.2  # a word in this share of all names is no accident
# Parallel folders are few. Many folders with the same names in each are classes, views or frames.
_MOST_PARALLEL = 20
_FEWEST_UNLIKELY_NAMES = 10  # two folders may share fewer names by chance


class Picture(NamedTuple):
    file: str  # a sample's main file
    has_caption: bool
    has_row: bool


class Companions(NamedTuple):
    """Pictures that seem to belong to others."""

    files: list[str]
    owner: Picture | None  # the one that the first file belongs to, if that is known
    are_secondary: bool = True  # otherwise the owners could as well belong to them


def companions_among(pictures: Sequence[Picture]) -> list[Companions]:
    # The folders that hold all of them are no sign of anything.
    first, last = min(pictures).file, max(pictures).file
    folder = first[: first.rfind("/") + 1]
    while not last.startswith(folder):
        folder = folder[: folder.rfind("/", 0, -1) + 1]
    found: list[Companions] = []
    for search in (_named_for_a_role, _named_after_others, _in_parallel):
        found += search(pictures, folder)
        known = {file for companions in found for file in companions.files}
        pictures = [picture for picture in pictures if picture.file not in known]
    return found


def closest(file: str, others: Sequence[str]) -> str:
    """Returns the path that has the most folders in common with `file`."""
    folders = set(file.split("/")[:-1])
    return max(others, key=lambda other: len(folders.intersection(other.split("/")[:-1])))


def _is_called_image(file: str) -> bool:
    return any(map(_IMAGE.fullmatch, file.lower().split("/")))


def _name_of(file: str) -> str:
    return stem_of(file).rpartition("/")[2].lower()


def _core(file: str) -> str:
    """Returns what `img_01.jpg`, `01.jpg.png` and `01-mask.png` have in common."""
    name = _name_of(file).removesuffix(".jpg").removesuffix(".png")
    return _SEPARATORS.sub("", _IMAGE.sub("", ROLE.sub("", name)))


def _is_only_a_role(folder: str) -> bool:
    """Whether the name is like `masks` or `train_depth_maps`, and unlike `gas_mask`."""
    folder = SIZE.sub("", folder)
    rest = _SPLIT.sub("", _IMAGE.sub("", ROLE.sub("", folder)))
    return bool(ROLE.search(folder)) and not _WORD.search(rest)


def _with_owner(files: list[str], owners: dict[str, list[Picture]]) -> Companions:
    """`owners` are by `_core`. The first file that has one becomes the example."""
    for file in files:
        namesakes = {picture.file: picture for picture in owners.get(_core(file), ())}
        if namesakes:
            files.remove(file)
            likeliest = sorted(namesakes, key=_is_called_image, reverse=True)
            return Companions([file, *files], namesakes[closest(file, likeliest)])
    return Companions(files, None)


def _named_for_a_role(pictures: Sequence[Picture], folder: str) -> Iterator[Companions]:
    """Finds pictures without a caption, whose path has a word such as "mask"."""
    by_words: dict[str, list[str]] = defaultdict(list)
    plain = []
    for picture in pictures:
        path = "" if picture.has_caption or picture.has_row else picture.file[len(folder) :]
        roles = ROLE.findall(path.lower())
        if roles:
            by_words[SIZE.sub("size", " ".join(roles))].append(picture.file)
        else:
            plain.append(picture)
    if not (by_words and plain):
        return
    owners: dict[str, list[Picture]] = defaultdict(list)
    for picture in plain:
        owners[_core(picture.file)].append(picture)
    is_for_role = _RoleFolders(plain, folder).holds

    for words, files in by_words.items():
        in_names = [file for file in files if ROLE.search(_name_of(file))]
        is_usual = words != "size" and len(in_names) >= max(2, _USUAL_SHARE * len(pictures))
        if is_usual or any(_core(file) in owners for file in in_names):
            named = set(in_names)  # a mask whose image was deleted is still a mask
        else:
            named = {file for file in in_names if extension_of(stem_of(file)).lower() == words}
        files = [file for file in files if file in named or is_for_role(file)]
        if files:
            yield _with_owner(files, owners)


class _RoleFolders:
    """Tells `masks/` and `hair_masks/` from the class `gas_mask/`, by the other pictures."""

    def __init__(self, others: list[Picture], folder: str) -> None:
        self._start = len(folder)
        self._extensions = {extension_of(picture.file) for picture in others}
        self._have_captions = any(picture.has_caption or picture.has_row for picture in others)
        folders = {picture.file[self._start :].rpartition("/")[0].lower() for picture in others}
        self._are_called_images = any(map(_IMAGE.search, folders))

    def holds(self, file: str) -> bool:
        folders = file[self._start :].rpartition("/")[0].lower()
        names = [name for name in folders.split("/") if ROLE.search(SIZE.sub("", name))]
        if not names:
            return False
        return (
            any(map(_is_only_a_role, names))
            or self._have_captions
            or extension_of(file) not in self._extensions
            or (self._are_called_images and not _IMAGE.search(folders))
        )


def _named_after_others(pictures: Sequence[Picture], folder: str) -> Iterator[Companions]:
    """Finds many pictures without a caption, whose names are those of others plus the same word."""
    by_name: dict[str, Picture] = {}
    by_words: dict[str, list[tuple[str, Picture]]] = defaultdict(list)
    for picture in pictures:
        if picture.has_caption or picture.has_row:
            continue
        name = _name_of(picture.file)
        for separator in _BEFORE_A_WORD.finditer(name):
            by_name = by_name or {_name_of(other.file): other for other in pictures}
            owner = by_name.get(name[: separator.start()])
            if owner:
                words = " ".join(_WORD.findall(name, separator.end()))
                by_words[words].append((picture.file, owner))
                break
    for pairs in by_words.values():
        if len({owner for _, owner in pairs}) >= max(2, _USUAL_SHARE * len(pictures)):
            _, owner = pairs[0]
            yield Companions([file for file, _ in pairs], owner)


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
        self.is_for_role = _is_only_a_role(name)
        self.is_concept = "_" in name and bool(KOHYA_NAME.fullmatch(name[:-1]))
        self.is_input, self.is_output = bool(_INPUT.search(name)), bool(_OUTPUT.search(name))
        self._start = len(folder + subfolder)

    @lazy
    def by_name(self) -> dict[str, Picture]:
        return {stem_of(picture.file)[self._start :]: picture for picture in self.pictures}

    @property
    def standing(self) -> tuple[bool, ...]:
        """The higher it is, the surer that these are the training images."""
        is_described = self.has_captions or self.has_rows
        return is_described, not self.is_for_role, not self.subfolder, self.is_for_images

    def is_like(self, other: "_Series") -> bool:
        """Whether the two could be classes."""
        if self.is_concept and other.is_concept:
            return True
        # As `images_2/` and `dogs_masks/` are, but not `backpack_dog/`.
        is_named_after = other.subfolder.startswith(self.subfolder[:-1] + "_") and (
            self.is_for_images or ROLE.search(other.subfolder.lower())
        )
        return (
            (self.has_captions, self.has_rows) == (other.has_captions, other.has_rows)
            and self.is_for_images == other.is_for_images
            and (self.is_input, self.is_output) == (other.is_input, other.is_output)
            and not self.extensions.isdisjoint(other.extensions)
            and not (is_named_after or other.is_for_role)
        )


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
        # Among equals, this only decides which folder the message suggests as the source.
        every.sort(key=lambda s: (s.standing, s.is_output, "png" not in s.extensions), reverse=True)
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
    # Nor do the copies of captions that some trainers want beside their masks.
    is_captioned = other.has_captions and (main.subfolder or other.subfolder)
    if other.has_rows or (is_captioned and not other.is_for_role):
        return None
    shared = [name for name in other.by_name if name in main.by_name]
    is_parallel = len(shared) > 1 and 2 * len(shared) >= max(len(main.by_name), len(other.by_name))
    # Folders of classes are often numbered alike.
    is_suspect = is_parallel and not (main.is_like(other) and _may_agree_by_chance(shared))
    if not is_suspect and not (main.is_output and other.is_input):
        return None
    files = [picture.file for picture in other.pictures if not picture.has_row]
    if shared:
        files.sort(key=lambda file: file != other.by_name[shared[0]].file)
    owner = main.by_name[shared[0]] if shared else None
    return Companions(files, owner, main.standing > other.standing)


def _may_agree_by_chance(names: list[str]) -> bool:
    """Whether the names are few, or are just counted up, as `1`, `2`, `3` and `frame_001` are."""
    if len(names) < _FEWEST_UNLIKELY_NAMES:
        return True
    texts = {_NUMBER.sub("", name) for name in names}
    largest = max(int(number) for name in names for number in _NUMBER.findall(name) or "0")
    return 2 * len(texts) <= len(names) and largest <= 10 * len(names)
