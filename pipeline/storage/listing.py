"""From what the user wrote to the URLs that it stands for."""

import glob
import math
import os
import re
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from typing import Any

from braceexpand import braceexpand
from fsspec.utils import glob_translate

from pipeline.core.errors import ArgumentError, NotFound
from pipeline.core.limits import PATTERN_URLS
from pipeline.formats.index import looks_like_tar
from pipeline.storage.location import Location, Storage, is_web, local_path, redacted, scheme_of
from pipeline.storage.retry import Patience
from pipeline.storage.transport import wait_for

Urls = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_WILDCARD = re.compile(r"[*?\[]")
_RANGE = re.compile(r"\{-?(\d+)\.\.-?(\d+)")
_RECORD_LIST = re.compile(r"\.(csv|tsv|jsonl|txt)(\.gz)?$", re.I)


def patterns_in(urls: Urls) -> list[str]:
    """The argument, checked, as a list with any `a::b` taken apart."""
    patterns: Any = [urls] if isinstance(urls, (str, os.PathLike)) else urls
    if not isinstance(patterns, Iterable) or isinstance(patterns, bytes):
        raise ArgumentError(f"urls must be a path, a URL or a list of them, not {urls!r}")
    found: list[str] = []
    for pattern in patterns:
        if not isinstance(pattern, (str, os.PathLike)) or not os.fspath(pattern):
            raise ArgumentError(f"Every URL must be a path or a string, not {pattern!r}")
        found += re.split(r"::(?![0-9a-f:]*\])", os.fspath(pattern))  # not in an IPv6 host
    if not found:
        raise ArgumentError("urls is an empty list")
    return found


def expand(patterns: Iterable[str], storage: Storage) -> list[str]:
    """The files behind paths, URLs, brace patterns, globs and folders, in order."""
    found: list[str] = []
    for pattern in patterns:
        for url in expand_braces(pattern):
            found += _matches(url, storage)
        PATTERN_URLS.check(len(found), "The number of URLs")
    return found


def expand_braces(pattern: str) -> list[str]:
    if "{" not in pattern or os.path.exists(pattern):
        return [pattern]
    what = f"The URLs in {redacted(pattern)}"
    # Judged first, because the expansion builds each range in memory.
    spans = [abs(int(last[:30]) - int(first[:30])) + 1 for first, last in _RANGE.findall(pattern)]
    PATTERN_URLS.check(max(spans, default=1) if "," in pattern else math.prod(spans), what)
    try:
        urls = list(islice(braceexpand(pattern, escape=False), PATTERN_URLS.value + 1))
    except (ValueError, RecursionError):
        raise ArgumentError(f"{redacted(pattern)} has unbalanced braces") from None
    PATTERN_URLS.check(len(urls), what)
    return urls


def _matches(url: str, storage: Storage) -> list[str]:
    if is_web(url) or scheme_of(url) == "pipe":
        return [url]
    path = local_path(url)
    if path is not None and os.path.isfile(path):
        return [path]
    if path is not None and os.path.isdir(path):
        return _shards_in(url, files_under(url, storage))
    if _WILDCARD.search(url):
        return _glob(url, storage)
    if path is None and not looks_like_tar(url) and not _RECORD_LIST.search(url):
        inside = files_under(url, storage)
        if inside or url.endswith("/"):
            return _shards_in(url, inside)
    if path is not None:
        raise NotFound(f"{url} does not exist")
    return [url]


def _shards_in(folder: str, files: list[str]) -> list[str]:
    """A folder's tars, or its record lists if it has no tars."""
    kinds: list[Callable[[str], Any]] = [looks_like_tar, _RECORD_LIST.search]
    for is_wanted in kinds:
        if found := list(filter(is_wanted, files)):
            return found
    raise NotFound(f"The folder {redacted(folder)} holds no tar shards or record lists")


def _glob(pattern: str, storage: Storage) -> list[str]:
    path = local_path(pattern)
    if path is not None:
        found = sorted(filter(os.path.isfile, glob.glob(path, recursive=True)))
    else:
        listed = _list_remote(_WILDCARD.split(pattern)[0], storage)
        found = list(filter(re.compile(glob_translate(pattern)).match, listed))
    if not found:
        raise NotFound(f"The pattern {redacted(pattern)} matches no file")
    return found


def files_under(folder: str, storage: Storage) -> list[str]:
    """Every file in a folder and below it, hidden ones aside, sorted."""
    path = local_path(folder)
    if path is None:
        return _list_remote(folder.rstrip("/") + "/", storage)
    found = glob.glob(os.path.join(glob.escape(path), "**"), recursive=True)
    return sorted(filter(os.path.isfile, found))


def _list_remote(prefix: str, storage: Storage) -> list[str]:
    async def pages() -> list[str]:
        patience, urls, token = Patience(Location(prefix, storage)), list[str](), None
        while True:
            page, token = await patience.attempt(
                partial(patience.transport.list_page, prefix, token)
            )
            urls += page
            patience.progress()
            if token is None:
                return urls

    below = len(prefix.rpartition("/")[0])
    return sorted(url for url in wait_for(pages()) if not re.search(r"/(\.|$)", url[below:]))
