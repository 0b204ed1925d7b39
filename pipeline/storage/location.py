"""A URL together with its storage options, and the functions that take URLs apart."""

import os
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import parse_qsl, unquote, urljoin, urlsplit

from pipeline.core.arguments import check_int, number
from pipeline.core.errors import ArgumentError, DataError, NotFound

_HUB = "https://huggingface.co"
_WEB = ("http", "https")
_SCHEME = re.compile(r"(pipe|file):|([A-Za-z][\w+.-]+)(?:://|::)")
_USER = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(https?://[^\s?]*)\?[^\s'\"]*")
_OBJECT_SIGNATURE = re.compile(r"x-(amz|goog|oss)-signature|\w+access(key)?id|key-pair-id")
_EXTENSION = re.compile(r"(?<=.)\.[^.]*(\.(gz|bz2|xz))?$", re.I)
SECRET_OPTION = re.compile("key|secret|token|pass|auth", re.I)


def scheme_of(url: str) -> str:
    match = _SCHEME.match(url)
    return (match[1] or match[2]).lower() if match else ""


def is_web(url: str) -> bool:
    return scheme_of(url) in _WEB


def host_of(url: str) -> str:
    """Returns the host and port of an HTTP URL, without any user name or password."""
    return url.split("/")[2].rpartition("@")[2]


def hub_endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or _HUB).rstrip("/")


def is_hub_link(url: str) -> bool:
    return url.startswith((f"{_HUB}/", f"{hub_endpoint()}/"))


def redacted(text: str) -> str:
    """Returns the text without the passwords and queries of its URLs, so that it is safe to show.

    A `pipe:` command is reduced to its program and its shard.
    """
    if text.startswith("pipe:"):
        words = [w.strip("'\"") for w in redacted(text[5:]).split() if not re.match(r"\w+=", w)]
        shards = [word for word in words[1:] if re.search(r"\.(tar|tgz)\b", word)]
        return "pipe:" + " ".join(words[:1] + shards[-1:])
    # A quick test first, because the regular expressions are far slower.
    may_hold_secret = "://" in text and ("@" in text or "?" in text)
    return _QUERY.sub(r"\1", _USER.sub("", text)) if may_hold_secret else text


@dataclass(frozen=True)
class Storage:
    """The parsed `storage=` argument: fsspec's options, the deadline and the cache settings."""

    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    deadline: float = 300.0
    cache_dir: str | None = None
    cache_bytes: int = 50 << 30

    @staticmethod
    def parse(storage: Mapping[str, Any] | None) -> "Storage":
        if not isinstance(storage, Mapping | None):
            raise ArgumentError(f"storage must be a dict of options, not {type(storage).__name__}")
        options = dict(storage or {})
        deadline = number("storage['deadline']", options.pop("deadline", Storage.deadline), 0.01)
        size = check_int("storage['cache_bytes']", options.pop("cache_bytes", Storage.cache_bytes))
        folder = options.pop("cache_dir", None)
        return Storage(options, deadline, os.path.expanduser(folder) if folder else None, size)

    def scrubbed(self, text: str) -> str:
        """Returns a library's message with the secrets removed."""
        for secret in _secrets(self.options):
            text = text.replace(secret, "***")
        return redacted(text)


def _secrets(options: Mapping[str, Any]) -> list[str]:
    found = []
    for name, value in options.items():
        if isinstance(value, Mapping):
            found += _secrets(value)
        elif isinstance(value, str) and value and SECRET_OPTION.search(name):
            found.append(value)
    return found


