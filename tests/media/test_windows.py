"""A sample with `__window__` is that part of its clip."""

import random

import pytest
import torch
import webdataset as wds
from PIL import Image

import pipeline as wp
from tests.support.breadth import LONG
from tests.support.clips import clip_bytes, decoded, encode, numbered, numbers_in
from tests.support.data import assert_balanced, encoded, image_bytes, keys, tar_bytes, write_index
from tests.support.layouts import jsonl, parquet, write_files
from tests.support.sound import flash_and_beep

TABLE = wp.Buckets([(16, 32)]).with_frames([1, 5, 9], fps=10)
OPEN_GOP = {"x264-params": "open-gop=1:keyint=12:bframes=3:b-adapt=0:scenecut=0"}
CLIPS = {  # 90 frames at 30 fps
    "mp4": lambda: clip_bytes(90, options=(("g", "12"),)),
    "open GOP": lambda: clip_bytes(90, options=tuple(OPEN_GOP.items())),
    "HEVC": lambda: clip_bytes(
        90, codec="libx265", options=(("x265-params", "keyint=12:log-level=none:pools=none"),)
    ),
    "VP9 in mp4": lambda: clip_bytes(90, codec="libvpx-vp9", options=(("g", "12"),)),
    "fragmented": lambda: clip_bytes(90, muxer=(("movflags", "frag_keyframe+empty_moov"),)),
    "mkv": lambda: clip_bytes(90, container="matroska"),
    "webm": lambda: clip_bytes(90, container="webm", codec="libvpx"),
    "avi": lambda: clip_bytes(90, container="avi"),
    "ts": lambda: clip_bytes(90, container="mpegts"),
}


def part(data, window, **fields):
    return {"__key__": "a", "mp4": data, "__window__": window, **fields}


def frames_of(sample, **options):
    found = next(wp.decode_videos(**options)(iter([sample])), None)
    return found and found["video"]


@pytest.mark.parametrize("kind", CLIPS)
def test_a_window_has_the_frames_that_begin_in_it(kind):
    data = CLIPS[kind]()
    whole = decoded(data)["video"]
    for first in range(0, 90, 1 if LONG or kind == "open GOP" else 7):
        stop = min(90, first + 1 + first % 11)
        sample = part(data, (round(first / 30, 2), round(stop / 30, 2)))
        assert wp.size_of(sample) == (stop - first, 32, 64)
        assert torch.equal(frames_of(sample), whole[:, first:stop]), first


@pytest.mark.parametrize("options", [{"shift": -0.41}, {"shift": 2.0}, {"picture_from": 0.4}])
def test_times_count_from_the_first_frame_that_is_shown(options):
    data = flash_and_beep(options=(("g", "7"),), **options)
    whole = decoded(data)["video"]
    for first in range(0, 80, 3):
        sample = part(data, (first / 25, (first + 5) / 25))
        assert torch.equal(frames_of(sample), whole[:, first : first + 5])


def test_windows_of_the_public_files(shared):
    rng = random.Random(0)
    for path in sorted((shared / "public/video").glob("*.[mawgM]*")):
        if path.stem == "LICENSE" or "without_video" in path.name:
            continue
        data, options = path.read_bytes(), {"size": 32, "colors": "stored"}
        whole = frames_of(part(data, None), **options)
        rate = wp.size_of(part(data, None)).fps
        for _ in range(5 if LONG else 1):
            start = rng.random() * whole.shape[1] / rate / 2
            window = start, start + whole.shape[1] / rate / 2
            video = frames_of(part(data, window), **options)
            assert video.shape[1] == wp.size_of(part(data, window))[0], path
            runs = whole.unfold(1, video.shape[1], 1).permute(1, 0, 4, 2, 3)
            assert any(torch.equal(run, video) for run in runs), path


def test_a_start_is_chosen_within_the_window():
    samples = [part(clip_bytes(90), (1, 2), __key__=str(n)) for n in range(150)]
    stages = wp.bucket(TABLE, 1), wp.decode_videos()
    firsts = set()
    for (sample,) in wds.DataPipeline(samples.__iter__, *stages):
        first = round(30 * sample["start_seconds"])
        assert numbers_in(sample["video"]) == list(range(first, first + 25, 3))
        firsts.add(first)
    assert firsts == set(range(30, 36))


