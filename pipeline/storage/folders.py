"""Lists the files in a folder, on disk or on a remote store."""

import os
import re
from collections.abc import Iterator
from functools import partial

from pipeline.base.errors import NotFound, StorageError
from pipeline.storage.local import named_errors
from pipeline.storage.location import Location
from pipeline.storage.options import Storage
from pipeline.storage.remote.retry import RetryPolicy
from pipeline.storage.remote.transport import wait_for
from pipeline.storage.urls import is_web, local_path

# What file systems and tools leave in a folder. Anything else that cannot be read may be data.
NEVER_DATA = re.compile(
    r"lost\+found|System Volume Information|\$RECYCLE\.BIN|.*\.(md|log|lock|pid|html|py|sh)"
)
# macOS and network drives keep thumbnails, deleted files and snapshots in these, and hide them.
HIDDEN_FOLDERS = r"__MACOSX|@eaDir|#recycle|#snapshot|@Recycle|@Recently-Snapshot|\$RECYCLE\.BIN"
_HIDDEN = re.compile(rf"/(\.|({HIDDEN_FOLDERS})/)")


def files_under(folder: str, storage: Storage) -> list[str]:
    """Returns the sorted URLs of all files in a folder and its subfolders, except hidden files."""
    start = with_slash(folder)
    return [start + name for name in names_under(folder, storage)]


def names_under(folder: str, storage: Storage) -> list[str]:
    """Like `files_under`, but returns paths relative to the folder."""
    start = with_slash(folder)
    if local_path(folder) is None:
        return [url[len(start) :] for url in list_remote(start, storage)]
    return sorted(_local_names(start, "", ())) if os.path.isdir(start) else []


def with_slash(folder: str) -> str:
    """Returns the prefix that the URLs of the folder's files start with."""
    if folder.endswith("://"):  # the root of a store that has no buckets
        return folder
    return (local_path(folder) or folder).rstrip("/") + "/"


def is_folder(url: str, storage: Storage) -> bool:
    path = local_path(url)
    if path is not None:
        return os.path.isdir(path)
    return not is_web(url) and bool(list_remote(with_slash(url), storage, deep=False))


def is_reachable(path: str) -> bool:
    """False for a broken link or a closed folder. It raises instead if that may hide data."""
    is_broken = not os.path.exists(path)
    is_closed = os.path.isdir(path) and not os.access(path, os.R_OK | os.X_OK)
    if not is_broken and not is_closed:
        return True
    if NEVER_DATA.fullmatch(os.path.basename(path.rstrip("/"))):
        return False
    if is_broken:
        raise NotFound(
            f"{path} is a symbolic link whose target is missing or out of reach. Restore the "
            "target, or remove the link."
        )
    raise StorageError(
        f"No permission to read the folder {path}, which may hold data. Make it readable, or "
        "move it away."
    )


def _local_names(root: str, within: str, above: tuple[str, ...]) -> Iterator[str]:
    """Yields the files under `root + within`, relative to `root`.

    Symbolic links are followed. `above` holds the real paths of the enclosing folders, so that a
    link back to one of them is skipped.
    """
    real = os.path.realpath(root + within)
    if real in above:
        return
    folders = []
    with named_errors(Location(root + within)), os.scandir(root + within) as entries:
        for entry in entries:
            if entry.name.startswith("."):
                continue
            # Only a link costs a call to the file system, and its target may be missing.
            is_file = os.path.isfile(entry) if entry.is_symlink() else entry.is_file()
            if is_file:
                yield within + entry.name
            elif _HIDDEN.match(f"/{entry.name}/") or not os.path.lexists(entry):
                continue  # a writer may have deleted it since it was listed
            elif is_reachable(entry.path) and os.path.isdir(entry):
                folders.append(f"{within}{entry.name}/")
    for folder in folders:
        yield from _local_names(root, folder, (*above, real))


def list_remote(prefix: str, storage: Storage, deep: bool = True) -> list[str]:
    """Returns the sorted URLs that start with `prefix`, except hidden ones.

    With `deep=False` it lists one level only, and the URL of a folder ends in a slash.
    """

    async def pages() -> list[str]:
        retries = RetryPolicy(Location(prefix, storage))
        urls: list[str] = []
        token = None
        # A store without pages may take minutes for its one reply. A retry would only start the
        # listing again, so the first try gets the whole deadline.
        seconds = None if retries.transport.shows_progress else storage.deadline
        while True:
            ask = partial(retries.transport.list_page, prefix, deep, token)
            page, token = await retries.attempt(ask, seconds)
            urls += page
            retries.progress()
            if token is None:
                return urls

    below = prefix.rindex("/")
    urls = wait_for(pages())
    return sorted(url for url in urls if url.startswith(prefix) and not _HIDDEN.search(url, below))
