"""`files`: a folder of loose files as a source."""

import json
import pickle
import random
import shutil
from collections import Counter

import pytest
import webdataset as wds
from hypothesis import given
from hypothesis import strategies as st

import pipeline as wp
from pipeline.stages.sources.folder import grouping
from tests.support.breadth import LONG
from tests.support.clips import clip_bytes
from tests.support.data import (
    TABLE,
    assert_balanced,
    image_bytes,
    in_order,
    keys,
    members,
    plain,
    ranks,
    take,
)
from tests.support.layouts import jpeg, jsonl, write_files, write_image_folder, write_kohya
from tests.support.s3 import storage_at
from tests.support.servers import Crowd, Proxy

JPG, PNG = jpeg(0), image_bytes(6, 12, "PNG")
EVERY_KIND = {
    "a.jpg": JPG,
    "a.txt": "a cat".encode("utf-16"),
    "a.mask.png": PNG,
    "a.png": PNG,
    "a_.jpg": JPG,
    "v1.0/b c.JPG": JPG,
    "v1.0/b c.caption": "\ufeff猫",
    "clip.mp4": clip_bytes(3),
    "clip.jpg": JPG,
    "0.source.png": PNG,
    "0.target.png": PNG,
    "0.txt": "an edit",
    "hf/x.jpg": JPG,
    "hf/edges/x.png": PNG,
    "hf/metadata.CSV": 'file_name,text,control\nx.jpg,"one, two",edges/x.png\n./x.jpg,three,\n',
    "__MACOSX/a.jpg": "junk",
    "._a.jpg": "junk",
}


def loose(url, *stages, passes=1, **options):
    return wds.DataPipeline(wp.files(url, passes=passes, **options), wp.split(), *stages)


def by_key(samples):
    return {sample["__key__"]: members(sample) for sample in samples}


@pytest.fixture
def photos(tmp_path):
    write_files(tmp_path / "photos", {f"{n:02}.jpg": jpeg(n) for n in range(40)})
    return tmp_path / "photos"


def test_the_samples_are_those_that_pack_makes(tmp_path, command, s3):
    folder = write_files(tmp_path / "in", EVERY_KIND)
    command("pack", folder, tmp_path / "out", "--jobs", 1)
    packed = by_key(in_order(tmp_path / "out"))
    assert sorted(packed) == ["0", "a", "a_", "a__", "clip", "hf/x", "hf/x_", "v1_0/b c"]
    assert packed["a"] == {"__key__": "a", "jpg": JPG, "mask.png": PNG, "txt": b"a cat"}
    for url in (folder, f"{folder}/", folder.as_uri(), s3.new_bucket(tmp_path) + "/in"):
        assert by_key(loose(url, wp.fetch(), storage=s3.storage)) == packed
    assert [*map(members, loose(folder, shuffle=False))][:1] == [{"__key__": "a"}]


def test_a_relative_folder_with_dots_and_brackets(tmp_path, monkeypatch):
    every = write_image_folder(tmp_path / "set [1].v2", 3)
    monkeypatch.chdir(tmp_path / "set [1].v2")
    for url in (".", "../set [1].v2", "./train/.."):
        found = by_key(loose(url, wp.fetch()))
        assert [found[key]["txt"] for key in every] == [b"row 0", b"row 1", b"row 2"]


NAMES = st.builds(
    lambda parts, end: "".join(parts).strip("/.").replace("//", "/").replace("/.", "/") + end,
    st.lists(st.sampled_from(["a", "b", "1", ".", ".", "/", "-", "jpg"]), max_size=5),
    st.sampled_from(["a.jpg", "a.png", "a.txt", "a.mp4", "1.jpg", "a.jpg.txt", "a.json", "a"]),
)


@given(st.sets(NAMES, max_size=40))
def test_grouping_run_by_run_equals_grouping_all_at_once(names):
    names = sorted(names)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grouping, "_RUN_FILES", 1)
        runs = grouping.independent_runs(names)
    found = [group for run in runs for group in grouping.grouped(names[run.start : run.stop])]
    assert sorted(found, key=repr) == sorted(grouping.grouped(names), key=repr)


def test_names_that_only_begin_alike_do_not_make_one_long_run():
    assert len(grouping.independent_runs([f"frame.{n:04}.png" for n in range(3000)])) == 3


def test_each_pass_is_a_different_full_permutation(photos):
    every = keys(loose(photos, shuffle=False))
    assert every == [f"{n:02}" for n in range(40)]
    loader = wp.Loader(loose(photos, passes=2))
    first, second, other_seed = keys(loader), keys(loader), keys(loose(photos, seed=1))
    orders = [first[:40], first[40:], second[:40], other_seed]
    assert all(sorted(order) == every for order in orders) and len({*map(tuple, orders)}) == 4
    assert first == keys(loose(photos, passes=2))


