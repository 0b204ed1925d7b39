"""What a reader remembers of its recent shards, so that their next slices cost less."""

from collections import OrderedDict, deque
from collections.abc import Callable
from threading import Lock
from typing import Any, TypeVar

from pipeline.core.sample import ShardPass
from pipeline.storage.file import HEAD_BYTES, File

T = TypeVar("T")

_BUDGET_BYTES = 128 << 20
_FEWEST = 16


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
    """Keeps as many of the last shards as fit in the budget, going by the size of the newest."""

    def __init__(self) -> None:
        self._shards: OrderedDict[tuple[int, str], Known] = OrderedDict()
        self._newest: deque[Known] = deque(maxlen=_FEWEST)

    def get(self, shard: ShardPass, url: str) -> Known:
        key = shard.uid, url
        if key not in self._shards:
            self._shards[key] = Known()
        self._shards.move_to_end(key)
        known = self._shards[key]
        self._newest.append(known)
        most = max(_FEWEST, _BUDGET_BYTES // max(own.nbytes for own in self._newest))
        while len(self._shards) > most:
            self._shards.popitem(last=False)
        return known
