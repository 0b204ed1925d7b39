"""`Loader.timings`. The tests use sleeps as lower bounds, so they pass on a busy machine too."""

import time

import pytest
import webdataset as wds

import pipeline as wp
from tests.support.data import TABLE, samples_of, take

NAP = 0.02


def napping(item):
    time.sleep(NAP)
    return item


@pytest.mark.parametrize("workers", [0, 2])
def test_time_goes_to_the_stage_that_took_it(folder, workers):
    sources = {"slow": samples_of(folder, wds.map(napping)), "quick": samples_of(folder)}
    loader = wp.Loader(wds.DataPipeline(wp.mix(sources), wp.shuffle(2)), workers, steps=20)
    assert set(loader.timings()["stages"].values()) == {0}
    list(loader)
    stages = loader.timings()["stages"]
    assert list(stages) == [
        *("slow/shards", "slow/split", "slow/read_tars", "slow/wds.map"),
        *("quick/shards", "quick/split", "quick/read_tars", "mix", "shuffle"),
    ]
    assert stages["slow/wds.map"] >= 10 * NAP and stages["quick/read_tars"] > 0
    assert loader.timings()["waiting"] >= 5 * NAP
    if not workers:  # in one process, the stages work only while the trainer waits
        assert sum(stages.values()) - stages["mix"] <= loader.timings()["waiting"]


def test_the_trainers_own_time_is_not_counted(folder):
    loader, started = wp.Loader(samples_of(folder), steps=10), time.perf_counter()
    for sample in loader:
        napping(sample)
    timings, elapsed = loader.timings(), time.perf_counter() - started
    assert 0 < sum(timings["stages"].values()) <= timings["waiting"] <= elapsed - 10 * NAP


def test_work_on_other_workers_batches_counts_under_the_late_split(folder):
    stages = wp.bucket(TABLE, global_batch_size=2), wds.map(napping), wp.split_batches()
    loader = wp.Loader(wds.DataPipeline(wp.shards(folder), wp.read_tars(), *stages), 2)
    take(loader, 6)
    assert loader.timings()["stages"]["wds.map"] >= (5 + 6) * NAP
