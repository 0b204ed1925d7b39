"""Takes URLs apart and puts them together, and removes their secrets."""

import os
import posixpath
import re
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urljoin, urlsplit

from pipeline.storage.schemes import STORES, WEB, Store

_SCHEME = re.compile(r"(pipe|file):|([A-Za-z][\w+.-]+)(?:://|::)")
_AUTHORITY = re.compile(r"://([^/?#]*)")
_NOT_BEFORE_CONTAINER = "".join(
    rf"(?<!\b{scheme}://)" for store in STORES if store.may_name_account for scheme in store.schemes
)
_USER = re.compile(rf"(?<=://){_NOT_BEFORE_CONTAINER}[^/\s]*@")
# A quote ends the URL, unless the query goes on after it, as in filename*=UTF-8''a.
_QUERY = re.compile(r"(https?://[^\s?]*)\?([^\s'\"]|'+(?=[\w%&]))*", re.I)
_PARAMETER = re.compile(r"(?<=[?&])([^=&#\s]*)=[^&#\s]*&?")
_SECRET_PARAMETER = re.compile(
    r"(sig|signature|hmac|jwt|token|secret|pass|password|auth|authorization)$"
    r"|(^|[\W_]|api|access)key$"
)
_SIGNATURE = re.compile(r"(x-(amz|goog|oss)-)?signature|sig")
# The query parameters that S3, Cloud Storage, OSS, CloudFront and Azure use for signing.
_SIGNING = re.compile(
    r"(x-(amz|goog|oss)-)?"
    r"(signature(-version)?|algorithm|credential|date|expires|signedheaders|security-token)"
    r"|(aws|oss)accesskeyid|googleaccessid|policy|key-pair-id"
    r"|sig|se|st|sp|sv|sr|si|spr|sip|srt|ss|sk(oid|tid|t|e|s|v)"
)
_OBJECT_SIGNATURE = re.compile(r"x-(amz|goog|oss)-signature|\w+access(key)?id|key-pair-id")
_EXTENSION = re.compile(r"(?<=.)\.[^.]*(\.(gz|bz2|xz))?$", re.I)
SECRET_OPTION = re.compile("key|secret|token|pass|auth", re.I)


def scheme_of(url: str) -> str:
    match = _SCHEME.match(url)
    return (match[1] or match[2]).lower() if match else ""


def is_web(url: str) -> bool:
    return scheme_of(url) in WEB.schemes


def store_of(url: str) -> Store:
    """Returns the row of the table of stores that serves a remote URL."""
    scheme = scheme_of(url)
    for store in STORES:
        if scheme in store.schemes and store.takes(url):
            return store
    return Store((scheme,))


class Site(NamedTuple):
    """Where the requests for a URL go. All buckets of a store such as S3 are one site."""

    scheme: str
    host: str = ""
    port: int | None = None

    @property
    def kind(self) -> str:
        return "http" if self.scheme == "https" else self.scheme

    def includes(self, url: str) -> bool:
        """Whether `url` is on this site, allowing an upgrade to HTTPS."""
        other = site_of(url)
        if other == self:
            return True
        return self == Site("http", other.host, 80) and other == Site("https", self.host, 443)


LOCAL = Site("")


def site_of(url: str) -> Site:
    scheme = scheme_of(url)
    if scheme in ("", "file"):
        return LOCAL
    authority = _AUTHORITY.search(url)
    return _site(scheme, authority[1] if authority else "")


@lru_cache(1024)
def _site(scheme: str, authority: str) -> Site:
    store = store_of(f"{scheme}://")
    if store is not WEB:  # http and https are not two spellings of one site
        scheme = store.schemes[0]
    has_account = store.may_name_account and ("@" in authority or "." in authority)
    if not store.names_host and not has_account:
        return Site(scheme)
    try:
        parts = urlsplit(f"//{authority}")
        port = parts.port or {"http": 80, "https": 443}.get(scheme)
        return Site(scheme, parts.hostname or "", port)
    except ValueError:
        return Site(scheme, authority)