def test_a_variable_rate_is_counted_exactly_and_an_estimate_still_decodes():
    times = [*range(0, 1000, 20), *range(1000, 3000, 200)]
    data = encode([numbered(n, (32, 64)) for n in range(60)], times=times)
    assert wp.size_of(part(data, (0.5, 1)))[0] == 25 and wp.size_of(part(data, (1, 2)))[0] == 5
    assert numbers_in(frames_of(part(data, (1, 2)))) == [50, 51, 52, 53, 54]
    assert numbers_in(frames_of(part(data, (1.25, 1.35)))) == [51]
    for frames, fps in ((20, None), (16, 16)):  # by the mean rate, which is 21 fps
        found = numbers_in(frames_of(part(data, (1, 2), __bucket__=(frames, 32, 64), __fps__=fps)))
        assert len(found) == frames and found == sorted(found) and set(found) == set(range(50, 55))


@pytest.mark.parametrize("kind", ["mp4", "mkv"])
@pytest.mark.parametrize(
    ("window", "cause"),
    [
        ((10, 12), "outside its clip"),
        ((2, 3.5), "outside its clip"),
        ((3.05, 3.1), "has no frame"),
        ((-1, 1), "0 <= start < end"),
        ((2, 1), "0 <= start < end"),
        ((1, float("nan")), "0 <= start < end"),
        ((1, None), "in seconds"),
        (1.5, "in seconds"),
        ("1,5;2,5", "in seconds"),
        ("00:01 00:02", "in seconds"),
        (b"\0\1", "in seconds"),
        ({0: "a", 1: "b"}, "in seconds"),
    ],
)
def test_a_bad_window_is_a_broken_sample(kind, window, cause, caplog):
    sample = part(CLIPS[kind](), window)
    with pytest.raises(wp.BrokenSample, match=cause):
        wp.size_of(sample)
    assert frames_of(sample) is None and cause in caplog.text


@pytest.mark.parametrize(
    "window",
    [[2, 3], ("2.0", "3"), "2 3", "[2.0, 3.0]", "(2, 3)", " 2;3", torch.tensor([2, 3]), (2, 3.2)],
)
def test_the_ways_to_write_a_window(window):
    assert numbers_in(frames_of(part(clip_bytes(90), window))) == list(range(60, 90))


@pytest.mark.parametrize("format", ["GIF", "PNG"])
def test_a_window_of_an_animation(format):
    first, *others = (Image.fromarray(numbered(number, (32, 64))) for number in range(20))
    data = encoded(first, format, save_all=True, append_images=others, duration=100)
    sample = {"__key__": "a", format.lower(): data, "__window__": (0.5, 0.8)}
    assert wp.size_of(sample) == (3, 32, 64) and numbers_in(frames_of(sample)) == [5, 6, 7]


def test_an_image_ignores_a_window():
    sample = {"__key__": "a", "jpg": image_bytes(32, 64), "__window__": (0, 0)}
    assert wp.size_of(sample) == (32, 64) and frames_of(sample).shape == (3, 1, 32, 64)


ROWS = [
    {"path": "a.mp4", "__window__": [0.0, 1.0]},
    {"path": "a.mp4", "__window__": [1.0, 1.5]},
    {"path": "a.mp4", "__window__": [7.0, 9.0]},
    {"path": "a.mp4", "__window__": None},
]
STATED = {"height": 32, "width": 64, "fps": 30}


def csv(rows):
    lines = [",".join(rows[0])]
    lines += [",".join(f'"{cell or ""}"' for cell in row.values()) for row in rows]
    return "\n".join(lines)


@pytest.mark.parametrize("is_fetched_last", [False, True])
@pytest.mark.parametrize("write", [jsonl, parquet, csv])
def test_windows_from_the_rows_of_a_list(tmp_path, write, is_fetched_last):
    name = f"list.{write.__name__}"
    rows = [row | STATED | {"num_frames": 90} for row in ROWS] if is_fetched_last else ROWS
    write_files(tmp_path, {"a.mp4": clip_bytes(90), name: write(rows)})
    stages = [wp.fetch("path"), wp.bucket(TABLE, 1)][:: -1 if is_fetched_last else 1]
    records = wp.shards(tmp_path / name, passes=1), wp.read_records()
    loader = wp.Loader(wds.DataPipeline(*records, *stages, wp.decode_videos("first")))
    found = [numbers_in(sample["video"]) for (sample,) in loader]
    assert found == [[*range(0, 27, 3)], [*range(30, 45, 3)], [*range(0, 27, 3)]]
    assert assert_balanced(loader)["dropped"] == {"broken": 1}


