"""Bucket tables assign images as the trainers that published them do."""

import json
from pathlib import Path

import pytest
import webdataset as wds
from hypothesis import example, given, settings
from hypothesis import strategies as st

import pipeline as wp
from tests.support.breadth import LONG
from tests.support.data import image_bytes, sized

sides = st.integers(1, 5000)
any_side = st.integers(1, 200) | sides | st.integers(1, 10**7)
steps = st.sampled_from([1, 8, 16, 32, 64])


def published(name):
    return json.loads((Path(__file__).parent / "published" / f"{name}.json").read_text())


def test_presets_are_the_published_tables():
    tables = published("tables")
    assert len(tables) == 10
    for preset, sizes in tables.items():
        assert sorted(wp.Buckets.preset(preset).sizes) == sorted(map(tuple, sizes))


def test_generate_gives_kohyas_lists():
    for case in published("generated"):
        sizes = case.pop("sizes")
        assert wp.Buckets.generate(**case).sizes == [tuple(size) for size in sizes]


@pytest.mark.parametrize(
    ("origin", "table"),
    [
        ("longcat_1024", wp.Buckets.preset("longcat-1024")),
        ("pixart_1024", wp.Buckets.preset("pixart-1024")),
        ("kohya_default", wp.Buckets.generate(1024)),
        ("kohya_wide", wp.Buckets.generate(1024, min_side=512, max_side=2048)),
        ("kohya_no_upscale", wp.Buckets.no_upscale(1024)),
    ],
)
def test_tables_pick_as_their_origins(origin, table):
    columns = published("assignments")
    rows = zip(columns["images"], columns["ties"], columns[origin], strict=True)
    compared = 0
    for (height, width), ties, expected in rows:
        picked = table.nearest(height=height, width=width)
        assert min(picked) > 0
        if expected and all(expected) and not any(tie in origin for tie in ties):
            assert picked == tuple(expected), (height, width)
            compared += 1
    assert compared > 200


@given(st.lists(st.tuples(sides, sides), min_size=1, max_size=8), sides, sides)
def test_a_users_table_picks_the_least_crop(sizes, height, width):
    def kept(size):
        return min(height * size[1], width * size[0]) / max(height * size[1], width * size[0])

    picked = wp.Buckets(sizes).nearest(height=height, width=width)
    assert kept(picked) == pytest.approx(max(map(kept, sizes)))


def test_a_ratio_dict_goes_by_its_keys():
    table = wp.Buckets({"0.50": [704.0, 1408.0], "1.00": [1024.0, 1024.0]})
    assert table.sizes == [(704, 1408), (1024, 1024)]
    assert table.nearest(height=73, width=100) == (704, 1408)  # the square would crop less


def test_derived_tables():
    assert wp.Buckets.no_upscale(1024).nearest(height=1080, width=1920) == (768, 1344)
    assert wp.Buckets.no_upscale(1024).nearest(height=20, width=700) == (64, 640)
    assert wp.Buckets.exact().nearest(height=33, width=7) == (33, 7)
    picks = [wp.Buckets.orientation().nearest(height=10, width=width) for width in (9, 10, 11)]
    assert picks == ["portrait", "landscape", "landscape"]


@settings(max_examples=500 if LONG else 60)
@given(any_side, any_side, st.integers(64, 2048), st.integers(64, 2048), steps)
@example(100, 10_000, 512, 512, 64)
@example(10, 20_000, 512, 512, 64)
def test_no_image_takes_a_bucket_over_the_budget(height, width, tall, wide, step):
    open_ended = wp.Buckets.no_upscale((tall, wide), step)
    for table in (open_ended, wp.Buckets.generate((tall, wide), 64, step=step)):
        bucket = table.nearest(height=height, width=width)
        assert min(bucket) >= step and bucket[0] * bucket[1] <= tall * wide
    bucket = open_ended.nearest(height=height, width=width)
    assert bucket[0] % step == bucket[1] % step == 0
    assert bucket[0] <= max(height, step) and bucket[1] <= max(width, step)


def test_a_strip_is_cropped_to_the_budget_and_not_stretched():
    strip = {"__key__": "a", "png": image_bytes(100, 10_000, "PNG")}
    stages = wp.bucket(wp.Buckets.no_upscale(512), 1), wp.decode_images()
    ((sample,),) = wds.DataPipeline([[strip]], *stages)
    assert sample["image"].shape == (3, 64, 4096)
    assert sample["crop_top_left"] == (0, (6400 - 4096) // 2)


def test_a_budget_that_no_bucket_can_keep_is_refused():
    with pytest.raises(wp.PipelineError, match="less than step=64 squared"):
        wp.Buckets.no_upscale(32)


def test_tables_and_surveys_show_only_their_documented_members():
    def shown(value):
        return {name for name in dir(value) if not name.startswith("_")}

    builders = {"preset", "generate", "no_upscale", "orientation", "exact", "levels", "with_frames"}
    for table in (wp.Buckets.preset("sdxl"), wp.Buckets.exact().with_frames([1])):
        assert shown(table) == builders | {"sizes", "nearest", "nearest_to"}
    assert shown(wp.survey(sized([(8, 8)]))) == {"save", "load"}
