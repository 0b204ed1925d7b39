"""A plain DataLoader refuses a chain without a split, unless something else may be the split."""

import traceback
from contextlib import contextmanager
from itertools import islice

import pytest
import webdataset as wds
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import pipeline as wp
from tests.support.data import keys, samples_of
from tests.support.plain_loaders import as_rank, plainly, same
from tests.support.versions import needs_nesting


@contextmanager
def refused(message):
    with pytest.raises(wp.PipelineError, match=message) as caught:
        yield
    # The traceback holds the DataLoader's iterator. Left to the garbage collector, that waits five
    # seconds for each worker.
    traceback.clear_frames(caught.tb)


def unsplit(folder, *stages):
    return wds.DataPipeline(wp.shards(folder, passes=1), wp.read_tars(), *stages)


def own_share(items):
    worker = get_worker_info()
    return islice(items, worker.id, None, worker.num_workers)


def is_mine(sample):
    return int(sample["__key__"][-1]) % 2 == get_worker_info().id


@pytest.mark.parametrize("loader", [DataLoader, wds.WebLoader])
def test_workers_without_a_split_are_refused(folder, loader):
    data = unsplit(folder, wds.shuffle(5), wds.decode(), wds.map(same), wds.to_tuple("txt"))
    with refused("no split, so all 2 workers"):
        list(loader(data, batch_size=None, num_workers=2))


def test_ranks_without_a_split_are_refused(folder, all_keys, monkeypatch):
    as_rank(monkeypatch, 0)
    for data in (unsplit(folder), unsplit(folder, wds.split_by_worker)):
        with refused("no split, so all 2 ranks"):
            list(plainly(data))
    for whole in (unsplit(folder), wp.Loader(unsplit(folder), allow_unsplit=True)):
        assert sorted(keys(whole)) == sorted(all_keys)


def test_each_source_of_a_mix_needs_a_split(folder, all_keys, monkeypatch):
    def mixed(weights, *stages):
        sources = {"a": samples_of(folder, passes=1), "b": unsplit(folder)}
        return wds.DataPipeline(wp.mix(sources, weights), *stages)

    with refused("In source 'b': The chain has no split"):
        list(plainly(mixed(None), 2))
    assert sorted(keys(plainly(mixed({"a": 1, "b": 0}), 2))) == sorted(all_keys)
    after = wds.DataPipeline(wp.mix({"a": unsplit(folder), "b": unsplit(folder)}), wp.split())
    assert sorted(keys(plainly(after, 2))) == sorted(all_keys * 2)


@pytest.mark.parametrize("split", [wds.split_by_worker, own_share, wds.select(is_mine)])
def test_a_later_stock_stage_may_be_the_split(folder, all_keys, split):
    assert sorted(keys(plainly(unsplit(folder, split, wp.shuffle(3)), 2))) == sorted(all_keys)


@needs_nesting
def test_an_outer_chain_is_checked_as_a_whole(folder, all_keys):
    outer = wds.DataPipeline(unsplit(folder), wp.split())
    assert sorted(keys(plainly(outer, 2))) == sorted(all_keys)
    with refused("no split"):
        list(plainly(wds.DataPipeline(unsplit(folder), wp.shuffle(3)), 2))


def test_a_chain_that_the_users_own_code_reads_may_be_whole(folder, all_keys):
    class Divided(IterableDataset):
        def __iter__(self):
            return own_share(unsplit(folder))

    assert sorted(keys(plainly(Divided(), 2))) == sorted(all_keys)
    looks_up = wds.map(lambda sample: sample | {"all": len(list(unsplit(folder)))})
    found = next(iter(plainly(samples_of(folder, looks_up), 2)))
    assert found["all"] == len(all_keys)
