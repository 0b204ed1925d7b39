"""A broken sample never becomes a made-up pair, and a stream of copies does not go on for ever."""

import io

import numpy as np
import pytest
import torch
import webdataset as wds
from PIL import Image

import pipeline as wp
from pipeline.stages import stand_ins
from tests.support.breadth import LONG
from tests.support.data import (
    RECORD_FIELDS,
    assert_balanced,
    encoded,
    in_order,
    keys,
    plain,
    ranks,
    take,
    tar_bytes,
    write_records,
)
from tests.support.jobs import latent, write_samples
from tests.support.random_jobs import delay
from tests.support.resuming import assert_resumes

SIZES = [(16, 16), (8, 32), (32, 8)]
TABLE = wp.Buckets(SIZES)
COUNT = 24


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def write(folder, broken, size_of=lambda number: SIZES[number % 2]):
    """Each sample's pixels, latent and caption tell its number. A broken one has a sound header."""
    members = []
    for number in range(COUNT):
        size, cut = size_of(number), -30 if number in broken else None
        image = encoded(Image.new("L", size[::-1], number), "PNG", compress_level=0)
        latent = npy(np.full((2, *size), number, np.uint8))
        own = {"png": image[:cut], "npy": latent[:cut], "txt": str(number).encode()}
        members += [(f"{number}.{name}", data) for name, data in own.items()]
    (folder / "a.tar").write_bytes(tar_bytes(members))
    return folder


def by_hand(sample, rng):
    """Changes its sample in place, so it shows if it gets one twice."""
    if not sample.pop("png").endswith(b"IEND\xaeB`\x82"):
        raise wp.BrokenSample("it is cut short")
    sample["image"] = torch.full((3, *sample["__bucket__"]), int(sample["txt"]))
    return sample


STAGES = {
    "images": (wp.decode_images("random", flip=0.5), "image"),
    "tensors": (wp.decode_tensors(), "npy"),
    "map_samples": (wp.map_samples(by_hand), "image"),
}


def free(folder, size=1, passes=1):
    reading = wp.shards(folder, passes=passes), wp.split(), wp.read_tars()
    return wds.DataPipeline(*reading, wp.bucket(TABLE, size))


def synced(folder, size=1, **options):
    samples = wds.DataPipeline(wp.shards(folder), wp.split(), wp.read_tars())
    return samples.compose(wp.bucket(TABLE, size, True, buffer=8, **options))


def late(folder, batch_size=2, **options):
    reading = wp.shards(folder, passes=1), wp.read_tars()
    batching = wp.bucket(TABLE, global_batch_size=batch_size, **options), wp.split_batches()
    return wds.DataPipeline(*reading, *batching)


def assert_real(batches, field):
    for batch in batches:
        for sample in batch:
            assert (sample[field] == int(sample["txt"])).all()
            assert sample["__key__"].encode() == sample["txt"]
            assert sample[field].shape[-2:] == sample["__bucket__"]


def assert_replaced(batches, undecoded, broken):
    """Checks that the batches are as `undecoded`, but for marked stand-ins in the same shapes."""
    for batch, planned in zip(batches, undecoded, strict=True):
        for sample, own in zip(batch, planned, strict=True):
            is_broken = int(own["txt"]) in broken
            assert sample["__bucket__"] == own["__bucket__"]
            assert sample.get("__filler__", False) == is_broken
            assert (sample["txt"] != own["txt"]) == is_broken and int(sample["txt"]) not in broken


@pytest.mark.parametrize("kind", STAGES)
def test_a_broken_batch_is_skipped_where_the_ranks_need_not_agree(tmp_path, kind):
    stage, field = STAGES[kind]
    data = free(write(tmp_path, {0, 5, 23})).compose(stage)
    loader = wp.Loader(data)
    batches = list(loader)
    assert keys(batches) == [str(number) for number in range(COUNT) if number not in (0, 5, 23)]
    assert_real(batches, field)
    stats = assert_balanced(loader)
    assert (stats["dropped"], stats["repeated"]) == ({"broken": 3}, 0)
    assert_resumes(data, 24, every=2 if LONG else 5)


@pytest.mark.parametrize("kind", STAGES)
@pytest.mark.parametrize("chain", [synced, late])
def test_ranks_in_step_get_a_real_sample_of_the_same_shape(tmp_path, kind, chain):
    (stage, field), broken = STAGES[kind], {0, 1, 2, 3, 9, 20, 21, 22, 23}  # also at both ends
    batching = chain(write(tmp_path, broken))
    for rank in (0, 1):
        layout = {"rank": rank, "world_size": 2}
        loader = wp.Loader(batching.compose(stage), steps=16, **layout)
        batches = list(loader)
        assert_real(batches, field)
        assert_replaced(batches, wp.Loader(batching, steps=16, **layout), broken)
        fillers = sum("__filler__" in sample for (sample,) in batches)
        assert assert_balanced(loader)["dropped"]["broken"] == fillers > 2
    every = 1 if LONG or kind == "images" else 3
    assert_resumes(batching.compose(stage), 14, every, ahead=3, **layout)


