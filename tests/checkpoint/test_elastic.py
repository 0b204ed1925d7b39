"""Resuming on a different layout, or with a different chain."""

import logging
import shutil
from collections import Counter
from functools import cache

import pytest
import webdataset as wds
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline as wp
from tests.support import chains as chains_module
from tests.support.breadth import LONG
from tests.support.chains import is_not_third, write_everything
from tests.support.data import (
    TABLE,
    assert_balanced,
    fresh_keys,
    keys,
    plain,
    ranks,
    samples_of,
    take,
    write_shards,
)
from tests.support.resuming import on_layout


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    write_everything(folder := tmp_path_factory.mktemp("everything"))
    return folder


@cache
def chains(root, passes=None):
    return chains_module.chains(root, passes)


def run(data, layout, steps, states=None, strict=True):
    return on_layout(data, layout[0], steps, states, strict, workers=layout[1])


@pytest.mark.parametrize(
    "name",
    [
        *("read_tars", "gzip", "split after reading", "shuffled shards", "bucket"),
        *("stock stages", "mix of samples", "mix of batches", "mix of shards", "index walk"),
        *("fetch before buffers", "shuffled batches", "shuffled mix of batches"),
        "split batches early",
    ],
)
def test_2x2_to_3x1_to_1x3_loses_and_repeats_nothing(root, name):
    data = chains(root, passes=3)[name]
    first, states = run(data, (2, 2), lambda rank: 1 + 4 * rank)
    one_reader = 1 if LONG else 0  # the same reader, without a process of its own
    second, states = run(data, (3, one_reader), lambda rank: 2 * rank, states)
    third, _ = run(data, (1, 3), None, states)
    assert Counter(keys(first + second + third)) == Counter(keys(wp.Loader(data)))


def test_under_sync_a_change_of_layout_loses_only_what_is_counted(root):
    data, states = chains(root, passes=3)["sync"], None
    seen = Counter()
    for world_size, workers, steps in ((2, 2, 5), (3, 1, 2), (1, 3, None)):
        loaders = ranks(data, world_size, num_workers=workers)
        for loader in loaders:
            if states:
                loader.load_state_dict(states)
            seen.update(fresh_keys(take(loader, steps)))
        dropped = sum(sum(assert_balanced(loader)["dropped"].values()) for loader in loaders)
        states = [loader.state_dict() for loader in loaders]
    assert max(seen.values()) == 3 and seen.total() + dropped == 3 * 40


def test_readers_that_have_drifted_far_apart(tmp_path):
    every = write_shards(tmp_path, [3] * 40)
    data = samples_of(tmp_path, wp.shuffle(4), passes=2)
    first, states = run(data, (3, 0), lambda rank: (0, 11, 60)[rank])
    _, states = run(data, (5, 0), 0, states)
    second, _ = run(data, (2, 0), None, states)
    assert sorted(keys(first + second)) == sorted(every * 2)


def test_shapes_still_agree(root):
    data = chains(root)["sync"]
    runs, _ = run(data, (3, 2), 12, run(data, (2, 1), 5)[1])
    assert len({tuple((len(batch), batch[0]["__bucket__"]) for batch in own) for own in runs}) == 1


@pytest.mark.parametrize("name", ["late", "late mix"])
def test_the_late_split_gives_the_very_same_global_batches_from_any_one_state(root, name):
    data = chains(root)[name]
    (expected,), _ = run(data, (1, 0), 18)
    found, state = [], None
    for layout in ((2, 2), (3, 1), (1, 3)):
        runs, states = run(data, layout, 6, state)
        found += [[sample for part in step for sample in part] for step in zip(*runs, strict=True)]
        state = states[-1]
    assert plain(found) == plain(expected)


def test_a_list_may_hold_copies_but_no_gaps(root):
    data = chains(root)["bucket"]
    (_, expected), _ = run(data, (2, 0), 6)
    _, (zero, one) = run(data, (2, 0), 3)
    assert plain(run(data, (2, 0), 3, [one, zero, one, zero])[0][1]) == plain(expected[3:])
    _, (later, _) = run(data, (2, 0), 4)
    for states, message in (
        ([zero], r"lacks.*\[1\]"),
        ([zero, later, one], "two different"),
        (zero, "list of all"),
    ):
        with pytest.raises(wp.PipelineError, match=message):
            wp.Loader(data).load_state_dict(states)


def test_layouts_tied_to_nodes_refuse(root):
    data = samples_of(root / "a", by="node")
    states = [loader.state_dict() for loader in ranks(data, 2, ranks_per_node=1)]
    for world_size in (2, 4):
        with pytest.raises(wp.PipelineError, match="ties data to nodes"):
            wp.Loader(data, rank=0, world_size=world_size, ranks_per_node=2).load_state_dict(states)


