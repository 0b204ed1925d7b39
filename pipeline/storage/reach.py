"""The rule that a dataset cannot reach outside itself.

`Location.resolve` applies it to every path that we read from a file. It judges the URL that would
be opened, so no spelling of a path gets past it. It follows no symbolic links, because the Hugging
Face cache consists of them.
"""

import os
import posixpath
from collections.abc import Iterable
from urllib.parse import unquote, urlsplit

from pipeline.base.errors import DataError
from pipeline.storage.schemes import WEB
from pipeline.storage.urls import LOCAL, is_web, local_path, site_of, store_of


class OutOfReach(DataError):
    """A file of a dataset names a place that the user did not hand to it."""


def is_in_reach(
    url: str, holder: str, trusted: Iterable[str], within: str | None, or_web: bool
) -> bool:
    """Whether the file at `holder` may name `url`.

    `within` is a folder, for a path that the user did not ask us to read. With `or_web`, such a
    path may also be on another web host, because nothing private is to be had there without a
    credential.
    """
    own = site_of(holder)
    if within is None:
        # A list on disk is the user's own, and may name anything.
        is_allowed = own == LOCAL or is_web(url) or site_of(url) == own
    elif is_inside(url, within):
        is_allowed = True
    else:
        # A web URL of any other store, such as a link to the Hub, would get the user's login.
        is_allowed = or_web and store_of(url) is WEB and not own.includes(url)
    return is_allowed or any(is_inside(url, place) for place in trusted)


def is_chain(path: str, url: str) -> bool:
    """Whether fsspec could read the `::` in `path`, which is part of `url`, as a further URL."""
    if site_of(url) != LOCAL and store_of(url).uses_fsspec:
        return "::" in path
    return "::" in path.partition("/")[0]


def is_inside(url: str, folder: str) -> bool:
    if not site_of(folder).includes(url):
        return False
    path, top = _path_of(url), _path_of(folder)
    # Some servers and file systems decode %2e, or take a backslash for a slash, and others do not.
    return _is_below(path, top) and _is_below(_decoded(path), _decoded(top))


def _path_of(url: str) -> str:
    path = local_path(url)
    if path is not None:
        return path if path.startswith("/") else f"{os.getcwd()}/{path}"
    return urlsplit(url).path if is_web(url) else url.partition("://")[2]


def _decoded(path: str) -> str:
    return unquote(path).replace("\\", "/")


def _is_below(path: str, folder: str) -> bool:
    path = posixpath.normpath("/" + path.lstrip("/"))
    folder = posixpath.normpath("/" + folder.lstrip("/"))
    return f"{path}/".startswith(folder.rstrip("/") + "/")