@dataclass(frozen=True, repr=False)
class Location:
    """A URL with the options needed to reach it. `name` is the URL without its secrets."""

    url: str
    storage: Storage = Storage()
    listed_in: tuple[str, ...] = ()  # the index files that led here
    fallbacks: tuple["Location", ...] = ()  # where else to look when there is nothing at `url`
    sidecar: "Location | None" = None
    content: bytes | None = None  # the bytes, if they are in memory, as for inline records

    @staticmethod
    def of_file(url: Any, storage: Mapping[str, Any] | None) -> "Location":
        """Checks a user's arguments. `pipe:` is refused, because the file may be read again."""
        if not isinstance(url, (str, os.PathLike)) or os.fspath(url).startswith("pipe:"):
            shown = redacted(url) if isinstance(url, str) else type(url).__name__
            raise ArgumentError(f"Expected the path or URL of one file, not {shown}")
        return Location(os.fspath(url), Storage.parse(storage))

    @property
    def name(self) -> str:
        return redacted(self.url)

    @property
    def trail(self) -> str:
        """The end of an error message, naming the index files that led to this location."""
        return f" (reached by {' -> '.join(self.listed_in)})" if self.listed_in else ""

    def places(self) -> list["Location"]:
        """Returns this location and then its fallbacks, in the order in which to try them."""
        return [
            replace(self, url=place.url, storage=place.storage, fallbacks=())
            for place in (self, *self.fallbacks)
        ]

    def not_found_anywhere(self) -> NotFound:
        others = " or ".join(place.name for place in self.fallbacks)
        return NotFound(f"{self.name} does not exist, nor does {others}{self.trail}")

    def with_suffix(self, suffix: str) -> "Location":
        path, mark, query = self.url.partition("?") if is_web(self.url) else (self.url, "", "")
        return Location(path + suffix + mark + query, self.storage, self.listed_in)

    def resolve(self, path: str) -> "Location":
        """Returns the location of a path that is written in this file."""
        if path.startswith("pipe:") or "::" in path.partition("/")[0] or "\0" in path:
            raise DataError(
                f"{self.name} lists {redacted(path)!r}. A list may name files only, never a "
                f"pipe: command or a chain of protocols{self.trail}."
            )
        url = path if scheme_of(path) else beside(self.url, path)
        storage = self.storage
        # Send credentials only to the store that they were given for.
        if _store(self.url) not in (_store(url), ("", "")):
            storage = replace(storage, options={})
        elif is_web(self.url) and "?" not in url:
            url += _shared_signature(self.url)
        return Location(url, storage, (*self.listed_in, self.name))

    def __repr__(self) -> str:
        return f"Location({self.name!r})"


def _store(url: str) -> tuple[str, str]:
    scheme = scheme_of(url).replace("file", "")
    return scheme, host_of(url) if scheme in _WEB else ""


def _shared_signature(url: str) -> str:
    """Returns the query of `url` if it is a credential that may cover other files, else ''."""
    query = urlsplit(url).query
    values = dict(parse_qsl(query.lower()))
    # The signatures of S3, Cloud Storage and OSS cover one object only. So do CloudFront's without
    # a policy, and Azure's with sr=b. A store refuses even a public file if its URL has the
    # signature of a different file.
    signs_one = "policy" not in values and any(map(_OBJECT_SIGNATURE.fullmatch, values))
    if signs_one or values.get("sr") in ("b", "bs", "bv", "f"):
        return ""
    return (
        f"?{query}" if any("sig" in name or SECRET_OPTION.search(name) for name in values) else ""
    )


def beside(url: str, path: str) -> str:
    """Resolves `path` relative to the folder that holds `url`."""
    if is_web(url):
        return urljoin(url, path)
    if path.startswith("/"):
        return path
    prefix, mark, rest = url.rpartition("://")
    return prefix + mark + posixpath.normpath(posixpath.join(posixpath.dirname(rest), path))


def file_name(url: str) -> str:
    return (unquote(url) if is_web(url) else url).rpartition("/")[2]


def shard_name(url: str) -> str:
    """Returns the file's name without its extension, such as `.tar` or `.tar.gz`."""
    return _EXTENSION.sub("", file_name(url))


def local_path(url: str) -> str | None:
    """Returns the path of a local file, or None if the URL is not local."""
    if scheme_of(url) == "file":
        return unquote(urlsplit(url).path)
    return None if scheme_of(url) else os.path.expanduser(url)
