"""The programs in docs/migrating.md, and the equivalents that its tables name."""

import io
import json
import math
import re
from collections import Counter
from functools import cache

import numpy as np
import pyarrow as pa
import pytest
import torch
import webdataset as wds
from PIL import Image

import pipeline as wp
from tests.support.clips import clip_bytes
from tests.support.data import (
    RECORD_FIELDS,
    SHAPES,
    TABLE,
    keys,
    ranks,
    samples_of,
    sized,
    take,
    tar_bytes,
    write_index,
    write_records,
    write_shards,
)
from tests.support.layouts import IMAGE, jpeg, parquet, write_files
from tests.support.pages import programs_in, run_program, write_datasets
from tests.support.processes import ROOT
from tests.support.versions import needs

PAGE = ROOT / "docs/migrating.md"
PROGRAMS = programs_in(PAGE)
SQUARE, WIDE, TALL = SHAPES
ONE_SIZE = wp.Buckets([(8, 8)])


def buckets(batches):
    return [batch[0]["__bucket__"] for batch in batches]


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    root = tmp_path_factory.mktemp("migrating")
    write_datasets(root)
    write_shards(root / "data", [16] * 4)
    return root


@pytest.fixture
def beside_the_data(datasets, monkeypatch):
    monkeypatch.chdir(datasets)


@cache
def ran(origin):
    """The variables of a section's program after it has run."""
    return run_program(PROGRAMS[origin])


def first_stages(origin, count):
    return wds.DataPipeline(*ran(origin)["data"].pipeline[:count])


def loose(path, *stages, **options):
    return wds.DataPipeline(wp.files(path, **options), wp.split(), wp.fetch(), *stages)


@pytest.mark.parametrize("origin", ["kohya", "diffusers", "open_clip", "Plain webdataset"])
def test_a_program_runs_alone_and_resumes_exactly(origin, beside_the_data):
    assert ran(origin)["printed"]
    wp.check_resume(ran(origin)["data"], steps=3, rank=1, world_size=2)


# kohya. test_bucket_tables.py compares the buckets with kohya's own.


def test_kohyas_repeats_and_regularisation_images(beside_the_data):
    samples = take(first_stages("kohya", 1), 4 * 17)
    train, reg = ([s for s in samples if s["__source__"] == name] for name in ("train", "reg"))
    assert len(train) == len(reg) and len(set(keys(reg))) == 20  # kohya would use 17 of them
    assert sorted(Counter(keys(train[:17])).values()) == [1] * 5 + [3] * 4
    assert {sample["txt"] for sample in reg} == {b"dog"}
    assert set(ran("kohya")["batch"]["__source__"]) <= {"train", "reg"}


def test_kohyas_caption_flags(beside_the_data):
    vary = ran("kohya")["vary_caption"]
    rng = np.random.default_rng(0)
    captions = Counter(vary({"txt": b"sks, a,b\n"}, rng)["txt"] for _ in range(1000))
    assert set(captions) == {"", "sks, a, b", "sks, b, a"} and 70 < captions[""] < 130


def test_kohyas_caption_files(tmp_path):
    files = {"a.jpg": jpeg(0), "a.txt": "one\ntwo", "b.jpg": jpeg(0), "b.caption": "three"}
    files["a.caption"] = "not used"
    samples = loose(write_files(tmp_path, files), shuffle=False, passes=1)
    assert [sample["txt"] for sample in samples] == [b"one\ntwo", b"three"]


def test_kohyas_bucket_flags():
    table = wp.Buckets.generate((512, 768), min_side=320, max_side=960, step=32)
    sides = {side for size in table.sizes for side in size}
    assert (min(sides), max(sides)) == (320, 960) and math.gcd(*sides) == 32
    assert table.nearest(height=1024, width=1536) == (512, 768)
    assert wp.Buckets.no_upscale((512, 768), 32).nearest(height=300, width=400) == (288, 384)


# diffusers


