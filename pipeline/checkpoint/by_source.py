"""What a rank's state says of each source: the samples that it holds, and its completed passes."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pipeline.base.batch_address import members_of, unmarked
from pipeline.base.sample import ShardSlice
from pipeline.chain.links import Link, all_links, routes
from pipeline.chain.roles import ListingStage
from pipeline.runtime.buffer import RESERVOIR
from pipeline.runtime.context import NO_STATE, StageState
from pipeline.runtime.counts import (
    DELIVERED_FROM,
    DROPPED_FROM,
    EARLIER_PASSES,
    SKIPPED,
    Counts,
)

Readers = Sequence[Mapping[str, StageState]]


def _waiting_in(stage: StageState) -> Iterator[Any]:
    """Yields the address of each shard and sample that a stage has yet to pass on."""
    for name, addresses in stage.buffers.items():
        if name == RESERVOIR:
            continue
        for address in addresses:
            if type(address) is tuple:  # a plain sample, of which there may be millions
                members = [address]
            else:
                members = [unmarked(member) for member in members_of(address)]
            yield from filter(None, members)


def sources_held(readers: Readers) -> Iterator[str]:
    """Yields the source of each sample in the readers' buffers."""
    for reader in readers:
        for stage in reader.values():
            for address in _waiting_in(stage):
                if type(address) is not ShardSlice:
                    yield address[0].source


def passes_read(links: list[Link], reader: Mapping[str, StageState]) -> dict[str, int]:
    """Returns how many passes of this epoch a reader has read to their end, by source."""
    read = {}
    for first, *_ in routes(links):
        read[first.source] = 0
        if isinstance(first.stage, ListingStage):
            read[first.source], _ = first.stage.place(reader.get(first.name, NO_STATE).state)
    for link in all_links(links):
        if any(traits.reads for traits in (link.traits, *link.later)):
            for address in _waiting_in(reader.get(link.name, NO_STATE)):
                if type(address) is ShardSlice and address.shard_pass.source in read:
                    shard = address.shard_pass
                    read[shard.source] = min(read[shard.source], shard.pass_number)
    return read


def passes_completed(
    links: list[Link], readers: Readers, counts: Counts, world_size: int
) -> dict[str, int]:
    """Returns how many passes' worth of each source's samples have left the chain.

    A buffer may hold many passes of a small source. So the passes that were read are scaled by the
    share of their samples that is no longer held. That needs neither the size of a source, nor the
    share that its filters keep.
    """
    if not links[0].branches:
        return {}
    read: dict[str, float] = defaultdict(float)
    held: dict[str, float] = defaultdict(float)
    for reader in readers:
        own = passes_read(links, reader)
        for source, passes in own.items():
            read[source] += passes / len(readers)
        if not any(own.values()):
            continue
        for link in all_links(links):
            # Before a split, every reader holds the samples of all.
            copies = 1
            if not link.flow.is_split and any(later.splits for later in link.later):
                copies = world_size * len(readers)
            addresses = _waiting_in(reader.get(link.name, NO_STATE))
            shards = (address[0] for address in addresses if type(address) is not ShardSlice)
            by_pass = Counter((shard.source, shard.pass_number) for shard in shards)
            for (source, number), samples in by_pass.items():
                if number < own.get(source, 0):
                    held[source] += samples / copies

    completed = {}
    for source in read:
        earlier = counts.get((EARLIER_PASSES, source), 0)
        worth = earlier + read[source]
        if held[source]:
            gone = counts.get((DELIVERED_FROM, source), 0)
            gone += counts.get((DROPPED_FROM, source, SKIPPED), 0)
            worth *= gone / (gone + held[source])
        completed[source] = int(max(earlier, worth) + 1e-9)  # against rounding in the sums
    return completed
