"""Marks a folder while shards are written into it, so that a part never passes for the whole."""

import os
from collections.abc import Collection
from contextlib import closing, suppress
from dataclasses import replace

from pipeline.base.errors import ArgumentError, NotFound, StorageError
from pipeline.storage.access import delete_file, open_file, write_file
from pipeline.storage.folders import with_slash
from pipeline.storage.location import Location
from pipeline.storage.options import Storage
from pipeline.storage.remote.transport import Denied
from pipeline.storage.urls import is_web, local_path, redacted, scheme_of

# It is not hidden, so that listings show it and copies of the folder include it.
MARKER = "UNFINISHED"
RECEIPT_SUFFIX = ".receipt.json"  # of the file beside an output that says what it was made from
INDEX = "index.json"  # at the top of a written folder
_START = "This dataset is unfinished"
_WEB_SECONDS = 10  # some servers fail for good on a missing file, so do not retry for long
_FOLDERS_ABOVE = 8  # the name of an output may begin with sources of a mix, and with folders
_EXPLANATION = "the run that writes it has stopped, or is still going. Run it again to finish"


def mark_unfinished(folder: str, storage: Storage) -> None:
    """Call this before the first shard in the folder is written or deleted."""
    text = f"{_START}: {_EXPLANATION}.\n"
    write_file(Location(with_slash(folder) + MARKER, storage), text.encode())


def mark_finished(folder: str, storage: Storage) -> None:
    delete_file(Location(with_slash(folder) + MARKER, storage))


def check_finished(files: Collection[str]) -> None:
    """Raises if the marker is one of the files, or lies on disk beside one of them."""
    markers = {url for url in files if url.endswith(MARKER)}
    for folder in dict.fromkeys(url[: url.rfind("/") + 1] for url in files):
        marker = folder + MARKER
        if marker in markers or (local_path(marker) and os.path.exists(marker)):
            raise _unfinished(marker)


def check_unmarked(file: Location, levels_up: int = 0) -> None:
    """Raises if the marker is in the file's folder, or that far above. It takes one request."""
    marker = file.resolve("../" * levels_up + MARKER)
    if _exists(marker, _START):
        raise _unfinished(marker.url)


def check_whole(file: Location) -> None:
    """Raises if the file's folder is marked, or a folder above it into which it was written.

    A marked folder may hold other data further down, which has no receipts or an index of its own.
    """
    check_unmarked(file)
    if not has_receipt(file):
        return
    above = file.name.count("/") - 3 if scheme_of(file.url) else _FOLDERS_ABOVE
    for levels_up in range(min(above, _FOLDERS_ABOVE)):
        if _exists(file.resolve("../" * levels_up + INDEX), "{"):
            return
        check_unmarked(file, levels_up + 1)


def has_receipt(file: Location) -> bool:
    return _exists(file.with_suffix(RECEIPT_SUFFIX), "{")


def _exists(location: Location, start: str) -> bool:
    """A web server may answer in any way for a missing file, so there the text must match."""
    on_web = is_web(location.url)
    # A role that may not list is refused what does not exist. Above a Hub repository is no URL.
    absent: tuple[type[Exception], ...] = (NotFound, Denied, ArgumentError)
    if on_web or local_path(location.url):  # on disk, the name may be too long
        absent = (StorageError,)
    storage = replace(location.storage, cache_dir=None)
    if on_web:
        storage = replace(storage, deadline=min(storage.deadline, _WEB_SECONDS))
    with suppress(*absent), closing(open_file(replace(location, storage=storage), 64)) as file:
        return file.info.head.startswith(start.encode()) or not on_web
    return False


def _unfinished(marker: str) -> StorageError:
    shown = redacted(marker)
    return StorageError(
        f"The dataset in {shown.removesuffix(MARKER) or './'} is unfinished: {_EXPLANATION}. To "
        f"use only what is there, delete {shown}."
    )
