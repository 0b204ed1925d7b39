"""Surveys, and the two modes of `bucket` that schedule from one: `sync=` and `temperature=`."""

import json
import math
import random
from collections import Counter
from functools import partial
from itertools import cycle

import pytest
import webdataset as wds
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline as wp
from benchmarks.quality import second_half_of_a_run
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


def shape(batch):
    return len(batch), *{sample["__bucket__"] for sample in batch}


def drawn(seed, weights):
    rng = random.Random(seed)
    while True:
        yield rng.choices(SHAPES, weights)[0]


def shares(survey):
    counts = wp.bucket(TABLE, 1, sync=survey).rules.surveyed
    return {key.bucket: count / sum(counts.values()) for key, count in counts.items()}


def test_a_survey_sees_many_shards_and_is_the_same_on_every_rank(tmp_path, monkeypatch):
    write_shards(tmp_path, [30] * 30, shapes=lambda shard: [SHAPES[shard // 10]])
    samples = samples_of(tmp_path, wds.shuffle(50), shuffle=False)
    survey = wp.survey(samples, n=600)
    assert (
        all(0.15 < share < 0.55 for share in shares(survey).values()) and len(shares(survey)) == 3
    )
    monkeypatch.setenv("RANK", "3"), monkeypatch.setenv("WORLD_SIZE", "8")
    assert wp.survey(samples, n=600) == survey


def test_a_survey_includes_filters_and_weights_and_uses_up_no_epoch(tmp_path):
    write_shards(tmp_path / "a", [40], shapes=[SQUARE, TALL])
    write_shards(tmp_path / "b", [40], shapes=[WIDE])

    def build():
        only_squares = wds.select(lambda sample: json.loads(sample["json"])["width"] == 32)
        sources = {"a": samples_of(tmp_path / "a", only_squares), "b": samples_of(tmp_path / "b")}
        return wds.DataPipeline(wp.mix(sources, {"a": 3, "b": 1}), wp.shuffle(9))

    surveyed = build()
    assert shares(wp.survey(surveyed, n=400)) == {(16, 16): 0.75, (12, 24): 0.25}
    assert keys(take(surveyed, 20)) == keys(take(build(), 20))


def test_a_survey_is_saved_and_loaded(tmp_path, s3):
    survey = wp.survey(
        sized(SHAPES), size=lambda s: (s["width"], 7), by=lambda s: (s["height"], "x")
    )
    for url in (tmp_path / "survey.json", f"{s3.new_bucket()}/survey.json"):
        survey.save(url, storage=s3.storage)
        assert wp.Survey.load(url, storage=s3.storage) == survey != wp.survey(sized(SHAPES))
    (tmp_path / "survey.json").write_text('{"wds_pipeline_survey": 2}')
    with pytest.raises(wp.PipelineError, match="format 2"):
        wp.Survey.load(tmp_path / "survey.json")


@pytest.mark.parametrize("workers", [0, 3] if LONG else [0])
def test_eight_ranks_agree_though_some_have_no_portrait(tmp_path, workers):
    write_shards(
        tmp_path, [60] * 24, shapes=lambda shard: SHAPES if shard % 8 > 1 else [SQUARE, WIDE]
    )
    samples = samples_of(tmp_path, shuffle=False)
    # A survey of other data does not know of the order on disk, so the shards are read whole.
    survey = wp.survey(sized([SQUARE, WIDE] * 5 + [TALL] * 3))
    budget = wp.bucket(TABLE, lambda size: 3 + (size == (16, 16)), survey, 20, max_crop=1)
    loaders = ranks(samples.compose(wp.shuffle(5), budget), 8, num_workers=workers)
    runs = [take(loader, 24) for loader in loaders]
    assert len({tuple(map(shape, run)) for run in runs}) == 1
    assert set(map(shape, runs[0])) == {(4, (16, 16)), (3, (12, 24)), (3, (24, 12))}
    every = keys(batch for run in runs for batch in run)
    assert len(set(every)) == len(every)
    assert not any(s["json"].startswith(b'{"height": 48') for batch in runs[0] for s in batch)
    stats = assert_balanced(loaders[0])
    assert stats["borrowed"] > 0 and stats["mean_crop"] > 0 and not stats["dropped"]


weights = st.lists(st.integers(0, 9), min_size=3, max_size=3).filter(any)


@settings(max_examples=40 if LONG else 5)
@given(weights, weights, st.integers(1, 5), st.integers(5, 40))
def test_sync_that_may_crop_freely_loses_nothing_holds_nothing_for_ever_and_reads_within_the_cap(
    surveyed, real, size, buffer
):
    survey = wp.survey(sized(partial(drawn, 0, surveyed)), n=40)
    stage = wp.bucket(TABLE, size, sync=survey, buffer=buffer, max_crop=1)
    loader = wp.Loader(sized(partial(drawn, 1, real)).compose(stage), steps=300)
    seen = []
    for batch in loader:
        assert shape(batch) == (size, batch[0]["__bucket__"])
        assert assert_balanced(loader)["held"] <= buffer
        seen += keys(batch)
    assert len(set(seen)) == len(seen) and {f"s{number}" for number in range(20)} <= set(seen)


@pytest.mark.parametrize(("max_crop", "short"), [(1, 1), (None, len(TABLE.sizes))])
def test_sync_on_a_finite_stream_delivers_everything(folder, all_keys, max_crop, short):
    batches = list(samples_of(folder, wp.bucket(TABLE, 5, sync=True, max_crop=max_crop), passes=1))
    assert sorted(keys(batches)) == sorted(all_keys)
    assert sum(len(batch) < 5 for batch in batches) <= short


def test_well_mixed_data_lands_in_its_nearest_bucket(full_surveys):
    (nearest, crop), (_, free_crop) = (
        second_half_of_a_run(200_000 if LONG else 10_000, sync) for sync in (True, False)
    )
    assert nearest >= 0.96 and crop - free_crop < 0.01


@pytest.mark.parametrize("real", [(8, 1, 1), (0, 0, 1)], ids=["skewed", "not surveyed"])
def test_a_run_that_keeps_dropping_raises_unless_it_has_a_temperature(real):
    survey, samples = wp.survey(sized([SQUARE, WIDE])), sized(partial(drawn, 0, real))
    steps = 2000 if LONG else 400
    with pytest.raises(wp.PipelineError, match=r"has dropped [\d,]+ of the last .* sync=True"):
        take(samples.compose(wp.bucket(TABLE, 8, survey, 50)), steps)
    if real[0]:
        balanced = samples.compose(wp.bucket(TABLE, 8, survey, 50, temperature=1))
        assert len(take(balanced, steps)) == steps


def test_drops_of_under_a_tenth_and_drops_by_a_filter_do_not_raise():
    survey = wp.survey(sized([SQUARE, WIDE]))
    stage = wp.bucket(TABLE, 8, survey, 50, min_side=20)
    tiny = [(8, 8)] * 5
    sizes = partial(cycle, [SQUARE] * 7 + [WIDE] * 5 + tiny)
    steps = 5000 if LONG else 2400
    loader = wp.Loader(sized(sizes).compose(stage), steps=steps)
    assert len(list(loader)) == steps and loader.stats()["dropped"]["balance"] > 1500


@pytest.mark.parametrize(
    ("temperature", "expected"),
    [(math.inf, (1, 1, 1)), (2, (6, 3, 1)), (1, (36, 9, 1))],
)
def test_balanced_buckets_follow_the_temperature(temperature, expected):
    survey = wp.survey(sized([SQUARE] * 36 + [WIDE] * 9 + [TALL]))
    stage = wp.bucket(TABLE, 4, survey=survey, temperature=temperature, buffer=60)
    loader = wp.Loader(sized(partial(drawn, 0, (36, 9, 1))).compose(stage), steps=690)
    batches = list(loader)
    counts = Counter(shape(batch) for batch in batches)
    for size, part in zip(TABLE.sizes, expected, strict=True):
        assert counts[4, size] == pytest.approx(690 * part / sum(expected), abs=1.5)
    for batch in batches:
        assert len(set(keys(batch))) == 4
        assert {TABLE.nearest(height=s["height"], width=s["width"]) for s in batch} == {
            batch[0]["__bucket__"]
        }
    stats = assert_balanced(loader)
    assert stats["repeated"] == 690 * 4 - len(set(keys(batches))) and stats["held"] <= 60
    assert temperature == 1 or (stats["repeated"] > 0 and stats["dropped"]["balance"] > 0)


def test_balanced_ranks_agree_and_a_tiny_bucket_goes_round(tmp_path):
    write_shards(
        tmp_path, [20, 20, 2], shapes=lambda shard: [TALL] if shard == 2 else [SQUARE, WIDE]
    )
    samples = samples_of(tmp_path)
    data = samples.compose(wp.bucket(TABLE, 4, sync=wp.survey(samples), temperature=math.inf))
    one, other = (take(loader, 12) for loader in ranks(data, 2))
    assert [*map(shape, one)] == [*map(shape, other)] and len({*map(shape, one)}) == 3
    assert all(len(set(keys(b))) == (2 if shape(b) == (4, (24, 12)) else 4) for b in one)


def test_balancing_a_finite_stream_ends_and_leaves_rare_buckets_out():
    samples = sized([SQUARE] * 70 + [WIDE] * 29 + [TALL])
    stage = wp.bucket(TABLE, 5, survey=wp.survey(samples), temperature=math.inf, min_share=0.05)
    loader = wp.Loader(samples.compose(stage))
    assert sorted(Counter(map(shape, loader)).values()) == [10, 10]
    assert assert_balanced(loader)["dropped"]["min_share"] == 1


def test_samples_of_a_bucket_that_the_survey_missed_count_as_borrowed():
    stage = wp.bucket(TABLE, 2, sync=wp.survey(sized([SQUARE])), max_crop=0.5)
    loader = wp.Loader(sized([SQUARE, WIDE, SQUARE, SQUARE]).compose(stage))
    assert [shape(batch) for batch in loader] == [(2, (16, 16))] * 2
    assert loader.stats()["borrowed"] == 1 and loader.stats()["mean_crop"] == 0.5 / 4


@pytest.mark.parametrize("field", ["mp4", "left.mov", "jpg"])
def test_sync_borrows_clips_and_images(field):
    samples = [{"__key__": "a", field: image_bytes(*WIDE), "height": 24, "width": 48}]
    stage = wp.bucket(TABLE, 1, sync=wp.survey(sized([TALL])), max_crop=1)
    assert [shape(batch) for batch in wds.DataPipeline(samples.__iter__, stage)] == [(1, (24, 12))]
