"""What a reader remembers of its recent shards, so that their next slices open quickly."""

from collections import deque
from collections.abc import Callable
from threading import Lock
from typing import Any, TypeVar

from cachetools import LRUCache

from pipeline.base.sample import ShardPass
from pipeline.storage.file import HEAD_BYTES, File

T = TypeVar("T")

_BUDGET_BYTES = 128 << 20  # for all the shards that a reading stage remembers
_FEWEST = 16  # shards that are remembered, however large they are


class Known:
    """One shard's opened file, and what was parsed from it, such as a sidecar or a footer."""

    def __init__(self) -> None:
        self.file: File | None = None
        self.nbytes = HEAD_BYTES  # an estimate of the memory that all this takes
        self._parsed: dict[str, Any] = {}
        self._lock = Lock()  # slices of one shard may be opened on several threads

    def has(self, name: str) -> bool:
        return name in self._parsed

    def once(self, name: str, parse: Callable[[], T]) -> T:
        with self._lock:
            if name not in self._parsed:
                self._parsed[name] = parse()
        parsed: T = self._parsed[name]
        return parsed


class KnownShards:
    """Keeps as many of the last shards as fit in the budget, going by the size of the newest.

    It has no lock, so look shards up before handing them to threads.
    """

    def __init__(self) -> None:
        self._shards: LRUCache[tuple[int, str], Known] = LRUCache(_BUDGET_BYTES // HEAD_BYTES)
        self._newest: deque[Known] = deque(maxlen=_FEWEST)

    def get(self, shard: ShardPass, url: str) -> Known:
        # An entry grows after it was stored, so the cache cannot weigh it.
        largest = max((known.nbytes for known in self._newest), default=HEAD_BYTES)
        known = self._shards.setdefault((shard.uid, url), Known())
        while len(self._shards) > max(_FEWEST, _BUDGET_BYTES // largest):
            self._shards.popitem()
        self._newest.append(known)
        return known
