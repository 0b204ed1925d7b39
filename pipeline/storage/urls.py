"""Takes URLs apart and puts them together, and removes their secrets."""

import os
import posixpath
import re
from urllib.parse import parse_qsl, unquote, urljoin, urlsplit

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


def store_of(url: str) -> tuple[str, str]:
    """Returns the scheme, and for HTTP the host. Both are empty for a local file."""
    scheme = scheme_of(url).replace("file", "")
    return scheme, host_of(url) if scheme in _WEB else ""


def hub_endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or _HUB).rstrip("/")


def is_hub_link(url: str) -> bool:
    return url.startswith((f"{_HUB}/", f"{hub_endpoint()}/"))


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
    return (
        f"?{query}" if any("sig" in name or SECRET_OPTION.search(name) for name in values) else ""
    )
