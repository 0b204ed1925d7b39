"""The files in a folder, on disk or on a store."""

import os
import re
from collections.abc import Iterator
from functools import partial

from pipeline.core.errors import log
from pipeline.formats.index import looks_like_tar
from pipeline.formats.kinds import PICTURE_EXTENSIONS, extension_of
from pipeline.storage.local import named_errors
from pipeline.storage.location import Location, Storage, is_web, local_path, scheme_of
from pipeline.storage.retry import RetryPolicy
from pipeline.storage.transport import Denied, wait_for


def files_under(folder: str, storage: Storage) -> list[str]:
    """Every file in a folder and below it, hidden ones aside, sorted."""
    start = with_slash(folder)
    return [start + name for name in names_under(folder, storage)]


def names_under(folder: str, storage: Storage) -> list[str]:
    """The same, relative to the folder."""
    start = with_slash(folder)
    if local_path(folder) is None:
        return [url[len(start) :] for url in list_remote(start, storage)]
    return sorted(_local_names(start, "", ())) if os.path.isdir(start) else []


def with_slash(folder: str) -> str:
    """What the URLs of its files begin with."""
    return (local_path(folder) or folder).rstrip("/") + "/"


def is_folder(url: str, storage: Storage) -> bool:
    if (path := local_path(url)) is not None:
        return os.path.isdir(path)
    return not is_web(url) and bool(list_remote(with_slash(url), storage, deep=False))


def loose_files_in(url: str, storage: Storage) -> list[str]:
    """The names in it, if it is a folder that has images or clips and no tars."""
    is_pattern = re.search(r"[*?\[{]|::", url) and not os.path.exists(url)
    if is_pattern or is_web(url) or looks_like_tar(url) or scheme_of(url) == "pipe":
        return []
    try:
        names = names_under(url, storage)
    except Denied:  # it may be a file, which a role may read though it may not list
        return []
    has_pictures = any(extension_of(name) in PICTURE_EXTENSIONS for name in names)
    return names if has_pictures and not any(map(looks_like_tar, names)) else []


def _local_names(root: str, within: str, above: tuple[str, ...]) -> Iterator[str]:
    """It follows links, except to a folder that it is already in."""
    if (real := os.path.realpath(root + within)) in above:
        return
    folders = []
    with named_errors(Location(root + within)):
        try:
            entries = os.scandir(root + within)
        except PermissionError:
            if not within:
                raise
            log.warning("Left out %s, which may not be read", root + within)  # as lost+found
            return
        with entries:
            for entry in entries:
                if entry.name.startswith("."):
                    continue
                # Only a link needs a request to the file system, and it may lead nowhere.
                if os.path.isfile(entry) if entry.is_symlink() else entry.is_file():
                    yield within + entry.name
                elif os.path.isdir(entry):
                    folders.append(f"{within}{entry.name}/")
                elif entry.is_symlink():
                    log.warning("Left out %s, a link that leads nowhere", entry.path)
    for folder in folders:
        yield from _local_names(root, folder, (*above, real))


def list_remote(prefix: str, storage: Storage, deep: bool = True) -> list[str]:
    async def pages() -> list[str]:
        retries, urls, token = RetryPolicy(Location(prefix, storage)), list[str](), None
        # A listing that comes in one piece may take minutes, and would only start over.
        seconds = None if retries.transport.shows_progress else storage.deadline
        while True:
            ask = partial(retries.transport.list_page, prefix, deep, token)
            page, token = await retries.attempt(ask, seconds)
            urls += page
            retries.progress()
            if token is None:
                return urls

    below = prefix.rindex("/")
    return sorted(u for u in wait_for(pages()) if u.startswith(prefix) and "/." not in u[below:])