@pytest.mark.parametrize("by", ["rank", "node", "local_rank"])
def test_a_pass_is_split_exactly(photos, by):
    data = wds.DataPipeline(wp.files(photos, passes=1), wp.split(by), wp.fetch())
    loaders = ranks(data, 4, ranks_per_node=2, num_workers=2 * (by == "rank"))
    shares = [keys(loader) for loader in loaders]
    assert [*map(len, shares)] == [10] * 4 and len({key for own in shares for key in own}) == 40
    assert all(assert_balanced(loader)["read"] == 10 for loader in loaders)
    if by == "node":
        assert {*shares[0], *shares[1]} == {*keys(loaders[0]), *keys(loaders[1])}


@pytest.mark.parametrize("layout", [(1, 0), (3, 0), (2, 2)])
def test_a_new_layout_loses_and_repeats_nothing(photos, layout):
    data = loose(photos, wp.shuffle(3), wp.fetch(), wp.bucket(TABLE, 2), passes=2)
    old = ranks(data, 4)
    seen = keys(take(loader, 1 + 2 * rank) for rank, loader in enumerate(old))
    states = [loader.state_dict() for loader in old]
    for loader in ranks(data, layout[0], num_workers=layout[1]):
        loader.load_state_dict(states)
        seen += keys(loader)
        assert assert_balanced(loader)["held"] == 0
    assert Counter(seen) == Counter(keys(loose(photos)) * 2)


def test_a_changed_folder_is_refused_and_then_followed(photos):
    def job():
        return loose(photos, wp.shuffle(4), wp.fetch(), passes=3)

    old = ranks(job(), 2)
    seen = Counter(keys(take(loader, 6) for loader in old))
    states = [loader.state_dict() for loader in old]
    gone = sorted({*keys(loose(photos))} - {*seen})[::2]
    for key in gone:
        (photos / f"{key}.jpg").unlink()
    write_files(photos, {f"new{n}.jpg": JPG for n in range(9)})
    with pytest.raises(wp.PipelineError, match="files: entries was '40 with"):
        ranks(job(), 2)[0].load_state_dict(states[0])
    new = ranks(job(), 3)
    for loader in new:
        loader.load_state_dict(states, strict=False)
        seen.update(keys(loader))
    assert sum(assert_balanced(loader)["dropped"].get("gone on resume", 0) for loader in new)
    assert {n for key, n in seen.items() if "new" not in key} == {3} and not seen.keys() & gone
    # A new file comes in the current pass only if it sorts after the saved position.
    assert {seen[f"new{n}"] for n in range(9)} == {2, 3}


def test_a_moved_folder_resumes_exactly_and_changed_metadata_is_noticed(tmp_path):
    def loader(folder):
        return wp.Loader(
            loose(folder, wp.fetch(), wp.shuffle(5), wp.decode_images("random", size=8))
        )

    write_image_folder(tmp_path / "one", 20)
    take(samples := iter(first := loader(tmp_path / "one")), 5)
    state, moved = first.state_dict(), loader(shutil.copytree(tmp_path / "one", tmp_path / "two"))
    moved.load_state_dict(state, strict=False)
    assert plain(list(moved)) == plain(list(samples))
    listed = tmp_path / "one/train/metadata.jsonl"
    listed.write_text(listed.read_text().replace("row 7", "row 8"))
    with pytest.raises(wp.PipelineError, match="entries was"):
        loader(tmp_path / "one").load_state_dict(state)


def test_a_buffer_before_the_split_may_change(photos):
    def job(size):
        return wds.DataPipeline(wp.files(photos, passes=1), wp.shuffle(size), wp.fetch())

    seen = take(old := wp.Loader(job(9)), 5)
    (new := wp.Loader(job(2))).load_state_dict(old.state_dict(), strict=False)
    assert sorted(keys([*seen, *new])) == keys(loose(photos, shuffle=False))
    assert assert_balanced(new)["read"] == 40


def test_kohyas_repeats_and_class_captions(tmp_path):
    folder = write_kohya(tmp_path)
    stages = wp.fetch(), wp.map_samples(lambda sample, rng: sample | {"roll": rng.random()})
    samples = list(loose(folder, *stages, kohya_repeats=True))
    counts = Counter(sample["txt"].decode() for sample in samples)
    assert counts == {"dog": 5} | {f"sks dog, pose {n}": 3 for n in range(4)}
    assert len({sample["roll"] for sample in samples}) == 17  # so each repeat gets its own crop
    assert len(list(loose(folder))) == 9
    assert len(list(loose(folder / "3_sks dog", kohya_repeats=True))) == 12
    write_files(folder, {"0_unused/a.jpg": JPG})
    assert len(list(loose(folder, kohya_repeats=True))) == 17
    for wrong in (tmp_path, tmp_path / "model"):
        with pytest.raises(wp.PipelineError, match=r"named like 10_name.*train_data_dir"):
            list(loose(wrong, kohya_repeats=True))
    write_files(folder, {"20240131123_trip/a.jpg": JPG})
    with pytest.raises(wp.PipelineError, match="FOLDER_SAMPLES"):
        list(loose(folder, kohya_repeats=True))


