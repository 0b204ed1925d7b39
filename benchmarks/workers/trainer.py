"""One side's process. It takes a command on each line of its input, and answers with JSON."""

import json
import mmap
import os
import sys

import torch

from benchmarks.workers import timers
from benchmarks.workers.fidelity import psnrs
from benchmarks.workers.sides import SIDES
from benchmarks.workers.works import WORKS


def use(batch):
    """Touches every page, because a real trainer pays to map a batch and to unmap it."""
    images = batch["image"]
    assert images.dtype == torch.uint8 and images.shape[1] == 3
    images.view(-1)[:: mmap.PAGESIZE].sum()
    return len(images)


def _endless(side, work):
    yield from map(use, side.batches(work))


def serve(side, work):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # so that a library's output is not mistaken for an answer
    torch.set_num_threads(1)
    sizes = _endless(side, work)
    commands = {
        "round": lambda: sum(next(sizes) for _ in range(work.batches_per_round)),
        "psnr": lambda: psnrs(side, work),
        "install timers": timers.install,
        "read timers": timers.read,
    }
    for line in sys.stdin:
        print(json.dumps(commands[line.strip()]()), file=answers, flush=True)
    sizes.close()


if __name__ == "__main__":
    serve(SIDES[sys.argv[1]], WORKS[sys.argv[2]])
