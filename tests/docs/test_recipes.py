"""Runs each recipe in docs/recipes.md by itself, and checks what the page says about it."""

import re
import shutil
from collections import Counter
from functools import cache

import pytest
import torch
import webdataset as wds
from PIL import Image

import pipeline as wp
from tests.support.clips import clip_bytes
from tests.support.data import (
    assert_balanced,
    encoded,
    image_bytes,
    keys,
    plain,
    ranks,
    take,
    write_index,
)
from tests.support.jobs import write_samples
from tests.support.layouts import jpeg, write_files
from tests.support.pages import programs_in, run_program, write_datasets
from tests.support.processes import ROOT

PAGE = ROOT / "docs/recipes.md"
RECIPES = programs_in(PAGE)
FOLDER = "Fine-tuning from a folder"
RECAPTIONED = "New captions and a score filter"
RESOLUTIONS = "Several resolutions"
VIDEO = "Video"
PAIRS = "Pairs and masks"
LATENTS = "Cached latents"
CLIP = "CLIP"
PACKING = "Token packing"
VALIDATION = "A validation split"
TAKEDOWN = "A takedown on resume"
JOBS = [
    FOLDER,
    RECAPTIONED,
    RESOLUTIONS,
    VIDEO,
    PAIRS,
    LATENTS,
    CLIP,
    PACKING,
    VALIDATION,
    TAKEDOWN,
]
KEYS = [f"data-{number}" for number in range(80)]
REMOVED = set(KEYS[::5])
PHOTO_SIZES = [(260, 260), (200, 400), (530, 530), (720, 360), (96, 128), (1030, 1030)]


@cache
def blank_photo(height, width):
    return encoded(Image.new("RGB", (width, height), "teal"))


def photo(number, _):
    return {"jpg": blank_photo(*PHOTO_SIZES[number % len(PHOTO_SIZES)])}


def clip_or_image(number, size):
    frames = (1, 20, 40)[number % 3]  # at 30 fps
    return {"jpg": image_bytes(*size)} if frames == 1 else {"mp4": clip_bytes(frames)}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("recipes")
    write_datasets(root)
    assert write_samples(root / "data", [20] * 4, photo) == KEYS
    write_samples(root / "clips", [24] * 2, clip_or_image)
    files = {f"photos/{number}.jpg": jpeg(number) for number in range(6)}
    files |= {f"photos/{number}.txt": f"photo {number}" for number in range(6)}
    files |= {"photos/0.npz": b"PK", "takedowns.txt": "\n".join(REMOVED)}
    return write_files(root, files)


@pytest.fixture(autouse=True)
def beside_the_data(root, monkeypatch):
    monkeypatch.chdir(root)


@cache
def ran(job):
    """The variables of a recipe after it has run."""
    return run_program(RECIPES[job])


def printed_keys(names, label):
    return [key for values in names["printed"] if values[0] == label for key in values[1]]


def undecoded(data):
    """The chain up to its decoding stage, for checks that need many batches but no pixels."""
    last = next(at for at, stage in enumerate(data.pipeline) if "decode" in type(stage).__name__)
    return wds.DataPipeline(*data.pipeline[:last])


def test_every_job_has_a_recipe_that_names_its_data():
    text = PAGE.read_text()
    assert list(RECIPES) == JOBS == re.findall(r"^- \[(.*?)\]\(#", text, re.M)
    assert text.count("**Data:**") == len(JOBS)


@pytest.mark.parametrize("job", JOBS)
def test_a_recipe_runs_alone_and_resumes_exactly(job):
    assert ran(job)["printed"]
    wp.check_resume(ran(job)["data"], steps=3, rank=1, world_size=2)


@pytest.mark.parametrize("job", [RECAPTIONED, RESOLUTIONS, VIDEO, PAIRS, LATENTS])
def test_ranks_get_one_shape_and_no_large_crop(job):
    loaders = ranks(undecoded(ran(job)["data"]), 2, steps=12)
    one, other = ([(len(b), b[0]["__bucket__"]) for b in loader] for loader in loaders)
    assert one == other and len(set(one)) > 1
    assert all(assert_balanced(loader)["worst_crop"] <= 0.3 for loader in loaders)


