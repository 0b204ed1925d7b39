"""Mixes of many remote sources."""

import time
from itertools import islice

import numpy as np
import webdataset as wds

import pipeline as wp
from benchmarks import chains, data
from benchmarks.remote import distant
from benchmarks.scale.process import in_fresh_process, megabytes
from benchmarks.scale.store import serving
from benchmarks.timing import Row, paired, rate


def _mix(sources, *stages, storage=None):
    named = {
        f"source {n}": chains.reading(urls, None, seed=n, storage=storage).compose(*stages)
        for n, urls in enumerate(sources)
    }
    return wds.DataPipeline(wp.mix(named))


def _rate_and_memory(sources, storage):
    """Times 6,000 samples after the first, which is three from each of 2,000 open shards."""
    return rate(islice(_mix(sources, storage=storage), 1 + 6000), skip=1), megabytes()


def _against_one(store, sources, storage=None):
    peaks = []

    def many():
        found, peak = in_fresh_process(_rate_and_memory, sources, storage)
        peaks.append(peak)
        return found

    ratio, ours, one = paired(
        many, lambda: in_fresh_process(_rate_and_memory, sources[:1], storage)[0], 5
    )
    return Row(
        f"500 sources against one, 500 KB samples, {store} at 30 ms",
        f"{ratio:.2f}x, in {max(peaks):,.0f} MB",
        f"{ours:,.0f} against {one:,.0f} samples/s; the peak of the whole process",
    )


def sources():
    with distant(data.photos()) as (urls, storage):
        yield _against_one("S3", [urls] * 500, storage)
    with serving(data.large_shard(), latency=0.03) as store:
        yield _against_one("HTTP", [store.shards(20, n) for n in range(500)])


def _seconds(chain, state=None):
    """Returns the seconds to the first sample and to the thousandth."""
    started, loader = time.perf_counter(), wp.Loader(chain)
    if state is not None:
        loader.load_state_dict(state)
    times = [time.perf_counter() - started for _ in islice(loader, 1000)]
    return times[0], times[-1]


def restart():
    with serving(data.tiny_shard(), latency=0.05) as store:
        fifty = [store.shards(20, n) for n in range(50)]
        shapes = {
            "a shuffle over 50 sources": _mix(fifty).compose(wp.shuffle(1000)),
            "50 sources with a shuffle each": _mix(fifty, wp.shuffle(20)),
        }
        for name, chain in shapes.items():
            rate(islice(loader := wp.Loader(chain), 2000))
            rounds = [(_seconds(chain, loader.state_dict()), _seconds(chain)) for _ in range(7)]
            (first, last), (fresh_first, fresh_last) = np.median(rounds, axis=0)
            yield Row(
                f"Resume of {name} at 50 ms, against a fresh start",
                f"{first / fresh_first:.1f}x",
                f"{first:.2f} against {fresh_first:.2f} s to the first sample; "
                f"{last:.1f} against {fresh_last:.1f} s to the thousandth",
            )