@pytest.mark.parametrize(
    "other", ["3_cat/masks/a.png", "3_cat/2_old/a.png", "masks/3_cat/a.png", "preview.png"]
)
def test_kohya_uses_only_the_images_directly_in_a_numbered_folder(tmp_path, other):
    folder = write_files(tmp_path / "2024_pets", {"3_cat/a.jpg": JPG, other: PNG})
    with pytest.warns(UserWarning, match="Left out the images in 1 folder"):
        assert keys(loose(folder, kohya_repeats=True)) == ["3_cat/a"] * 3


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["St.jpg", "St. Louis.jpg"], {"St": "jpg", "St_ Louis": "jpg"}),
        (["St.jpg", "St.txt", "St. Louis.mp4"], {"St": "jpg", "St_ Louis": "mp4"}),
        (["St.jpg", "St. Louis.jpg", "St. Louis.npy"], {"St": "jpg", "St_ Louis": "jpg npy"}),
        (["Wait.jpg", "Wait...what.jpg"], {"Wait": "jpg", "Wait___what": "jpg"}),
        (["v1.jpg", "v1.2 final.jpg"], {"v1": "jpg", "v1_2 final": "jpg"}),
        (["a.jpg", "a.2x.png", "a.Mask.png"], {"a": "2x.png jpg mask.png"}),
    ],
)
def test_a_dot_within_a_name_begins_no_field(tmp_path, names, expected):
    found = by_key(loose(write_files(tmp_path, dict.fromkeys(names, "x")), wp.fetch()))
    fields = {key: " ".join(sorted(own.keys() - {"__key__", "txt"})) for key, own in found.items()}
    assert fields == expected


def test_a_survey_and_a_mix_of_folders(tmp_path, photos):
    write_image_folder(tmp_path / "hf", 5)
    sources = {name: loose(tmp_path / name, wp.fetch(), passes=None) for name in ("photos", "hf")}
    samples = wds.DataPipeline(wp.mix(sources))
    data = samples.compose(wp.bucket(TABLE, 2, sync=wp.survey(samples, 50), buffer=12))
    one, other = ranks(data, 2, steps=10)
    assert [batch[0]["__bucket__"] for batch in one] == [batch[0]["__bucket__"] for batch in other]
    passes = {name: own["passes"] for name, own in one.stats()["sources"].items()}
    assert passes["photos"] == 0 and passes["hf"] >= 3


def test_a_spawned_worker_gets_the_listing(photos):
    source = wp.files(photos, passes=1)
    every = keys(wp.Loader(source))
    sent = pickle.dumps(source)
    shutil.rmtree(photos)
    assert keys(wp.Loader(pickle.loads(sent))) == every


def test_fetch_keeps_to_its_caps_on_a_store(tmp_path, s3):
    files = {f"{n}.{kind}": random.randbytes(9000) for n in range(30) for kind in ("jpg", "npy")}
    url = s3.new_bucket(write_files(tmp_path, files))
    with Proxy(s3.port, latency=0.02) as proxy:
        storage = storage_at(proxy.port)
        proxy.crowd = Crowd(2, after=1, suffix=".jpg")  # the first shows how large they are
        assert len(list(loose(url, wp.fetch(concurrency=4), storage=storage))) == 30
        assert proxy.crowd.has_formed and proxy.most_in_flight <= 4
        assert len(proxy.gets(".jpg")) == 30
        proxy.requests.clear()
        take(loose(url, wp.fetch(max_bytes=40_000), storage=storage), 2)
        assert len(proxy.gets(".jpg")) <= 4


def test_bad_files_are_counted_or_named(tmp_path):
    files = {f"{n}.jpg": JPG for n in range(4)} | {"0.txt": "café".encode("latin-1"), "1.jpg": ""}
    source = wp.files(write_files(tmp_path, files), passes=1)
    take(wp.Loader(source), 1)
    (tmp_path / "2.jpg").unlink()
    with pytest.raises(wp.PipelineError, match=r"2\.jpg does not exist.*missing='replace'"):
        list(wds.DataPipeline(source, wp.fetch()))
    stages = wp.fetch(missing="replace"), wp.decode_images(), wp.batch(2), wp.collate()
    loader = wp.Loader(wds.DataPipeline(source, *stages))
    assert keys(loader) == ["3", "3"]
    assert assert_balanced(loader)["dropped"] == {"missing": 1, "broken": 2}


