"""Keeps a shard open after samples were restored from it, if more of it will be read."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakSet

from pipeline.base.sample import ADDRESS, Sample, ShardPass, ShardSlice
from pipeline.stages.reading.shard import Shard

# The cap is for the whole process, however many sources it has. Each paused shard holds a
# decompressor, and perhaps a connection.
_MOST_PAUSED = 32
_paused: WeakSet[Shard] = WeakSet()

_Key = tuple[int, int]


def _key(shard_pass: ShardPass) -> _Key:
    return shard_pass.uid, shard_pass.pass_number


class KeptShards:
    """The shards that restoring has opened, and that are worth keeping open.

    A shard that can seek is kept if it is partly read and is among the first `width` of `slices`,
    because the reader is about to open it anyway.

    A shard that cannot seek is expensive to reopen. It is kept if any of `slices` continues in it,
    or if the backlog is still being restored from it.
    """

    def __init__(
        self, open_shard: Callable[[Sample], Shard], slices: list[ShardSlice], width: int
    ) -> None:
        self._open_shard = open_shard
        self._first = {_key(part.shard_pass) for part in slices[:width]}
        self._partly_read = {_key(part.shard_pass) for part in slices if part.offset}
        self._shards: dict[_Key, Shard] = {}

    @contextmanager
    def lend(self, item: Sample, is_last: bool) -> Iterator[Shard]:
        """Provides the open shard to restore samples from.

        `is_last` marks the shard of the last address, where the next restore may continue.
        """
        key = _key(item[ADDRESS].shard_pass)
        shard = self._take(key) or self._open_shard(item)
        try:
            yield shard
        finally:
            self._keep_or_close(key, shard, is_last)

    def take_to_continue(self, part: ShardSlice) -> Shard | None:
        self._partly_read.discard(key := _key(part.shard_pass))
        return self._take(key)

    def release(self, except_for: ShardPass | None = None) -> None:
        """Keeps only the shards that will be read further, and pauses those that cannot seek."""
        for key in self._shards.keys() - {except_for and _key(except_for)}:
            if shard := self._take(key):
                self._keep_or_close(key, shard, is_last=False)

    def close(self) -> None:
        self._partly_read.clear()
        self.release()

    def _take(self, key: _Key) -> Shard | None:
        if shard := self._shards.pop(key, None):
            _paused.discard(shard)
        return shard

    def _keep_or_close(self, key: _Key, shard: Shard, is_last: bool) -> None:
        may_wait = key in self._partly_read and len(_paused) < _MOST_PAUSED
        is_soon = key in self._first and key in self._partly_read
        is_wanted = (is_last or may_wait) if shard.is_midway else is_soon
        # Under strict=False, two versions of a shard may have been lent at once.
        if not is_wanted or key in self._shards:
            shard.close()
            return
        self._shards[key] = shard
        if shard.is_midway and not is_last:
            _paused.add(shard)
            shard.content.pause()
