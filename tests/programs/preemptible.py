"""A training loop that saves checkpoints, and resumes from the last one after it is killed.

Arguments: the output folder, the shards, and the step at which to hang until killed.
"""

import json
import sys
import time
from pathlib import Path
from zlib import crc32

import torch.distributed as dist

import pipeline as wp
from tests.programs import finish
from tests.support.data import samples_of

STEPS = 24


def job(url, storage=None):
    samples = samples_of(url, storage=storage)
    stage = wp.bucket(wp.Buckets([(8, 5), (5, 8)]), 3, sync=wp.survey(samples), buffer=9)
    return samples.compose(wp.shuffle(12), stage, wp.decode_images("random"), wp.collate())


def trace(batch):
    return [batch["__key__"], crc32(batch["image"].numpy().tobytes())]


def main(output, url, hang_at):
    dist.init_process_group("gloo")
    loader = wp.Loader(job(url), num_workers=2, steps=STEPS)
    seen = []
    checkpoint = Path(output, f"checkpoint-{dist.get_rank()}")
    if checkpoint.exists():
        state, seen = json.loads(checkpoint.read_text())
        loader.load_state_dict(state)
    resumed_at = len(seen)
    for batch in loader:
        seen.append(trace(batch))
        dist.barrier()
        if len(seen) % 7 == 0:
            checkpoint.write_text(json.dumps([loader.state_dict(), seen]))
        if len(seen) == int(hang_at):
            print("hanging", flush=True)
            time.sleep(600)
    finish({"resumed_at": resumed_at, "seen": seen})


if __name__ == "__main__":
    main(*sys.argv[1:])