def curriculum(folder, *filters, table=TABLE, size=3, buffer=8):
    shuffle = [wp.shuffle(buffer)] if buffer else []
    return samples_of(folder, *filters, *shuffle, wp.bucket(table, size), passes=1)


@pytest.mark.parametrize("own_state", [False, True], ids=["all states", "own state"])
@pytest.mark.parametrize(
    ("change", "logged"),
    [
        ({"table": wp.Buckets([(8, 8)])}, "bucket: buckets was"),
        ({"size": 2}, "batch_size was '3' and is '2'"),
        ({"buffer": 3}, "shuffle: size was 8"),
        ({"buffer": 0}, "shuffle is gone"),
    ],
)
def test_held_samples_go_through_a_new_chain(folder, all_keys, caplog, change, logged, own_state):
    before, states = run(curriculum(folder), (2, 0), 2)
    data, after = curriculum(folder, **change), []
    for rank in range(2):
        relay, loader = (wp.Loader(data, rank=rank, world_size=2) for _ in range(2))
        with caplog.at_level(logging.WARNING, "pipeline"):
            relay.load_state_dict(states[rank] if own_state else states, strict=False)
        loader.load_state_dict(relay.state_dict())
        after += loader
        assert not assert_balanced(loader)["dropped"]
    assert sorted(keys(before + after)) == sorted(all_keys) and logged in caplog.text
    assert {s["__bucket__"] for batch in after for s in batch} <= set(
        change.get("table", TABLE).sizes
    )


def test_a_new_filter_reaches_held_samples(folder, all_keys):
    before, states = run(curriculum(folder), (1, 0), 2)
    after, _ = run(
        curriculum(folder, wds.select(is_not_third)), (1, 0), None, states[0], strict=False
    )
    assert sorted(keys(after)) == sorted(
        k for k in all_keys if k not in keys(before) and k[-1] not in "36"
    )


def test_moved_data_resumes_exactly(folder, s3):
    (expected,), _ = run(curriculum(folder), (1, 0), None)
    _, (state,) = run(curriculum(folder), (1, 0), 2)
    moved = samples_of(
        s3.new_bucket(folder), wp.shuffle(8), wp.bucket(TABLE, 3), passes=1, storage=s3.storage
    )
    (found,), _ = run(moved, (1, 0), None, state, strict=False)
    assert plain(found) == plain(expected[2:])


@pytest.mark.parametrize("shard", range(0, 20, 3 if LONG else 6))
def test_a_shard_less_or_more(tmp_path, shard):
    every = write_shards(tmp_path / "all", [4] * 20)
    shutil.copytree(tmp_path / "all", tmp_path / "fewer")
    (tmp_path / f"fewer/{shard:03}.tar").unlink()
    others = [key for key in every if not key.startswith(f"s{shard}-")]
    for then, now in (("all", "fewer"), ("fewer", "all")):
        before, states = run(curriculum(tmp_path / then, buffer=4), (2, 0), 1)
        after = []
        for loader in ranks(curriculum(tmp_path / now, buffer=4), 2):
            loader.load_state_dict(states, strict=False)
            after += keys(loader)
            assert_balanced(loader)
        seen = keys(before) + after
        assert len(set(seen)) == len(seen) and set(others) <= set(seen)
        assert now == "all" or set(after) <= set(others)


def test_each_named_source_keeps_its_place(root):
    def mixed(weights):
        sources = {name: samples_of(root / name, passes=1) for name in weights}
        return wds.DataPipeline(wp.mix(sources, weights), wp.shuffle(4))

    seen, state = [], None
    for weights, steps in (({"a": 1, "gz": 1}, 8), ({"a": 0, "b": 1}, 3), ({"b": 1, "a": 5}, None)):
        (batches,), (state,) = run(mixed(weights), (1, 0), steps, state, strict=False)
        seen.append([(sample["__source__"], sample["__key__"]) for sample in batches])
    assert not any(source == "gz" for source, _ in seen[1] + seen[2])
    kept = [pair for part in seen for pair in part if pair[0] != "gz"]
    assert len(kept) == len(set(kept)) == 40 + 13


@settings(max_examples=10 if LONG else 4)
@given(
    st.sampled_from(
        ["bucket", "split after reading", "shuffled shards", "mix of samples", "index walk"]
    ),
    st.lists(st.tuples(st.integers(1, 6), st.integers(0, 9)), min_size=1, max_size=3),
)
def test_random_sequences_of_layouts(root, name, layouts):
    data, seen, states = chains(root, passes=8)[name], [], None
    for world_size, skew in layouts:
        batches, states = run(
            data, (world_size, 0), lambda rank, skew=skew: rank * skew % 4, states
        )
        seen += batches
    seen += run(data, (2, 0), None, states)[0]
    assert Counter(keys(seen)) == Counter(keys(wp.Loader(data)))