def test_a_folder_is_seen_once_in_each_epoch():
    captions = [caption for _, batch in ran(FOLDER)["printed"] for caption in batch]
    assert Counter(captions) == {f"photo {number}": 2 for number in range(6)}
    assert len(ran(FOLDER)["loader"]) == 6 and ran(FOLDER)["pixels"].abs().max() <= 1


def test_an_image_folder_works_like_a_folder_with_caption_files():
    edits = {"photos/": "imagefolder/", "= 2, 1, 2": "= 1, 1, 2"}
    printed = run_program(RECIPES[FOLDER], edits)["printed"]
    assert sorted(c for _, batch in printed for c in batch) == sorted(f"row {n}" for n in range(12))


def test_only_high_scores_come_and_with_their_new_captions():
    samples = [s for batch in take(undecoded(ran(RECAPTIONED)["data"]), 12) for s in batch]
    assert {sample["score"] for sample in samples} == {5.5, 6.5, 7.5, 8.5}
    batch = ran(RECAPTIONED)["batch"]
    assert batch["txt"] == [f"new {int(key)}" for key in batch["__key__"]]


def test_an_index_can_replace_the_scan(root, tmp_path):
    write_index(shutil.copytree(root / "web", tmp_path / "web"))
    edits = {"scan=True, fields=[]": "", '"web/"': repr(str(tmp_path / "web"))}
    batch = run_program(RECIPES[RECAPTIONED], edits)["batch"]
    assert batch["txt"] == [f"new {int(key)}" for key in batch["__key__"]]


def test_each_resolution_has_its_batch_size_and_enlarges_nothing():
    batches = take(undecoded(ran(RESOLUTIONS)["data"]), 40)
    assert {round(len(batch) ** 0.5) for batch in batches} == {1, 2, 4}
    for sample in (sample for batch in batches if len(batch) < 8 for sample in batch):
        sides = zip(wp.size_of(sample), sample["__bucket__"], strict=True)
        assert all(own >= wanted for own, wanted in sides)


def test_each_clip_length_has_its_batch_size():
    batches = take(undecoded(ran(VIDEO)["data"]), 20)
    assert {batch[0]["__bucket__"][0]: len(batch) for batch in batches} == {1: 8, 9: 2, 17: 1}
    batch = ran(VIDEO)["batch"]
    assert batch["video"].shape == (len(batch["txt"]), 3, *batch["__bucket__"])


LOOSE_PAIRS = {
    '"pairs/"': '"pairs/list.csv"',
    "wp.read_tars()": 'wp.read_records(), wp.fetch(["image", "mask"])',
    "wp.collate()": 'wp.collate(["image", "mask"])',
}


@pytest.mark.parametrize("is_loose", [False, True])
def test_a_mask_gets_the_size_of_its_image_and_keeps_its_values(is_loose):
    batch = (run_program(RECIPES[PAIRS], LOOSE_PAIRS) if is_loose else ran(PAIRS))["batch"]
    assert batch["image"].shape == (4, 3, *batch["__bucket__"])
    assert batch["mask"].shape == (4, 1, *batch["__bucket__"]) and batch["mask"].max() > 255


def test_latents_and_embeddings_are_stacked_in_one_order():
    batch = ran(LATENTS)["batch"]
    latents = batch["latent.npy"]
    embeddings = batch["text.safetensors"]["embedding"]
    assert latents.shape == (8, 4, *batch["__bucket__"]) and embeddings.dtype == torch.bfloat16
    numbers = [int(key.removeprefix("latents-")) for key in batch["__key__"]]
    assert latents[:, 0, 0, 0].tolist() == embeddings[:, 0, 0].tolist() == numbers


def test_clip_gets_one_size_and_matching_captions():
    batch = ran(CLIP)["batch"]
    assert ran(CLIP)["pixels"].shape == (16, 3, 224, 224) and batch["txt"] == batch["__key__"]