def beside(url: str, path: str) -> str:
    """Resolves `path` relative to the folder that holds `url`."""
    if is_web(url):
        return urljoin(url, path)
    if path.startswith("/"):
        return path
    prefix, mark, rest = url.rpartition("://")
    if ("//" in rest or "//" in path) and _has_flat_names(url):
        return prefix + mark + _without_dots(f"{rest.rpartition('/')[0]}/{path}")
    joined = prefix + mark + posixpath.normpath(posixpath.join(posixpath.dirname(rest), path))
    return joined if scheme_of(url) else as_path(joined)


def _has_flat_names(url: str) -> bool:
    """Whether the store has no real folders, so that `a//b` and `a/b` may be two objects."""
    return local_path(url) is None and not is_web(url) and not store_of(url).uses_fsspec


def _without_dots(path: str) -> str:
    """Like `normpath`, but keeps double slashes."""
    parts: list[str] = []
    for part in path.split("/"):
        if part == "..":
            while parts and not parts.pop():
                pass
        elif part != ".":
            parts.append(part)
    return "/".join(parts).rstrip("/")


def with_single_slashes(url: str) -> str:
    """Returns the object that a URL with double slashes would name if it were a path on disk."""
    prefix, mark, rest = url.partition("://")
    if "//" not in rest or not _has_flat_names(url):
        return url
    return prefix + mark + re.sub("//+", "/", rest)


def as_path(path: str) -> str:
    """Spells a local path so that it cannot be taken for a URL or a `pipe:` command."""
    return f"./{path}" if scheme_of(path) else path


def file_name(url: str) -> str:
    path = unquote(url) if is_web(url) else url
    return path.rpartition("/")[2]


def shard_name(url: str) -> str:
    """Returns the file's name without its extension, such as `.tar` or `.tar.gz`."""
    return _EXTENSION.sub("", file_name(url))


def local_path(url: str) -> str | None:
    """Returns the path of a local file, or None if the URL is not local."""
    if scheme_of(url) == "file":
        return unquote(urlsplit(url).path)
    return None if scheme_of(url) else os.path.expanduser(url)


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


def signing_parameters(query: str) -> set[str]:
    """Returns the lower-case names of the parameters that make up a cloud store's signature."""
    names = {part.partition("=")[0].lower() for part in query.split("&")}
    is_signed = any(map(_SIGNATURE.fullmatch, names))
    return set(filter(_SIGNING.fullmatch, names)) if is_signed else set()


def unsigned(url: str) -> str:
    """Returns the URL without its password, signature and keys.

    Unlike `redacted`, it keeps the rest of the query, which may say what the URL names.
    """
    address, mark, query = url.partition("?")
    signing = signing_parameters(query)

    def unless_secret(parameter: re.Match[str]) -> str:
        name = parameter[1].lower()
        return "" if name in signing or _SECRET_PARAMETER.search(name) else parameter[0]

    rest = _PARAMETER.sub(unless_secret, mark + query)
    if rest != mark + query:
        rest = rest.rstrip("?&")
    return _USER.sub("", address) + rest


def shared_signature(url: str) -> str:
    """Returns the query of `url` if it is a credential that may cover other files, else ''."""
    query = urlsplit(url).query
    values = dict(parse_qsl(query.lower()))
    # The signatures of S3, Cloud Storage and OSS cover one object only. So do CloudFront's without
    # a policy, and Azure's with sr=b. A store refuses even a public file if its URL has the
    # signature of a different file.
    signs_one = "policy" not in values and any(map(_OBJECT_SIGNATURE.fullmatch, values))
    if signs_one or values.get("sr") in ("b", "bs", "bv", "f"):
        return ""
    is_credential = any("sig" in name or SECRET_OPTION.search(name) for name in values)
    return f"?{query}" if is_credential else ""