@pytest.mark.parametrize(
    ("others", "has_no_captions"),
    [
        (["captions/a.txt"], True),
        (["captions.csv"], True),
        (["captions.xlsx"], True),
        (["captions.jsonl.gz"], True),
        (["images.txt"], True),
        (["b.heic"], False),
        (["b.wav", "b.txt"], False),
    ],
)
def test_files_and_pack_stop_where_data_would_be_lost(
    tmp_path, command, caplog, others, has_no_captions
):
    folder = write_files(tmp_path / "in", {"images/a.jpg": JPG, **dict.fromkeys(others, "x")})
    with pytest.raises(wp.PipelineError, match=rf"{others[0]}.*skip_unmatched=True") as error:
        list(loose(folder))
    cause = str(error.value).partition(". To read the rest")[0]
    assert cause in command("pack", folder, tmp_path / "out", status=1)
    assert keys(loose(folder, skip_unmatched=True)) == ["images/a"]
    assert f"Left out {len(others)} file(s) that belong to no image" in caplog.text
    if LONG or others == ["captions.csv"]:  # it is slow, and shows the same message for each
        assert cause in " ".join(command("inspect", folder).split())
    if has_no_captions:
        assert keys(loose(folder, caption_field="")) == ["images/a"]
        command("pack", folder, tmp_path / "out", "--caption-field", "", "--jobs", 1)


def test_a_caption_is_not_given_to_an_image_whose_name_only_begins_alike(tmp_path):
    with pytest.raises(wp.PipelineError, match=r"have no caption, such as St. Louis.*St\.txt"):
        list(loose(write_files(tmp_path, {"St. Louis.jpg": JPG, "St.txt": "a saint"})))


def test_a_state_loads_with_skip_unmatched(photos):
    seen = take(old := wp.Loader(loose(photos)), 5)
    write_files(photos, {"README.md": "", "LICENSE.txt": ""})
    assert wp.count(photos) == 40
    write_files(photos, {"notes.txt": ""})
    (new := wp.Loader(loose(photos, skip_unmatched=True))).load_state_dict(old.state_dict())
    assert sorted(keys([*seen, *new])) == [f"{n:02}" for n in range(40)]


def test_an_ambiguous_caption_column(tmp_path):
    row = {"file_name": "a.jpg", "short": "one", "long": "two"}
    write_files(tmp_path, {"a.jpg": JPG, "metadata.jsonl": jsonl(row)})
    with pytest.raises(wp.PipelineError, match=r"\['short', 'long'\] with caption_field="):
        list(loose(tmp_path))
    for column, caption in (("long", b"two"), ("", b"")):
        (sample,) = loose(tmp_path, wp.fetch(), caption_field=column)
        assert (sample["txt"], json.loads(sample["json"])) == (caption, row)


@pytest.mark.parametrize(
    ("files", "name", "message"),
    [
        ({}, "nothing", "nothing does not exist"),
        ({"a.jpg": JPG}, "a.jpg", "is a file, not a folder"),
        ({"0.tar": ""}, "", r"holds no images or clips: 0\.tar is a shard.*shards\(\)"),
        ({"a.heic": ""}, "", "a.heic is a HEIC image"),
        ({"a.jpg": JPG, "metadata.jsonl": '{"file_name": "a.jpg"}\n{"'}, "", r"jsonl, line 2: "),
        (
            {"a.jpg": JPG, "metadata.csv": "file_name,n\na.jpg,1,2"},
            "",
            r"csv, line 2: .*as JSON Lines$",
        ),
        ({"a.jpg": JPG, "metadata.jsonl": jsonl({"file_name": "pipe:ls"})}, "", "never a pipe"),
    ],
)
def test_a_folder_that_cannot_be_read(tmp_path, files, name, message):
    with pytest.raises(wp.PipelineError, match=message):
        list(loose(write_files(tmp_path, files) / name))


def test_wrong_chains_name_the_fix(photos):
    with pytest.raises(wp.PipelineError, match=r"Put fetch\(\) before"):
        list(loose(photos, wp.bucket(TABLE, 2), wp.fetch()))
    with pytest.raises(ValueError, match=r"Put fetch\(\) before"):
        list(loose(photos, wp.decode_images()))
    with pytest.raises(ValueError, match="no split"):
        wp.Loader(wp.files(photos), rank=0, world_size=2)
    with pytest.raises(ValueError, match=r"one folder.*mix\(\)"):
        wp.files([photos, photos])
