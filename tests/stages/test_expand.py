"""`expand` makes several samples from one, and each is then a sample like any other."""

import gzip
import random
from collections import Counter
from pathlib import Path

import pytest
import torch
import webdataset as wds
from torch.utils.data import DataLoader

import pipeline as wp
from tests.support.chains import roll, write_everything
from tests.support.data import (
    RECORD_FIELDS,
    SHAPES,
    TABLE,
    assert_balanced,
    keys,
    ranks,
    samples_of,
    sized,
    take,
    write_index,
    write_records,
    write_shards,
)
from tests.support.jobs import latent, source, write_samples
from tests.support.parts import views
from tests.support.resuming import assert_resumes, in_phases, on_layout
from tests.support.servers import Files


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    write_everything(folder := tmp_path_factory.mktemp("everything"))
    write_records(folder / "long/rows.txt", 60)
    return folder


def copies(count):
    return wp.expand(lambda sample, rng: [sample] * count)


def three_views(sample, rng):
    return [sample | {"view": sample.get("view", "") + view} for view in "xyz"]


def names(items):
    flat = [own for item in items for own in (item if isinstance(item, list) else [item])]
    return Counter(
        (own["__key__"], own.get("view")) for own in flat if own.get("__repeat__", True) is True
    )


def test_it_yields_each_list_in_order_and_counts_it_as_read():
    def parts(sample, rng):
        if sample["parts"] < 0:
            raise wp.BrokenSample("it has a negative count")
        return [{"part": part} for part in range(sample["parts"])]

    loader = wp.Loader(source([{"parts": n} for n in (2, 0, 1, -1, 3)], wp.expand(parts)))
    found = []
    for sample in loader:
        found.append(f"{sample['__key__']}.{sample['part']}")
        assert "parts" not in sample and assert_balanced(loader)["repeated"] == 0
    assert found == ["0.0", "0.1", "2.0", "4.0", "4.1", "4.2"]
    stats = loader.stats()
    assert stats["read"] == 8 and stats["dropped"] == {"filtered": 1, "broken": 1}


def test_copies_get_their_own_random_numbers_and_crops(root):
    def drawn(sample):
        return sample | {"global": random.random()}

    stages = copies(4), wp.map_samples(lambda s, rng: s | {"own": rng.random()}), wds.map(drawn)
    crops = wp.decode_images("random", size=8, scale=(0.2, 1))
    samples = list(wp.Loader(samples_of(root / "b", *stages, crops, wp.shuffle(3), passes=1)))
    for field in ("own", "global", "__address__"):
        assert len({sample[field] for sample in samples}) == 52
    assert len({(sample["__key__"], sample["crop_box"]) for sample in samples}) == 52


def test_its_numbers_change_with_the_seed_and_the_pass_but_not_with_the_reader(root):
    def draws(seed, world_size):
        data = samples_of(root / "b", wp.expand(views, seed), passes=2)
        return sorted(sample["draw"] for loader in ranks(data, world_size) for sample in loader)

    assert draws(0, 1) == draws(0, 2) and len(set(draws(0, 1) + draws(1, 1))) > 60
    assert len(set(draws(0, 1))) == len(draws(0, 1))


@pytest.mark.parametrize("has_address", [True, False])
def test_copies_are_not_taken_for_duplicates(tmp_path, has_address):
    write_shards(tmp_path, [2], SHAPES[:1])
    samples = samples_of(tmp_path, passes=1) if has_address else sized(SHAPES[:1] * 2)
    batches = list(samples.compose(copies(2), copies(2), wp.bucket(TABLE, 4)))
    assert [len(set(keys(batch))) for batch in batches] == [1, 1]
    assert not any("__repeat__" in sample for batch in batches for sample in batch)


def test_a_later_stage_may_change_a_copy_in_place(tmp_path):
    def changed(sample, rng):
        sample["notes"].append("seen")
        sample["text.safetensors"]["embedding"] += 1
        return sample

    write_samples(tmp_path, [3], latent)
    stages = wp.decode_tensors(), wds.map(lambda sample: sample | {"notes": []}), copies(3)
    ending = wp.map_samples(changed), wp.batch(3), wp.collate(["notes", "text.safetensors"])
    data = samples_of(tmp_path, *stages, *ending, passes=1)
    for number, batch in enumerate(data):
        assert batch["notes"] == [["seen"]] * 3
        assert torch.all(batch["text.safetensors"]["embedding"] == number + 1)


