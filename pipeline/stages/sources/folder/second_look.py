"""Finds the use of the files that no image has claimed: arrays, and files with unusual names."""

import re
from collections import defaultdict
from collections.abc import Container, Sequence
from contextlib import closing

from pipeline.base.threads import concurrently
from pipeline.media.file_types import extension_named, extension_of
from pipeline.media.kinds import MEDIA_EXTENSIONS, START_BYTES, extension_for
from pipeline.stages.sources.folder.grouping import (
    CAPTION_EXTENSIONS,
    SIZE,
    owners_by_suffix,
    stem_of,
)
from pipeline.storage.access import open_file
from pipeline.storage.location import Location

TABLE_EXTENSIONS = ("csv", "tsv", "json", "jsonl", "ndjson", "parquet", "xls", "xlsx", "ods")
ARCHIVE_EXTENSIONS = ("zip", "7z", "rar", "tar", "tgz", "gz", "bz2", "xz", "zst")
# The last three are the small copies that cameras write.
_NOTES_AND_COPIES = re.compile(
    r"md|toml|ya?ml|xm[lp]|log|py|sh|html|bak|tmp|part|crdownload|lrv|lrf|thm"
)
# Of the files with one ending, up to this many are all opened. Of more, about this many at first.
_ALL_LOOKED_AT, _SOME_LOOKED_AT = 256, 64


def says_nothing(file: str) -> bool:
    """Whether the file's name leaves open what it holds."""
    extension = extension_of(file)
    is_text = extension in CAPTION_EXTENSIONS or extension in TABLE_EXTENSIONS
    is_known = is_text or extension in MEDIA_EXTENSIONS or extension in ARCHIVE_EXTENSIONS
    return not is_known and not _NOTES_AND_COPIES.fullmatch(extension)


def recognised_by_bytes(folder: Location, files: Sequence[str]) -> dict[str, str]:
    """Returns the usual extension of each media file among those whose names say nothing.

    Every rank does this at its start. So if very many files end alike, and those that it opens are
    all of one format, it takes the rest to be so too. Loading looks at each file again.
    """

    def extension(file: str) -> str | None:
        location = Location(folder.url + file, folder.storage)
        with closing(open_file(location, START_BYTES)) as opened:
            return extension_for(opened.info.head[:START_BYTES])

    by_ending: dict[str, list[str]] = defaultdict(list)
    for file in filter(says_nothing, files):
        by_ending[extension_named(file)].append(file)
    extensions: dict[str, str | None] = {}
    unsure = []
    for alike in by_ending.values():
        found = set()
        if len(alike) > _ALL_LOOKED_AT:
            found = set(concurrently(extension, alike[:: len(alike) // _SOME_LOOKED_AT]))
        if len(found) == 1:
            extensions |= dict.fromkeys(alike, found.pop())
        else:
            unsure += alike
    extensions |= zip(unsure, concurrently(extension, unsure), strict=True)
    return {file: own for file, own in extensions.items() if own}


def arrays_by_owner(arrays: Sequence[str], owners: Container[str]) -> dict[str, dict[str, str]]:
    """Gives each array to the longest of the stems `owners` that its name begins with.

    Trainers cache the latents of `a.jpg` as `a_0640x0480_flux.npz` or the like. That becomes the
    field `flux.npz`, which all samples share. If there are several sizes, each keeps its own.
    """
    claims: dict[tuple[str, str], list[str]] = defaultdict(list)
    for array in arrays:
        for owner, field in owners_by_suffix(array):
            if owner in owners:
                claims[owner, field].append(array)
                break
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for (owner, field), claimed in claims.items():
        for array in claimed:
            name = field if len(claimed) == 1 else array[len(owner) + 1 :].lower()
            found[owner][name] = array
    return found


def claimed_in(by_owner: dict[str, dict[str, str]]) -> set[str]:
    return {file for files in by_owner.values() for file in files.values()}


def stems_of_arrays(arrays: Sequence[str]) -> set[str]:
    """Returns the samples' stems in a folder that has only arrays.

    They are the files' own, except that `0.latent.npy` and `0_64x48_vae.npz` belong to `0`.
    """
    shortened = set()
    for array in arrays:
        for owner, _ in owners_by_suffix(array)[1:]:
            if array[len(owner)] == "." or SIZE.match(array, len(owner) + 1):
                shortened.add(owner)
    claimed = claimed_in(arrays_by_owner(arrays, shortened))
    return shortened | {stem_of(array) for array in arrays if array not in claimed}
