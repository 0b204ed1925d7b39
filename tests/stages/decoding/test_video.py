"""Clips in a chain: tables with frames, where a length comes from, and the commands."""

import base64
import io
import json
import pickle
import re
import sys
from collections import Counter

import numpy as np
import pytest
import torch
import webdataset as wds
from PIL import Image

import pipeline as wp
from tests.support.clips import CLIP_TABLE, clip_bytes, encode, numbers_in, write_clips
from tests.support.data import (
    TABLE,
    assert_balanced,
    image_bytes,
    in_order,
    keys,
    ranks,
    samples_of,
    take,
    tar_bytes,
    write_index,
)
from tests.support.servers import Files

WIDE, JPG = wp.Buckets([(16, 32)]), image_bytes(32, 64)


def of(*samples):
    return wds.DataPipeline([{"__key__": str(n), **s} for n, s in enumerate(samples)].__iter__)


def buckets(data):
    return {sample["__key__"]: sample["__bucket__"] for batch in data for sample in batch}


@pytest.fixture
def sizes(tmp_path):
    return write_clips(tmp_path / "clips", [14, 16])


@pytest.fixture
def clips(tmp_path, sizes):
    return tmp_path / "clips"


def addresses(folder, *stages, **options):
    source = wp.shards(folder, shuffle=False, passes=1)
    return wds.DataPipeline(source, wp.read_addresses(interleave=1, **options), *stages)


def test_a_table_with_frames():
    table = TABLE.with_frames([9, 1, 5], fps=10)
    assert table.sizes == [(frames, *size) for frames in (1, 5, 9) for size in TABLE.sizes]
    assert table.nearest(height=10, width=20) == (1, 12, 24)
    assert [table.nearest(height=9, width=9, frames=n)[0] for n in (4, 5, 8, 900)] == [1, 5, 5, 9]
    assert TABLE.with_frames([5]).nearest(height=9, width=9, frames=4) is None
    assert TABLE.nearest(height=9, width=9, frames=4) == (16, 16)
    assert wp.Buckets.exact().with_frames([2]).nearest(height=3, width=4, frames=3) == (2, 3, 4)
    assert len({repr(TABLE), repr(table), repr(TABLE.with_frames([1, 5, 9]))}) == 3
    assert pickle.loads(pickle.dumps(table)).sizes == table.sizes


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda: TABLE.with_frames([]), "one or more"),
        (lambda: TABLE.with_frames(17), "one or more"),
        (lambda: TABLE.with_frames([0]), "at least 1"),
        (lambda: TABLE.with_frames([1], fps=0), "fps"),
        (lambda: CLIP_TABLE.with_frames([1]), "needs sizes of"),
        (lambda: wp.Buckets.orientation().with_frames([1]), "needs sizes of"),
        (lambda: wp.decode_videos("last"), "start must be one of"),
    ],
)
def test_wrong_arguments(attempt, cause):
    with pytest.raises(ValueError, match=cause):
        attempt()


def test_what_is_too_short_is_counted_with_its_cause():
    lengths = [(40, 30), (16, 16), (30, 30), (17, 16)]  # frames, and their rate
    data = of(*({"mp4": clip_bytes(n, (32, 64), fps)} for n, fps in lengths), {"jpg": JPG})
    loader = wp.Loader(data.compose(wp.bucket(WIDE.with_frames([17, 21], fps=16), 1)))
    assert buckets(loader) == {"0": (21, 16, 32), "3": (17, 16, 32)}
    dropped = {"too short": 2, "too short at the frame rate (16 fps)": 1}
    assert assert_balanced(loader)["dropped"] == dropped


