"""A URL together with the options that are needed to reach it."""

import os
import re
from base64 import urlsafe_b64decode
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from pipeline.base.errors import ArgumentError, DataError, NotFound
from pipeline.media.kinds import extension_for
from pipeline.storage.options import Storage
from pipeline.storage.reach import OutOfReach, is_chain, is_in_reach
from pipeline.storage.urls import beside, is_web, redacted, scheme_of, shared_signature, site_of

_DEFAULT_STORAGE = Storage()
_SHORT_PATH = 80  # no image is this short in base64
_BASE64 = re.compile(r"(?:data:[^,]*,|b')?([A-Za-z0-9+/_-]{64})[A-Za-z0-9+/_-]*=*'?")


def _is_base64_file(text: str) -> bool:
    match = _BASE64.fullmatch(text)
    return match is not None and extension_for(urlsafe_b64decode(match[1])) is not None


@dataclass(frozen=True, repr=False)
class Location:
    """A URL with the options needed to reach it. `name` is the URL without its secrets."""

    url: str
    storage: Storage = _DEFAULT_STORAGE
    listed_in: tuple[str, ...] = ()  # the index files that led here
    fallbacks: tuple["Location", ...] = ()  # where else to look when there is nothing at `url`
    sidecar: "Location | None" = None
    content: bytes | None = None  # the bytes, if they are in memory, as for inline records
    hint: str = ""  # what else to say if there is nothing in any of these places

    @staticmethod
    def of_file(url: Any, storage: Mapping[str, Any] | None) -> "Location":
        """Checks a user's arguments. `pipe:` is refused, because the file may be read again."""
        if not isinstance(url, (str, os.PathLike)) or os.fspath(url).startswith("pipe:"):
            shown = redacted(url) if isinstance(url, str) else type(url).__name__
            raise ArgumentError(f"Expected the path or URL of one file, not {shown}")
        url = os.fspath(url)
        return Location(url, Storage.parse(storage).given_with(url))

    @property
    def name(self) -> str:
        return redacted(self.url)

    @property
    def trail(self) -> str:
        """The end of an error message, naming the index files that led to this location."""
        return f" (reached by {' -> '.join(self.listed_in)})" if self.listed_in else ""

    @property
    def bound_storage(self) -> Storage:
        """The storage to pass on to other URLs. It knows which site it was given for."""
        return self.storage if self.storage.given_for else self.storage.given_with(self.url)

    def places(self) -> list["Location"]:
        """Returns this location and then its fallbacks, in the order in which to try them."""
        return [
            replace(self, url=place.url, storage=place.storage, fallbacks=())
            for place in (self, *self.fallbacks)
        ]

    def not_found_anywhere(self) -> NotFound:
        others = " or ".join(place.name for place in self.fallbacks)
        return NotFound(f"{self.name} does not exist, nor does {others}{self.trail}{self.hint}")

    def with_storage(self, storage: Storage) -> "Location":
        """Returns this location with a later stage's `storage=` in place of the source's."""
        storage = replace(storage, given_for=self.storage.given_for)
        return replace(self, storage=storage.trusting(*self.storage.trusted))

    def with_suffix(self, suffix: str) -> "Location":
        url = self.url + suffix
        if is_web(self.url):
            path, mark, query = self.url.partition("?")
            url = path + suffix + mark + query
        return Location(url, self.storage, self.listed_in)

    def resolve(
        self, path: str, start: str | None = None, within: str | None = None, or_web: bool = False
    ) -> "Location":
        """Returns the location of a path that is written in this file, if the file may name it.

        A relative path starts beside this file, or beside `start`, whose folder is then in reach
        too. For `within` and `or_web`, see `is_in_reach`.
        """
        if len(path) > _SHORT_PATH and _is_base64_file(path):
            raise DataError(
                f"{self.name} has a file in base64 where a path should be: {path[:30]}... Read it "
                "with read_records(), and decode that cell with map_samples() in place of fetch()."
            )
        places = (*self.storage.trusted, beside(start, ".")) if start else self.storage.trusted
        start = start or self.url
        try:
            url = path if scheme_of(path) else beside(start, path)
            if scheme_of(url) == "pipe" or is_chain(path, url) or "\0" in path:
                raise DataError(
                    f"{self.name} lists {redacted(path)!r}. A list may name files only, never a "
                    f"pipe: command or a chain of protocols{self.trail}."
                )
            is_allowed = is_in_reach(url, self.url, places, within, or_web)
        except ValueError:
            raise DataError(f"{self.name} lists {redacted(path)!r}, a malformed URL") from None
        if not is_allowed:
            bounds = "the dataset's folder" if within else "its own store"
            raise OutOfReach(
                f"{self.name} lists {redacted(path)!r}, which is outside {bounds}{self.trail}. To "
                "allow that, add the file's folder to storage['trusted']."
            )
        if is_web(url) and "?" not in url and site_of(start).includes(url):
            url += shared_signature(start)
        return Location(url, self.bound_storage, (*self.listed_in, self.name))

    def __repr__(self) -> str:
        return f"Location({self.name!r})"
