"""Expands the user's paths, patterns and folders into the URLs of files."""

import fnmatch
import glob
import os
import re
from collections.abc import Iterable
from contextlib import closing, suppress
from itertools import islice
from typing import Any

from fsspec.utils import glob_translate

from pipeline.base.errors import ArgumentError, NotFound
from pipeline.base.limits import PATTERN_URLS
from pipeline.formats.braces import expanded
from pipeline.formats.indexes.index import looks_like_tar
from pipeline.storage.access import open_file
from pipeline.storage.folder_shards import is_in_working_folder, is_named_like_shard, shards_among
from pipeline.storage.folders import files_under, is_reachable, list_remote
from pipeline.storage.location import Location
from pipeline.storage.options import Storage
from pipeline.storage.remote.transport import Denied
from pipeline.storage.unfinished import INDEX, MARKER, RECEIPT_SUFFIX, check_finished, check_whole
from pipeline.storage.urls import as_path, is_web, local_path, redacted, scheme_of

Urls = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

# With more matching folders than this, one recursive listing is likely to take fewer requests.
_FOLDERS_ONE_BY_ONE = 100
# A remote name such as `x.parquet` may be a folder, and it takes a request to tell. Once this many
# have proved to be files, the rest are taken for files too.
_LISTS_LOOKED_AT = 4
_FOLDERS_CHECKED = 8  # for a marker that no listing has shown
_WILDCARD = re.compile(r"[*?\[]")
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_WRAPPING_PROTOCOL = re.compile(r"(simple|file|block)cache|cached|(zip|tar|libarchive)(://.*)?")


def patterns_in(urls: Urls) -> list[str]:
    """Checks the `urls` argument, and returns its patterns. `a::b` counts as two patterns."""
    is_many = isinstance(urls, Iterable) and not isinstance(urls, (str, bytes, os.PathLike))
    patterns: Any = urls if is_many else [urls]
    found: list[str] = []
    for pattern in patterns:
        if not isinstance(pattern, (str, os.PathLike)) or not os.fspath(pattern):
            raise ArgumentError(f"urls must be a path, a URL or a list of them, not {pattern!r}")
        # The lookahead skips the :: in an IPv6 address, and in an ARN that has no region.
        parts = re.split(r"::(?![0-9a-f:]*\]|\d{12}:)", _with_variables(os.fspath(pattern)))
        if parts[1:] and _WRAPPING_PROTOCOL.fullmatch(parts[0]) and not os.path.exists(parts[0]):
            raise ArgumentError(
                f"{redacted(os.fspath(pattern))} uses fsspec's chains of protocols, which are not "
                "supported: here :: separates shards, as in webdataset. Pass the plain URL. To "
                "cache it, pass storage={'cache_dir': ...}."
            )
        found += parts
    if not found:
        raise ArgumentError("urls is an empty list")
    return found


def _with_variables(pattern: str) -> str:
    """Replaces `${NAME}` by the variable WDS_NAME, as webdataset does, or else by NAME."""

    def value(match: re.Match[str]) -> str:
        name = match[1]
        if f"WDS_{name}" in os.environ:
            return os.environ[f"WDS_{name}"]
        if pattern.startswith("pipe:"):
            return match[0]  # the shell will expand it
        if name not in os.environ:
            raise ArgumentError(
                f"{redacted(pattern)} needs the variable WDS_{name} or {name}, and neither is set"
            )
        return os.environ[name]

    has_variables = "${" in pattern and not os.path.exists(pattern)
    return _VARIABLE.sub(value, pattern) if has_variables else pattern


def expand(patterns: Iterable[str], storage: Storage) -> list[str]:
    """Returns the files that the paths, URLs, brace patterns, globs and folders name, in order."""
    found: list[str] = []
    lists_seen = 0
    unchecked: dict[str, str] = {}  # a file from each folder
    for pattern in patterns:
        urls = _expand_braces(pattern)
        start = len(found)
        for url in urls:
            if lists_seen < _LISTS_LOOKED_AT and _is_named_like_remote_list(url):
                inside = _table_in(url, storage)
                found += inside or [url]
                if not inside:
                    lists_seen += 1
            else:
                found += _matches(url, storage)
        PATTERN_URLS.check(len(found), "The number of URLs")
        if len(urls) > 1 or local_path(pattern) is not None:
            for url in found[start:]:
                unchecked.setdefault(url.partition("?")[0].rpartition("/")[0], url)
    check_finished(found)
    for url in islice(unchecked.values(), _FOLDERS_CHECKED):
        if scheme_of(url) != "pipe":
            check_whole(Location(url, storage))
    return found


def _expand_braces(pattern: str) -> list[str]:
    if "{" not in pattern or os.path.exists(pattern):
        return [pattern]
    try:
        return expanded(pattern, f"The URLs in {redacted(pattern)[:200]}")
    except ValueError as error:
        raise ArgumentError(f"{redacted(pattern)} has {error}") from None


