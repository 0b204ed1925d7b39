"""Runs each recipe in docs/recipes.md by itself, and checks what the page says about it."""

import io
import json
import random
import re
import shutil
import wave
from collections import Counter
from functools import cache

import pytest
import torch
import webdataset as wds
from PIL import Image

import pipeline as wp
from tests.support.clips import clip_bytes, numbers_in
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
from tests.support.layouts import jpeg, jsonl, parquet, write_files
from tests.support.pages import programs_in, run_program, write_datasets
from tests.support.parts import reference_sizes
from tests.support.processes import ROOT
from tests.support.sound import flash_and_beep, long_clip

PAGE = ROOT / "docs/recipes.md"
RECIPES = programs_in(PAGE)
FOLDER = "Fine-tuning from a folder"
RECAPTIONED = "New captions and a score filter"
RESOLUTIONS = "Several resolutions"
VIDEO = "Video"
SCENES = "Scenes of long videos"
CONTROLS = "Control clips and masks"
SOUND = "Video with sound"
PACKED_CLIPS = "Clips packed by tokens"
PAIRS = "Pairs and masks"
REFERENCES = "Editing with references"
LATENTS = "Cached latents"
CLIP = "CLIP"
PACKING = "Token packing"
SEQUENCES = "Several images in one sequence"
TIME = "Equal time on all ranks"
SPEECH = "Speech"
WEIGHTED = "Weighting by a score"
CLASSES = "Balanced classes"
VALIDATION = "A validation split"
TAKEDOWN = "A takedown on resume"
JOBS = [
    FOLDER,
    RECAPTIONED,
    RESOLUTIONS,
    VIDEO,
    SCENES,
    CONTROLS,
    SOUND,
    PACKED_CLIPS,
    PAIRS,
    REFERENCES,
    LATENTS,
    CLIP,
    PACKING,
    SEQUENCES,
    TIME,
    SPEECH,
    WEIGHTED,
    CLASSES,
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
    if frames == 40 and number % 2:
        return {"mp4": flash_and_beep(moments=(0.6,), seconds=4 / 3, fps=30)}
    return {"jpg": image_bytes(*size)} if frames == 1 else {"mp4": clip_bytes(frames)}


SPANS = [(0, 0.6), (0.6, 2), (2, 4)]


def film(number, _):
    scenes = [{"start": start, "end": end, "caption": f"{start} {end}"} for start, end in SPANS]
    return {"mp4": long_clip(4), "json": json.dumps({"scenes": scenes}).encode()}


def controlled(number, _):
    frames = 20 * (1 + number % 2)
    mask = clip_bytes(frames, (16, 32), 30, "matroska", "ffv1", pixels="gray")
    return {"mp4": clip_bytes(frames), "pose.mp4": clip_bytes(2 * frames, fps=60), "mask.mkv": mask}


def rated(number, size):
    label = 2 if number % 20 == 0 else 1 if number % 20 < 4 else 0
    facts = {"score": [0, 2.5, 5, 10][number // 20 % 4], "label": label}
    return {"jpg": image_bytes(*size), "json": json.dumps(facts).encode()}


def speech(number, _):
    """Lasts from 0.5 to 3.5 seconds, and has no silent sample."""
    output = io.BytesIO()
    with wave.open(output, "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(b"\1\0" * (8000 + number * 7919 % 48_000))
    return {"wav": output.getvalue()[: 10 if number == 5 else None]}


def chat(number):
    images = [blank_photo(*PHOTO_SIZES[(number + at) % 5]) for at in range(number % 4)]
    return {"images": images, "ids": [1] * (5 + number)}


def sequence(rng):
    is_image = rng.random() < 0.8
    return {"tokens": rng.choice([1024, 4096] if is_image else [8190, 18720, 32760])}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("recipes")
    write_datasets(root)
    assert write_samples(root / "data", [20] * 4, photo) == KEYS
    write_samples(root / "clips", [24] * 2, clip_or_image)
    write_samples(root / "films", [4] * 2, film)
    write_samples(root / "controls", [8] * 2, controlled)
    write_index(root / "controls")
    write_samples(root / "rated", [200] * 2, rated)
    write_index(root / "rated", "--fields", "score,label")
    write_samples(root / "speech", [100] * 2, speech)
    rng = random.Random(0)
    files = {"sequences.jsonl": jsonl(*(sequence(rng) for _ in range(4000)))}
    files["chats/0.parquet"] = parquet(list(map(chat, range(60))))
    files |= {f"photos/{number}.jpg": jpeg(number) for number in range(6)}
    files |= {f"photos/{number}.txt": f"photo {number}" for number in range(6)}
    files |= {"photos/0.npz": b"PK", "takedowns.txt": "\n".join(REMOVED)}
    scene = {"path": "film.mp4", "height": 64, "width": 128, "fps": 25}
    rows = [scene | {"__window__": span, "caption": "{} {}".format(*span)} for span in SPANS]
    files |= {"film.mp4": long_clip(4), "scenes.jsonl": jsonl(8 * rows)}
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


@pytest.mark.parametrize("job", [RECAPTIONED, RESOLUTIONS, VIDEO, PAIRS, LATENTS, WEIGHTED])
def test_ranks_get_one_shape_and_no_large_crop(job):
    loaders = ranks(undecoded(ran(job)["data"]), 2, steps=12)
    one, other = ([(len(b), b[0]["__bucket__"]) for b in loader] for loader in loaders)
    assert one == other and len(set(one)) > 1
    assert all(assert_balanced(loader)["worst_crop"] <= 0.3 for loader in loaders)


LOOSE_SCENES = {
    '"films/"': '"scenes.jsonl"',
    "read_addresses(scan=True)": "read_records()",
    "wp.expand(scenes),": "",
    "fetch()": 'fetch("path")',
}


@pytest.mark.parametrize("edits", [{}, LOOSE_SCENES], ids=["tars", "list"])
def test_a_scene_has_only_its_own_frames(edits):
    captions = set()
    for batch in wp.Loader(run_program(RECIPES[SCENES], edits)["data"], steps=8):
        for video, caption in zip(batch["video"], batch["caption"], strict=True):
            start, end = map(float, caption.split())
            shown = numbers_in(video)
            assert 25 * start <= min(shown) <= max(shown) < 25 * end
            assert len(shown) == (9 if end < 1 else 17)
            captions.add(caption)
    assert len(captions) == 3


def test_a_pose_and_a_mask_go_with_their_clip():
    for batch in wp.Loader(ran(CONTROLS)["data"], steps=4):
        for video, mask in zip(batch["video"], batch["mask"], strict=True):
            assert numbers_in(video) == numbers_in(mask.expand(3, -1, -1, -1))
        assert batch["pose"].shape == batch["video"].shape and batch["mask"].shape[1] == 1


def test_silent_samples_have_zeros_of_the_same_length():
    heard = set()
    for batch in wp.Loader(ran(SOUND)["data"], steps=20):
        assert batch["audio"].shape == (2, 2, 1000 * batch["__bucket__"][0])
        assert batch["has_audio"] == [bool(audio.any()) for audio in batch["audio"]]
        heard.update(batch["has_audio"])
    assert heard == {True, False}


def test_packed_clips_fill_their_budget():
    for (shapes,) in ran(PACKED_CLIPS)["printed"]:
        tokens = [(1 + t // 4) * (h // 16) * (w // 16) for _, t, h, w in shapes]
        assert 2000 < sum(tokens) <= 2048 and len(set(tokens)) > 2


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


def test_a_step_has_one_shape_and_one_number_of_references_on_all_ranks():
    table = ran(REFERENCES)["table"]
    steps = []
    for one, other in zip(*ranks(ran(REFERENCES)["data"], 2, steps=10), strict=True):
        assert one["image"].shape == other["image"].shape
        (count,) = {len(refs) for refs in one["refs"] + other["refs"]}
        steps.append(count)
        for key, refs in zip(one["__key__"], one["refs"], strict=True):
            sizes = reference_sizes(int(key.rpartition("-")[2]))
            assert [ref.shape[1:] for ref in refs] == [
                table.nearest(height=height, width=width) for height, width in sizes
            ]
    assert len(set(steps)) > 2


def test_images_and_text_together_nearly_fill_the_budget():
    for images, ids, lengths in ran(SEQUENCES)["printed"]:
        assert ids.sum(1).tolist() == lengths.tolist()
        patches = sum(image[0].numel() // 28**2 for own in images for image in own)
        assert 0.97 * 2048 <= patches + ids.sum() <= 2048


def test_two_budgets_keep_ranks_busier_than_tokens_alone_and_within_the_limit():
    def busy(names):
        cost = ran(TIME)["tokens_and_seconds"]
        seconds = []
        for loader in ranks(names["data"], 4, steps=60):
            batches = [batch["tokens"] for batch in loader]
            assert max(map(sum, batches)) <= 65_536 and not loader.stats()["dropped"]
            seconds.append([sum(cost({"tokens": n})[1] for n in batch) for batch in batches])
        seconds = torch.tensor(seconds)
        return seconds.mean() / seconds.amax(0).mean()

    assert busy(ran(TIME)) > 0.97 and busy(run_program(RECIPES[TIME], {", 4.5)": ", 99)"})) < 0.9


def test_speech_stays_within_its_budget_with_one_length_on_all_ranks():
    shapes = []
    for rank in range(2):
        names = run_program(RECIPES[SPEECH], {"steps=3": f"steps=12, rank={rank}, world_size=2"})
        shapes.append([shape for shape, _ in names["printed"]])
        for (clips, length), lengths in names["printed"]:
            assert 0.9 * 60 < clips * length / 16_000 <= 60
            assert length - 16_000 < lengths.min() and lengths.max() <= length
        assert names["sound"].count_nonzero(1).tolist() == lengths.tolist()
    assert shapes[0] == shapes[1] and len(set(shapes[0])) > 2


def test_samples_come_as_often_as_their_score_says():
    stages = ran(WEIGHTED)["data"].pipeline[1:4]
    data = wds.DataPipeline(wp.shards("rated/", passes=20), *stages)
    found = Counter(sample["score"] for sample in data)
    assert found == {2.5: pytest.approx(500, rel=0.15), 5: 2000, 10: 8000}


def test_every_batch_has_as_many_of_each_class_and_little_is_read_for_it():
    assert all(sorted(labels) == sorted([0, 1, 2] * 4) for _, labels in ran(CLASSES)["printed"])
    loader = wp.Loader(wds.DataPipeline(*ran(CLASSES)["data"].pipeline[:6]), steps=1000)
    for batch in loader:
        assert Counter(sample["label"] for sample in batch) == {0: 4, 1: 4, 2: 4}
    stats = assert_balanced(loader)
    assert stats["dropped"]["filtered"] < stats["delivered"]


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
