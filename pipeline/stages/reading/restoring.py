"""Rereads samples by their addresses."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from copy import copy
from itertools import chain
from threading import Lock

from pipeline.base.batch_address import Restore, members_of, unmarked
from pipeline.base.errors import DataError, StateError, log
from pipeline.base.sample import (
    ADDRESS,
    SOURCE,
    Address,
    Sample,
    ShardPass,
    ShardSlice,
    is_part,
    parent_of,
)
from pipeline.base.threads import concurrently, lazy
from pipeline.chain.links import is_within, source_of
from pipeline.runtime.context import Context
from pipeline.stages.reading.known import Known
from pipeline.stages.reading.shard import Shard, ShardOpener
from pipeline.stages.reading.shard_versions import stamped, was_replaced
from pipeline.storage.file import HEAD_BYTES

_MOST_EARLY_BYTES = 1 << 30  # of samples that are read before they are asked for


class Restorer:
    """Restores the samples of one reading stage.

    A resume asks for them in many calls: one for each buffer, and one for every few hundred samples
    of a backlog. A shard that cannot seek would be read from its start in each call. So the first
    call also takes the shard's other held samples, and keeps them until they are asked for.
    """

    def __init__(self, opener: ShardOpener, context: Context) -> None:
        self._opener = opener
        self._saved = context.environment.saved
        self._source = context.link.source
        self._early: dict[Address, Sample | None] = {}
        self._room = _MOST_EARLY_BYTES
        self._lock = Lock()

    def restore(self, addresses: Sequence[Address], restore_shards: Restore) -> list[Sample | None]:
        """Returns the sample at each address, or None if it is gone."""
        found: dict[Address, Sample | None] = {}
        by_shard: dict[ShardPass, list[Address]] = defaultdict(list)
        for address in dict.fromkeys(addresses):
            if address in self._early:
                found[address] = self._early.pop(address)
                self._room += address[2]
            elif not is_part(address):  # or else its `expand` has left the chain
                by_shard[address[0]].append(address)
        shards = restore_shards([ShardSlice(shard_pass) for shard_pass in by_shard])
        for samples in concurrently(self._read, shards, by_shard.values()):
            found.update(samples)
        # An address may come twice, and later stages may change a sample in place.
        return [copy(found.get(address)) for address in addresses]

    def _read(self, item: Sample | None, wanted: list[Address]) -> dict[Address, Sample]:
        if item is None:
            return {}
        location = self._opener.location_of(item)
        with closing(self._opener.open_shard(location, HEAD_BYTES, Known())) as shard:
            early = [] if shard.can_seek else self._also_held(wanted)
            samples = _read_samples(shard, item, wanted + early)
        for address in early:
            self._early[address] = samples.pop(address, None)
        return samples

    def _also_held(self, wanted: list[Address]) -> list[Address]:
        """Returns the next addresses that the state holds in the same shard, as far as they fit."""
        with self._lock:
            unread = self._unread[wanted[0][0]]
            for address in wanted:
                unread.pop(address, None)
            early = []
            for address in list(unread):
                if address[2] > self._room:
                    break
                self._room -= address[2]
                del unread[address]
                early.append(address)
            return early

    @lazy
    def _unread(self) -> dict[ShardPass, dict[Address, None]]:
        """The saved addresses of this stage's samples, by shard, in the order of their buffers."""
        by_shard: dict[ShardPass, dict[Address, None]] = defaultdict(dict)
        for name, state in self._saved.items():
            if not is_within(self._source, source_of(name)):
                continue
            for item in chain.from_iterable(state.buffers.values()):
                for address in map(unmarked, members_of(item)):
                    is_sample = type(address) is not ShardSlice
                    if is_sample and is_within(address[0].source, self._source):
                        stored, _ = parent_of(address)
                        by_shard[address[0]][stored] = None
        return by_shard


def _read_samples(shard: Shard, item: Sample, addresses: list[Address]) -> dict[Address, Sample]:
    """Reads samples of the shard that `item` names. Those that are gone are left out."""
    saved = item[ADDRESS].shard_pass
    shard_pass, offsets_are_valid = stamped(saved, shard.file)
    if not offsets_are_valid:
        return {}
    places = sorted({address[1:4] for address in addresses})
    try:
        samples = shard.samples_at(shard_pass, [(shard_pass, *place) for place in places])
        by_place = dict(zip(places, samples, strict=True))
    except DataError as error:
        if saved.version:
            raise StateError(f"The state does not fit the data. {error}") from None
        log.warning("Could not restore held samples: %s", error)
        return {}

    source = {SOURCE: item[SOURCE]} if SOURCE in item else {}
    found = {}
    for address in addresses:
        sample = by_place[address[1:4]]
        has_checksum = len(address) > 4
        if has_checksum and address[4] != shard.checksum(sample):
            if saved.version:
                raise was_replaced(shard.file, f"another sample at byte {address[1]}")
            continue
        found[address] = sample | source | {ADDRESS: (shard_pass, *address[1:])}
    return found
