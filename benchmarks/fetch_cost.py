"""python -m benchmarks.fetch_cost LIST PORT: the CPU time that `fetch` spends on an object.

Each line of input is a count. The script fetches that many objects through one DataLoader worker,
and prints the CPU seconds for each object, for worker and trainer together. Release 0.1 runs this
file too, so it may use only names which that release has.
"""

import sys
import time
from itertools import islice

import torch
import webdataset as wds

import pipeline as wp
from tests.support.s3 import storage_at

WARM_UP = 200  # objects, by which time the client is built and its connections are open


def stamped(sample):
    return sample | {"worker_seconds": time.process_time()}


def cpu_seconds(url, port, count):
    source = wp.shards(url, shuffle=False, storage=storage_at(port))
    data = wds.DataPipeline(source, wp.read_records(), wp.fetch("path"), wds.map(stamped))
    samples = iter(torch.utils.data.DataLoader(data, batch_size=None, num_workers=1))
    start, end = (
        [sample["worker_seconds"] + time.process_time() for sample in islice(samples, length)][-1]
        for length in (WARM_UP, count)
    )
    return (end - start) / count


if __name__ == "__main__":
    torch.set_num_threads(1)
    for line in sys.stdin:
        print(cpu_seconds(sys.argv[1], int(sys.argv[2]), int(line)), flush=True)
