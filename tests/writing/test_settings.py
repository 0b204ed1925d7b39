"""Every argument that changes a stage's output is in its `config()` or its `settings()`."""

from inspect import signature

import pytest
import webdataset as wds

import pipeline as wp
from pipeline.interop.linking import link_up
from pipeline.writing.digests.value_digest import digest_of

TABLE = wp.Buckets([(32, 48)])
FUNCTIONS = (lambda *_: 5, lambda *_: 6)  # of the same name

# For each stage, the arguments that it needs, and two values for each of its parameters.
STAGES = {
    "map_samples": ({"fn": print}, {"fn": FUNCTIONS, "seed": (0, 1)}),
    "expand": ({"fn": print}, {"fn": FUNCTIONS, "seed": (0, 1)}),
    "batch": (
        {"size": 8, "cost": len},
        {"size": (8, 9), "cost": FUNCTIONS, "buffer": (8, 9), "drop_last": (False, True)},
    ),
    "collate": (
        {},
        {"fields": (["a"], ["b"]), "stack": (False, True), "pad": ({"a": 0}, {"a": 1})},
    ),
    "decode_tensors": ({}, {}),
    "decode_images": (
        {},
        {
            "crop": ("center", "random"),
            "field": ("a", "b"),
            "fields": ({"a": "bicubic"}, {"a": "nearest"}),
            "size": (512, 1024),
            "flip": (0.1, 0.2),
            "scale": ((0.5, 1), (0.6, 1)),
            "seed": (0, 1),
            "background": ((0, 0, 0), (255, 255, 255)),
            "scaled_decode": (False, True),
            "colors": ("srgb", "stored"),
        },
    ),
    "decode_videos": (
        {},
        {
            "start": ("first", "middle"),
            "fields": ({"a": "bicubic"}, {"a": "nearest"}),
            "size": ((5, 8, 8), (9, 8, 8)),
            "flip": (0.1, 0.5),
            "audio": (16000, 48000),
            "crop": ("center", "random"),
            "field": ("a", "b"),
            "seed": (0, 1),
            "colors": ("srgb", "stored"),
        },
    ),
    "bucket": (
        {"buckets": wp.Buckets.orientation(), "batch_size": 4},
        {
            "buckets": (TABLE.with_frames([1], fps=8), TABLE.with_frames([1], fps=16)),
            "batch_size": (4, 5),
            "sync": (False, True),
            "buffer": (8, 9),
            "max_bytes": (8, 9),
            "drop_last": (False, True),
            "size": FUNCTIONS,
            "by": FUNCTIONS,
            "min_side": (8, 9),
            "max_crop": (0.1, 0.2),
            "min_share": (0.1, 0.2),
            "temperature": (1, 2),
            "merge_leftovers": (False, True),
            "skip_unsized": (False, True),
        },
    ),
    "fetch": (
        {"field": "path"},
        {"field": ("a", "b"), "prefix": ("/a", "/b"), "missing": ("error", "replace")},
    ),
}
LEFT_OUT = {
    "map_samples": {"seed_globals"},  # has no effect
    # `into` is not valid with fields=, so it has a test of its own. `threads` changes no item.
    "decode_images": {"into", "threads"},
    "decode_videos": {"threads"},
    "bucket": {"global_batch_size", "survey"},  # in `config()`, but not valid with those above
    "fetch": {"concurrency", "max_bytes", "storage"},  # decide only how the bytes arrive
}


def digest_of_stage(stage):
    declared = link_up([wds.SimpleShardList(["a.tar"]), stage])[-1].stage
    return digest_of([declared.config(), declared.settings()])


@pytest.mark.parametrize("name", STAGES)
def test_each_parameter_changes_the_digest(name):
    stage = getattr(wp, name)
    needed, choices = STAGES[name]
    assert set(signature(stage).parameters) == choices.keys() | LEFT_OUT.get(name, set())
    for parameter, (one, other) in choices.items():
        stages = [stage(**needed | {parameter: value}) for value in (one, one, other)]
        first, again, changed = map(digest_of_stage, stages)
        assert first == again != changed, parameter


def test_into_changes_the_digest():
    stages = [wp.decode_images(field="a", into=into) for into in (None, "b", "c")]
    assert len(set(map(digest_of_stage, stages))) == 3


def test_every_stage_that_works_on_samples_is_listed():
    sources = {"shards", "files", "walk_index", "mix", "scepter_mix"}
    readers = {"read_tars", "read_records", "read_addresses", "join"}
    only_order = {"split", "split_batches", "shuffle"}
    stages = {name for name in wp.__all__ if hasattr(getattr(wp, name), "kind")}
    assert stages - sources - readers - only_order == set(STAGES)


def test_defaults_add_nothing_so_that_a_new_option_changes_no_digest():
    stages = [wp.batch(8), wp.collate(), wp.decode_images(), wp.bucket(TABLE, 4), wp.fetch()]
    assert [stage.settings() for stage in stages] == [{}] * len(stages)


class above(wp.Stage):
    def __init__(self, low):
        self.low = low

    def run(self, samples, context):
        yield from (sample for sample in samples if sample["score"] > self.low)


def plain_generator(low):
    return lambda samples: (sample for sample in samples if sample["score"] > low)


def keep_above(samples, options):
    return (sample for sample in samples if sample["score"] > options["low"])


@pytest.mark.parametrize(
    "make",
    [
        above,
        plain_generator,
        lambda low: wds.select(lambda sample: sample["score"] > low),
        lambda low: wds.map_dict(score=lambda score: score > low),
        lambda low: wds.rename(score=f"score{low}"),
        lambda low: wds.decode({5: "pil", 6: "rgb"}[low]),
        lambda low: wds.decode(wds.imagehandler({5: "pil", 6: "rgb"}[low])),
        lambda low: wds.decode(wds.handle_extension(f"x{low}", bytes.decode)),
        lambda low: wds.batched(low),
        lambda low: wds.pipelinefilter(keep_above)({"low": low, "started": object()}),
    ],
)
def test_stock_stages_and_users_stages(make):
    first, again, changed = (digest_of_stage(make(low)) for low in (5, 5, 6))
    assert first == again != changed
