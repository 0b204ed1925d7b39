"""A resume delivers every sample that was held, or counts it."""

from collections import Counter

import pytest
import webdataset as wds

import pipeline as wp
from pipeline.checkpoint.stored import decode, encode
from tests.support.data import (
    TABLE,
    assert_balanced,
    fresh_keys,
    keys,
    plain,
    ranks,
    samples_of,
    take,
    write_index,
    write_shards,
)
from tests.support.random_jobs import delay
from tests.support.resuming import on_layout


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    write_shards(root / "small", [10] * 2, name="small")
    write_shards(root / "large", [50] * 4, name="large")
    write_index(root / "large")
    return root


def mixed(root, *inside, weights=None, **options):
    sources = {name: samples_of(root / name, *inside, passes=1) for name in ("small", "large")}
    return wds.DataPipeline(wp.mix(sources, weights, **options))


INSIDE = {
    "samples": (),
    "a user's stage": (delay(1),),
    "batches": (wp.batch(2),),
    "collated batches": (wp.batch(2), wp.collate(["txt"])),
}


@pytest.mark.parametrize("on_end", ["continue", "stop"])
@pytest.mark.parametrize("inside", INSIDE)
def test_a_smaller_buffer_after_a_mix_whose_sources_have_ended(root, inside, on_end):
    def job(size):
        return mixed(root, *INSIDE[inside], on_end=on_end).compose(wp.shuffle(size))

    before, states = on_layout(job(1000), 1, 3)
    loader = wp.Loader(job(500))
    loader.load_state_dict(states, strict=False)
    assert assert_balanced(loader)["held"] > 0
    after = list(loader)
    assert sorted(keys([before, after])) == sorted(keys(wp.Loader(job(1000))))
    assert {type(item) for item in after} == {type(before[0][0])}
    assert assert_balanced(loader)["delivered"] == len(keys([before, after]))


def test_held_batches_go_back_into_a_source_that_has_ended_and_changed(root):
    before, states = on_layout(mixed(root, wp.batch(2)).compose(wp.shuffle(1000)), 1, 3)
    (after,), _ = on_layout(mixed(root, wp.batch(5)), 1, None, states, strict=False)
    assert Counter(keys([before, after])) == Counter(keys(mixed(root)))
    assert Counter(map(len, after))[5] >= 41


FADING = {"small": [(0, 1), (30, 1), (31, 0)], "large": 1}


@pytest.mark.parametrize("inside", INSIDE)
def test_held_samples_of_a_source_whose_weight_has_reached_0(root, inside):
    data = mixed(root, *INSIDE[inside], weights=FADING).compose(wp.shuffle(100))
    before, states = on_layout(data, 1, 2)
    between, states = on_layout(data, 2, 1, states)
    after, _ = on_layout(data, 3, None, states)
    assert sorted(keys([before, between, after])) == sorted(keys(wp.Loader(data)))


def test_a_resume_in_the_middle_of_what_was_sent_back_is_exact(root):
    data = mixed(root, weights=FADING).compose(wp.shuffle(100))
    smaller = mixed(root, weights=FADING).compose(wp.shuffle(2))
    _, states = on_layout(data, 1, 2)
    (expected,), _ = on_layout(smaller, 1, 60, states, strict=False)
    found, states = [], on_layout(smaller, 1, 0, states, strict=False)[1]
    for _ in range(12):
        (items,), states = on_layout(smaller, 1, 5, states)
        found += items
    assert plain(found) == plain(expected)


def test_ranks_still_draw_the_same_source_after_items_were_sent_back(root):
    data = mixed(root, wp.batch(1)).compose(delay(1))
    runs, _ = on_layout(data, 2, 6, on_layout(data, 3, 2)[1])
    assert len({tuple(batch[0]["__source__"] for batch in run) for run in runs}) == 1


def test_samples_that_were_sent_back_and_never_delivered_are_counted(root):
    def loader(size):
        return wp.Loader(mixed(root, wp.shuffle(size), weights=FADING))

    take(old := loader(20), 40)
    (new := loader(19)).load_state_dict(old.state_dict(), strict=False)
    assert assert_balanced(new) == assert_balanced(old)
    list(new)
    stats = assert_balanced(new)
    assert stats["read"] == 220 and stats["dropped"] == {"epoch ended": 220 - stats["delivered"]}


def test_samples_of_a_removed_source_are_counted_on_a_new_layout(root):
    data = mixed(root).compose(wp.shuffle(1000))
    before, states = on_layout(data, 2, 1)
    rest = wds.DataPipeline(wp.mix({"large": samples_of(root / "large", passes=1)}))
    loaders = ranks(rest, 3)
    for loader in loaders:
        loader.load_state_dict(states, strict=False)
    delivered = len(keys([before, *map(list, loaders)]))
    gone = sum(assert_balanced(loader)["dropped"].get("gone on resume", 0) for loader in loaders)
    assert gone and delivered + gone == 220


@pytest.mark.parametrize("is_forgotten", [False, True], ids=["now", "as release 0.2 saved it"])
def test_batches_stay_batches_through_quick_changes_of_layout(root, is_forgotten):
    source = wp.shards(root / "large", passes=2)
    data = wds.DataPipeline(source, wp.read_tars(), wp.batch(4), wp.split(), wp.shuffle(10))
    first, states = on_layout(data, 4, 3)
    second, states = on_layout(data, 2, 1, states)
    if is_forgotten:
        checkpoints = list(decode(states))
        for checkpoint in checkpoints:
            del checkpoint.readers[0]["split"].state["batches"]
        states = list(map(encode, checkpoints))
    third, _ = on_layout(data, 3, None, states)
    assert {len(batch) for run in third for batch in run if isinstance(batch, list)} == {4}
    assert all(isinstance(batch, list) for run in third for batch in run)
    assert Counter(keys([first, second, third])) == Counter(keys(wp.Loader(data)))


def late(root, passes):
    addresses = wds.DataPipeline(wp.shards(root / "large", passes=passes), wp.read_addresses())
    return addresses.compose(wp.bucket(TABLE, global_batch_size=6), wp.split_batches(), delay(1))


@pytest.mark.parametrize("steps", [5, lambda rank: 3 + rank], ids=["level", "at different steps"])
@pytest.mark.parametrize("workers", [0, 2])
def test_slices_that_a_users_stage_holds_are_cut_again(root, steps, workers):
    before, states = on_layout(late(root, 1), 3, steps, workers=workers)
    after, _ = on_layout(late(root, 1), 2, None, states, workers=workers)
    one, other = ([(len(batch), batch[0]["__bucket__"]) for batch in run] for run in after)
    assert one == other and {length for length, _ in one} == {3}
    assert sorted(fresh_keys([before, after])) == sorted(fresh_keys(wp.Loader(late(root, 1))))
