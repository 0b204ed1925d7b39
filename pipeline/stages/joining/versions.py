"""The versions of the joined tables, which a state keeps."""

from collections.abc import Iterable
from itertools import chain

from pipeline.base.errors import StateError
from pipeline.stages.joining.table import Table

# This many tables cover the open shards, and the shards of all but very large buffers.
_REMEMBERED = 256


def merged_versions(texts: Iterable[str]) -> str:
    versions: dict[str, str] = {}
    for text in texts:
        versions |= _parsed(text)
    return _dumped(versions)


class Versions:
    """The versions of recently used tables, so that a resume can detect a change.

    They are kept in one string, which is cheap to send along with every batch.
    """

    def __init__(self, saved: str) -> None:
        self.text = saved
        self._latest = _parsed(saved)
        self._saved = _parsed(saved)

    def note(self, shard_name: str, table: Table) -> None:
        shard_name = shard_name.replace("/", "|")  # slashes separate the entries
        if self._saved.pop(shard_name, table.version) != table.version:
            raise StateError(
                f"{table.name} has changed since the state was saved. To continue with the new "
                "table, load the state with strict=False."
            )
        self._latest.pop(shard_name, None)
        self._latest[shard_name] = table.version
        self._latest = dict(list(self._latest.items())[-_REMEMBERED:])
        self.text = _dumped(self._latest)


def _dumped(versions: dict[str, str]) -> str:
    return "/".join(chain.from_iterable(versions.items()))


def _parsed(text: str) -> dict[str, str]:
    parts = text.split("/")
    return dict(zip(parts[::2], parts[1::2], strict=False))
