"""Bucket tables assign images as the trainers that published them do."""

import json

import pytest
import webdataset as wds
from hypothesis import example, given, settings
from hypothesis import strategies as st

import pipeline as wp
from tests.support.data import image_bytes

sides = st.integers(1, 5000)
any_side = st.integers(1, 200) | sides | st.integers(1, 10**7)
steps = st.sampled_from([1, 8, 16, 32, 64])


def load(shared, name):
    return json.loads((shared / "buckets" / f"{name}.json").read_text())


def test_presets_are_the_published_tables(shared):
    tables = load(shared, "tables")
    origins = {"sdxl": "sdxl_paper", "novelai": "novelai_default"}
    origins |= {f"pixart-{side}": f"pixart_{side}" for side in (256, 512, 1024, 2048, 2880)}
    origins |= {f"longcat-{side}": f"longcat_{side}" for side in (256, 512, 1024)}
    for preset, origin in origins.items():
        assert sorted(wp.Buckets.preset(preset).sizes) == sorted(
            map(tuple, tables[origin]["sizes_hw"])
        )


def test_generate_gives_kohyas_lists(shared):
    for case in load(shared, "generated")["sets"]:
        table = wp.Buckets.generate(
            case["max_reso_hw"], case["min_size"], case["max_size"], case["step"]
        )
        assert table.sizes == [tuple(size) for size in case["kohya_sizes_hw"]]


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
def test_tables_pick_as_their_origins(shared, origin, table):
    columns, compared = load(shared, "assignments")["columns"], 0
    rows = zip(
        columns["image_hw"], columns["exact_tie_in"], columns[f"{origin}_bucket_hw"], strict=True
    )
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


@settings(max_examples=500)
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