def test_a_sample_that_is_left_out_before_fetch_costs_no_bytes(tmp_path):
    write_shards(tmp_path, [400], padding=20_000)
    write_index(tmp_path)
    rare = wp.expand(lambda sample, rng: [sample] * (2 if sample["__key__"].endswith("00") else 0))
    with Files(tmp_path) as server:
        shard = wp.shards(f"{server.url}/000.tar", passes=1)
        samples = list(wds.DataPipeline(shard, wp.read_addresses(), rare, wp.fetch()))
        assert server.bytes_sent < 6 * 25_000 + 200_000  # the shard's head and its sidecar
    assert keys(samples) == [f"s0-{n}00" for n in (1, 1, 2, 2, 3, 3)]
    assert all(sample["txt"].endswith(sample["__key__"].encode()) for sample in samples)


def test_a_survey_counts_what_it_makes(tmp_path):
    write_shards(tmp_path, [60])
    write_index(tmp_path)
    only_wide = wp.expand(lambda sample, rng: [sample] * 3 * (wp.size_of(sample) == (24, 48)))
    indexed = wds.DataPipeline(wp.walk_index(tmp_path / "index.json"), wp.split(), wp.read_tars())
    loader = wp.Loader(indexed.compose(only_wide, wp.bucket(TABLE, 4, sync=True)), steps=20)
    assert {batch[0]["__bucket__"] for batch in loader} == {(12, 24)}
    assert assert_balanced(loader)["borrowed"] == 0


@pytest.mark.parametrize("is_mixed", [False, True])
def test_many_parts_neither_use_up_a_survey_nor_count_as_sorted_data(tmp_path, is_mixed):
    """Compressed shards cannot be sliced, so sorted data would be refused."""
    seen = set()

    def many(sample, rng):
        seen.add(sample["__key__"])
        return [sample] * 12

    write_shards(tmp_path, [500, 500])
    for path in list(tmp_path.iterdir()):
        path.with_suffix(".tgz").write_bytes(gzip.compress(path.read_bytes(), 1))
        path.unlink()
    samples = samples_of(tmp_path, wp.expand(many), wp.shuffle(500))
    if is_mixed:
        other = samples_of(tmp_path, wp.expand(many), wp.shuffle(500), seed=1)
        samples = wds.DataPipeline(wp.mix({"a": samples, "b": other}))
    survey = wp.survey(samples, n=400)
    assert len(seen) >= (200 if is_mixed else 400)  # its sources may read the same samples
    loader = wp.Loader(samples.compose(wp.bucket(TABLE, 4, sync=survey, buffer=40)), steps=5)
    assert len(list(loader)) == 5


@pytest.mark.parametrize("seed", range(4))
def test_a_survey_of_a_small_set_finds_what_is_kept_only_now_and_then(tmp_path, seed):
    def by_shape(sample, rng):
        return [sample] * int((0.1 if wp.size_of(sample) == (24, 48) else 1) + rng.random())

    write_shards(tmp_path, [100, 4], lambda shard: [SHAPES[shard]])
    stages = wp.expand(by_shape, seed), wp.shuffle(50), wp.bucket(TABLE, 2, sync=True, buffer=40)
    loader = wp.Loader(samples_of(tmp_path, *stages), steps=1000)
    assert {batch[0]["__bucket__"] for batch in loader} == {(16, 16), (12, 24)}


def test_slices_of_a_tensor_do_not_each_hold_all_of_it():
    pieces = wp.expand(lambda sample, rng: [{"all": [own]} for own in sample["sound"].split(10)])
    for sample in source([{"sound": torch.zeros(1000)}], pieces):
        assert sample["all"][0].untyped_storage().nbytes() == 40


def test_torchs_own_collation_takes_parts(root):
    data = samples_of(root / "b", copies(2), copies(2), passes=1)
    assert [len(set(batch["__key__"])) for batch in DataLoader(data, batch_size=4)] == [1] * 13


