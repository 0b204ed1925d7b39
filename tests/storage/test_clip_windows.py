"""A window of a long mp4 is read in part."""

import json
import pickle
import random

import pytest
import torch
import webdataset as wds

import pipeline as wp
from pipeline.storage.local import LocalFile
from tests.support.breadth import LONG
from tests.support.clips import clip_bytes, mutated, numbers_in
from tests.support.data import assert_balanced, image_bytes, plain, take, tar_bytes, write_index
from tests.support.layouts import jsonl, write_files
from tests.support.servers import Files
from tests.support.sound import beeps_in, flashes_in, long_clip, with_index_first

WINDOW = (121.96, 126.96)  # it begins just before a keyframe, which is the worst case
LAYOUTS = ["list", "folder", "scan", "sidecar"]
DECODING = wp.decode_videos(audio=8000)


def dataset(clip, windows=(WINDOW,)):
    scenes = json.dumps({"scenes": windows}).encode()
    return {
        "list.jsonl": jsonl([{"path": "loose/a.mp4", "__window__": own} for own in windows]),
        "scenes.jsonl": jsonl([{"key": "a", "scenes": windows}]),
        "loose/a.mp4": clip,
        "tars/0.tar": tar_bytes([("a.json", scenes), ("a.mp4", clip), ("a.txt", b"a bar")]),
    }


def scenes(sample, rng):
    return [sample | {"__window__": window} for window in sample["scenes"]]


def windows_in(root, layout, storage=None):
    """Returns the samples without their bytes, and the stage that loads those."""
    options = {"passes": 1, "storage": storage}
    if layout == "list":
        stages = wp.shards(f"{root}/list.jsonl", **options), wp.read_records()
        return wds.DataPipeline(*stages), wp.fetch("path")
    if layout == "folder":
        table = wp.join(f"{root}/scenes.jsonl", storage=storage)
        stages = wp.files(f"{root}/loose", **options), table
    else:
        stages = (
            wp.shards(f"{root}/tars/0.tar", **options),
            wp.read_addresses(scan=layout == "scan"),
        )
    return wds.DataPipeline(*stages, wp.expand(scenes)), wp.fetch()


def write_dataset(folder, clip, windows=(WINDOW,)):
    write_files(folder, dataset(clip, windows))
    write_index(folder / "tars", "--fields", "scenes")


def fetched(root, layout, *stages, storage=None):
    samples, fetch = windows_in(root, layout, storage)
    return samples.compose(fetch, *stages)


def assert_is_the_window(sample):
    assert numbers_in(sample["video"]) == [number % 256 for number in range(3049, 3174)]
    flashes = flashes_in(sample["video"], 25)
    assert flashes == [1.04, 3.04]
    assert beeps_in(sample["audio"], 8000) == pytest.approx(flashes, abs=0.003)


@pytest.fixture(scope="module", params=["index last", "index first"])
def root(request, tmp_path_factory):
    clip = long_clip() if request.param == "index last" else with_index_first(long_clip())
    folder = tmp_path_factory.mktemp("long")
    with pytest.MonkeyPatch.context() as patch:
        lower_the_limits(patch)
        write_dataset(folder, clip)
    return folder


