"""Decodes 1,200 clips in a worker, and prints its memory in MB after 200 and after all."""

import gc
import sys

import psutil
import webdataset as wds

import pipeline as wp


def measured(sample, rng):
    gc.disable()  # so that a reference cycle, which keeps pixels alive, shows as a leak
    return {"megabytes": psutil.Process().memory_info().rss / 1e6}


if __name__ == "__main__":
    folder, context = sys.argv[1:]
    table = wp.Buckets([(48, 96)]).with_frames([3], fps=15)
    samples = wds.DataPipeline(wp.shards(folder), wp.split(), wp.read_tars())
    data = samples.compose(wp.bucket(table, 20), wp.decode_videos(), wp.map_samples(measured))
    next(iter(data))  # so that a forked worker inherits a PyAV that has been used
    loader = wp.Loader(data, num_workers=1, steps=60, multiprocessing_context=context)
    megabytes = [batch[-1]["megabytes"] for batch in loader]
    assert not loader.stats()["dropped"]
    print(megabytes[9], megabytes[-1])
