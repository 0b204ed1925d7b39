"""The versions of the tables that a reader has used last, by which a resume notices a change."""

from collections.abc import Iterable
from itertools import chain

from pipeline.core.errors import StateError
from pipeline.stages.joining.table import Table

_REMEMBERED = 256  # tables. That covers the open shards, and those of all but very large buffers.


def merged(texts: Iterable[str]) -> str:
    return _dumped({name: version for text in texts for name, version in _parsed(text).items()})


class Versions:
    """The state is one text, because it goes along with every batch."""

    def __init__(self, saved: str) -> None:
        self.text, self._latest, self._saved = saved, _parsed(saved), _parsed(saved)

    def note(self, shard_name: str, table: Table) -> None:
        if self._saved.pop(shard_name, table.version) != table.version:
            raise StateError(
                f"{table.name} has changed since the state was saved. To go on with the new one, "
                "load the state with strict=False."
            )
        self._latest.pop(shard_name, None)
        self._latest = dict([*self._latest.items(), (shard_name, table.version)][-_REMEMBERED:])
        self.text = _dumped(self._latest)


def _dumped(versions: dict[str, str]) -> str:
    return "/".join(chain.from_iterable(versions.items()))


def _parsed(text: str) -> dict[str, str]:
    parts = text.split("/")
    return dict(zip(parts[::2], parts[1::2], strict=False))
