"""Expands the user's paths, patterns and folders into the URLs of files."""

import fnmatch
import glob
import os
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from fsspec.utils import glob_translate

from pipeline.core.errors import ArgumentError, NotFound
from pipeline.core.limits import PATTERN_URLS
from pipeline.formats.braces import expanded
from pipeline.formats.index import looks_like_tar
from pipeline.formats.kinds import MEDIA_EXTENSIONS, extension_of
from pipeline.storage.folders import files_under, list_remote
from pipeline.storage.options import Storage
from pipeline.storage.transport import Denied
from pipeline.storage.urls import is_web, local_path, redacted, scheme_of

Urls = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

# With more matching folders than this, one recursive listing is likely to take fewer requests.
_FOLDERS_ONE_BY_ONE = 100
_WILDCARD = re.compile(r"[*?\[]")
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_WRAPPING_PROTOCOL = re.compile(r"(simple|file|block)cache|cached|(zip|tar|libarchive)(://.*)?")
_RECORD_LIST = re.compile(r"\.(csv|tsv|jsonl|txt)(\.gz)?$", re.I)


def patterns_in(urls: Urls) -> list[str]:
    """Checks the `urls` argument, and returns its patterns. `a::b` counts as two patterns."""
    patterns: Any = [urls] if isinstance(urls, (str, os.PathLike)) else urls
    if not isinstance(patterns, Iterable) or isinstance(patterns, bytes):
        raise ArgumentError(f"urls must be a path, a URL or a list of them, not {urls!r}")
    found: list[str] = []
    for pattern in patterns:
        if not isinstance(pattern, (str, os.PathLike)) or not os.fspath(pattern):
            raise ArgumentError(f"Every URL must be a path or a string, not {pattern!r}")
        # The lookahead skips the :: in an IPv6 address.
        parts = re.split(r"::(?![0-9a-f:]*\])", _with_variables(os.fspath(pattern)))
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
        if (found := os.environ.get(f"WDS_{match[1]}")) is not None:
            return found
        if pattern.startswith("pipe:"):
            return match[0]  # the shell will expand it
        if match[1] not in os.environ:
            raise ArgumentError(
                f"{redacted(pattern)} needs the variable WDS_{match[1]} or {match[1]}, and "
                "neither is set"
            )
        return os.environ[match[1]]

    has_variables = "${" in pattern and not os.path.exists(pattern)
    return _VARIABLE.sub(value, pattern) if has_variables else pattern


def expand(patterns: Iterable[str], storage: Storage) -> list[str]:
    """Returns the files that the paths, URLs, brace patterns, globs and folders name, in order."""
    found: list[str] = []
    for pattern in patterns:
        for url in _expand_braces(pattern):
            found += _matches(url, storage)
        PATTERN_URLS.check(len(found), "The number of URLs")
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
        return _shards_in(url, files_under(url, storage))
    try:
        if _WILDCARD.search(url):
            return _glob(url, storage)
        is_list = _RECORD_LIST.search(url) or extension_of(url) == "parquet"
        if path is None and not looks_like_tar(url) and not is_list:
            inside = files_under(url, storage)
            if inside or url.endswith("/"):
                return _shards_in(url, inside)
    except Denied:
        # A role that may not list can still read a file. So assume that the URL names a file,
        # unless it is clearly a glob or a folder.
        if re.search(r"[*?]|/$", url):
            raise
    if path is not None:
        raise NotFound(f"{url} does not exist")
    return [url]


def _shards_in(folder: str, files: list[str]) -> list[str]:
    """Returns the folder's tars, or else its text record lists, or else its Parquet files."""
    if tars := list(filter(looks_like_tar, files)):
        return tars
    media = [file for file in files if extension_of(file) in MEDIA_EXTENSIONS]
    captions = {f"{stem}.txt" for file in media for stem in (file, os.path.splitext(file)[0])}
    if lists := [file for file in files if _RECORD_LIST.search(file) and file not in captions]:
        return lists
    if tables := [file for file in files if extension_of(file) == "parquet"]:
        return tables
    problem = f"The folder {redacted(folder)} holds no tar shards or record lists"
    if media:
        raise NotFound(
            f"{problem}, only loose files such as {os.path.basename(media[0])}. Read them with "
            "files(), or make shards of them with `wds-pipeline pack`."
        )
    kinds = [f".{kind}" for kind, _ in Counter(map(extension_of, files)).most_common(3) if kind]
    raise NotFound(problem + f", only {' and '.join(kinds)} files" * bool(kinds))


def _glob(pattern: str, storage: Storage) -> list[str]:
    path = local_path(pattern)
    if path is None:
        listed = _candidates("", pattern.rstrip("/"), storage)
        # As on disk, a file or folder with exactly this name wins over the glob.
        if pattern in listed:
            return [pattern]
        if any(url.startswith(pattern.rstrip("/") + "/") for url in listed):
            return _shards_in(pattern, files_under(pattern, storage))
        listed = [url for url in listed if not url.endswith("/")]
    for variant in _interpretations(path or pattern):
        if path is None:
            found = list(filter(re.compile(glob_translate(variant)).match, listed))
        else:
            found = sorted(filter(os.path.isfile, glob.glob(variant, recursive=True)))
        if found:
            return found
    raise NotFound(f"The pattern {redacted(pattern)} matches no file")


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
            return listed
        matches = re.compile("|".join(map(fnmatch.translate, _interpretations(name)))).match
        inner = [url for url in listed if url.endswith("/") and matches(url.split("/")[-2])]
        if len(inner) <= _FOLDERS_ONE_BY_ONE:
            return sorted(url for each in inner for url in _candidates(each, below, storage))
    return list_remote(folder + fixed, storage)
