"""Chains with stock stages yield the same items under Loader, DataLoader and WebLoader."""

from collections import Counter, defaultdict

import pytest
import webdataset as wds

import pipeline as wp
from tests.support.breadth import LONG
from tests.support.chains import roll
from tests.support.data import TABLE, keys, plain, samples_of, take, write_shards
from tests.support.plain_loaders import as_rank, plainly, same
from tests.support.versions import needs, needs_nesting


def roll_again(sample, rng):
    return sample | {"again": int(rng.integers(1000))}


def passing_on(items):
    yield from items


BETWEEN = {
    "map": [wds.map(same)],
    "two": [wds.select(len), wds.decode(partial=True)],
    "generator": [passing_on],
    "not a generator": [iter],
    "seeded shuffle": [wds.shuffle(3, initial=3, seed=1)],
}
needs_seed = needs("webdataset", "0.2.111", "wds.shuffle takes no seed")
FLAT_AND_NESTED = [False, pytest.param(True, marks=needs_nesting)]


def stock_stages_between():
    """Each one in a flat or a nested chain by turns, or in a long run in both."""
    for at, name in enumerate(BETWEEN):
        for nested in (False, True) if LONG else (at % 2 == 1,):
            marks = [needs_seed] if "seed" in name else []
            if nested:
                marks.append(needs_nesting)
            yield pytest.param(name, nested, marks=marks)


@pytest.mark.parametrize(("between", "nested"), list(stock_stages_between()))
def test_stages_after_a_stock_one_know_their_place(folder, monkeypatch, between, nested):
    as_rank(monkeypatch, 1)

    def build():
        shuffle = wp.shuffle(5)
        first = samples_of(folder, shuffle, wp.map_samples(roll), passes=1)
        rest = (*BETWEEN[between], wp.map_samples(roll_again), shuffle, shuffle)
        return wds.DataPipeline(first, *rest) if nested else first.compose(*rest)

    loader = wp.Loader(build(), num_workers=2)
    expected = [plain(list(loader)) for _ in range(2)]
    assert expected[0] != expected[1]
    assert sum(sample["roll"] == sample["again"] for sample in expected[0]) < 3
    web = wds.WebLoader(build(), batch_size=None, num_workers=2, collate_fn=same)
    others = [plainly(build(), 2)]
    if LONG or between == "two":
        others.append(web)
    for other in others:
        assert [plain(list(other)) for _ in range(2)] == expected


def test_a_shuffle_after_a_stock_split_is_seeded_as_under_loader(folder, monkeypatch):
    as_rank(monkeypatch, 1)
    stages = wds.split_by_node, wds.split_by_worker, wp.read_tars(), wp.shuffle(5)
    data = wds.DataPipeline(wp.shards(folder, passes=1), *stages)
    assert keys(plainly(data, 2)) == keys(wp.Loader(data, num_workers=2))


def test_stages_that_are_called_by_hand_know_each_other(folder):
    stages = [wp.shards(folder), wp.read_tars(), wp.map_samples(roll), wp.map_samples(roll_again)]
    items = stages[0]()
    for stage in stages[1:]:
        items = stage(items)
    assert plain(take(items, 9)) == plain(take(wp.Loader(wds.DataPipeline(*stages)), 9))
    assert sorted(wp.shuffle(3)(iter(range(9)))) == list(range(9))


def test_a_double_split_is_refused_across_a_stock_stage(folder):
    for second in ([wp.split()], [wp.bucket(TABLE, global_batch_size=2), wp.split_batches()]):
        with pytest.raises(wp.PipelineError, match="Two splits"):
            take(plainly(samples_of(folder, wds.map(same), *second)), 1)


@pytest.mark.parametrize("nested", FLAT_AND_NESTED)
def test_a_map_that_rebuilds_shards_keeps_the_split(tmp_path, monkeypatch, nested):
    every, found = write_shards(tmp_path, [10]), []
    first = wds.DataPipeline(wp.shards(tmp_path, passes=1), wp.split())
    rest = wds.map(lambda shard: {"url": shard["url"]}), wp.read_tars()
    for rank in range(2):
        as_rank(monkeypatch, rank)
        found += keys(plainly(wds.DataPipeline(first, *rest) if nested else first.compose(*rest)))
    assert sorted(found) == sorted(every)


def rebuilt(sample):
    return {"jpg": sample["jpg"]}


