"""Samples with several files: which one is the clip, and how two clips stay aligned."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import webdataset as wds

import pipeline as wp
from tests.support.clips import clip_bytes, numbers_in, sound_only
from tests.support.data import assert_balanced, image_bytes

CLIP, THUMBNAIL = clip_bytes(12), image_bytes(48, 24)
TABLE = wp.Buckets([(16, 32)]).with_frames([1, 9])


def test_a_parquet_row_gives_its_clip_and_not_its_thumbnail(tmp_path):
    clips = [CLIP, clip_bytes(12, container="matroska"), clip_bytes(12, container="avi")]
    columns = {"thumbnail": [THUMBNAIL] * 3, "audio": [sound_only()] * 3, "clip": clips}
    pq.write_table(pa.table(columns), tmp_path / "0.parquet")
    rows = wds.DataPipeline(wp.shards(tmp_path, passes=1), wp.read_records())
    (batch,) = rows.compose(wp.bucket(TABLE, 3), wp.decode_videos("first"))
    assert [numbers_in(sample["video"]) for sample in batch] == [list(range(9))] * 3
    assert all(sample["thumbnail"] == THUMBNAIL for sample in batch)


@pytest.mark.parametrize("name", ["jpg", "gif", "preview"])
def test_a_clip_is_known_by_its_bytes_beside_any_preview(name):
    moving = clip_bytes(3, (32, 32), 25, "gif", "gif", pixels="rgb8")
    assert wp.size_of({name: THUMBNAIL if name == "jpg" else moving, "bin": CLIP}) == (12, 32, 64)


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_sound_is_not_taken_for_a_clip(container):
    assert wp.size_of({"cover": THUMBNAIL, "speech": sound_only(container)}) == (48, 24)


def test_a_thumbnail_does_not_stand_in_for_a_broken_clip():
    with pytest.raises(wp.BrokenSample, match="cut short"):
        wp.size_of({"thumbnail": THUMBNAIL, "clip": CLIP[:-40]})


def pairs(first, second, *between, start="random", **options):
    """A chain that decodes 30 pairs of clips, into `control` and `video`."""
    marks = {"__bucket__": (5, 16, 32), "__fps__": 10}
    samples = [{"__key__": str(n), "a.mp4": first, "b.mp4": second} | marks for n in range(30)]
    samples.insert(3, samples[0] | {"a.mp4": b""})  # the second stage gets one sample fewer
    return wds.DataPipeline(
        samples.__iter__,
        wp.decode_videos(start, field="a.mp4", **options),
        wds.rename(control="video"),
        *between,
        wp.decode_videos(start, field="b.mp4", **options),
    )


@pytest.mark.parametrize("start", ["random", "middle"])
def test_a_second_clip_starts_where_the_first_did(start):
    samples = list(pairs(clip_bytes(30, fps=10), clip_bytes(80, fps=20), start=start))
    assert len(samples) == 30
    for sample in samples:
        first = round(10 * sample["start_seconds"])
        assert numbers_in(sample["control"]) == list(range(first, first + 5))
        assert numbers_in(sample["video"]) == list(range(2 * first, 2 * first + 10, 2))


def test_a_second_clip_that_ends_too_soon_is_broken(caplog):
    loader = wp.Loader(pairs(clip_bytes(40, fps=10), clip_bytes(30, fps=10)))
    samples = list(loader)
    assert all(numbers_in(s["control"]) == numbers_in(s["video"]) for s in samples)
    assert 0 < assert_balanced(loader)["dropped"]["broken"] == 31 - len(samples) < 15
    assert "Decode the shorter clip first" in caplog.text


@pytest.mark.parametrize("size", [(64, 64), (90, 70), (16, 90)])
def test_two_clips_get_one_random_crop(size):
    clip = clip_bytes(10, size, 10)
    note = wds.map(lambda sample: sample | {"first_box": sample["crop_box"]})
    samples = list(pairs(clip, clip, note, crop="random"))
    assert all(sample["first_box"] == sample["crop_box"] for sample in samples)
    assert len({sample["crop_box"] for sample in samples}) > 5


def test_a_second_stage_needs_the_start_of_the_first():
    clip, hide = clip_bytes(30, fps=10), wds.rename(control_start="start_seconds")
    with pytest.raises(wp.PipelineError, match="no start_seconds"):
        list(pairs(clip, clip, hide))
    assert len(list(pairs(clip, clip, hide, start="first"))) == 30


def test_a_start_of_the_users_own_is_not_overwritten():
    sample = {"__key__": "a", "mp4": CLIP, "image": torch.zeros(3, 4, 4), "start_seconds": 70.5}
    with pytest.raises(wp.PipelineError, match="overwrite the start_seconds"):
        list(wp.decode_videos()(iter([sample])))