@pytest.mark.parametrize("chain", [synced, late])
def test_workers_choose_the_same_stand_ins_after_a_resume(tmp_path, chain):
    data = chain(write(tmp_path, {0, 1, 6, 7, 20, 21, 22, 23})).compose(STAGES["images"][0])
    options = {"rank": 0, "world_size": 2, "num_workers": 2}
    assert_resumes(
        data.compose(wp.collate()), 12, every=3 if LONG else 7, ahead=4 if LONG else 7, **options
    )


def test_a_plain_dataloader_gets_the_same_stand_ins(tmp_path):
    data = late(write(tmp_path, {0, 2, 21, 23})).compose(wp.decode_images(), wp.collate())
    batches = list(data)
    assert plain(batches) == plain(list(wp.Loader(data)))
    assert [at for at, batch in enumerate(batches) if batch["__filler__"].all()] == [0, 11]


def test_stand_ins_differ_from_one_broken_batch_to_the_next(tmp_path):
    data = late(write(tmp_path, {0, 8, 16}), 1).compose(wp.decode_images())
    assert keys(batch for batch in data if "__filler__" in batch[0]) == ["2", "10", "18"]


def test_a_later_stage_can_hold_such_a_batch(tmp_path):
    data = late(write(tmp_path, {0, 9, 23}), 1).compose(STAGES["images"][0], delay(2))
    assert_resumes(data, 24, ahead=2)


def test_a_bucket_with_no_sound_image_takes_the_nearest_shape(tmp_path):
    write(tmp_path, {4}, lambda number: SIZES[2 if number == 4 else number % 2])
    batches = list(late(tmp_path, 1).compose(wp.decode_images()))
    assert_real(batches, "image")
    assert (keys(batches[4]), batches[4][0]["__bucket__"]) == (["6"], (32, 8))


def test_a_latent_is_never_moved_to_another_bucket(tmp_path):
    def breaks_one(sample, rng):
        if sample["txt"] == b"4":
            raise wp.BrokenSample("it is the fourth")
        return sample

    write(tmp_path, set(), lambda number: SIZES[2 if number == 4 else number % 2])
    with pytest.raises(wp.PipelineError, match=r"(?s)sample '4'.*the fourth.*none that fits"):
        list(late(tmp_path, 1, size="npy").compose(wp.map_samples(breaks_one)))


def test_a_stand_in_is_of_the_same_group(tmp_path):
    data = late(write(tmp_path, {0}), 1, by=lambda sample: int(sample["txt"]) % 3)
    assert keys(take(data.compose(wp.decode_images()), 1)) == ["6"]


def test_a_stand_in_is_of_the_same_source_if_the_sources_make_their_own_batches(tmp_path):
    sources = {}
    for name, broken in (("a", {0, 2, 4, 6}), ("b", set())):
        (tmp_path / name).mkdir()
        sources[name] = synced(write(tmp_path / name, broken))
    mixed = wds.DataPipeline(wp.mix(sources))
    decoded, planned = (
        list(wp.Loader(data, steps=30)) for data in (mixed.compose(wp.decode_images()), mixed)
    )
    assert [s["__source__"] for (s,) in decoded] == [s["__source__"] for (s,) in planned]
    assert sum("__filler__" in sample for (sample,) in decoded) > 1


def test_only_one_window_is_read_ahead(tmp_path, monkeypatch):
    monkeypatch.setattr(stand_ins, "_WINDOW_BYTES", 1)
    data = late(write(tmp_path, {8}), 1).compose(wp.decode_images())
    assert keys(data)[7:10] == ["7", "9", "9"]  # although "10" is of the right bucket


def test_a_rank_with_no_sound_sample_takes_one_from_another(tmp_path):
    write(tmp_path, set(range(1, COUNT)), lambda number: SIZES[0])
    loaders = ranks(late(tmp_path, COUNT).compose(wp.decode_images()), 2)
    assert [keys(loader) for loader in loaders] == [["0"] * 12] * 2


def test_a_batch_without_rows_to_join(tmp_path):
    rows = (f'{{"key": "{n}", "score": {n}}}\n' for n in range(COUNT) if n not in (0, 23))
    (tmp_path / "scores.jsonl").write_text("".join(rows))
    join = wp.join(tmp_path / "scores.jsonl", missing="drop")
    data = late(write(tmp_path, set()) / "a.tar", 1).compose(join)
    scores = [sample["score"] for (sample,) in data]
    assert scores == [2, *range(1, 23), 1]
    assert_resumes(data, 24, every=3)