def test_a_window_is_found_under_another_spelling_of_its_column(tmp_path):
    write_files(tmp_path, {"list.csv": "PATH;__WINDOW__\na.mp4;1 2\nb.mp4;2 3"})
    records = wds.DataPipeline(wp.shards(tmp_path / "list.csv", passes=1), wp.read_records())
    assert [record["__window__"] for record in records] == ["1 2", "2 3"]


def test_a_folder_does_not_lose_the_windows_in_its_metadata(tmp_path, command):
    rows = jsonl([{"file_name": "a.mp4", "text": "a scene", "__window__": [1, 2]}])
    write_files(tmp_path, {"in/a.mp4": clip_bytes(90), "in/metadata.jsonl": rows})
    with pytest.raises(wp.PipelineError, match="Read the list with read_records"):
        list(wds.DataPipeline(wp.files(tmp_path / "in", passes=1)))
    said = command("pack", tmp_path / "in/metadata.jsonl", tmp_path / "out", status=1)
    assert "cannot keep" in said


def test_a_record_with_a_window_needs_its_rate_but_not_its_length():
    record = {"__key__": "a", "path": "a.mp4", "__window__": (100, 102), **STATED}
    assert wp.size_of(record) == (60, 32, 64)
    for more in ({}, {"num_frames": 9000}):
        with pytest.raises(wp.PipelineError, match="also needs fps"):
            wp.size_of(record | more | {"fps": None})


def scenes(sample, rng):
    return [
        sample | {"__window__": window} for window in ((0, 0.2), (0.2, 1.2), (1.2, 1.8), (4, 5))
    ]


def test_bytes_sidecars_scans_and_surveys_agree_on_scenes(tmp_path):
    members = [("a.mp4", CLIPS["mp4"]()), ("b.mkv", CLIPS["mkv"]()), ("c.clip.mp4", clip_bytes(60))]
    (tmp_path / "0.tar").write_bytes(tar_bytes(members))
    write_index(tmp_path)
    for reader in (wp.read_tars(), wp.read_addresses(), wp.read_addresses(scan=True)):
        samples = wds.DataPipeline(wp.shards(tmp_path, passes=1), reader, wp.expand(scenes))
        loader = wp.Loader(samples.compose(wp.bucket(TABLE, 3)))
        assert [(keys([b]), b[0]["__bucket__"][0]) for b in loader] == [
            ([*"abc"], frames) for frames in (1, 9, 5)
        ]
        assert assert_balanced(loader)["dropped"] == {"broken": 3}
        surveyed = wp.bucket(TABLE, 1, wp.survey(samples)).rules.surveyed
        assert {key.bucket[0]: count for key, count in surveyed.items()} == {1: 3, 5: 3, 9: 3}


@pytest.mark.parametrize("table", ["spans.jsonl", "spans.parquet"])
def test_a_joined_table_can_give_the_window(tmp_path, table):
    rows = [{"key": "a", "__window__": [1, 1.1]}]
    write = jsonl if table.endswith("jsonl") else parquet
    write_files(tmp_path, {"clips/a.mp4": clip_bytes(90), table: write(rows)})
    stages = wp.join(tmp_path / table), wp.fetch(), wp.decode_videos()
    (sample,) = wds.DataPipeline(wp.files(tmp_path / "clips", passes=1), *stages)
    assert numbers_in(sample["video"]) == [30, 31, 32]


def test_write_does_not_store_a_whole_clip_for_its_scene(tmp_path):
    write_files(tmp_path, {"in/0.tar": tar_bytes([("a.mp4", clip_bytes(90))])})

    def named_scenes(sample, rng):
        return [own | {"__key__": f"a{n}"} for n, own in enumerate(scenes(sample, rng)[:3])]

    source = wp.shards(tmp_path / "in", passes=1)
    samples = wds.DataPipeline(source, wp.read_tars(), wp.expand(named_scenes))
    with_start = samples.compose(wds.map(lambda sample: sample | {"start_seconds": 0.5}))
    for data in (samples, samples.compose(wp.batch(2), wp.collate()), with_start):
        with pytest.raises(wp.PipelineError, match="neither store a __window__"):
            wp.write(data, f"{tmp_path}/out/{{shard}}.tar")
    batches = samples.compose(wp.decode_videos(), wp.batch(1), wp.collate())
    url = f"{tmp_path}/latents/{{shard}}.tar"
    assert wp.write(batches, url, lambda batch: {"npy": batch["video"]})["samples"] == 3
    stages = wp.decode_videos(), wds.rename(npy="video"), wp.batch(1), wp.collate(["npy"])
    assert wp.write(samples.compose(*stages), f"{tmp_path}/frames/{{shard}}.tar")["samples"] == 3
