"""The `storage=` argument."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pipeline.core.arguments import check_int, number
from pipeline.core.errors import ArgumentError
from pipeline.storage.urls import SECRET_OPTION, redacted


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