def test_packed_batches_nearly_fill_the_budget():
    *batches, (fill,) = ran(PACKING)["printed"]
    costs = [sum(h // 16 * (w // 16) for _, h, w in shapes) for (shapes,) in batches]
    assert max(costs) <= 8192 and fill == pytest.approx(sum(costs) / 3 / 8192) and fill > 0.98


# Written out, to show that the split is the same in every process.
HELD_OUT = ["data-25", "data-5", "data-6", "data-64", "data-8"]


@pytest.mark.filterwarnings("ignore:.*wds.select")  # a reader may have no validation sample
@pytest.mark.parametrize(("world_size", "workers"), [(1, 0), (3, 0), (1, 2)])
def test_training_and_validation_divide_the_dataset_alike_on_any_layout(world_size, workers):
    def one_pass(name):
        stages = undecoded(ran(VALIDATION)[name]).pipeline[1:]
        data = wds.DataPipeline(wp.shards("data/", passes=1), *stages)
        return keys(list(loader) for loader in ranks(data, world_size, num_workers=workers))

    held_out = one_pass("validation_data")
    assert sorted(held_out) == HELD_OUT and sorted(one_pass("data") + held_out) == sorted(KEYS)


def test_every_validation_run_has_all_held_out_samples():
    assert sorted(printed_keys(ran(VALIDATION), "validation")) == sorted(HELD_OUT * 2)
    wp.check_resume(ran(VALIDATION)["validation_data"], steps=2)


@pytest.mark.parametrize("crop", ['"center"', '"random", flip=0.5, scale=(0.5, 1)'])
def test_validation_crops_are_fixed(crop):
    edits = {'"center"': crop, '"validation", batch["__key__"]': '"validation", batch'}
    names = run_program(RECIPES[VALIDATION], edits)
    first, second = (plain(batch) for label, batch in names["printed"] if label == "validation")
    assert first == second
    without_set_epoch = plain(next(iter(names["validation"])))
    assert (without_set_epoch == first) == (crop == '"center"')


def test_a_takedown_removes_buffered_samples_and_loses_no_others():
    names = ran(TAKEDOWN)
    before = printed_keys(names, "before")
    after = printed_keys(names, "after")
    # The buffer held the whole rest of the first pass, and the first sample of the second.
    buffered = REMOVED - set(before)
    assert names["printed"][-1][0]["gone on resume"] - len(buffered) in (0, 1) and buffered
    after += [key for _ in range(5) for key in keys(names["resumed"])]
    kept = [key for key in KEYS if key not in REMOVED]
    two_passes = [key for key in before + after if key in kept][: 2 * len(kept)]
    assert sorted(two_passes) == sorted(kept * 2) and not REMOVED & set(after)
    assert_balanced(names["resumed"])


@pytest.mark.parametrize("world_size", [2, 3])
@pytest.mark.parametrize("what", ["keys", "keys, with a new filter", "a shard"])
def test_a_takedown_in_the_middle_of_a_pass(what, world_size):
    def chain(removed, urls="data/", has_filter=True):
        _, split, read, select, _, batch = undecoded(ran(TAKEDOWN)["chain"](removed)).pipeline
        filters = [select] if has_filter else []
        stages = [split, read, *filters, wp.shuffle(10), batch]
        return wds.DataPipeline(wp.shards(urls, passes=1), *stages)

    old = ranks(chain(set(), has_filter="new filter" not in what), 2)
    before = keys(take(loader, 1) for loader in old)
    if what == "a shard":
        removed = set(KEYS[60:])
        data = chain(set(), "data/{000..002}.tar")
    else:
        removed = REMOVED
        data = chain(REMOVED)
    new = ranks(data, world_size)
    for loader in new:
        loader.load_state_dict([each.state_dict() for each in old], strict=False)
    after = keys(list(loader) for loader in new)
    assert sorted(after) == sorted(set(KEYS) - removed - set(before))
