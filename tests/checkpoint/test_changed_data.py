"""Resuming after shards or files were added, removed or rewritten."""

import random
from collections import Counter

import pytest
import webdataset as wds

import pipeline as wp
from pipeline.checkpoint.stored import decode, encode
from tests.support.data import (
    assert_balanced,
    image_bytes,
    keys,
    ranks,
    samples_of,
    tar_bytes,
    write_shards,
)
from tests.support.resuming import in_phases, on_layout, skewed


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    write_shards(folder := tmp_path_factory.mktemp("many"), [2] * 60)
    return folder


def listed(many, numbers, *stages, **options):
    source = wp.shards([many / f"{number:03}.tar" for number in numbers], passes=2, **options)
    return wds.DataPipeline(source, *stages)


WAYS = {
    "shards": (wp.split(), wp.read_tars(interleave=1)),
    "shuffled shards": (wp.shuffle(4), wp.split(), wp.read_tars(interleave=1)),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("seed", range(8))
def test_a_changed_list_loses_and_repeats_no_old_sample(many, way, seed):
    rng = random.Random(seed)
    old, new = sorted(rng.sample(range(60), 48)), sorted(rng.sample(range(60), rng.randint(40, 60)))
    chains = [listed(many, own, *WAYS[way], seed=seed, shuffle=seed % 3) for own in (old, new)]
    steps = [rng.randrange(50) for _ in range(3)]
    samples = in_phases((chains[0], 3, steps.__getitem__), (chains[1], rng.choice([2, 3]), None))
    seen = Counter(keys(samples))
    assert {seen[f"s{shard}-{n}"] for shard in {*old} & {*new} for n in range(2)} == {2}
    assert max(seen.values()) == 2


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_shards_that_are_removed_and_put_back_do_not_come_twice_in_a_pass(many, shuffle, seed):
    rng = random.Random(seed)
    always = rng.sample(range(12), 3)
    some_back = [*always, *(n for n in range(12) if n not in always and rng.random() < 0.5)]
    phases = [(listed(many, range(12), *WAYS["shards"], shuffle=shuffle), 1, rng.randrange(20))]
    for numbers in (always, some_back, range(12)):
        data = listed(many, sorted(numbers), *WAYS["shards"], shuffle=shuffle)
        steps = [0, rng.choice([0, 0, 1])]
        phases.append((data, rng.randint(1, 2), steps.__getitem__))
    seen = Counter(keys(in_phases(*phases, (data, 1, None))))
    assert {seen[f"s{shard}-{n}"] for shard in always for n in range(2)} == {2}
    assert max(seen.values()) == 2


@pytest.mark.parametrize("seed", range(6))
def test_a_changed_folder_loses_and_repeats_no_old_file(tmp_path, seed):
    def write(numbers):
        for number in numbers:
            (tmp_path / f"{number}.jpg").write_bytes(image_bytes(8, 8))

    def job():
        return wds.DataPipeline(wp.files(tmp_path, seed % 3, 1, seed), wp.split())

    rng = random.Random(seed)
    old = rng.sample(range(500), 400)
    write(old)
    before, states = on_layout(job(), 3, lambda rank: rng.randrange(100))
    write(range(500))
    for number in old[:20]:
        (tmp_path / f"{number}.jpg").unlink()
    seen = Counter(keys([before, on_layout(job(), 3, None, states, strict=False)[0]]))
    assert {seen[str(number)] for number in old[20:]} == {1} and max(seen.values()) == 1


def without_lists(states):
    return [encode(checkpoint._replace(lists={})) for checkpoint in decode(states)]


def test_without_the_old_list_a_resume_is_exact_or_names_a_cure_that_works(many):
    old, new = (listed(many, range(count), *WAYS["shards"]) for count in (48, 60))
    before, states = on_layout(old, 3, lambda rank: 2 + 12 * rank)
    with pytest.raises(wp.PipelineError, match=r"shards changed.*another num_workers"):
        on_layout(new, 3, None, without_lists(states), strict=False)
    _, level = on_layout(old, 3, 0, states, workers=2)
    after, _ = on_layout(new, 3, None, without_lists(level), strict=False)
    seen = Counter(keys([before, after]))
    assert {seen[f"s{shard}-0"] for shard in range(48)} == {2}


def test_a_ranks_own_state_is_not_enough_for_a_changed_list(many):
    old, new = (listed(many, range(count), *WAYS["shards"]) for count in (48, 60))
    _, states = on_layout(old, 2, skewed)
    with pytest.raises(
        wp.PipelineError, match=r"shards may have changed before the split.*all ranks"
    ):
        ranks(new, 2)[1].load_state_dict(states[1], strict=False)


def test_a_list_in_a_new_order_is_refused_without_shuffling(many):
    old, new = (listed(many, own, *WAYS["shards"], shuffle=False) for own in ([1, 2, 3], [3, 2, 1]))
    _, states = on_layout(old, 1, 1)
    with pytest.raises(wp.PipelineError, match="changed their order"):
        on_layout(new, 1, None, states, strict=False)


@pytest.mark.parametrize("world_size", [2, 3])
def test_a_changed_lower_list_of_an_index(many, tmp_path, world_size):
    def job(removed):
        for part in range(3):
            numbers = {*range(20 * part, 20 * part + 20)} - removed
            (tmp_path / f"{part}.txt").write_text("\n".join(f"{many}/{n:03}.tar" for n in numbers))
        (tmp_path / "root.txt").write_text("0.txt\n1.txt\n2.txt")
        return wds.DataPipeline(wp.walk_index(tmp_path / "root.txt", passes=1), *WAYS["shards"])

    before, states = on_layout(job(set()), 2, lambda rank: 2 + 4 * rank)
    first = int(keys(before)[0][1:].partition("-")[0])
    after, _ = on_layout(job({first}), world_size, None, states, strict=False)
    assert sorted(keys([before, after])) == sorted(f"s{s}-{n}" for s in range(60) for n in range(2))


def reorder_the_middle(path, unit):
    """Reverses the samples in the middle half of a file whose samples all have `unit` bytes."""
    data = path.read_bytes()
    parts = [data[start : start + unit] for start in range(0, len(data), unit)]
    low, high = len(parts) // 4, 3 * len(parts) // 4
    path.write_bytes(b"".join(parts[:low] + parts[low:high][::-1] + parts[high:]))


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("way", ["tar", "scan", "list", "batches"])
def test_a_local_shard_whose_middle_is_reordered_is_refused(tmp_path, way, world_size):
    path = tmp_path / ("rows.jsonl" if way == "list" else "0.tar")
    if way == "list":
        path.write_text("".join(f'{{"text": "{n:01011}"}}\n' for n in range(400)))
    else:
        path.write_bytes(tar_bytes((f"{n:03}.txt", b"text") for n in range(400)))
    stages = {
        "tar": [wp.read_tars()],
        "scan": [wp.read_addresses(scan=True)],
        "list": [wp.read_records()],
        "batches": [wp.read_tars(), wp.batch(2), wp.collate()],
    }
    data = wds.DataPipeline(wp.shards(path, passes=1), wp.split(), *stages[way], wp.shuffle(20))
    _, states = on_layout(data, 1, 80 if way == "batches" else 180)
    reorder_the_middle(path, 1024)
    with pytest.raises(wp.PipelineError, match=r"was replaced.*another sample"):
        on_layout(data, world_size, 30, states)
    (loader,) = ranks(data, 1)
    loader.load_state_dict(states, strict=False)
    next(iter(loader))
    assert assert_balanced(loader)["dropped"]["gone on resume"] >= 19


def test_a_rewritten_shard_loses_none_of_its_samples(tmp_path):
    def write(numbers):
        (tmp_path / "0.tar").write_bytes(tar_bytes((f"{n}.txt", b"text") for n in numbers))

    write(range(100))
    before, states = on_layout(samples_of(tmp_path, wp.shuffle(5), passes=1), 1, 50)
    _, shared = on_layout(samples_of(tmp_path, passes=1), 2, 20)
    write(range(20, 100))
    after, _ = on_layout(samples_of(tmp_path, wp.shuffle(5), passes=1), 1, None, states, False)
    assert {*keys([before, after])} >= {*map(str, range(20, 100))}
    with pytest.raises(wp.PipelineError, match="replaced while it was being read in parts"):
        on_layout(samples_of(tmp_path, passes=1), 2, None, shared, strict=False)