def test_images_and_clips_come_out_alike(clips, sizes):
    stage = wp.bucket(CLIP_TABLE, lambda size: 18 // size[0] if size[0] > 1 else 4)
    loader = wp.Loader(in_order(clips).compose(stage, wp.decode_videos(), wp.collate()))
    batches = list(loader)
    assert sorted(keys(batches)) == sorted(sizes)
    for batch in batches:
        frames, *_ = bucket = batch["__bucket__"]
        assert batch["video"].shape == (len(batch["txt"]), 3, *bucket) and batch["__fps__"] == 10
        assert not {"mp4", "mkv", "jpg"} & batch.keys()
        assert batch["original_size"] == [sizes[key][-2:] for key in batch["__key__"]]
        columns = batch["txt"], batch["video"], batch["start_seconds"]
        for key, video, start in zip(*columns, strict=True):
            assert frames == {(): 1, (12,): 5, (24,): 9}[sizes[key][:-2]]
            expected = [round(20 * start) + 2 * at for at in range(frames)]
            assert numbers_in(video) == expected if frames > 1 else start == 0
    assert {batch["__bucket__"][0] for batch in batches} == {1, 5, 9}
    assert assert_balanced(loader)["worst_crop"] == 0


def test_an_image_gets_the_pixels_that_decode_images_gives():
    data = of({"jpg": JPG}).compose(wp.bucket(wp.Buckets([(9, 9)]).with_frames([1]), 1))
    ((image,),), ((video,),) = (data.compose(s()) for s in (wp.decode_images, wp.decode_videos))
    assert torch.equal(video.pop("video")[:, 0], image.pop("image"))
    assert video == image | {"start_seconds": 0.0}


def test_a_start_is_new_in_each_pass_and_the_same_on_any_reader(tmp_path):
    (tmp_path / "0.tar").write_bytes(tar_bytes((f"{n}.mp4", clip_bytes(60)) for n in range(4)))
    stages = wp.bucket(WIDE.with_frames([2]), 1), wp.decode_videos()

    def starts(world_size):
        loaders = ranks(samples_of(tmp_path, *stages, passes=3), world_size)
        return sorted((s["__key__"], s["start_seconds"]) for r in loaders for (s,) in r)

    assert starts(1) == starts(2) and len(set(starts(1))) >= 10


def test_a_broken_clip_is_dropped_or_stood_in_for():
    good = clip_bytes(12)
    data, table = (
        of({"mp4": good}, {"mp4": good[:-40]}, {"mp4": clip_bytes(3)}),
        WIDE.with_frames([5]),
    )
    loader = wp.Loader(data.compose(wp.bucket(table, 3)))
    assert keys(loader) == ["0"] and loader.stats()["dropped"] == {"broken": 1, "too short": 1}
    unchecked = wp.bucket(table, 2, size=lambda sample: (12, 32, 64))
    loader = wp.Loader(data.compose(unchecked, wp.decode_videos(), wp.collate()))
    (batch,) = loader  # the second batch has no sound clip
    assert batch["__filler__"].tolist() == [False, True] and batch["__key__"] == ["0", "0"]
    assert batch["video"].shape == (2, 3, 5, 16, 32)
    assert assert_balanced(loader)["dropped"] == {"broken": 2}


@pytest.mark.parametrize(
    ("sample", "stages", "cause"),
    [
        ({"a.mp4": b"", "b.mp4": b""}, [], "several videos"),
        ({"mp4": b"", "video": 3}, [], "overwrite the video"),
        ({"mp4": b"", "start_seconds": 3}, [], "overwrite the start_seconds"),
        ({"jpg": JPG}, [wds.decode("pil")], "already"),
        ({"txt": b""}, [], "without an image or clip"),
    ],
)
def test_a_wrong_chain_is_an_error(sample, stages, cause):
    with pytest.raises(wp.PipelineError, match=cause):
        list(of(*[sample] * 20).compose(*stages, wp.decode_videos()))


def test_which_member_gives_the_size():
    clip, stated = clip_bytes(12), b'{"height": 7, "width": 7, "num_frames": 99}'
    sample = {"mp4": clip, "jpg": image_bytes(48, 24), "m4a": clip[:90], "json": stated}
    assert (wp.size_of(sample), wp.size_of(sample, "jpg")) == ((12, 32, 64), (48, 24))
    assert wp.size_of({"video": clip}) == (12, 32, 64)
    assert wp.size_of({"npy": b"", "json": stated}) == (99, 7, 7)
    assert type(pickle.loads(pickle.dumps(wp.size_of(sample)))) is tuple
    pair = {"left.mp4": clip, "right.mp4": clip_bytes(5)}
    with pytest.raises(wp.PipelineError, match="Say which one counts"):
        wp.size_of(pair)
    with pytest.raises(wp.PipelineError, match="Found no size"):
        wp.size_of({"txt": b""})
    table = WIDE.with_frames(range(1, 13), fps=15)
    for size in ("left.mp4", lambda sample: wp.size_of(sample, "left.mp4")):
        assert buckets(of(pair).compose(wp.bucket(table, 1, size=size))) == {"0": (6, 16, 32)}


@pytest.mark.parametrize("caption", [b"the wide view", b"set free", (b"G" + b"o" * 187) * 3])
def test_a_caption_is_never_taken_for_a_clip(caption):
    assert wp.size_of({"npy": b"", "txt": caption, "height": 4, "width": 6}) == (4, 6)


def test_a_table_without_frames_prefers_a_stated_size_and_gives_whole_clips():
    data = of({"mp4": clip_bytes(3)}, {"mp4": clip_bytes(4), "height": 9, "width": 9})
    loader = wp.Loader(data.compose(wp.bucket(TABLE, 1), wp.decode_videos()))
    with pytest.warns(UserWarning, match="given as .9, 9."):
        assert [s["video"].shape for (s,) in loader] == [(3, 3, 12, 24), (3, 4, 16, 16)]
    assert loader.stats()["wrong_size"] == 1 and loader.stats()["worst_crop"] == 0.5


def test_field_picks_one_of_several_clips():
    data = of({"left.mp4": clip_bytes(12), "right.mp4": clip_bytes(5)})
    (sample,) = data.compose(wp.decode_videos(field="right.mp4"))
    assert numbers_in(sample["video"]) == [0, 1, 2, 3, 4]
    assert sample["left.mp4"] == clip_bytes(12) and "right.mp4" not in sample


def test_filters_take_clips():
    data = of({"mp4": clip_bytes(5)}, {"mp4": clip_bytes(5, (32, 32))}, {"jpg": image_bytes(8, 16)})
    stage = wp.bucket(WIDE.with_frames([1, 5]), {(5, 16, 32): 1}, min_side=16, max_crop=0.2)
    loader = wp.Loader(data.compose(stage))
    assert keys(loader) == ["0"] and loader.stats()["dropped"] == {"max_crop": 1, "min_side": 1}


@pytest.mark.parametrize("with_sizes", [False, True])
def test_bytes_sidecars_scans_and_surveys_agree(tmp_path, with_sizes):
    sizes = write_clips(tmp_path, [14, 16], with_sizes=with_sizes)
    write_index(tmp_path)
    indexed = wds.DataPipeline(wp.walk_index(tmp_path / "index.json"), wp.read_addresses())
    ways = [in_order(tmp_path), addresses(tmp_path), addresses(tmp_path, scan=True)]
    for data in ways:
        assert {sample["__key__"]: wp.size_of(sample) for sample in data} == sizes
    for table in (TABLE, CLIP_TABLE):
        found = [buckets(data.compose(wp.bucket(table, 3))) for data in ways]
        assert found[0] == found[1] == found[2] and len(found[0]) == 30
    survey = wp.survey(indexed)
    assert all(wp.survey(data) == survey for data in ways)
    survey.save(tmp_path / "survey.json")
    assert wp.Survey.load(tmp_path / "survey.json") == survey
    surveyed = wp.bucket(CLIP_TABLE, 1, survey).rules.surveyed
    assert {key.bucket: n for key, n in surveyed.items()} == Counter(found[0].values())


def test_an_image_is_one_frame_whatever_its_json_says(tmp_path):
    (tmp_path / "0.tar").write_bytes(tar_bytes([("a.jpg", JPG), ("a.json", b'{"frames": 90}')]))
    write_index(tmp_path, "--fields", "frames")
    for data in (in_order(tmp_path), addresses(tmp_path), addresses(tmp_path, scan=True)):
        assert [*map(wp.size_of, data)] == [(32, 64)]


def test_a_scan_reads_only_the_tables_of_a_large_mp4(tmp_path):
    noise = list(np.random.default_rng(0).integers(0, 256, (30, 128, 128, 3), np.uint8))
    large = {
        kind: encode(noise, container=kind, options={"qp": "1"}) for kind in ("mp4", "matroska")
    }
    shard = tar_bytes((f"{n}.mp4", large["mp4"]) for n in range(12))
    (tmp_path / "0.tar").write_bytes(shard)
    (tmp_path / "1.tar").write_bytes(tar_bytes([("a.mkv", large["matroska"])]))
    with Files(tmp_path) as server:
        found = [wp.size_of(sample) for sample in addresses(f"{server.url}/0.tar", scan=True)]
        assert server.bytes_sent < len(shard) / 4
    found += [wp.size_of(sample) for sample in addresses(tmp_path / "1.tar", scan=True)]
    assert found == [(30, 128, 128)] * 13


@pytest.mark.parametrize("fps", ["30.0", "30000/1001", '"29,97"'])
def test_a_list_of_clips_states_their_lengths(tmp_path, fps):
    (tmp_path / "a.mp4").write_bytes(clip_bytes(30))
    (tmp_path / "b.jpg").write_bytes(JPG)
    rows = ["path,num_frames,fps,height,width", f"a.mp4,30,{fps},32,64", "b.jpg,1,,32,64"]
    (tmp_path / "list.csv").write_text("\n".join([*rows, "a.mp4,nan,30,32,64"]))
    records = wds.DataPipeline(wp.shards(tmp_path / "list.csv", passes=1), wp.read_records())
    data = records.compose(wp.bucket(CLIP_TABLE, 1), wp.fetch("path"), wp.decode_videos())
    loader = wp.Loader(data)
    assert [sample["video"].shape[1] for (sample,) in loader] == [9, 1]
    assert loader.stats()["dropped"] == {"broken": 1}
    (tmp_path / "list.csv").write_text("path,height,width\na.mp4,32,64\n")
    with pytest.raises(wp.PipelineError, match="also needs num_frames"):
        list(data)


def test_a_sidecar_of_the_first_release_does_not_cut_clips_to_one_frame(tmp_path):
    write_clips(tmp_path, [8], with_sizes=True)
    write_index(tmp_path)
    sidecar = json.loads((path := tmp_path / "000.tar.index.json").read_text())
    del sidecar["clips"], sidecar["no_picture"]
    path.write_text(json.dumps(sidecar))
    data = addresses(tmp_path, wp.bucket(CLIP_TABLE, 1), wp.fetch(), wp.decode_videos())
    with pytest.raises(wp.PipelineError, match="Run `wds-pipeline index` again"):
        list(data)


def test_without_pyav_only_what_needs_it_fails(tmp_path, command, monkeypatch):
    monkeypatch.setattr("pipeline.cli.inspect.summary._SIMULATED_SAMPLES", 400)
    write_clips(tmp_path, [30], with_sizes=True)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "av", None)
        data = in_order(tmp_path)
        assert len(keys(data.compose(wp.bucket(TABLE, 2, sync=wp.survey(data))))) == 30
        assert "is not known. Video needs PyAV" in command("index", tmp_path, "--jobs", 1)
        assert "Video needs PyAV" in command("inspect", tmp_path, "--report", tmp_path / "r.html")
        for samples in (data, addresses(tmp_path)):
            with pytest.raises(wp.PipelineError, match="Video needs PyAV"):
                list(samples.compose(wp.bucket(CLIP_TABLE, 2)))
        with pytest.raises(wp.PipelineError, match="Video needs PyAV"):
            wp.survey(of({"mkv": clip_bytes(3, container="matroska")}))
    with pytest.raises(wp.PipelineError, match="Run `wds-pipeline index` again"):
        list(addresses(tmp_path, wp.bucket(CLIP_TABLE, 2)))
    assert "not known" not in command("index", tmp_path, "--jobs", 1)
    assert len(keys(addresses(tmp_path, wp.bucket(CLIP_TABLE, 2)))) == 30