@pytest.mark.parametrize("run", [wp.Loader, plainly])
@pytest.mark.parametrize("cause", ["resampled", "new dict"])
def test_draws_are_new_in_every_pass_where_no_address_tells_the_pass(tmp_path, cause, run):
    write_shards(tmp_path, [4], shapes=[(8, 200)])
    samples = {
        "resampled": wds.DataPipeline(
            wds.ResampledShards([str(tmp_path / "000.tar")]), wp.read_tars()
        ),
        "new dict": samples_of(tmp_path, wds.map(rebuilt)),
    }[cause]
    stages = wp.map_samples(roll), wp.bucket(wp.Buckets([(8, 8)]), 1), wp.decode_images("random")
    rolls, crops = defaultdict(set), defaultdict(set)
    for (sample,) in take(run(samples.compose(*stages)), 40):
        rolls[sample["__key__"]].add(sample["roll"])
        crops[sample["__key__"]].add(sample["crop_box"])
    assert len(rolls) == 4 and min(map(len, [*rolls.values(), *crops.values()])) > 4


def each_rebuilt(batch):
    return [{"__key__": sample["__key__"]} for sample in batch]


def test_such_draws_resume_exactly(folder):
    wp.check_resume(samples_of(folder, wds.map(rebuilt), wp.map_samples(roll)), 6)
    stages = wp.bucket(TABLE, global_batch_size=2), wp.split_batches(), wds.map(each_rebuilt)
    late = wds.DataPipeline(wp.shards(folder), wp.read_tars(), *stages, wp.map_samples(roll))
    wp.check_resume(late, 5 if LONG else 3, num_workers=3 if LONG else 2)


def test_a_generator_is_not_taken_for_a_stage_of_its_name(folder):
    def split(items):
        yield from items

    def shuffle(items):
        yield from items

    data = wds.DataPipeline(wp.shards(folder), split, wp.read_tars())
    with pytest.raises(wp.PipelineError, match="has no split"):
        wp.Loader(data, rank=0, world_size=2)
    synced = wp.bucket(TABLE, 2, wp.survey(data))
    assert take(wp.Loader(samples_of(folder, split, synced, shuffle), rank=0, world_size=2), 1)


def fails_on_threes(batch):
    assert not any(sample["__key__"].endswith("3") for sample in batch)
    return batch


SKIPPING = {
    "none": wds.map(lambda batch: None if keys(batch)[0].endswith("3") else batch),
    "continue": wds.map(fails_on_threes, handler=wds.ignore_and_continue),
    "stop": wds.map(fails_on_threes, handler=wds.ignore_and_stop),
}


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("how", SKIPPING)
def test_skipping_a_batch_that_all_ranks_count_on_is_an_error(folder, monkeypatch, how, is_late):
    stages = wp.read_tars(), wp.bucket(TABLE, global_batch_size=4), wp.split_batches()
    synced = samples_of(folder, wp.bucket(TABLE, 2, wp.survey(samples_of(folder))))
    data = (wds.DataPipeline(wp.shards(folder), *stages) if is_late else synced).compose(
        SKIPPING[how]
    )
    with pytest.warns(UserWarning, match="left out a batch"):  # with one rank, it only warns
        take(wp.Loader(data), 200)
    as_rank(monkeypatch, 0)
    for loader in (wp.Loader(data), plainly(data.compose(wp.collate()))):
        with pytest.raises(wp.PipelineError, match=r"wds\.map left out a batch.*out of step"):
            take(loader, 200)


@pytest.mark.parametrize("run", [wp.Loader, plainly])
def test_a_mix_of_shards_names_the_source_of_samples(tmp_path, run):
    for name in "ab":
        write_shards(tmp_path / name, [5, 5], name=name)
    inner = wds.DataPipeline(wp.mix({"b": wp.shards(tmp_path / "b")}))
    mix = wp.mix({"a": wp.shards(tmp_path / "a"), "in": inner})
    anew = wds.map(lambda shard: {"url": shard["url"]})
    data = wds.DataPipeline(mix, wp.split(), anew, wp.read_tars(), wp.shuffle(4))
    found = Counter((sample["__key__"][0], sample["__source__"]) for sample in take(run(data), 40))
    assert set(found) == {("a", "a"), ("b", "in/b")}
    wp.check_resume(data, 12)
