"""Tables with several resolutions, and `sync=` where borrowing is restricted."""

import json
import random
from collections import Counter
from functools import partial
from itertools import cycle, product, repeat

import pytest
import webdataset as wds
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline as wp
from benchmarks import schedules
from pipeline.checkpoint.stored import decode
from pipeline.stages.bucketing.modes import scheduled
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
    tar_bytes,
    write_index,
    write_shards,
)

SQUARE, WIDE, TALL = SHAPES
TABLES = [[(16, 16), (12, 24)], [(32, 32), (24, 48)], [(64, 64), (48, 96)]]
LEVELS = wp.Buckets.levels(TABLES)


def test_a_sample_takes_the_largest_level_that_it_fills():
    assert LEVELS.sizes == [size for table in TABLES for size in table]
    sides = {8: 16, 31: 16, 32: 32, 63: 32, 64: 64, 900: 64}
    assert {side: LEVELS.nearest(height=side, width=side)[0] for side in sides} == sides
    assert LEVELS.nearest(height=50, width=95) == (24, 48)
    assert wp.Buckets.levels(TABLES, max_upscale=1.1).nearest(height=60, width=60) == (64, 64)


def test_levels_and_frames_combine_either_way():
    assert LEVELS.with_frames([1, 5]).nearest(height=40, width=40, frames=7) == (5, 32, 32)
    small, large = (wp.Buckets(table) for table in TABLES[:2])
    table = wp.Buckets.levels([small.with_frames([1, 9], 8), large.with_frames([5], 8)])
    found = [table.nearest(height=40, width=40, frames=frames) for frames in (1, 5, 9)]
    assert found == [(1, 16, 16), (5, 32, 32), (5, 32, 32)]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([[]], "a list of tables"),
        ([TABLES[::-1]], "smallest level comes first"),
        ([[TABLE, wp.Buckets.exact()]], "fixed sizes"),
        ([[LEVELS]], "one table"),
        ([[TABLE.with_frames([1]), TABLES[1]]], "or all must, at the same fps"),
        ([TABLES, [1, 1]], "each of 3"),
        ([TABLES, [0.5, 1, 1]], "keep must start with 1"),
        ([TABLES, [1, 1, 2]], "from 0 to 1"),
        ([TABLES, None, 0.5], "max_upscale"),
    ],
)
def test_wrong_levels(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        wp.Buckets.levels(*arguments)


def test_keep_passes_samples_down_by_address_and_pass_and_the_schedule_expects_it(tmp_path):
    write_shards(tmp_path, [100] * 2, shapes=[(64, 64)])
    table, samples = wp.Buckets.levels(TABLES, keep=[1, 0.5, 0.2]), samples_of(tmp_path, passes=10)

    def levels(world_size):
        loaders = ranks(samples.compose(wp.bucket(table, 1)), world_size)
        return Counter((s["__key__"], s["__bucket__"][0]) for own in loaders for (s,) in own)

    found = levels(1)
    shares = Counter(side for _, side in found.elements())
    assert found == levels(2) and len(found) > 2.5 * 200
    assert shares == pytest.approx({64: 400, 32: 800, 16: 800}, abs=70)
    loader = wp.Loader(samples.compose(wp.bucket(table, 4, wp.survey(samples), 200)), steps=400)
    turns = Counter(batch[0]["__bucket__"][0] for batch in loader)
    assert turns == pytest.approx({64: 80, 32: 160, 16: 160}, abs=1)
    assert loader.stats()["borrowed"] + loader.stats()["repeated"] < 40


def stream(seed, weights, field="jpg", passes=None):
    """Yields samples of varied shapes and lengths. `weights` sets how common each shape is."""
    rng = random.Random(seed)
    shapes = [(20, 20), (40, 44), (70, 66), (30, 60), (50, 104), (90, 40)]
    for key in range(passes or 10**9):
        size = rng.choice([1, 6, 12]), *rng.choices(shapes, weights)[0]
        yield {"__key__": str(key), field: b"", "size": size, "kind": rng.choice("ab")}


def size(sample):
    return sample["size"]


WAYS = {
    "max_crop": (TABLE, {"max_crop": 0.25}),
    "levels": (LEVELS, {}),
    "frames": (TABLE.with_frames([1, 5, 9]), {}),
    "everything": (LEVELS.with_frames([1, 9]), {"max_crop": 0.6, "by": "kind"}),
    "by": (TABLE, {"by": "kind"}),
    "latents": (TABLE, {}),
    "exact": (wp.Buckets.exact(), {}),
    "no_upscale": (wp.Buckets.no_upscale(48, step=8), {}),
    "orientation": (wp.Buckets.orientation(), {}),
}
weights = st.lists(st.integers(1, 9), min_size=6, max_size=6)


def synced(way, source, buffer, **more):
    table, options = WAYS[way]
    field = "npy" if way == "latents" else "jpg"
    surveyed = wds.DataPipeline(partial(stream, 0, [1] * 6, field))
    survey = wp.survey(surveyed, 400, size=size, by=options.get("by"))
    stage = wp.bucket(
        table, lambda b: 2 + (b[0] == 1), survey, buffer, size=size, **options, **more
    )
    return wds.DataPipeline(partial(source, field=field), stage)


def assert_allowed(way, batch):
    (table, options), (bucket,) = WAYS[way], {sample["__bucket__"] for sample in batch}
    assert "by" not in options or len({sample["kind"] for sample in batch}) == 1
    for sample in batch:
        frames, height, width = sample["size"]
        if bucket == (own := table.nearest(height=height, width=width, frames=frames)):
            continue
        assert way not in ("latents", "exact", "orientation")
        ratio = height * bucket[-1] / (width * bucket[-2])
        assert 1 - min(ratio, 1 / ratio) <= options.get("max_crop", 1)
        assert len(bucket) == 2 or bucket[0] <= own[0]
        assert (bucket[-2] <= height and bucket[-1] <= width) or own[-1] > width
        if way in ("levels", "everything"):
            level = {size: at for at, sizes in enumerate(TABLES) for size in sizes}
            assert level[bucket[-2:]] <= level[own[-2:]]


@pytest.mark.parametrize("way", WAYS)
@settings(max_examples=6 if LONG else 3)
@given(weights, weights, st.integers(3, 60))
def test_ranks_agree_and_no_sample_goes_where_it_may_not(way, one, other, buffer):
    runs = []
    for seed, own in enumerate((one, other), 1):
        loader = wp.Loader(
            synced(way, partial(stream, seed, own), buffer), steps=120 if LONG else 60
        )
        batches = list(loader)
        for batch in batches:
            assert_allowed(way, batch)
        samples = [sample for batch in batches for sample in batch]
        fresh, stats = keys(s for s in samples if "__repeat__" not in s), assert_balanced(loader)
        assert len(set(fresh)) == len(fresh) == len(samples) - stats["repeated"]
        assert stats["held"] <= buffer and set(stats["dropped"]) <= {"balance", "max_crop"}
        by = WAYS[way][1].get("by")
        runs.append([(len(b), b[0]["__bucket__"], by and b[0][by]) for b in batches])
    assert runs[0] == runs[1]


@pytest.mark.parametrize(
    ("way", "drop_last"),
    list(product(WAYS, [False, True]) if LONG else zip(WAYS, cycle([False, True]))),
)
def test_a_finite_stream_that_fits_the_buffer_goes_out_once(way, drop_last):
    source = partial(stream, 1, [1, 9, 1, 5, 1, 1], passes=150)
    loader = wp.Loader(synced(way, source, 200, drop_last=drop_last))
    batches = list(loader)
    stats = assert_balanced(loader)
    assert len(set(keys(batches))) == stats["delivered"] > 100 and not stats["held"]
    assert set(stats["dropped"]) <= {"max_crop", *["leftover"] * drop_last}
    for batch in batches:
        assert_allowed(way, batch)
        assert not drop_last or len(batch) == 2 + (batch[0]["__bucket__"][0] == 1)


@pytest.mark.parametrize(
    ("case", "own_bucket", "own_part", "repeats"),
    [(0, 97.3, 0, 0.9), (1, 97.3, 0, 2.6), (2, 94.5, 97.9, 1.0), (3, 90.8, 96.6, 1.3)],
)
def test_well_mixed_data_stays_in_its_own_bucket(case, own_bucket, own_part, repeats, full_surveys):
    """The expected percentages come from a model of the schedule, and may be missed by 2."""
    samples = (80_000, 80_000, 80_000, 30_000) if LONG else (8000, 8000, 12_000, 4000)
    shares = schedules.shares(list(schedules.CASES.values())[case], samples[case])
    assert 100 * shares["bucket"] >= own_bucket - 2 and 100 * shares["part"] >= own_part - 2
    assert 100 * shares["repeats"] <= repeats + 2 and not shares["enlarged"]


@pytest.mark.parametrize("case", schedules.CASES.values(), ids=range(4))
def test_readers_of_other_well_mixed_data_agree_at_every_step(case):
    _, stage = schedules.chain(case).pipeline
    steps = 300 if LONG else 90
    runs = (take(wds.DataPipeline(partial(case.source, seed), stage), steps) for seed in (1, 2))
    one, other = ([(len(batch), batch[0]["__bucket__"]) for batch in run] for run in runs)
    assert one == other and len(set(one)) > 10


def test_max_crop_holds_on_well_mixed_data():
    case = next(iter(schedules.CASES.values()))._replace(options={"max_crop": 0.2, "buffer": 300})
    for batch in (loader := wp.Loader(schedules.chain(case), steps=600 if LONG else 300)):
        for sample in batch:
            (height, width), (rows, columns) = sample["size"], sample["__bucket__"]
            assert 0.8 <= height * columns / (width * rows) <= 1 / 0.8
    assert loader.stats()["borrowed"] > 100 and 0.19 < loader.stats()["worst_crop"] <= 0.2


@pytest.mark.parametrize("max_crop", [None, 0.2, 1] if LONG else [None, 1])
def test_max_crop_holds_on_shards_of_one_shape(tmp_path, max_crop):
    write_shards(tmp_path, [30] * 6, shapes=lambda shard: [SHAPES[shard % 3]])
    samples = wds.DataPipeline(wp.shards(tmp_path), wp.split(), wp.read_tars(interleave=1))
    stage = wp.bucket(TABLE, 4, wp.survey(samples), buffer=10, max_crop=max_crop)
    for data in (samples.compose(stage), samples.compose(stage, wp.decode_images())):
        loaders = ranks(data, 2, steps=60, num_workers=2 if LONG else 0)
        assert len({tuple(batch[0]["__bucket__"] for batch in own) for own in loaders}) == 1
        stats = assert_balanced(loaders[0])
        assert stats["worst_crop"] == (0.75 if max_crop == 1 else 0)
        assert bool(stats["repeated"]) == bool(stats["dropped"]) == (max_crop != 1)


def write_latents(folder):
    """Writes two shards of one shape each, plus one latent whose shape cannot fill a batch."""
    for shard, shapes in enumerate([[SQUARE] * 20, [WIDE] * 20 + [TALL]]):
        members, rows = [], ["path,height,width,source"]
        for number, (height, width) in enumerate(shapes):
            key, stated = f"{shard}-{number}", json.dumps({"height": height, "width": width})
            members += [(f"{key}.npy", b"latent"), (f"{key}.json", stated.encode())]
            rows.append(f"{key}.npy,{height},{width},{key}.jpg")
            (folder / f"{key}.npy").write_bytes(b"latent")
        (folder / f"{shard}.tar").write_bytes(tar_bytes(members))
        (folder / f"{shard}.csv").write_text("\n".join(rows))
    write_index(folder / "*.tar")


@pytest.mark.parametrize("way", ["bytes", "sidecars", "index", "old sidecars", "scan", "records"])
def test_latents_are_never_borrowed_wherever_fetch_stands(tmp_path, way):
    write_latents(tmp_path)
    for path in tmp_path.glob("*.tar.index.json") if way == "old sidecars" else ():
        path.write_text(path.read_text().replace("no_picture", "unknown"))
    source = wp.walk_index(tmp_path / "index.json") if way == "index" else wp.shards(tmp_path)
    reader, later = wp.read_addresses(scan=way == "scan", interleave=1), [wp.fetch()]
    if way == "bytes":
        reader, later = wp.read_tars(interleave=1), []
    if way == "records":
        source, reader = wp.shards(tmp_path / "*.csv"), wp.read_records(interleave=1)
        later = [wp.fetch("path")]
    samples = wds.DataPipeline(source, wp.split(), reader)
    loader = wp.Loader(
        samples.compose(wp.bucket(TABLE, 4, wp.survey(samples), 8), *later), steps=80
    )
    shapes = {(s["__key__"][0], s["__bucket__"]) for batch in loader for s in batch if s["npy"]}
    assert shapes == {("0", (16, 16)), ("1", (12, 24)), ("1", (24, 12))}
    stats = assert_balanced(loader)
    assert stats["repeated"] > 0 == stats["borrowed"] == stats["worst_crop"]


def test_an_image_among_latents_may_still_be_borrowed():
    latent = {"__key__": "z", "npy": b"", "remov": b"", "height": 24, "width": 48}
    samples = [*sized([SQUARE]), latent, *sized([WIDE], "w")]
    stage = wp.bucket(TABLE, 2, sync=wp.survey(sized([SQUARE] * 9 + [WIDE] * 2)), max_crop=1)
    batches = wds.DataPipeline(samples.__iter__, stage)
    assert [(keys(b), b[0]["__bucket__"]) for b in batches] == [
        (["s0", "w0"], (16, 16)),
        (["z"], (12, 24)),
    ]


def test_a_bucket_that_the_survey_missed_and_none_may_take_is_counted():
    stage = wp.bucket(LEVELS, 1, wp.survey(sized([(32, 32)])))
    loader = wp.Loader(sized([(64, 64), (16, 16)]).compose(stage))
    assert [(s["height"], s["__bucket__"]) for (s,) in loader] == [(64, (32, 32))]
    assert loader.stats()["dropped"] == {"not in the survey": 1}


def test_a_bucket_that_never_gets_a_sample_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(scheduled, "_LONGEST_SEARCH", 500)
    write_shards(tmp_path, [3], shapes=[SQUARE])
    stage = wp.bucket(TABLE, 2, wp.survey(sized([SQUARE, TALL])), buffer=4, max_crop=0.1)
    for samples in (samples_of(tmp_path), sized(partial(repeat, SQUARE))):
        with pytest.raises(wp.PipelineError, match=r"finds no sample for.*Raise min_share"):
            take(samples.compose(stage), 3)


def test_what_is_kept_for_repeats_counts_towards_max_bytes(tmp_path):
    write_shards(tmp_path, [200])
    samples, most = samples_of(tmp_path), 14 * len(image_bytes(*WIDE))
    stage = wp.bucket(TABLE, 4, wp.survey(samples), max_bytes=most, max_crop=0.1)
    for _ in (loader := wp.Loader(samples.compose(stage), steps=40)):
        buffers = decode(loader.state_dict())[0].readers[0]["bucket"].buffers
        assert 0 < len(buffers["reservoir"]) <= 7 and sum(map(len, buffers.values())) <= 18
