"""Buffers that hold batches, whose addresses nest."""

from collections import Counter

import pytest
import webdataset as wds

import pipeline as wp
from examples.pair_up import pair_up
from tests.support.breadth import LONG
from tests.support.data import TABLE, assert_balanced, keys, ranks, samples_of, take, write_shards
from tests.support.random_jobs import delay
from tests.support.resuming import assert_resumes


def breaks_some(sample, rng):
    if sample["__key__"].endswith(("-1", "-3")):
        raise wp.BrokenSample("it is odd")
    return sample


def test_stand_ins_are_restored_but_not_reassigned(tmp_path):
    every = write_shards(tmp_path, [12] * 4)
    stages = wp.bucket(wp.Buckets([(8, 8)]), 6), wp.map_samples(breaks_some), wp.shuffle(3)
    reader = wp.read_tars(interleave=1)
    data = wds.DataPipeline(wp.shards(tmp_path, passes=1), wp.split(), reader, *stages)
    assert_resumes(data, 10)
    old, new = ranks(data, 2, steps=1), wp.Loader(data)
    batches = [batch for loader in old for batch in loader]
    new.load_state_dict([loader.state_dict() for loader in old])
    real = [s for batch in [*batches, *new] for s in batch if not s.get("__filler__")]
    assert sorted(keys(real)) == sorted(key for key in every if key[-2:] not in ("-1", "-3"))


def test_a_held_stand_in_that_has_become_broken_is_replaced(tmp_path):
    write_shards(tmp_path, [4])
    broken = {"s0-0"}

    def check(sample, rng):
        if sample["__key__"] in broken:
            raise wp.BrokenSample("it is listed")
        return sample

    stages = wp.batch(1), wp.split_batches(), wp.map_samples(check), delay(3)
    data = wds.DataPipeline(wp.shards(tmp_path, passes=1), wp.read_tars(), *stages)
    old, new = wp.Loader(data), wp.Loader(data)
    assert keys(take(old, 1)) == ["s0-1"]  # which also stands in for s0-0, in a held batch
    broken.add("s0-1")
    new.load_state_dict(old.state_dict())
    assert [(s["__key__"], "__filler__" in s) for (s,) in new][1:] == [
        ("s0-2", False),
        ("s0-2", True),
    ]


def test_borrowed_and_repeated_samples_are_restored_unchanged(folder):
    """A user's stage after a synchronised bucket may hold such samples."""
    samples, pairs = samples_of(folder), pair_up(lambda sample: sample["__key__"][-1])
    for options in ({"buffer": 5}, {"buffer": 15, "temperature": 9}):
        synced = wp.bucket(TABLE, 3, wp.survey(samples), **options)
        data = samples.compose(synced, wp.decode_images("random"), pairs)
        assert_resumes(data, 30, every=1 if LONG else 4)


def test_a_takedown_removes_its_samples_from_held_batches(tmp_path):
    every = write_shards(tmp_path, [12] * 3)
    data = samples_of(tmp_path, wp.bucket(TABLE, 3), wp.shuffle(4), passes=1)
    old = wp.Loader(data, steps=1)
    seen = keys(old)
    state = old.state_dict()
    (tmp_path / "001.tar").unlink()
    new = wp.Loader(samples_of(tmp_path, wp.bucket(TABLE, 3), wp.shuffle(4), passes=1))
    new.load_state_dict(state, strict=False)
    seen = Counter(seen + keys(new))
    assert all(seen[key] == 1 for key in every if not key.startswith("s1"))
    assert assert_balanced(new)["dropped"]["gone on resume"] > 0


def test_held_batches_go_through_a_changed_chain_as_samples(folder, all_keys):
    old = wp.Loader(samples_of(folder, wp.bucket(TABLE, 3), wp.shuffle(4), passes=1))
    seen = keys(take(old, 2))
    new = wp.Loader(samples_of(folder, wp.bucket(wp.Buckets([(8, 8)]), 5), passes=1))
    new.load_state_dict(old.state_dict(), strict=False)
    assert sorted(seen + keys(new)) == sorted(all_keys)
    assert assert_balanced(new)["held"] == 0


class unbatch(wp.Stage):
    def run(self, batches, context):
        held = context.buffer("held")
        while held or (batch := next(batches, None)):
            for sample in () if held else batch:
                held.append(sample)
            yield held.pop(0)

    def restore_sample(self, sample):
        return sample


def test_samples_keep_their_bucket_outside_their_batch(folder, all_keys):
    stages = wp.bucket(TABLE, 3), unbatch(), wp.split(), wp.decode_images(), wp.shuffle(4)
    data = wds.DataPipeline(wp.shards(folder, passes=1), wp.read_tars(), *stages)
    assert_resumes(data, 12, rank=1, world_size=2)
    old, new = ranks(data, 2, steps=3), wp.Loader(data)
    seen = [sample for loader in old for sample in loader]
    new.load_state_dict([loader.state_dict() for loader in old])
    seen += new
    assert sorted(keys(seen)) == sorted(all_keys)
    assert all(sample["image"].shape[1:] == sample["__bucket__"] for sample in seen)


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([wds.map(list), unbatch()], r"unbatch holds.*wds\.map works on whole batches"),
        ([unbatch(), wp.bucket(TABLE, 2), wp.shuffle(2)], "bucket#2 overwrites the __bucket__"),
    ],
)
def test_what_cannot_be_made_again_is_refused(folder, stages, message):
    loader = wp.Loader(samples_of(folder, wp.bucket(TABLE, 3), *stages), steps=2)
    assert len(list(loader)) == 2
    with pytest.raises(wp.PipelineError, match=message):
        loader.state_dict()


@pytest.mark.parametrize("is_late", [False, True])
def test_a_held_batch_of_several_sources_goes_back_to_each(tmp_path, is_late):
    every = [key for name in "ab" for key in write_shards(tmp_path / name, [12, 12], name=name)]
    one_size, sources = wp.Buckets([(8, 8)]), {}
    for name in "ab":
        shards = wds.DataPipeline(wp.shards(tmp_path / name, passes=1))
        late = shards.compose(wp.read_tars(), wp.bucket(one_size, global_batch_size=2))
        sources[name] = late if is_late else shards.compose(wp.split(), wp.read_tars())
    joining = (
        [wp.split_batches(), pair_up(type), delay(2)]
        if is_late
        else [wp.bucket(one_size, 4), wp.shuffle(2)]
    )
    data = wds.DataPipeline(wp.mix(sources), *joining)
    old, new = ranks(data, 2, steps=1), wp.Loader(data)
    batches = [batch for loader in old for batch in loader]
    assert {sample["__source__"] for sample in batches[0]} == {"a", "b"}
    new.load_state_dict([loader.state_dict() for loader in old])
    assert sorted(keys([*batches, *new])) == sorted(every)