def _matches(url: str, storage: Storage) -> list[str]:
    if is_web(url) or scheme_of(url) == "pipe":
        return [url]
    path = local_path(url)
    if path is not None and os.path.isfile(path):
        return [path]
    if path is not None and os.path.isdir(path):
        return _shards_in(url, files_under(url, storage), storage)
    try:
        if _WILDCARD.search(url):
            return _glob(url, storage)
        if path is None and not is_named_like_shard(url):
            inside = files_under(url, storage)
            if inside or url.endswith("/"):
                return _shards_in(url, inside, storage)
    except Denied:
        # A role that may not list can still read a file. So assume that the URL names a file,
        # unless it is clearly a glob or a folder.
        if re.search(r"[*?]|/$", url):
            raise
    if path is not None:
        raise NotFound(f"{url} does not exist")
    return [url]


def _is_named_like_remote_list(url: str) -> bool:
    if local_path(url) is not None or is_web(url) or scheme_of(url) == "pipe":
        return False
    return is_named_like_shard(url) and not looks_like_tar(url) and not _WILDCARD.search(url)


def _table_in(url: str, storage: Storage) -> list[str]:
    """Returns the shards under `url` if it is a folder, as Spark's `x.parquet` is, else []."""
    # Look for the file first, because a store may allow fewer listings than reads, or none.
    with suppress(NotFound, Denied), closing(open_file(Location(url, storage), 0)) as file:
        if file.info.size:  # some stores show a folder as an empty file
            return []
    inside = []
    with suppress(NotFound, Denied):
        inside = files_under(url, storage)
    return _shards_in(url, inside, storage) if inside else []


def _shards_in(folder: str, files: list[str], storage: Storage) -> list[str]:
    check_finished(files)
    shards = shards_among(files, folder)
    _check_folders_above(shards[0], files, storage)
    return shards


def _check_folders_above(shard: str, listed: list[str], storage: Storage) -> None:
    """Spends requests only if the listing shows what may be a subfolder of written outputs."""
    if shard + RECEIPT_SUFFIX in listed and shard[: shard.rfind("/") + 1] + INDEX not in listed:
        check_whole(Location(shard, storage))


def _glob(pattern: str, storage: Storage) -> list[str]:
    path = local_path(pattern)
    if path is None:
        listed = _candidates("", pattern.rstrip("/"), storage)
        # As on disk, a file or folder with exactly this name wins over the glob.
        if pattern in listed:
            return [pattern]
        if any(url.startswith(pattern.rstrip("/") + "/") for url in listed):
            return _shards_in(pattern, files_under(pattern, storage), storage)
    named = _WILDCARD.split(path or pattern)[0].rfind("/") + 1  # the part without wildcards
    for variant in _interpretations(path or pattern):
        markers = variant[: variant.rfind("/") + 1] + MARKER
        if path is None:
            check_finished(_remote_matches(markers, listed))
            matches = _remote_matches(variant, listed)
        else:
            check_finished(glob.glob(markers, recursive=True))
            matches = _local_matches(variant)
        found = []
        for url in matches:
            if is_in_working_folder(url[named:]) and not is_in_working_folder(variant[named:]):
                continue
            if not url.endswith("/"):
                found.append(url)
            elif is_named_like_shard(url[:-1]):  # Spark writes a table as a folder `x.parquet`
                found += _shards_in(url, files_under(url, storage), storage)
        if found:
            if path is None:
                _check_folders_above(found[0], listed, storage)
            return list(dict.fromkeys(found))
    raise NotFound(f"The pattern {redacted(pattern)} matches no file")


def _remote_matches(pattern: str, listed: list[str]) -> list[str]:
    matches = re.compile(glob_translate(pattern)).match
    return [url for url in listed if matches(url.rstrip("/"))]


def _local_matches(pattern: str) -> list[str]:
    """Returns the sorted matches. The path of a folder ends in a slash."""
    # glob passes over broken links and closed folders in silence, so look at each level.
    for slash in re.finditer("/", pattern):
        above = pattern[: slash.start()]
        if _WILDCARD.search(above):
            for path in glob.iglob(above, recursive=True):
                is_reachable(path)
    found = []
    for path in sorted(glob.glob(pattern, recursive=True)):
        if os.path.isfile(path):
            found.append(as_path(path))  # a file may be named "pipe:..."
        elif is_reachable(path) and os.path.isdir(path):
            found.append(os.path.join(path, ""))
    return found


def _interpretations(pattern: str) -> Iterable[str]:
    """Returns the pattern as a glob, and then with literal brackets, as in `set[1]/*.tar`."""
    return dict.fromkeys((pattern, pattern.replace("[", "[[]")))


def _candidates(folder: str, pattern: str, storage: Storage) -> list[str]:
    """Returns the remote URLs that `pattern` may match, without listing folders that cannot."""
    fixed = _WILDCARD.split(pattern)[0]
    start = fixed.rfind("/") + 1
    name, _, below = pattern[start:].partition("/")
    if "**" not in name:
        listed = list_remote(folder + fixed, storage, deep=False)
        if not below:
            if start < len(fixed):  # a listing of such a prefix does not show the marker
                with suppress(Denied):  # a role may be limited to its prefix
                    listed += list_remote(folder + fixed[:start] + MARKER, storage, deep=False)
            return listed
        matches = re.compile("|".join(map(fnmatch.translate, _interpretations(name)))).match
        inner = [url for url in listed if url.endswith("/") and matches(url.split("/")[-2])]
        if len(inner) <= _FOLDERS_ONE_BY_ONE:
            return sorted(url for each in inner for url in _candidates(each, below, storage))
    return list_remote(folder + fixed, storage)
