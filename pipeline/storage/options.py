"""The `storage=` argument."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pipeline.base.arguments import check_int, number
from pipeline.base.errors import ArgumentError
from pipeline.storage.urls import SECRET_OPTION, Site, redacted, site_of

_HOLDS_SECRET = re.compile(f"{SECRET_OPTION.pattern}|credential|connection_string", re.I)


@dataclass(frozen=True)
class Storage:
    """The parsed `storage=` argument: fsspec's options, and our own settings."""

    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    deadline: float = 300.0
    cache_dir: str | None = None
    cache_bytes: int = 50 << 30
    trusted: tuple[str, ...] = field(default=(), repr=False)  # further places that the user named
    # The site of the URL that the user passed with these options. None while the only URLs in hand
    # are the user's own.
    given_for: Site | None = None

    @staticmethod
    def parse(storage: Mapping[str, Any] | None) -> "Storage":
        if not isinstance(storage, Mapping | None):
            raise ArgumentError(f"storage must be a dict of options, not {type(storage).__name__}")
        options = dict(storage or {})
        deadline = number("storage['deadline']", options.pop("deadline", Storage.deadline), 0.01)
        size = check_int("storage['cache_bytes']", options.pop("cache_bytes", Storage.cache_bytes))
        folder = options.pop("cache_dir", None)
        folder = os.path.expanduser(folder) if folder else None
        trusted = _places(options.pop("trusted", ()))
        return Storage(options, deadline, folder, size, trusted)

    def given_with(self, url: str) -> "Storage":
        """Returns these options as if the user had passed them with `url`."""
        return replace(self, given_for=site_of(url))

    def trusting(self, *places: str) -> "Storage":
        return replace(self, trusted=(*self.trusted, *places))

    def scrubbed(self, text: str) -> str:
        """Returns a library's message with the secrets removed."""
        for secret in _secrets(self.options):
            text = text.replace(secret, "***")
        return redacted(text)


def _places(given: Any) -> tuple[str, ...]:
    places = given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(place, str | os.PathLike) and place for place in places):
        raise ArgumentError("storage['trusted'] must be a list of folders and URLs")
    return tuple(map(os.fspath, places))


def _secrets(options: Mapping[str, Any]) -> list[str]:
    found = []
    for name, value in options.items():
        if isinstance(value, Mapping):
            found += _secrets(value)
        elif isinstance(value, str) and value and _HOLDS_SECRET.search(name):
            found.append(value)
    return found
