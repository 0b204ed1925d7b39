"""Shards that stay open after a restore, since they will be read further."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakSet

from pipeline.core.sample import ADDRESS, Sample, ShardPass, ShardSlice
from pipeline.stages.reading.shard import Shard

# In the process, whatever the number of sources. Each holds a decompressor, perhaps a connection.
_MOST_PAUSED = 32
_paused: WeakSet[Shard] = WeakSet()

_Key = tuple[int, int]


def _key(shard_pass: ShardPass) -> _Key:
    return shard_pass.uid, shard_pass.pass_number


class KeptShards:
    """Those that this reader is about to open anyway, which are the first `width` of `slices`.

    Of shards that cannot seek, also the other slices', and the one that a backlog has come to.
    """

    def __init__(
        self, open_shard: Callable[[Sample], Shard], slices: list[ShardSlice], width: int
    ) -> None:
        self._open_shard = open_shard
        self._first = {_key(part.shard_pass) for part in slices[:width]}
        self._rests = {_key(part.shard_pass) for part in slices if part.offset}
        self._shards: dict[_Key, Shard] = {}

    @contextmanager
    def lend(self, item: Sample, is_last: bool) -> Iterator[Shard]:
        """The next restore may go on in the last shard of this one."""
        key = _key(item[ADDRESS].shard_pass)
        shard = self._take(key) or self._open_shard(item)
        try:
            yield shard
        finally:
            self._keep(key, shard, is_last)

    def take_for_rest(self, part: ShardSlice) -> Shard | None:
        self._rests.discard(key := _key(part.shard_pass))
        return self._take(key)

    def put_aside(self, but: ShardPass | None = None) -> None:
        """Pause them if their rest is still to come, and close the others."""
        for key in self._shards.keys() - {but and _key(but)}:
            if shard := self._take(key):
                self._keep(key, shard, is_last=False)

    def close(self) -> None:
        self._rests.clear()
        self.put_aside()

    def _take(self, key: _Key) -> Shard | None:
        if shard := self._shards.pop(key, None):
            _paused.discard(shard)
        return shard

    def _keep(self, key: _Key, shard: Shard, is_last: bool) -> None:
        may_wait = key in self._rests and len(_paused) < _MOST_PAUSED
        is_soon = key in self._first and key in self._rests
        is_wanted = (is_last or may_wait) if shard.is_midway else is_soon
        # Under strict=False, two versions of a shard may have been lent at once.
        if not is_wanted or key in self._shards:
            shard.close()
            return
        self._shards[key] = shard
        if shard.is_midway and not is_last:
            _paused.add(shard)
            shard.content.pause()
