"""Works out how many passes of each source of a mix a rank has completed.

A buffer may hold many passes of a small source. So the passes that were read are scaled by the
share of their samples that has left the buffers. That needs neither the size of a source, nor the
share that its filters keep. The samples are counted from FIRST_PASS of the current epoch on.
"""

from collections import defaultdict

from pipeline.chain.links import Link, all_links, routes
from pipeline.chain.roles import ListingStage
from pipeline.checkpoint.tracking import RankState, WorkerState
from pipeline.runtime.context import NO_STATE
from pipeline.runtime.counts import EARLIER_PASSES, FIRST_PASS, LEFT_BUFFERS, PASSES_READ, Counts


def passes_completed(links: list[Link], rank_state: RankState, world_size: int) -> dict[str, int]:
    if not links[0].branches:
        return {}
    counts, workers = rank_state.counts, rank_state.workers
    read: dict[str, float] = defaultdict(float)
    held: dict[str, float] = defaultdict(float)  # the samples of the passes that were read
    for worker in workers:
        own = _passes_read(links, worker)
        for source, passes in own.items():
            read[source] += passes / len(workers)
        if not any(own.values()):
            continue
        for link in all_links(links):
            copies = link.copies(world_size, len(workers))
            for (source, number, is_shard), samples in worker.waiting_in(link.name).items():
                if number < own.get(source, 0) and not is_shard:
                    held[source] += samples / copies

    completed = {}
    for source in read:
        first = counts.get((FIRST_PASS, source), 0)
        since = max(0, read[source] - first)
        if held[source]:
            left = counts.get((LEFT_BUFFERS, source), 0)
            since *= left / (left + held[source])
        total = counts.get((EARLIER_PASSES, source), 0) + first + since
        completed[source] = int(total + 1e-9)  # against rounding in the sums
    return completed


def _passes_read(links: list[Link], worker: WorkerState) -> dict[str, int]:
    """Returns how many passes of this epoch a reader has read to their end, by source."""
    read = {}
    for first, *_ in routes(links):
        read[first.source] = 0
        if isinstance(first.stage, ListingStage):
            read[first.source], _ = first.stage.place(worker.stages.get(first.name, NO_STATE).state)
    for link in all_links(links):
        if any(traits.reads for traits in (link.traits, *link.later)):
            for source, number, is_shard in worker.waiting_in(link.name):
                if is_shard and source in read:
                    read[source] = min(read[source], number)
    return read


def carried_over(links: list[Link], ended: RankState, world_size: int) -> Counts:
    """Returns the counters with which the next epoch begins, as it numbers its passes from 0."""
    counts: Counts = {}
    for source, passes in passes_completed(links, ended, world_size).items():
        counts[EARLIER_PASSES, source] = passes
        counts[FIRST_PASS, source] = counts[LEFT_BUFFERS, source] = 0
    return counts


def start_counting(links: list[Link], rank_state: RankState) -> None:
    """Notes where each source is, if a loaded state has its place but no counts of it.

    That is so in a state of release 0.2, and for a source that was not in this mix before.
    """
    if not links[0].branches:
        return
    counts = rank_state.counts
    read = [_passes_read(links, worker) for worker in rank_state.workers]
    for source in read[0]:
        if (LEFT_BUFFERS, source) not in counts:
            first = sum(own[source] for own in read) / len(read)
            in_all_epochs = counts.pop((PASSES_READ, source), 0)
            counts[EARLIER_PASSES, source] = max(0, in_all_epochs - first)
            counts[FIRST_PASS, source] = first
            counts[LEFT_BUFFERS, source] = 0