def test_sdxls_conditioning_describes_the_crop_as_in_diffusers(beside_the_data):
    """The script scales the shorter side, flips, and then crops at `crop_top_left`."""
    names = run_program(PROGRAMS["diffusers"], {"size=512": "size=24", "batch(4)": "batch(24)"})
    batch = names["batch"]
    assert set(batch["flipped"]) == {False, True} and names["time_ids"][:, 2:4].any(0).all()
    rows = zip(
        names["time_ids"].tolist(), batch["flipped"], batch["image"], batch["text"], strict=True
    )
    for (height, width, top, left, *target), flipped, pixels, text in rows:
        image = Image.open(io.BytesIO(jpeg(int(text.split()[1]))))
        assert (height, width) == (image.height, image.width) and target == [24, 24]
        scaled = [24 * side // min(image.size) for side in image.size]
        array = np.array(image.resize(scaled, Image.Resampling.BICUBIC))[:, :: -1 if flipped else 1]
        expected = array[top : top + 24, left : left + 24].astype(int)
        assert np.abs(pixels.permute(1, 2, 0).numpy() - expected).mean() < 3


def test_diffusers_image_folder(beside_the_data):
    (batch,) = loose("imagefolder", wp.batch(12), wp.collate(), passes=1)
    assert batch["txt"] == [row["text"] for row in batch["json"]]


def test_controlnets_conditioning_image_gets_the_same_crop(tmp_path):
    images = pa.array([{"bytes": jpeg(n), "path": None} for n in range(6)], IMAGE)
    columns = {"image": images, "conditioning_image": images, "text": ["a"] * 6}
    write_files(tmp_path, {"train-0.parquet": parquet(columns)})
    edits = {
        "hub/data": str(tmp_path),
        '["image", "text"]': '["image", "conditioning_image", "text"]',
        "size=512": 'size=16, fields={"image": "bicubic", "conditioning_image": "bicubic"}',
    }
    batch = run_program(PROGRAMS["diffusers"], edits)["batch"]
    assert torch.equal(batch["image"], batch["conditioning_image"])


def test_dreambooths_batches_are_half_instance_and_half_class_images(tmp_path):
    def source(name, count, prompt):
        write_files(tmp_path / name, {f"{n}.jpg": jpeg(n) for n in range(count)})
        return loose(tmp_path / name, wds.map(lambda sample: sample | {"txt": prompt}))

    sources = {"instance": source("mine", 3, "sks dog"), "class": source("others", 9, "dog")}
    data = wds.DataPipeline(wp.mix(sources, strategy="turn"), wp.batch(2 * 2), wp.collate())
    for loader in ranks(data, 4, steps=3):  # more ranks than instance images
        for batch in loader:
            rows = sorted(zip(batch["__source__"], batch["txt"], strict=True))
            assert rows == [("class", "dog")] * 2 + [("instance", "sks dog")] * 2


# open_clip


def test_upsampling_factors_multiply_a_sources_size(beside_the_data):
    assert ran("open_clip")["counts"] == {"data": 64, "web": 32}
    samples = take(first_stages("open_clip", 2), 128)
    assert Counter(Counter(keys(samples)).values()) == {1: 64, 2: 32}
    assert ran("open_clip")["batch"]["image"].shape == (16, 3, 224, 224)


def test_open_clips_shard_lists_and_sizes(tmp_path):
    every = write_shards(tmp_path, [2, 3, 4])
    urls = f"{tmp_path}/{{000..001}}.tar::{tmp_path}/002.tar"
    assert sorted(keys(list(each) for each in ranks(samples_of(urls, passes=1), 4))) == every
    write_files(tmp_path, {"sizes.json": json.dumps({"000.tar": 10, "001.tar": 20, "002.tar": 30})})
    assert wp.count(urls) == 9  # the file is stale, so the shards are read


def test_open_clips_csv_files(tmp_path):
    rows = "filepath\ttitle\nimages/a.jpg\ta cat, asleep\n"
    write_files(tmp_path, {"train.csv": rows, "images/a.jpg": jpeg(0)})
    source = wp.shards(tmp_path / "train.csv", passes=1)
    (sample,) = wds.DataPipeline(source, wp.split(), wp.read_records(), wp.fetch("filepath"))
    assert (sample["jpg"], sample["title"]) == (jpeg(0), "a cat, asleep")


# Plain webdataset


def stock(folder, **options):
    urls = sorted(map(str, folder.glob("*.tar")))
    return wds.WebDataset(urls, shardshuffle=False, **options)


def test_the_webdataset_chain_gives_what_the_stock_chain_gives(datasets, beside_the_data):
    def by_caption(batches):
        return {
            caption: np.asarray(image).tobytes()
            for images, captions in batches
            for image, caption in zip(images, captions, strict=True)
        }

    names = ran("Plain webdataset")
    decoded = stock(datasets / "data").shuffle(1000).decode("pil").map(names["to_array"])
    expected = by_caption(decoded.to_tuple("jpg", "txt").batched(16))
    assert len(expected) == 64 and by_caption(wp.Loader(names["data"])) == expected
    assert by_caption(wds.WebLoader(names["data"], batch_size=None)) == expected


@pytest.mark.parametrize("partial", [True, False])
def test_unshuffled_batches_are_the_stock_batches(folder, partial):
    source = wp.shards(folder, shuffle=False, passes=1)
    stages = wp.split(), wp.read_tars(interleave=1), wp.batch(5, drop_last=not partial)
    expected = stock(folder).to_tuple("__key__", "jpg").batched(5, partial=partial)
    found = wds.DataPipeline(source, *stages, wp.collate())
    assert [(b["__key__"], b["jpg"]) for b in found] == list(map(tuple, expected))


def test_steps_continue_the_stream_where_with_epoch_starts_again(folder, all_keys):
    theirs = stock(folder).with_epoch(24)
    ours = wp.Loader(samples_of(folder), steps=24)
    assert keys(theirs) == keys(theirs) and len(set(keys(ours) + keys(ours))) > 24


@needs("webdataset", "0.2.111", "WebDataset takes no empty_check")
def test_split_leaves_no_rank_without_data(tmp_path, monkeypatch):
    write_shards(tmp_path, [4, 4])
    assert [len(list(loader)) for loader in ranks(samples_of(tmp_path, passes=1), 4)] == [2] * 4
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert not list(stock(tmp_path, nodesplitter=wds.split_by_node, empty_check=False))


@pytest.mark.parametrize("damage", [b"", b"x" * 2048], ids=["cut", "damaged header"])
def test_damage_that_webdataset_misses_is_an_error_unless_a_handler_skips_it(tmp_path, damage):
    members = [(f"{number}.txt", b"text") for number in range(4)]
    write_files(tmp_path, {"0.tar": tar_bytes(members)[: 2 * 1024] + damage})
    assert keys(stock(tmp_path)) == ["0", "1"]
    with pytest.raises(wp.PipelineError, match=r"0\.tar"):
        list(samples_of(tmp_path, passes=1))
    read = wp.read_tars(handler=wds.ignore_and_continue)
    loader = wp.Loader(wds.DataPipeline(wp.shards(tmp_path, passes=1), read))
    assert set(keys(loader)) <= {"0", "1"} and loader.stats()["skipped_shards"] == 1


def test_mix_ends_where_the_stock_mixes_end():
    sources = {"a": sized([SQUARE] * 300, "a"), "b": sized([SQUARE] * 20, "b")}

    def mixed(*arguments, **options):
        return keys(wds.DataPipeline(wp.mix(sources, *arguments, **options)))

    assert mixed(strategy="turn", on_end="stop") == keys(wds.RoundRobin(sources.values()))
    weights = {"a": 0.75, "b": 0.25}
    longest = wds.RandomMix(sources.values(), weights.values(), longest=True)
    assert sorted(mixed(weights, "random")) == sorted(keys(longest))
    counts = Counter(key[0] for key in mixed(weights, "random", on_end="stop"))
    assert counts["b"] == 20 and 30 < counts["a"] < 120


# Other samplers. Each test checks the behaviour that defines its sampler.


def test_every_sampler_has_its_test():
    rows = re.findall(r"^\| `(\w+)`", PAGE.read_text().partition("## Other samplers")[2], re.M)
    assert sorted(rows) == sorted(name[5:] for name in globals() if re.match("test_[A-Z]", name))


def test_MultiResolutionDistributedSampler(folder):
    write_index(folder)
    stage = wp.bucket(wp.Buckets.preset("longcat-256"), global_batch_size=4)
    data = wds.DataPipeline(
        wp.shards(folder, passes=1), wp.read_addresses(), wp.shuffle(99), stage, wp.split_batches()
    )
    one, other = map(list, ranks(data, 2))
    assert buckets(one) == buckets(other) and set(buckets(one)) == {
        (256, 256),
        (176, 352),
        (352, 176),
    }
    assert len(set(keys(one + other))) == 48 > 4 * len(one) - 3 * 4


def test_AspectRatioBatchSampler():
    samples = sized([SQUARE, WIDE, SQUARE, TALL, SQUARE, WIDE])
    stage = wp.bucket(
        wp.Buckets.preset("pixart-512"), 2, survey=wp.survey(samples), min_share=2 / 6
    )
    assert [keys(batch) for batch in samples.compose(stage)] == [["s0", "s2"], ["s1", "s5"], ["s4"]]


def test_BalancedAspectRatioBatchSampler(tmp_path):
    write_shards(tmp_path, [100], shapes=[SQUARE] * 8 + [WIDE])
    samples = samples_of(tmp_path)
    batches = take(
        samples.compose(wp.bucket(TABLE, 4, sync=wp.survey(samples), temperature=math.inf)), 40
    )
    assert Counter(buckets(batches)) == {(16, 16): 20, (12, 24): 20}


def test_WeightedBatchSampler(folder):
    tasks = {
        name: samples_of(folder, wp.bucket(ONE_SIZE, size)) for name, size in (("a", 2), ("b", 5))
    }
    batches = take(wds.DataPipeline(wp.mix(tasks, {"a": 3, "b": 1})), 40)
    assert Counter("".join(s["__source__"] for s in batch) for batch in batches) == {
        "aa": 30,
        "bbbbb": 10,
    }


def test_TrainingSampler(tmp_path):
    every = write_shards(tmp_path, [4] * 6)
    runs = [keys(take(loader, 16)) for loader in ranks(samples_of(tmp_path), 3)]
    first, second = ([key for run in runs for key in run[at : at + 8]] for at in (0, 8))
    assert sorted(first) == sorted(second) == sorted(every) and first != second


def test_NaiveSampler(folder, all_keys):
    runs = [
        keys(wp.Loader(samples_of(folder, passes=1), rank=rank // 2, world_size=2))
        for rank in range(4)
    ]
    assert (
        runs[0] == runs[1] and runs[2] == runs[3] and sorted(runs[0] + runs[2]) == sorted(all_keys)
    )


def test_NodeDistributedSampler(tmp_path):
    write_shards(tmp_path, [1] * 8)
    runs = [
        keys(loader)
        for loader in ranks(samples_of(tmp_path, by="local_rank", passes=1), 4, ranks_per_node=2)
    ]
    assert sorted(runs[1] + runs[3]) == ["s1-0", "s3-0", "s5-0", "s7-0"]


def test_BucketManager():
    assert wp.Buckets.generate(1024).nearest(height=1080, width=1920) == (576, 1024)
    assert wp.Buckets.no_upscale(1024).nearest(height=1080, width=1920) == (768, 1344)


def test_MultiLevelBatchSampler(tmp_path):
    every = write_records(tmp_path / "few.txt", 2, "a") + write_records(
        tmp_path / "many.txt", 38, "b"
    )
    (tmp_path / "root.json").write_text(
        json.dumps({"index_level": 2, "list": ["few.txt", "many.txt"]})
    )
    stages = (
        wp.split(),
        wp.read_records(RECORD_FIELDS),
        wp.shuffle(99),
        wp.bucket(ONE_SIZE, 4),
        wp.fetch("img_path"),
    )
    batches = take(wds.DataPipeline(wp.walk_index(tmp_path / "root.json"), *stages), 30)
    assert Counter(s["prompt"] for batch in batches for s in batch) == Counter(every * 3)


def test_MultiLevelBatchSamplerMultiSource(tmp_path):
    root = {
        name: {
            "data_name": name,
            "total": total,
            "image_size": [side, side],
            "index_level": 1,
            "list": ["a.jpg,x", "b.jpg,y"],
        }
        for name, total, side in (("a", 100, 8), ("b", 10, 16))
    }
    (tmp_path / "root.json").write_text(json.dumps(root))
    source = wp.scepter_mix(
        tmp_path / "root.json", 2, fields=["img_path", "prompt"], multipliers={"b": 5}
    )
    assert Counter(buckets(take(wds.DataPipeline(source), 30))) == {(8, 8): 20, (16, 16): 10}


def test_MixtureOfSamplers(folder):
    children = {name: samples_of(folder, wp.bucket(ONE_SIZE, 2)) for name in "ab"}
    batches = take(wds.DataPipeline(wp.mix(children, {"a": 0.8, "b": 0.2}, "random", agree=1)), 500)
    a, b = ([keys(batch) for batch in batches if batch[0]["__source__"] == name] for name in "ab")
    assert len(a) == pytest.approx(400, abs=30) and a[:30] != b[:30]


def test_ResolutionBatchSampler(tmp_path):
    write_records(tmp_path / "list.txt", 40, shapes=[SQUARE] * 3 + [WIDE])
    data = wds.DataPipeline(
        wp.shards(tmp_path / "list.txt"), wp.split(), wp.read_records(RECORD_FIELDS), wp.shuffle(99)
    )
    batches = take(data.compose(wp.bucket(wp.Buckets.generate(1024), 5)), 80)
    assert Counter(buckets(batches)) == {(1024, 1024): 60, (512, 1024): 20}
    assert all(len(set(keys(batch))) == 5 for batch in batches)


def test_MultiFoldDistributedSampler(folder, all_keys):
    loaders = ranks(samples_of(folder, wp.shuffle(99), passes=3), 2)
    first, second = ([keys(loader) for loader in loaders] for _ in range(2))
    assert sorted(first[0] + first[1]) == sorted(all_keys * 3) and first[0][-9:] != second[0][-9:]


def test_EvalDistributedSampler(folder, all_keys):
    loaders = ranks(samples_of(folder, shuffle=False, passes=1), 4)
    first, second = ([keys(loader) for loader in loaders] for _ in range(2))
    assert first == second and sorted(key for run in first for key in run) == sorted(all_keys)


def test_LoopSampler(folder, all_keys):
    assert Counter(keys(wp.Loader(samples_of(folder), steps=10 * len(all_keys)))) == Counter(
        all_keys * 10
    )


def test_VideoSegAspectRatioBatchSampler():
    clips = [
        {"__key__": str(n), "images": [{"height": h, "width": w}]}
        for n, (h, w) in enumerate([WIDE, TALL, SQUARE, WIDE])
    ]
    data = wds.DataPipeline(
        clips.__iter__, wp.bucket(wp.Buckets.orientation(), 2, merge_leftovers=True, drop_last=True)
    )
    assert [keys(batch) for batch in data] == [["0", "2"], ["1", "3"]]


def test_MultiDataAspectRatioBatchSampler():
    sources = {"a": sized([WIDE, TALL] * 3, "a"), "b": sized([WIDE] * 4, "b")}
    stage = wp.bucket(
        wp.Buckets.orientation(),
        {"a": 2, "b": 3},
        by="__source__",
        merge_leftovers=True,
        drop_last=True,
    )
    batches = wds.DataPipeline(wp.mix(sources, {"a": 6, "b": 4}), stage)
    assert sorted("".join(keys(batch)) for batch in batches) == ["a0a2", "a1a3", "a5a4", "b0b1b2"]


def clip_source(*clips):
    return wds.DataPipeline([{"__key__": "", "mp4": clip_bytes(*clip)} for clip in clips].__iter__)


def test_open_soras_buckets():
    small = wp.Buckets([(16, 32)])
    large = wp.Buckets([(36, 72)])
    tables = [small.with_frames([1, 5, 9], 15), large.with_frames([5], 15)]
    table = wp.Buckets.levels(tables, max_upscale=1.118)
    clips = clip_source((20, (34, 68)), (20, (32, 64)), (4, (34, 68)))  # 89% and 79% of the pixels
    assert buckets(clips.compose(wp.bucket(table, 1))) == [(5, 36, 72), (9, 16, 32), (1, 16, 32)]


def test_diffusion_pipes_buckets():
    table = wp.Buckets([(16, 32)]).with_frames([1, 5, 9], 15)
    data = clip_source((16,), (30,), (4,)).compose(wp.bucket(table, 1), wp.decode_videos("middle"))
    found = [(sample["video"].shape[1], round(30 * sample["start_seconds"])) for (sample,) in data]
    assert found == [(5, 4), (9, 7), (1, 2)]
