"""Decoding threads: their gain, their memory beside workers, and the GIL. It needs Linux."""

import ctypes
import subprocess
import tempfile
import time
from contextlib import closing
from functools import partial
from itertools import islice, repeat
from multiprocessing import RawArray
from pathlib import Path

import psutil
import webdataset as wds

import pipeline as wp
from benchmarks import chains, data, video
from benchmarks.scale.process import in_fresh_process
from benchmarks.timing import Row, batch_size, paired, rate
from benchmarks.workers.ours import chain_for
from benchmarks.workers.trainer import use
from benchmarks.workers.works import WORKS

_BATCHES = {"512": 30, "1024": 25, "224": 25}  # about two seconds of each
_GIL_SECONDS = 20


def _images(row, threads):
    return chain_for(WORKS[row], threads=threads)


def _clips(threads):
    sample = {"__key__": "clip", "mp4": video.clip(*video.SOURCES[1])}
    size, fps = video.TARGETS[0]
    bucket = wp.bucket(wp.Buckets([size]).with_frames([video.FRAMES], fps), 1)
    decode = wp.decode_videos(threads=threads)
    return wds.DataPipeline(lambda: map(dict, repeat(sample)), bucket, decode, wp.collate())


def _wall_rate(chain, batches, weigh):
    """The first batches are left out, as they fill the buffers and fault in the shared memory."""
    with closing(wp.Loader(chain, num_workers=1)) as loader:
        return rate(islice(loader, 6 + batches), weigh, skip=6)


def _gain(title, chain_with, batches, weigh):
    two, one = (partial(_wall_rate, chain_with(threads), batches, weigh) for threads in (2, 1))
    ratio, fast, slow = paired(two, one, rounds=7)
    rates = f"{fast:,.1f} against {slow:,.1f} samples/s"
    return Row(f"{title}, 2 threads against 1, in wall time", f"{ratio:.2f}x", rates)


def _megabytes_added(urls, side, workers, threads):
    """Returns the memory of trainer and workers together. A page that they share counts once."""

    def megabytes():
        family = psutil.Process(), *psutil.Process().children()
        return sum(process.memory_full_info().pss for process in family) / 1e6

    table = wp.Buckets.preset(f"pixart-{side}")
    stages = wp.decode_images(threads=threads), wp.collate()
    chain = chains.bucketing(urls, None, sync=True, table=table).compose(*stages)
    before = megabytes()
    with closing(wp.Loader(chain, workers, multiprocessing_context="fork")) as loader:
        batches = iter(loader)
        rate(islice(batches, 300), use)
        time.sleep(1)  # so that the prefetch queues are full too
        return megabytes() - before


def _memory(side):
    with tempfile.TemporaryDirectory() as folder:
        urls = [f"{folder}/{number:02}.tar" for number in range(32)]  # to fill two shuffle buffers
        for url, shard in zip(urls, data.photos() * 4, strict=True):
            Path(url).symlink_to(shard)
        measure = partial(in_fresh_process, _megabytes_added, urls, side)
        ratio, threaded, forked = paired(partial(measure, 1, 2), partial(measure, 2, 1), rounds=3)
    work = f"Memory at {side} px, one worker with 2 threads against 2 workers"
    return Row(work, f"{ratio:.2f}x", f"{threaded:,.0f} against {forked:,.0f} MB")


def threads():
    for row, batches in _BATCHES.items():
        yield _gain(WORKS[row].title, partial(_images, row), batches, use)
    yield _gain("720p clips to 33 x 480 x 832, batch 1", _clips, 40, batch_size)
    yield from map(_memory, (512, 1024))


def _share_of_the_gil(sampler, chain):
    ticks = RawArray(ctypes.c_long, 2)
    options = {"multiprocessing_context": "fork", "worker_init_fn": lambda _: sampler.start(ticks)}
    loader = wp.Loader(chain, num_workers=1, **options)
    with closing(loader):
        batches = iter(loader)
        rate(islice(batches, 10), batch_size)
        ticks[:] = 0, 0
        end = time.monotonic() + _GIL_SECONDS
        while time.monotonic() < end:
            next(batches)
        without, held = ticks
    return held / (without + held)


def gil():
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("gil_sampler.c"), f"{folder}/sampler.so"
        subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
        sampler = ctypes.CDLL(library)
    jobs = {WORKS[row].title: partial(_images, row) for row in (*_BATCHES, "png")}
    for title, chain_with in (jobs | {"720p clips to 33 x 480 x 832": _clips}).items():
        one, two = (_share_of_the_gil(sampler, chain_with(threads)) for threads in (1, 2))
        yield Row(
            f"A worker's CPU time with the GIL, {title}", f"{one:.1%}", f"{two:.1%} on 2 threads"
        )
