"""Finds a file whose path was written into a list on another operating system."""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from pipeline.base.errors import NotFound
from pipeline.storage.clip_windows import load_file
from pipeline.storage.location import Location
from pipeline.storage.urls import beside, with_single_slashes

_HOST = re.compile(r"[^/]*://[^/]*/")


def spellings_of(url: str) -> Iterator[str]:
    """Yields the URL, and then the others that it may stand for, each once.

    Windows writes backslashes, and macOS stores an accent apart from its letter. The host never
    changes, and the rule on what a dataset can reach already takes a backslash for a slash.
    """
    yield url
    yield from dict.fromkeys(other for other in _other_spellings(url) if other != url)


def _other_spellings(url: str) -> Iterator[str]:
    host = _HOST.match(url)
    if "://" in url and not host:
        return
    start = host.end() if host else 0
    backslash = url.find("\\", start)
    if backslash >= 0:
        cut = url.rfind("/", 0, backslash) + 1
        url = beside(url[:cut] + "x", "./" + url[cut:].replace("\\", "/"))
        yield url
    url = with_single_slashes(url)
    yield url
    # The outer folders were named by the user, and may be in the other form.
    for at in range(len(url) - 1, start - 1, -1):
        is_first_letter = at == start or url[at - 1] == "/"
        if is_first_letter and not url[at:].partition("/")[0].isascii():
            yield url[:at] + unicodedata.normalize("NFD", url[at:])
            yield url[:at] + unicodedata.normalize("NFC", url[at:])


async def load_listed(location: Location, time_window: Any = None) -> bytes:
    """Returns a file that a list names. Other spellings cost nothing if it exists as written."""
    try:
        return await load_file(location, time_window)
    except NotFound:
        for url in islice(spellings_of(location.url), 1, None):
            with suppress(NotFound):
                return await load_file(replace(location, url=url), time_window)
        raise
