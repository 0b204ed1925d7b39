"""What it costs to track the state, to resume from it, and to skip batches."""

import time
from functools import partial
from itertools import islice

from torch.utils.data import DataLoader

import pipeline as wp
from benchmarks import chains, data
from benchmarks.timing import Row, batch_size, overhead, paired, rate, versus
from pipeline.interop.linking import link_up, stages_of
from pipeline.runtime.context import Environment, open_chain

_SMALL_TABLE = wp.Buckets.preset("pixart-256")


def _same(batch):
    return batch


def _tracking_cost(work, chain, batches):
    """Compares Loader with a plain DataLoader, which tracks nothing. Each has one worker."""
    plain = DataLoader(chain, batch_size=None, num_workers=1, collate_fn=_same)
    streams = [iter(wp.Loader(chain, num_workers=1)), iter(plain)]
    for stream in streams:
        rate(islice(stream, 20))

    def side(stream):
        return lambda: rate(islice(stream, batches), batch_size, skip=4)  # 2 were prefetched

    return overhead(f"Tracking state, {work}", *map(side, streams))


def tracking():
    small = data.small()
    yield _tracking_cost("whole job on photos", chains.whole_job(data.photos(), passes=None), 8)
    chain = chains.whole_job(small, passes=None, table=_SMALL_TABLE)
    yield _tracking_cost("whole job on 20 KB images", chain, 30)
    chain = chains.late_split(small * 60, 1_000_000, chains.BATCH, _SMALL_TABLE)
    chain = chain.compose(wp.fetch(), wp.decode_images(), wp.collate())
    yield _tracking_cost("the same with a million buffered addresses", chain, 30)


def timing():
    """The wrapper that counts and times each stage runs only when the state is tracked."""
    links = link_up(stages_of(chains.reading(data.small(), passes=None)))

    def side(is_tracked):
        samples = iter(open_chain(links, Environment(is_tracked=is_tracked)))
        return lambda: rate(islice(samples, 4000))

    work = "Counting and timing each stage, on top of reading 20 KB samples"
    yield overhead(work, side(True), side(False), rounds=101)


def resume():
    # Batches of two, so that a million steps take minutes. The buffers keep their usual size.
    samples = chains.reading(data.small(), passes=None)
    chain = samples.compose(wp.shuffle(2000), wp.bucket(chains.TABLE, 2))
    loader = wp.Loader(chain)
    batches, states, done = iter(loader), [], 0
    for step in (1000, 1_000_000):
        rate(islice(batches, step - done))
        states.append(loader.state_dict())
        done = step

    def seconds_to_resume(state):
        started, resumed = time.perf_counter(), wp.Loader(chain)
        resumed.load_state_dict(state)
        rate(islice(resumed, 10))
        return time.perf_counter() - started

    ratio, late, early = paired(*(partial(seconds_to_resume, s) for s in states[::-1]), rounds=15)
    detail = f"{late * 1000:.0f} against {early * 1000:.0f} ms to ten batches"
    yield Row("Resuming at step 1,000,000 against step 1,000", f"{ratio:.2f}x", detail)


def skip():
    """A skip's time includes restarting the workers twice, and so filling the buffers twice."""
    for preset in ("pixart-512", "sdxl"):
        yield _skipping_against_taking(preset)


def _skipping_against_taking(preset, skipped=1000):
    table = wp.Buckets.preset(preset)
    loader = wp.Loader(chains.whole_job(data.photos(), passes=None, sync=True, table=table), 1)
    batches = iter(loader)
    next(batches)

    def skipping():
        started = time.perf_counter()
        loader.skip(skipped)
        next(batches)
        return skipped * chains.BATCH / (time.perf_counter() - started)

    def taking():
        return rate(islice(batches, 24), batch_size, skip=4)

    return versus(f"Skipping {skipped:,} batches of photos, {preset}", skipping, taking, rounds=5)
