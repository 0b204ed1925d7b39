"""Advises how to spend a rank's cores: on decoding threads first, as they need little memory."""

import math

from pipeline.chain.links import Link
from pipeline.stages.decoding.decoder import DecodingStage

# The rest of a worker's work runs on one thread, and decoding holds the GIL about as long again.
# A thread is advised only if it has this many times the rest to decode, so that it seldom waits.
_DECODING_FOR_A_THREAD = 3
_MOST_THREADS = 4
GAIN_OF_A_THREAD = 0.9  # against a worker, as docs/performance.md#threads has it


def useful_threads(decoding: float, rest: float) -> int:
    """Returns how many threads a worker can keep busy, from its seconds with one thread."""
    if decoding >= _MOST_THREADS * _DECODING_FOR_A_THREAD * rest:
        return _MOST_THREADS
    return max(1, int(decoding / (_DECODING_FOR_A_THREAD * rest)))


def workers_and_threads(cores: int, most_threads: int) -> tuple[int, int]:
    """Returns the fewest workers that use this many cores, and the threads of each."""
    workers = math.ceil(cores / most_threads)
    return workers, math.ceil(cores / workers)


def advice_on_threads(
    links: list[Link], seconds: dict[str, float], workers: int, worker_bytes: int
) -> list[str]:
    """Takes the seconds that each stage has taken in one worker."""
    stages = {link.name: link.stage for link in links if isinstance(link.stage, DecodingStage)}
    if not stages:
        return []
    # With threads, a stage's time is how long it waited for them.
    decoding = sum(seconds.get(name, 0) * stage.threads for name, stage in stages.items())
    rest = sum(own for name, own in seconds.items() if name not in stages)
    threads = useful_threads(decoding, rest)
    now = min(stage.threads for stage in stages.values())
    if threads <= now:
        return []
    kinds = " and ".join(sorted({stage.kind for stage in stages.values()}))
    finding = f"Decoding is {decoding / (decoding + rest):.0%} of a worker's work."
    fewer, each = workers_and_threads(max(1, workers) * now, threads)
    if fewer >= workers:
        return [
            f"{finding} For more speed, pass threads={threads} to {kinds} before adding workers."
        ]
    saved = (workers - fewer) * worker_bytes / 1e6
    return [
        f"{finding} With threads={each} in {kinds}, num_workers={fewer} would use as many cores, "
        f"and save about {saved:,.0f} MB on each rank."
    ]
