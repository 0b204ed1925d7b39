"""A URL together with the options that are needed to reach it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from pipeline.core.errors import ArgumentError, DataError, NotFound
from pipeline.storage.options import Storage
from pipeline.storage.urls import beside, is_web, redacted, scheme_of, shared_signature, store_of

_DEFAULT_STORAGE = Storage()


@dataclass(frozen=True, repr=False)
class Location:
    """A URL with the options needed to reach it. `name` is the URL without its secrets."""

    url: str
    storage: Storage = _DEFAULT_STORAGE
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
        if store_of(self.url) not in (store_of(url), ("", "")):
            storage = replace(storage, options={})
        elif is_web(self.url) and "?" not in url:
            url += shared_signature(self.url)
        return Location(url, storage, (*self.listed_in, self.name))

    def __repr__(self) -> str:
        return f"Location({self.name!r})"