@pytest.mark.parametrize("concurrency", [1, 32])
def test_a_batch_whose_files_are_missing(tmp_path, concurrency):
    """`fetch` has already taken the batches that come next, and how many depends on timing."""
    every = write_records(tmp_path / "list.txt", 12, shapes=[(32, 32)])
    for number in (0, 5, 6, 11):
        (tmp_path / f"r{number}.jpg").unlink()
    reading = wp.shards(tmp_path / "list.txt", passes=1), wp.read_records(RECORD_FIELDS)
    fetch = wp.fetch("img_path", missing="replace", concurrency=concurrency)
    data = wds.DataPipeline(*reading, wp.batch(1), wp.split_batches(), fetch, wp.decode_images())
    expected = [every[number] for number in (1, 1, 2, 3, 4, 7, 7, 7, 8, 9, 10, 1)]
    assert [sample["prompt"] for (sample,) in data] == expected
    assert_resumes(data, 12, ahead=2)


def test_clips(tmp_path):
    pytest.importorskip("av")
    from tests.support.clips import clip_bytes

    def samples():
        for number, frames in enumerate([9, 2, 2, 9, 9]):
            clip = clip_bytes(frames)[: -40 if number == 0 else None]
            yield {"__key__": str(number), "mp4": clip, "size": (frames, 32, 64)}

    table, source = wp.Buckets([(16, 32)]).with_frames([1, 9]), wds.DataPipeline(samples)
    size = {"size": lambda sample: sample["size"]}
    assert keys(source.compose(wp.bucket(table, 1, **size), wp.decode_videos())) == [*"1234"]
    in_step = wp.bucket(table, global_batch_size=1, **size), wp.split_batches()
    batches = list(source.compose(*in_step, wp.decode_videos(), wp.collate()))
    assert keys(batches) == [*"31234"] and batches[0]["__filler__"].all()
    assert batches[0]["video"].equal(batches[3]["video"])


def test_collate_marks_the_samples_that_bucket_has_repeated(tmp_path):
    write(tmp_path, set(), lambda number: SIZES[number == 0])
    data = synced(tmp_path, 4, max_crop=0.1, temperature=9).compose(wp.decode_images())
    marks = [["__repeat__" in s for s in batch] for batch in wp.Loader(data, steps=20)]
    collated = wp.Loader(data.compose(wp.collate()), steps=20)
    assert [batch["__repeat__"].tolist() for batch in collated] == marks and any(map(any, marks))


def pairs(is_whole, count=3000):
    image = encoded(Image.new("L", (2, 2)), "PNG")

    def samples():
        for number in range(count):
            yield {"__key__": str(number), "png": image} | (
                {"mask.png": image} if is_whole(number) else {}
            )

    decode = wp.decode_images(fields={"png": "bicubic", "mask": "nearest"})
    return wds.DataPipeline(samples, wp.batch(8), decode)


def test_a_lasting_high_share_of_stand_ins_raises(monkeypatch):
    data = pairs(lambda number: number * 7 % 40 >= 14)
    message = r"no encoded mask.* \d+ of the last \d+ .*stand-ins.*3\d is over.*FAILURE_PERCENT"
    with pytest.raises(wp.PipelineError, match=message):
        take(data, 100)
    monkeypatch.setenv("WDS_PIPELINE_MAX_FAILURE_PERCENT", "40")
    assert len(take(data, 100)) == 100


def test_a_high_share_raises_though_each_epoch_is_short():
    with pytest.raises(wp.PipelineError, match=r"In all epochs.*stand-ins.*35 is over"):
        list(wp.Loader(pairs(lambda number: number * 7 % 40 >= 14, count=40), steps=200))
    assert len(list(wp.Loader(pairs(lambda number: number % 10, count=40), steps=200))) == 200


def test_a_low_share_and_short_bursts_do_not_raise():
    data = pairs(lambda number: number % 2 if number % 1000 < 200 else number % 10, 1200)
    assert len(list(data)) == 150


def test_where_the_ranks_need_not_agree_any_sample_may_stand_in_for_a_batch(tmp_path):
    write(tmp_path, {0, 1}, lambda number: SIZES[0 if number < 2 else 1])
    reading = wp.shards(tmp_path, passes=1), wp.read_tars()
    batching = wp.bucket(TABLE, 2, by=lambda sample: int(sample["txt"]) < 2)
    first, *rest = wds.DataPipeline(*reading, batching, wp.decode_images(), wp.collate(["image"]))
    assert first["__key__"] == ["2", "2"] and first["__filler__"].all()
    assert first["__bucket__"] == first["image"].shape[2:] == SIZES[1]
    assert keys(rest) == [str(number) for number in range(2, COUNT)]


def test_a_stand_in_from_another_batch_keeps_its_tensors_collated(tmp_path):
    def break_the_first_two(sample, rng):
        if sample["__key__"][-1] in "01":
            raise wp.BrokenSample("it is one of the first two")
        return sample

    write_samples(tmp_path, [4], latent)
    stages = wp.batch(2), wp.decode_tensors(), wp.map_samples(break_the_first_two)
    first, _ = in_order(tmp_path).compose(*stages, wp.collate(["text.safetensors"]))
    assert first["text.safetensors"]["embedding"].shape == (2, 7, 8)