def layouts_of(root):
    expand, shuffle = wp.expand(three_views), wp.shuffle(7)

    def shards(name):
        return wp.shards(root / name, passes=1)

    def mixed(*stages):
        a = samples_of(root / "a", expand, shuffle, passes=1)
        return wds.DataPipeline(wp.mix({"a": a, "b": samples_of(root / "b", passes=1)}), *stages)

    records = wp.split(slice_samples=3), wp.read_records(RECORD_FIELDS)
    late = wp.bucket(TABLE, global_batch_size=6), wp.split_batches(), wp.fetch()
    return {
        "early split": samples_of(root / "a", shuffle, expand, shuffle, passes=1),
        "nothing holds": samples_of(root / "a", expand, passes=1),
        "twice": samples_of(root / "gz", expand, shuffle, expand, wp.batch(2), shuffle, passes=1),
        "before the split": wds.DataPipeline(
            shards("a"), wp.read_tars(), expand, wp.split(), shuffle
        ),
        "late split": wds.DataPipeline(shards("a"), wp.read_addresses(), expand, shuffle, *late),
        "loose files": wds.DataPipeline(
            wp.files(root / "loose", passes=1), wp.split(), expand, shuffle, wp.fetch()
        ),
        "slices of a list": wds.DataPipeline(
            shards("long/rows.txt"), *records, expand, shuffle, wp.fetch("img_path")
        ),
        "in a mix": mixed(shuffle),
        "in and after a mix": mixed(expand, shuffle),
    }


@pytest.mark.parametrize("name", layouts_of(Path()))
def test_other_layouts_lose_and_repeat_no_part(root, name):
    data = layouts_of(root)[name]
    steps = 2 if name == "late split" else lambda rank: 2 + 2 * rank
    found = in_phases((data, 2, steps), (data, 3, 1), (data, 2, 0), (data, 1, 1), (data, 2, None))
    whole = names(wp.Loader(data))
    assert names(found) == whole and max(whole.values()) == 1


def test_its_parts_come_back_with_a_source_that_was_removed(root):
    def chain(*sources):
        expand = wp.expand(three_views)
        mix = wp.mix({name: samples_of(root / name, expand, passes=1) for name in sources})
        return wds.DataPipeline(mix, wp.shuffle(4), expand, wp.shuffle(9))

    found = in_phases((chain("a", "b"), 2, 5), (chain("a"), 2, 5), (chain("a", "b"), 3, None))
    assert names(found) == names(wp.Loader(chain("a", "b")))


@pytest.mark.parametrize("world_size", [2, 3])
@pytest.mark.parametrize("kind", ["tars", "files"])
def test_it_can_be_added_and_removed_on_a_resume(root, kind, world_size):
    def chain(*stages):
        stages = *stages, wp.shuffle(4)
        if kind == "files":
            return wds.DataPipeline(wp.files(root / "loose", passes=1), wp.split(), *stages)
        return samples_of(root / "b", *stages, passes=1)

    bare, expanded = chain(), chain(wp.expand(three_views))
    every = set(keys(bare))
    found = in_phases((bare, 2, 1), (expanded, world_size, None))
    assert set(keys(found)) == every and max(names(found).values()) == 1
    assert Counter(view for _, view in names(found))["x"] == 11

    (one, other), states = on_layout(expanded, 2, 2)
    loaders = ranks(bare, world_size)
    for loader in loaders:
        loader.load_state_dict(states, strict=False)
    after = keys(map(list, loaders))
    firsts = [sample["__key__"] for sample in one + other if sample["view"] == "x"]
    assert sorted(after + firsts) == sorted(every)
    assert sum(assert_balanced(own)["dropped"]["gone on resume"] for own in loaders) > 0


def test_a_function_that_answers_otherwise_on_a_resume_is_an_error(root):
    count = 3
    data = samples_of(root / "a", wp.expand(lambda sample, rng: [sample] * count), wp.shuffle(9))
    _, states = on_layout(data, 1, 2)
    count = 1
    with pytest.raises(wp.PipelineError, match="no longer yield"):
        on_layout(data, 1, 2, states)


@pytest.mark.parametrize("is_filter", [False, True])
def test_what_a_slower_rank_held_in_an_earlier_epoch_is_delivered_or_counted(root, is_filter):
    stage = wp.map_samples(lambda s, rng: s if rng.random() < 0.5 else None)
    stages = [stage if is_filter else wp.expand(views), wp.split(), wp.shuffle(9)]
    data = wds.DataPipeline(wp.shards(root / "a", passes=1), wp.read_tars(), *stages)
    slow, fast = ranks(data, 2)
    take(slow, 1), list(fast), take(fast, 1)
    (resumed,) = ranks(data, 1)
    resumed.load_state_dict([slow.state_dict(), fast.state_dict()])
    assert list(resumed) and assert_balanced(resumed)["dropped"]["gone on resume"] < 25