def lower_the_limits(monkeypatch):
    for name in ("MEMBER_BYTES", "SAMPLE_BYTES"):
        monkeypatch.setenv(f"WDS_PIPELINE_MAX_{name}", str(len(long_clip()) // 10))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_five_seconds_of_five_minutes_on_disk(root, layout, monkeypatch):
    lower_the_limits(monkeypatch)
    samples, fetch = windows_in(root, layout)
    samples, lengths, read = list(samples), [], LocalFile.read

    def counted(file, offset, length):
        lengths.append(len(data := read(file, offset, length)))
        return data

    monkeypatch.setattr(LocalFile, "read", counted)
    (sample,) = fetch(iter(samples))
    assert sum(lengths) < 0.05 * len(long_clip()) and len(lengths) <= 8
    assert wp.size_of(sample) == (125, 64, 128) and len(sample["mp4"]) < 0.05 * len(long_clip())
    assert_is_the_window(next(DECODING(iter([pickle.loads(pickle.dumps(sample))]))))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("store", ["s3"], indirect=True)
def test_five_seconds_of_five_minutes_on_a_store(root, store, layout, monkeypatch):
    lower_the_limits(monkeypatch)
    store.upload(root)
    samples, fetch = windows_in(store.url, layout, store.storage)
    samples = list(samples)
    server = store.data_server
    sent, requests = server.bytes_sent, len(server.requests)
    (sample,) = DECODING(fetch(iter(samples)))
    assert_is_the_window(sample)
    assert (
        server.bytes_sent - sent < 0.05 * len(long_clip()) and len(server.requests) - requests <= 8
    )
    assert server.bytes_sent < 0.08 * len(long_clip())  # with the scan, which reads the index too


@pytest.mark.parametrize("store", ["http", "oss", "hub", "gcs", "azure", "fsspec"], indirect=True)
def test_every_store_gives_a_window(store, monkeypatch):
    clip = long_clip(30)
    store.put_all(dataset(clip, [(11, 12)]))
    monkeypatch.setenv("WDS_PIPELINE_MAX_MEMBER_BYTES", str(len(clip) // 2))
    for layout in ("list", "scan"):
        (sample,) = fetched(store.url, layout, DECODING, storage=store.storage)
        assert numbers_in(sample["video"]) == list(range(19, 44))


def test_a_disk_cache_keeps_the_blocks_of_a_window(tmp_path):
    write_files(tmp_path / "data", dataset(long_clip()))
    with Files(tmp_path / "data") as server:
        for is_cached in (False, True):
            server.requests.clear()
            storage = {"cache_dir": tmp_path / "cache"}
            assert_is_the_window(*fetched(server.url, "list", DECODING, storage=storage))
            assert bool(server.gets("mp4")) != is_cached
        assert server.bytes_sent < len(long_clip()) / 4


@pytest.fixture
def short(tmp_path):
    rng = random.Random(0)
    windows = [(0, 1), (29, 30), *((at, at + 0.7) for at in (29 * rng.random() for _ in range(20)))]
    write_dataset(tmp_path, long_clip(30), windows)
    return tmp_path


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_part_gives_what_the_whole_file_gives(short, layout):
    parts = list(fetched(short, layout))
    assert len(parts) == 22 and all(len(part["mp4"]) < len(long_clip(30)) / 4 for part in parts)
    wholes = [part | {"mp4": long_clip(30)} for part in parts]
    assert plain(list(DECODING(iter(parts)))) == plain(list(DECODING(iter(wholes))))


@pytest.mark.parametrize(
    ("options", "heard"),
    [
        ({"is_interleaved": False}, 1),
        ({"shift": -0.41}, 1),
        ({"gaps": ((5, 60),)}, 0),
        ({"gaps": ((-1, 25),)}, 0),
        ({"gaps": ((-1, 60),)}, 0),
    ],
    ids=["apart", "edited", "ends early", "starts late", "empty"],
)
def test_sound_is_found_wherever_it_lies(tmp_path, options, heard):
    clip = long_clip(30, **options)
    write_files(tmp_path, dataset(clip, [(14.2, 15.8)]))
    (part,) = fetched(tmp_path, "list")
    (sample,) = DECODING(iter([part]))
    assert len(part["mp4"]) < len(clip) / 5 and sample["has_audio"] == heard
    flashes = flashes_in(sample["video"], 25)
    assert len(flashes) == 1
    assert beeps_in(sample["audio"], 8000) == pytest.approx(flashes[:heard], abs=0.003)


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_whole_job_on_clips_that_are_over_the_limit(short, context, monkeypatch):
    monkeypatch.setenv("WDS_PIPELINE_MAX_MEMBER_BYTES", str(len(long_clip(30)) // 2))
    table = wp.Buckets([(16, 32)]).with_frames([5, 9], fps=10)
    stages = wp.read_records(), wp.split(), wp.fetch("path"), wp.bucket(table, 2, sync=True)
    source = wp.shards(short / "list.jsonl", passes=1)
    data = wds.DataPipeline(source, *stages, DECODING, wp.collate())
    loader = wp.Loader(data, 2, multiprocessing_context=context)
    assert all(batch["audio"].shape[1:] == (2, 800 * batch["__bucket__"][0]) for batch in loader)
    stats = assert_balanced(loader)
    assert stats["delivered"] >= 16 and "broken" not in stats["dropped"]


def test_a_tar_of_such_clips_is_counted_surveyed_and_sliced(tmp_path, monkeypatch):
    clip = long_clip(30)
    write_files(tmp_path, {"0.tar": tar_bytes((f"{number}.mp4", clip) for number in range(6))})
    monkeypatch.setenv("WDS_PIPELINE_MAX_MEMBER_BYTES", str(len(clip) // 2))
    assert wp.count(tmp_path) == 6
    stages = wp.split(slice_samples=2), wp.read_addresses(scan=True)
    samples = wds.DataPipeline(wp.shards(tmp_path, passes=1), *stages)
    assert [wp.size_of(sample) for sample in samples] == [(750, 64, 128)] * 6
    assert "6 samples" in repr(wp.survey(samples))


@pytest.mark.parametrize("layout", ["list", "scan", "sidecar"])
def test_reads_are_retried(short, layout, clock):
    rng = random.Random(0)
    expected = [sample["mp4"] for sample in fetched(short, layout)]
    faults = [None, None, None, "reset", "cut", "503"]
    with Files(short, fault=lambda request: rng.choice(faults)) as server:
        assert [sample["mp4"] for sample in fetched(server.url, layout)] == expected
        assert len(server.faults) > 20


@pytest.mark.parametrize("layout", ["list", "scan", "sidecar"])
def test_a_file_that_is_replaced_between_two_reads_is_an_error(tmp_path, layout):
    write_dataset(tmp_path, long_clip(30), [(11, 12)])
    path = tmp_path / ("loose/a.mp4" if layout == "list" else "tars/0.tar")

    def replace_it(request):
        if len(server.gets(path.name)) == 2:
            data = path.read_bytes()
            path.write_bytes(data[:50_000] + bytes(9) + data[50_009:])

    with Files(tmp_path) as server:
        samples, fetch = windows_in(server.url, layout)
        samples = list(samples)
        server.requests.clear()
        server.fault = replace_it
        with pytest.raises(wp.PipelineError, match="was replaced"):
            list(fetch(iter(samples)))


@pytest.mark.parametrize("layout", ["scan", "sidecar"])
def test_a_tar_on_disk_that_is_replaced_is_an_error(short, layout):
    samples, fetch = windows_in(short, layout)
    samples, path = list(samples), short / "tars/0.tar"
    path.write_bytes(path.read_bytes().replace(b"a bar", b"a cat"))
    with pytest.raises(wp.PipelineError, match="was replaced"):
        list(fetch(iter(samples)))


@pytest.mark.parametrize("change", ["keys", "clips", "fields"])
def test_a_stale_sidecar_is_an_error(short, change):
    path = short / "tars/0.tar.index.json"
    stale = {"keys": ["b"], "clips": [[0, 800, 25, 64, 128]], "fields": {"scenes": [[[1, 2]]]}}
    path.write_text(json.dumps(json.loads(path.read_text()) | {change: stale[change]}))
    with pytest.raises(wp.PipelineError, match="no longer matches its sidecar"):
        list(fetched(short, "sidecar"))


def test_a_sidecar_that_was_written_over_the_limit_has_the_right_checksum(root):
    samples = wds.DataPipeline(wp.shards(root / "tars", passes=1), wp.read_addresses(), wp.fetch())
    assert [sample["mp4"] for sample in samples] == [(root / "loose/a.mp4").read_bytes()]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_limits_still_hold_for_what_is_read(root, layout, monkeypatch, caplog):
    lower_the_limits(monkeypatch)
    samples, fetch = windows_in(root, layout)
    with pytest.raises(wp.PipelineError, match="over the limit"):
        list(fetch(sample | {"__window__": None} for sample in samples))
    assert not list(DECODING(fetch(sample | {"__window__": (0, 200)} for sample in samples)))
    assert "The bytes of its window" in caplog.text and "over the limit" in caplog.text


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_window_outside_a_long_clip_is_broken(tmp_path, layout, caplog):
    write_dataset(tmp_path, long_clip(30), [(40, 45), (5, 2), (1, 2)])
    loader = wp.Loader(fetched(tmp_path, layout, DECODING))
    assert len(list(loader)) == 1 and assert_balanced(loader)["dropped"] == {"broken": 2}
    assert "outside its clip" in caplog.text


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["mkv", "fragmented", "short", "image"])
def test_other_files_are_read_whole(tmp_path, layout, kind):
    data = {
        "mkv": lambda: long_clip(10, container="matroska"),
        "fragmented": lambda: long_clip(10, muxer=(("movflags", "frag_keyframe+empty_moov"),)),
        "short": lambda: clip_bytes(90),
        "image": lambda: image_bytes(8, 8) + bytes(400_000),
    }[kind]()
    write_dataset(tmp_path, data, [(1, 2)])
    assert [sample["mp4"] for sample in fetched(tmp_path, layout)] == [data]


def test_a_server_without_ranges_gives_the_whole_file(short):
    with Files(short, ranges=False) as server:
        assert take(fetched(server.url, "list"), 1)[0]["mp4"] == long_clip(30)


def test_a_window_may_shrink_after_fetch_but_not_grow(short):
    (sample,) = take(fetched(short, "scan"), 1)
    (smaller,) = DECODING(iter([sample | {"__window__": (0.2, 0.4)}]))
    assert numbers_in(smaller["video"]) == [5, 6, 7, 8, 9]
    for window in (None, (0, 20)):
        with pytest.raises(wp.PipelineError, match=r"Set __window__ before fetch\(\)"):
            list(DECODING(iter([sample | {"__window__": window}])))


def test_a_control_clip_is_read_in_part_too(tmp_path, monkeypatch):
    clip = long_clip(30)
    write_files(tmp_path, {"0.tar": tar_bytes([("a.mp4", clip), ("a.control.mp4", clip)])})
    write_files(tmp_path, {"main/a.mp4": clip, "control/a.mp4": clip})
    monkeypatch.setenv("WDS_PIPELINE_MAX_MEMBER_BYTES", str(len(clip) // 2))
    window = wp.map_samples(lambda sample, rng: sample | {"__window__": (11, 12)})
    folder = wp.join(tmp_path / "control", fields={"mp4": "control.mp4"})
    decoding = wp.decode_videos(fields={"video": "bicubic", "control": "bicubic"})
    for stages in (
        (wp.shards(tmp_path / "0.tar", passes=1), wp.read_addresses(scan=True), window),
        (wp.files(tmp_path / "main", passes=1), window, folder),
    ):
        (sample,) = wds.DataPipeline(*stages, wp.fetch(), decoding)
        assert numbers_in(sample["video"]) == list(range(19, 44))
        assert torch.equal(sample["video"], sample["control"])


def test_a_mutated_index_gives_a_window_or_a_broken_sample(tmp_path):
    rng, clip, outcomes = random.Random(0), long_clip(10), set()
    at = clip.rindex(b"moov") - 4
    write_files(tmp_path, dataset(clip, [(5, 5.4)]))
    for _ in range(3000 if LONG else 60):
        (tmp_path / "loose/a.mp4").write_bytes(clip[:at] + mutated(clip[at:], rng))
        outcomes.add(len(list(fetched(tmp_path, "list", wp.decode_videos(size=8, audio=8000)))))
    assert outcomes == {0, 1}