def test_index_counts_a_broken_clip_and_bucket_drops_it(tmp_path, command):
    members = [("a.mp4", clip_bytes(12)), ("b.mp4", clip_bytes(12)[:-9])]
    (tmp_path / "0.tar").write_bytes(tar_bytes(members))
    assert "1 of them broken" in command("index", tmp_path, "--jobs", 1)
    for table in (TABLE, CLIP_TABLE):
        loader = wp.Loader(addresses(tmp_path, wp.bucket(table, 1)))
        assert keys(loader) == ["a"] and loader.stats()["dropped"] == {"broken": 1}


@pytest.mark.parametrize("workers", [0, 2])
def test_ranks_agree_on_frames_too(clips, workers):
    samples = samples_of(clips)
    stage = wp.bucket(CLIP_TABLE, lambda size: 1 + (size[0] < 9), wp.survey(samples), buffer=6)
    data = samples.compose(stage, wp.decode_videos(), wp.collate())
    loaders = ranks(data, 3, num_workers=workers)
    (shapes,) = {tuple(batch["video"].shape for batch in take(r, 24)) for r in loaders}
    assert {shape[2] for shape in shapes} == {1, 5, 9}
    assert not any("broken" in assert_balanced(loader)["dropped"] for loader in loaders)


def test_inspect_shows_lengths_and_strips(clips, sizes, command, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.cli.inspect.summary._SIMULATED_SAMPLES", 400)
    (clips / "cut.tar").write_bytes(tar_bytes([("x.mp4", clip_bytes(12)[:-9])]))
    lengths = Counter(size[0] for size in sizes.values() if len(size) == 3)
    summary = json.loads(command("inspect", clips, "--json", "--frames", "9,17", "--fps", 10))
    assert summary["lengths"]["clips"] == lengths.total()
    assert summary["lengths"]["seconds"]["max"] == 1.2 and summary["lengths"]["fps"]["min"] == 20
    assert summary["too_short"] == 30 - lengths[24]
    assert {bucket["size"][0] for bucket in summary["buckets"]} == {9}
    assert any("cut short" in problem for problem in summary["problems"])
    printed = command("inspect", clips, "--report", tmp_path / "report.html")
    assert re.search(r"Lengths.*\n  frames +12 .* 24\n", printed)
    page = (tmp_path / "report.html").read_text()
    shown = {key: picture(data) for data, key in re.findall(r'base64,(.*?)" alt="(.*?)"', page)}
    strips = [shown[key] for key in shown if sizes[key] == (24, 24, 48)]
    assert "<h2>Lengths" in page and strips and any(len(sizes[key]) == 2 for key in shown)
    for strip in strips:
        assert numbers_in(torch.stack(strip.chunk(5, dim=2), dim=1)) == [0, 6, 12, 17, 23]
    assert "needs --frames" in command("inspect", clips, "--fps", 10, status=1)


def picture(text):
    image = Image.open(io.BytesIO(base64.b64decode(text)))
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)