def test_it_resumes_in_workers(root):
    data = samples_of(root / "a", wp.map_samples(roll), wp.expand(views), wp.shuffle(4), passes=1)
    assert_resumes(data, 10, every=5, num_workers=2)


def test_write_stores_parts_that_have_their_own_keys(root, tmp_path):
    def named(sample, rng):
        return [sample | {"__key__": f"{sample['__key__']}-{view}"} for view in "xy"]

    data = samples_of(root / "b", wp.expand(named))
    assert wp.write(data, tmp_path / "own/{shard}.tar")["samples"] == 26
    with pytest.raises(wp.PipelineError, match=r"its own __key__ in expand\(\)"):
        wp.write(samples_of(root / "b", copies(2)), tmp_path / "same/{shard}.tar")


class in_a_loop(wp.Stage):
    def run(self, samples, context):
        for sample in samples:
            yield from three_views(sample, None)

    def restore_sample(self, sample):
        return sample


class through_a_buffer(in_a_loop):
    def run(self, samples, context):
        held = context.buffer("held")
        for sample in samples:
            held.append(sample)
            yield sample | {"view": "x"}
            yield held.pop() | {"view": "y"}


class as_a_batch(in_a_loop):
    def run(self, samples, context):
        for sample in samples:
            yield three_views(sample, None)


class without_addresses(in_a_loop):
    def run(self, samples, context):
        for sample in samples:
            yield [{"view": view, "txt": sample["txt"]} for view in "xy"]


class in_place_of_another(in_a_loop):
    def run(self, samples, context):
        for sample, _ in zip(samples, samples, strict=False):
            yield [sample | {"view": view} for view in "xy"]


class fills_its_last_batch(in_a_loop):
    def run(self, samples, context):
        held = context.buffer("held")
        for sample in samples:
            held.append(sample)
            if len(held) == 3:
                yield [held.pop(0) for _ in range(3)]
        if held:
            yield ([held.pop(0) for _ in range(len(held))] * 3)[:3]


def test_a_users_stage_may_fill_its_last_batch_with_copies(root):
    assert_resumes(samples_of(root / "b", fills_its_last_batch(), wp.shuffle(2), passes=1), 7)


@pytest.mark.parametrize(
    "stage", [in_a_loop, through_a_buffer, as_a_batch, without_addresses, in_place_of_another]
)
@pytest.mark.parametrize("workers", [0, 1])
def test_a_users_stage_that_does_this_before_a_buffer_is_refused(root, stage, workers):
    loader = wp.Loader(samples_of(root / "a", stage(), wp.shuffle(5)), workers)
    for _ in take(loader, 3):
        with pytest.raises(wp.PipelineError, match=r"expand\(\)"):
            loader.state_dict()


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (lambda: [wp.expand(None)], r"expand\(\) takes a function of \(sample, rng\)"),
        (lambda: [wp.expand(lambda sample, rng: sample)], "must return a list of dicts, not {"),
        (lambda: [wp.expand(lambda sample, rng: None)], "must return a list of dicts, not None"),
        (lambda: [wp.expand(lambda sample, rng: [None])], "must return a list of dicts"),
        (lambda: [wp.map_samples(views)], r"use expand\(\)"),
        (lambda: [copies(2049), copies(1)], "2,049 samples from sample .* at most 2,048"),
        (lambda: [copies(0)], "expand drops everything"),
        (lambda: [wp.batch(2), copies(2)], "takes samples, and got batches"),
        (lambda: [wp.batch(1), wp.collate(), copies(2)], "takes samples, and got a batch"),
        (lambda: [wp.batch(2), wds.map(list), copies(2)], "takes samples, and got a batch"),
        (lambda: [wp.bucket(TABLE, 2), wds.map(min), copies(2)], r"cannot follow bucket\(\)"),
    ],
)
def test_wrong_uses(root, stages, message):
    with pytest.raises(wp.PipelineError, match=message):
        take(wp.Loader(samples_of(root / "b", *stages())), 1)
