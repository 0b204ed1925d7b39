"""Turns `Loader.timings()` into a table, and into the workers and memory that a rate needs."""

import math
from pathlib import Path
from typing import NamedTuple

import pipeline as wp

_PRIVATE = ("Private_Clean:", "Private_Dirty:")


class Costs(NamedTuple):
    """What a Loader has delivered so far, and the seconds that it took."""

    images: int
    waiting: float
    stages: dict[str, float]

    @classmethod
    def of(cls, loader: wp.Loader) -> "Costs":
        return cls(loader.stats()["delivered"], **loader.timings())


def private_bytes(process: int | None) -> int:
    """Returns the memory that a process shares with no other, or 0 if the system does not say.

    That is what one more worker costs. Its resident size would also count torch and everything
    else that it shares with its parent.
    """
    try:
        lines = Path(f"/proc/{process}/smaps").read_text(errors="replace").splitlines()
    except OSError:
        return 0
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(_PRIVATE))


def describe(warm: Costs, final: Costs, wanted_rate: int, worker_bytes: int, held: int) -> str:
    """Describes the work between two moments. `held` is the most samples that a worker held."""
    images = final.images - warm.images
    stages = {name: seconds - warm.stages[name] for name, seconds in final.stages.items()}
    total, width = sum(stages.values()), max(map(len, stages))
    if warm.images:
        lines = [f"Start-up took {warm.waiting:.1f} s. Where the time went after that:"]
    else:
        lines = ["Where the time went, start-up included (run more --steps to leave it out):"]
    for name, seconds in [*stages.items(), ("total", total)]:
        each = 1000 * seconds / images
        lines.append(f"  {name:{width}} {each:8.3f} ms per image {seconds / total:5.0%}")

    rate = images / total
    workers = math.ceil(wanted_rate / rate)
    lines += [
        f"At that pace, one worker delivers about {rate:,.0f} images/s.",
        f"For {wanted_rate:,} images/s on a rank (--rate), use "
        f"num_workers={workers} with a core for each.",
    ]
    if worker_bytes:
        lines.append(
            f"That takes about {workers * worker_bytes / 1e6:,.0f} MB of memory: "
            f"{worker_bytes / 1e6:,.0f} MB for each worker, which held up to {held:,} samples."
        )
    else:
        lines.append("Memory is measured only on Linux, and with --workers 1 or more.")
    return "\n".join(lines)
