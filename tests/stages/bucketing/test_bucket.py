"""`bucket` in its default mode: sizes, groups, filters, caps and leftovers."""

import gzip
import json
from collections import Counter

import pytest
import webdataset as wds
from hypothesis import given
from hypothesis import strategies as st

import pipeline as wp
from tests.support.breadth import LONG
from tests.support.data import (
    SHAPES,
    TABLE,
    assert_balanced,
    image_bytes,
    keys,
    ranks,
    samples_of,
    sized,
    take,
    write_shards,
)

SQUARE, WIDE, TALL = SHAPES


def bucketed(samples, *arguments, **options):
    return list(wds.DataPipeline(samples.__iter__, wp.bucket(*arguments, **options)))


def lengths(batches):
    return [len(batch) for batch in batches]


@pytest.mark.filterwarnings("ignore:bucket.. is full")
@given(
    st.lists(st.tuples(st.integers(1, 12), st.integers(1, 12)), max_size=80),
    st.sampled_from(
        [TABLE, wp.Buckets.exact(), wp.Buckets.orientation(), wp.Buckets.no_upscale(6, step=2)]
    ),
    st.integers(1, 6),
    st.integers(6, 30),
    st.integers(100, 3000),
    st.booleans(),
)
def test_one_shape_per_batch_within_the_caps_and_nothing_lost(
    sizes, table, size, buffer, max_bytes, drop_last
):
    stage = wp.bucket(table, size, buffer=buffer, max_bytes=max_bytes, drop_last=drop_last)
    loader, seen = wp.Loader(sized(sizes, jpg=None, data=bytes(100)).compose(stage)), []
    for batch in loader:
        picks = {table.nearest(height=s["height"], width=s["width"]) for s in batch}
        assert picks == {s["__bucket__"] for s in batch} and len(picks) == 1 and len(batch) <= size
        assert len(batch) == size or not drop_last
        assert assert_balanced(loader)["held"] <= min(buffer, max_bytes // 100)
        seen += keys(batch)
    stats = assert_balanced(loader)
    assert len(set(seen)) == len(seen) == len(sizes) - stats["dropped"].get("leftover", 0)
    assert stats["held"] == 0 and (drop_last or not stats["dropped"])


def test_at_the_cap_the_fullest_bucket_goes_out_short():
    batches = list(
        sized([SQUARE, WIDE, WIDE, WIDE, TALL, SQUARE]).compose(wp.bucket(TABLE, 4, buffer=5))
    )
    assert [keys(batch) for batch in batches] == [["s1", "s2", "s3"], ["s0", "s5"], ["s4"]]


@pytest.mark.parametrize(
    ("fields", "size"),
    [
        ({"jpg": image_bytes(*WIDE), "json": b'{"height": 9, "width": 1}'}, None),
        ({"webp": image_bytes(*WIDE, "WEBP")}, None),
        ({"npy": b"", "json": b'{"height": 24, "width": 48.0}'}, None),
        ({"json": {"images": [{"height": 24, "width": 48}, {"height": 9, "width": 1}]}}, None),
        ({"mp4": b"clip", "mp4.json": b'{"height": 24, "width": 48}'}, None),
        ({"json": b"{}", "json.gz": gzip.compress(b'{"height": 24, "width": 48}')}, None),
        ({"height": "24", "width": "48"}, None),
        ({"shape": WIDE}, lambda sample: sample["shape"]),
        ({"jpg": image_bytes(*WIDE), "mask.png": image_bytes(*TALL, "PNG")}, "jpg"),
    ],
)
def test_where_sizes_come_from(fields, size):
    ((sample,),) = bucketed([{"__key__": "a", **fields}], TABLE, 1, size=size)
    assert sample["__bucket__"] == (12, 24)


def test_a_sample_without_a_size():
    samples = [{"__key__": "a", "npy": b"", "json": json.dumps({"width": None}).encode()}]
    with pytest.raises(wp.PipelineError, match=r"'a'.*\['npy', 'json'\]"):
        bucketed(samples, TABLE, 1)
    assert bucketed(samples, TABLE, 1, skip_unsized=True) == []
    assert lengths(bucketed(samples, wp.Buckets([(8, 8)]), 1)) == [1]


def test_groups_and_their_batch_sizes():
    sources = {name: sized([SQUARE] * 12, name) for name in "ab"}
    stage = wp.bucket(TABLE, {"a": 2, "b": 3}, by="__source__")
    batches = list(wds.DataPipeline(wp.mix(sources), stage))
    assert Counter("".join(s["__source__"] for s in batch) for batch in batches) == {
        "aa": 6,
        "bbb": 4,
    }
    with pytest.raises(wp.PipelineError, match="no entry for 'b'"):
        list(wds.DataPipeline(wp.mix(sources), wp.bucket(TABLE, {"a": 2}, by="__source__")))


def test_a_pixel_budget_and_a_grouping_function():
    stage = wp.bucket(
        wp.Buckets.exact(),
        lambda size: 64 // (size[0] * size[1]),
        by=lambda s: int(s["__key__"][1:]) % 2,
    )
    batches = list(sized([(4, 4)] * 8 + [(4, 8)] * 4).compose(stage))
    assert lengths(batches) == [4, 4, 2, 2] and keys(batches[0]) == ["s0", "s2", "s4", "s6"]


def test_filters_count_what_they_drop():
    samples = sized([SQUARE] * 20 + [(8, 8)] * 3 + [(24, 200)] * 2 + [TALL])
    filters = {"min_side": 16, "max_crop": 0.5, "min_share": 0.1, "survey": wp.survey(samples)}
    loader = wp.Loader(samples.compose(wp.bucket(TABLE, 4, **filters)))
    assert len(keys(loader)) == 20
    assert assert_balanced(loader)["dropped"] == {"min_side": 3, "max_crop": 2, "min_share": 1}


def test_a_filter_that_refuses_everything_does_not_spin(tmp_path):
    write_shards(tmp_path, [2])
    for stage in (wp.bucket(TABLE, 2, min_side=999), wds.select(lambda sample: False)):
        with pytest.raises(wp.PipelineError, match="in a row yielded no sample"):
            take(wp.Loader(samples_of(tmp_path, stage)), 1)


def test_leftovers_never_leak_into_the_next_epoch(folder, all_keys):
    loader = wp.Loader(samples_of(folder, wp.shuffle(9), wp.bucket(TABLE, 5), passes=1))
    take(loader, 2)
    for _ in range(2):
        assert sorted(keys(loader)) == sorted(all_keys)
    assert list(assert_balanced(loader)["dropped"]) == ["epoch ended"]


def test_leftovers_merge_within_their_group():
    sources = {"a": sized([WIDE, TALL, WIDE, TALL], "a"), "b": sized([WIDE, TALL], "b")}
    for drop_last, expected in ((False, ["a1a3a0", "a2", "b1b0"]), (True, ["a1a3a0"])):
        options = {"by": "__source__", "merge_leftovers": True, "drop_last": drop_last}
        data = wds.DataPipeline(wp.mix(sources), wp.bucket(wp.Buckets.orientation(), 3, **options))
        assert sorted("".join(keys(batch)) for batch in data) == expected


@pytest.mark.parametrize(("sync", "max_crop"), [(False, None), (True, 1), (True, None)])
def test_a_small_dataset_is_seen_evenly_and_never_twice_in_a_batch(tmp_path, sync, max_crop):
    every = write_shards(tmp_path, [100] * 3, shapes=[SQUARE] * 30 + [WIDE] * 9 + [TALL])
    samples = samples_of(tmp_path)
    stage = wp.bucket(TABLE, 16, sync=sync, max_crop=max_crop)
    workers, held, steps = (4, 2000, 700) if LONG else (0, 300, 180)
    batches = take(wp.Loader(samples.compose(wp.shuffle(held), stage), num_workers=workers), steps)
    with_copies = {b[0]["__bucket__"] for b in batches if len(set(keys(b))) < len(b)}
    # There are too few tall images for a batch, and by default they may not move to the squares.
    assert with_copies == ({(24, 12)} if sync and max_crop is None else set())
    assert set(lengths(batches)) == {16} if sync else min(lengths(batches)) < 16
    counts = Counter(keys(batches))
    mean = sum(counts.values()) / 300
    assert set(counts) == set(every)
    assert 0.7 * mean < min(counts.values()) and max(counts.values()) < 1.3 * mean


def test_with_drop_last_a_sample_that_comes_round_again_waits_for_the_next_batch(tmp_path):
    write_shards(tmp_path, [40] * 8, shapes=[SQUARE])

    def run(drop_last):
        data = samples_of(tmp_path, wp.shuffle(70), wp.bucket(TABLE, 32, drop_last=drop_last))
        loaders = ranks(data, 4, steps=30 if LONG else 10)
        return [batch for loader in loaders for batch in loader], loaders

    assert min(lengths(run(False)[0])) < 32
    batches, loaders = run(True)
    assert {len(set(keys(batch))) for batch in batches} == {32} == set(lengths(batches))
    assert not any(assert_balanced(loader)["dropped"] for loader in loaders)


def test_with_drop_last_a_bucket_that_cannot_fill_does_not_block_the_others(tmp_path):
    write_shards(tmp_path, [3, 9], shapes=lambda shard: [SHAPES[shard]])
    stage = wp.bucket(TABLE, 4, buffer=12, drop_last=True)
    loader = wp.Loader(samples_of(tmp_path, stage), steps=45)
    with pytest.warns(UserWarning, match="drop_last=True drops"):
        assert Counter(keys(loader)) == {f"s1-{number}": 20 for number in range(9)}
    assert assert_balanced(loader)["dropped"]["leftover"] > 40
    with pytest.raises(wp.PipelineError, match="no bucket on this reader fills"), pytest.warns():
        take(samples_of(tmp_path, wp.bucket(TABLE, 10, buffer=20, drop_last=True)), 1)


@pytest.mark.filterwarnings("ignore:bucket.. is full")
def test_with_drop_last_a_buffer_that_such_a_bucket_uses_up_is_an_error_with_a_cure(tmp_path):
    write_shards(tmp_path, [3, 9], shapes=lambda shard: [SHAPES[shard]])
    samples = wds.DataPipeline(wp.shards(tmp_path, shuffle=False), wp.read_tars(interleave=1))
    with pytest.raises(wp.PipelineError, match=r"no bucket on this reader fills.*raise buffer="):
        take(samples.compose(wp.bucket(TABLE, 4, buffer=4, drop_last=True)), 1)
    batches = take(samples.compose(wp.bucket(TABLE, 4, buffer=7, drop_last=True)), 20)
    assert list(map(len, batches)) == [4] * 20


def test_with_drop_last_the_leftovers_hold_no_image_twice(tmp_path):
    write_shards(tmp_path, [3], shapes=[SQUARE])
    loader = wp.Loader(samples_of(tmp_path, wp.bucket(TABLE, 4, drop_last=True), passes=3))
    assert not list(loader) and assert_balanced(loader)["dropped"] == {"leftover": 9}
