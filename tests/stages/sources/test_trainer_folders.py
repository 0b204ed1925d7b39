"""Folders as other tools leave them: each is read rightly, or refused with a cure that works."""

import io
import json
import re
import unicodedata
import zipfile

import numpy as np
import pytest
import webdataset as wds

import pipeline as wp
from pipeline.stages.sources.folder import second_look
from pipeline.storage.spellings import spellings_of
from tests.support.clips import clip_bytes
from tests.support.data import image_bytes, in_order, keys, members, take, tar_bytes
from tests.support.layouts import jpeg, jsonl, parquet, write_files

JPG, OTHER, PNG = jpeg(0), jpeg(1), image_bytes(6, 12, "PNG")
UNLIKELY = [f"{n * 7919:06}" for n in range(1, 13)]


def npz(height=4, width=6):
    np.savez(output := io.BytesIO(), latents=np.zeros((4, height, width), np.float32))
    return output.getvalue()


def loose(url, *stages, **options):
    return wds.DataPipeline(wp.files(url, False, 1, **options), wp.fetch(), *stages)


def by_key(samples):
    return {sample.pop("__key__"): sample for sample in map(members, samples)}


def named(names):
    """Returns the files for these names, which are separated by spaces."""
    contents = {"jpg": JPG, "png": PNG, "mp4": clip_bytes(3), "npz": npz()}
    return {name: contents.get(name.rpartition(".")[2], "text") for name in names.split()}


def each(template, names=("1", "2")):
    return " ".join(template.replace("#", name) for name in names)


@pytest.fixture
def read(tmp_path, command):
    """Writes the files, and returns the samples of `files`, which must be those of `pack`."""

    def read(files):
        folder = write_files(tmp_path / "in", files)
        command("pack", folder, tmp_path / "out", "--jobs", 1)
        found = by_key(loose(folder))
        assert found == by_key(in_order(tmp_path / "out"))
        assert wp.count(folder) == len(found)
        for sample in found.values():
            sample.pop("json", None)
        return found

    return read


@pytest.fixture
def refusal(tmp_path, command):
    """Writes the files, and returns the message with which `files` and `pack` stop."""

    def refusal(files):
        folder = write_files(tmp_path / "in", files)
        with pytest.raises(wp.PipelineError) as error:
            list(loose(folder))
        message = str(error.value)
        assert message in command("pack", folder, tmp_path / "out", status=1)
        assert len(message.replace(str(folder), "")) < 400
        return message

    return refusal


def table(kind, rows):
    if kind == "csv":
        return "".join(",".join(row) + "\n" for row in [rows[0], *(r.values() for r in rows)])
    return parquet(rows) if kind == "parquet" else jsonl(*rows)


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_a_row_with_two_files_is_one_sample(read, kind):
    rows = [{"input_file_name": "a.jpg", "output_file_name": "out/b.png", "text": "an edit"}]
    found = read({"a.jpg": JPG, "out/b.png": PNG, f"metadata.{kind}": table(kind, rows)})
    fields = {"input_file_name.jpg": JPG, "output_file_name.png": PNG, "txt": b"an edit"}
    assert found == {"a": fields}


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_a_row_with_a_list_of_files_is_one_sample(read, kind):
    rows = [
        {"file_names": ["a.jpg", None, "b.png"], "text": "two"},
        {"file_names": ["b.png"] * 11 + ["c.jpg"], "text": "twelve"},
    ]
    found = read(
        {"a.jpg": JPG, "b.png": PNG, "c.jpg": OTHER, f"metadata.{kind}": table(kind, rows)}
    )
    assert found == {
        "a": {"file_names": [JPG, None, PNG], "txt": b"two"},
        "b": {"file_names": [PNG] * 11 + [OTHER], "txt": b"twelve"},
    }


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("names", [["a.jpg"], ["a.jpg", "b c.jpg"]])
def test_rows_with_only_a_file_name(read, kind, names):
    rows = [{"file_name": name} for name in names]
    found = read(dict.fromkeys(names, JPG) | {f"metadata.{kind}": table(kind, rows)})
    assert found == {name[:-4]: {"jpg": JPG, "txt": b""} for name in names}


def test_one_column_as_a_spreadsheet_pads_it(read):
    found = read({"a.jpg": JPG, "metadata.csv": "File Name,\r\na.jpg,\r\n"})
    assert found == {"a": {"jpg": JPG, "txt": b""}}


def test_a_thumbnail_is_not_promoted_if_the_other_files_are_missing(tmp_path, command):
    rows = jsonl({"big": "gone.mp4", "small": "a.jpg", "text": "x"})
    write_files(tmp_path, {"a.jpg": JPG, "l.jsonl": rows})
    assert "--path-field" in command("pack", tmp_path / "l.jsonl", tmp_path / "out", status=1)


PAIRS = {
    "masks": (each("image/x/#.jpg mask/x/#.png"), "mask.png"),
    "one mask of many": (each("images/#.png", "123") + " masks/1.png", "masks.png"),
    "captioned": (each("img/#.jpg img/#.txt other/#.jpg"), "other.jpg"),
    "copied captions": (each("img/#.jpg img/#.txt masks/#.jpg masks/#.txt"), None),
    "controls": (each("#.jpg #.txt _controls/#.depth.jpg"), "depth.jpg"),
    "labels": (each("#.jpg #.txt #-masklabel.png"), "masklabel.png"),
    "nested labels": (each("x/#.jpg x/#_mask.png"), "mask.png"),
    "thumbnails": (each("videos/#.mp4 thumbnails/#.jpg"), "thumbnails.jpg"),
    "sized copies": (each("p#.jpg p#-150x150.png"), None),
    "pascal": (each("JPEGImages/#.jpg SegmentationClass/#.png"), "segmentationclass.png"),
    "splits": (each("train/images/#.png train/ann/#.png"), "ann.png"),
    "prefixes": (each("img_#.jpg mask_#.png"), None),
    "a folder each": (each("#/image.jpg #/mask.png"), None),
    "both named": (each("#_sat.jpg #_mask.png"), None),
    "numbered depths": (each("r_#.png r_#_depth_0001.png"), None),
    "any word": (each("#.png #_alpha.png"), "alpha.png"),
    "a part's masks": (each("faces/#.jpg hair_masks/0#.png"), None),
    "unrelated names": (each("photos/#.jpg thumbs/x#x.jpg"), None),
}


@pytest.mark.parametrize(("names", "field"), PAIRS.values(), ids=PAIRS)
def test_a_mask_or_thumbnail_is_never_a_sample(refusal, tmp_path, names, field):
    message = refusal(named(names))
    assert "look like masks or thumbnails" in message and "skip_unmatched=True (--skip" in message
    owners = [name for name in names.split() if name.endswith(names.split()[0][-4:])]
    kept = list(loose(tmp_path / "in", skip_unmatched=True))
    assert len(kept) == (3 if "3" in names else 2)
    assert all(any(o.startswith(f"{sample['__key__']}.") for o in owners) for sample in kept)
    assert not re.search("mask|other|control|thumb|150|Segm|ann|depth|alpha", " ".join(keys(kept)))
    everything = wp.count(wp.files(tmp_path / "in", all_images=True))
    assert everything == len([name for name in names.split() if not name.endswith("txt")])
    if field:
        source, joined = re.search(r"use (files\(.*\)) with (join\(.*?)\)\. ", message).groups()
        stages = eval(f"wp.{source}"), wp.fetch(), eval(f"wp.{joined}, missing='drop')")
        (sample,) = take(wds.DataPipeline(*stages), 1)
        assert sample[field] in (JPG, PNG) and len(members(sample)) == 4


@pytest.mark.parametrize(
    "names",
    [
        each("a/#.jpg b/#.png"),
        each("source/#.png target/#.png"),
        each("A/#.jpg B/#.jpg", UNLIKELY),
        each("#.jpg #.png #.txt"),
        each("images/#.jpg images_2/#.jpg"),
        each("dogs/#.jpg dogs_masks/#.jpg"),
        each("train_HR/#.png train_LR/X2/#x2.png"),
    ],
)
def test_images_that_may_be_pairs_need_the_users_word(refusal, tmp_path, command, names):
    assert refusal(named(names)).endswith("pass all_images=True (--all-images).")
    with pytest.raises(wp.PipelineError, match="halves of pairs"):  # which half would it skip?
        list(loose(tmp_path / "in", skip_unmatched=True))
    images = [name for name in names.split() if not name.endswith("txt")]
    assert len(list(loose(tmp_path / "in", all_images=True))) == len(images)
    command("pack", tmp_path / "in", tmp_path / "out", "--all-images", "--jobs", 1)
    assert wp.count(tmp_path / "out") == len(images)


def test_no_cure_for_masks_loses_the_captions_in_a_table(refusal, tmp_path):
    rows = jsonl(*({"file_name": f"images/{n}.jpg", "text": "x"} for n in "12"))
    files = named(each("images/#.jpg masks/#.png"))
    assert "train.jsonl. If it lists the images" in refusal(files | {"train.jsonl": rows})
    (tmp_path / "in/train.jsonl").unlink()
    assert "in a column of the metadata" in refusal({"metadata.jsonl": rows})
    found = loose(tmp_path / "in", all_images=True)
    assert [sample["txt"] for sample in found] == [b"x", b"x", b"", b""]


@pytest.mark.parametrize("names", ["a.jpg b.mask.png", "a.jpg a.txt b.txt b.mask.png"])
def test_a_mask_whose_image_was_deleted_is_no_sample(refusal, tmp_path, names):
    assert "masks or thumbnails, such as b.mask.png" in refusal(named(names))
    assert keys(loose(tmp_path / "in", skip_unmatched=True)) == ["a"]


def test_having_no_captions_does_not_make_masks_samples(tmp_path):
    write_files(tmp_path, named(each("image/#.jpg mask/#.png")))
    with pytest.raises(wp.PipelineError, match="look like masks"):
        list(loose(tmp_path, caption_field=""))


def test_a_mask_beside_its_image_stops_kohyas_folders_too(tmp_path):
    write_files(tmp_path, named("2_masks/1.jpg 3_cat/1.png 3_cat/2.png 3_cat/1-masklabel.png"))
    with pytest.raises(wp.PipelineError, match=r"1 image\(s\).* 3_cat/1-masklabel"):
        list(loose(tmp_path, kohya_repeats=True))
    assert wp.count(wp.files(tmp_path, kohya_repeats=True, skip_unmatched=True)) == 8


@pytest.mark.parametrize(
    "names",
    [
        each("cat/#.jpg dog/#.jpg", map(str, range(30))),
        each("train/cat/cat_#.jpg train/dog/dog_#.jpg val/cat/cat_#.jpg", map(str, range(12))),
        each("cat/#.jpg dog/#.png", "13") + " " + each("cat/#.png dog/#.jpg", "24"),
        each("with_mask/#.jpg without_mask/#.jpg"),
        each("#/front.jpg #/back.jpg"),
        each("images/thumbs_up/#.jpg images/gas_mask/#.jpg images/fist/#.jpg"),
        each("wall_#_1920x1080.jpg cat_#.jpg"),
        each("#/image.jpg", map(str, range(25))) + " 25/image.png",
        each("cat/#.jpg cat/#.txt dog/#.png dog/#.txt"),
        each("backpack/#.jpg backpack_dog/#.jpg"),
        each("10_cat/#.jpg 10_cat/#.txt 5_dog/#.png"),
        "gas_mask.jpg depth_of_field.jpg sky_1920x1080.jpg cat.jpg",
    ],
)
def test_ordinary_folders_are_not_taken_for_pairs(tmp_path, names):
    images = [name for name in names.split() if not name.endswith("txt")]
    assert len(list(loose(write_files(tmp_path, named(names))))) == len(images)


def test_the_hidden_folders_of_network_drives_are_ignored(tmp_path, s3):
    junk = "@eaDir/a.jpg/SYNOPHOTO_THUMB_M.jpg x/@eaDir/b.jpg/SYNOPHOTO_THUMB_S.jpg #recycle/c.jpg"
    write_files(tmp_path / "photos", named(f"a.jpg x/b.jpg {junk}"))
    tar = tar_bytes([("a.txt", b"")])
    write_files(tmp_path / "tars", {"0.tar": tar, "#recycle/1.tar": tar})
    for root in (tmp_path, s3.new_bucket(tmp_path)):
        assert keys(loose(f"{root}/photos", storage=s3.storage)) == ["a", "x/b"]
        for pattern in ("tars", "tars/**/*.tar"):
            assert wp.count(f"{root}/{pattern}", storage=s3.storage) == 1


@pytest.mark.parametrize(
    "names",
    [
        each("images/x/#.jpg captions/x/#.txt"),
        each("#.jpg captions/#.caption"),
        each("#.jpg #_caption.txt"),
    ],
)
def test_captions_in_a_parallel_folder_are_refused_with_the_join(refusal, names):
    source, joined = re.search(r"use (.*) with (join.*?\))\. ", refusal(named(names))).groups()
    data = wds.DataPipeline(eval(f"wp.{source}"), wp.fetch(), eval(f"wp.{joined}"))
    assert [sample["txt"] for sample in take(data, 2)] == [b"text"] * 2


@pytest.mark.parametrize("key", ["x/a.jpg", "x/a"])
def test_captions_in_one_file_are_refused_with_the_way_to_read_them(refusal, tmp_path, key):
    message = refusal({"x/a.jpg": JPG, "captions.json": json.dumps({key: {"caption": "a cat"}})})
    assert "captions.json. If it lists the images" in message and "or join() it" in message
    captions = wp.join(tmp_path / "in/captions.json", "file_name", {"caption": "txt"})
    (sample,) = loose(tmp_path / "in", captions, caption_field="")
    assert sample["txt"] == "a cat"


COMPOSED, APART = (unicodedata.normalize(form, "café.png") for form in ("NFC", "NFD"))


@pytest.mark.parametrize(
    ("written", "stored"),
    [
        ("img\\a.png", "img/a.png"),
        (".\\img\\a.png", "img/a.png"),
        ("img\\x\\..\\a.png", "img/a.png"),
        (COMPOSED, APART),
        (APART, COMPOSED),
        (f"é\\{COMPOSED}", f"é/{APART}"),
        ("img\\a.png", "img\\a.png"),
    ],
)
def test_paths_from_another_operating_system(tmp_path, command, s3, written, stored):
    row = {"file_name": written, "mask": written.replace(".png", "2.png"), "text": "x"}
    files = {stored: PNG, stored.replace(".png", "2.png"): JPG, "metadata.jsonl": jsonl(row)}
    write_files(tmp_path / "données", files)
    for root in (tmp_path, s3.new_bucket(tmp_path)):
        folder, storage = f"{root}/données", s3.storage
        records = wp.shards(f"{folder}/metadata.jsonl", passes=1, storage=storage)
        (fetched,) = wds.DataPipeline(records, wp.read_records(), wp.fetch("file_name"))
        (sample,) = loose(folder, storage=storage)
        assert (fetched["png"], sample["png"], sample["mask.png"]) == (PNG, PNG, JPG)
    command("pack", tmp_path / "données/metadata.jsonl", tmp_path / "out", "--jobs", 1)
    (packed,) = in_order(tmp_path / "out")
    assert (packed["png"], packed["mask.png"]) == (PNG, JPG)


def test_no_spelling_is_tried_twice():
    assert list(spellings_of("/data/a.png")) == ["/data/a.png"]
    assert list(spellings_of(f"/data/{COMPOSED}")) == [f"/data/{COMPOSED}", f"/data/{APART}"]


def test_backslashes_do_not_lead_out_of_the_folder(tmp_path):
    row = {"file_name": "a.jpg", "other": "..\\secret.jpg"}
    write_files(tmp_path, {"in/a.jpg": JPG, "secret.jpg": OTHER, "in/metadata.jsonl": jsonl(row)})
    (sample,) = loose(tmp_path / "in")
    assert OTHER not in sample.values()


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("a.npz a.txt b.npz b.txt b.json", {"a": "npz", "b": "json npz"}),
        ("gas.npz gas.txt gas_mask.npz gas_mask.txt", {"gas": "npz", "gas_mask": "npz"}),
        ("a.npz b.npz", {"a": "npz", "b": "npz"}),
        ("a.jpg b.npz b.txt a.txt c.npz", {"a": "jpg", "b": "npz"}),
        ("a.jpg a_0640x0480_flux.npz a_flux_te.npz", {"a": "flux.npz flux_te.npz jpg"}),
        ("a.mp4 a_00000-025_0640x0480_wan.npz", {"a": "mp4 wan.npz"}),
        ("a.jpg a_1.jpg a_1_0640x0480_sd.npz", {"a": "jpg", "a_1": "jpg sd.npz"}),
        ("a.jpg a_64x48_sd.npz a_32x24_sd.npz", {"a": "32x24_sd.npz 64x48_sd.npz jpg"}),
        ("a.txt a_0640x0480_flux.npz a_flux_te.npz", {"a": "flux.npz flux_te.npz"}),
        ("a_0640x0480_wan.npz a_wan_te.npz", {"a": "wan.npz wan_te.npz"}),
        ("0.latent.npz 0.text.npz v1.2.npz", {"0": "latent.npz text.npz", "v1_2": "npz"}),
        ("z.npz z_1.npz z_b.npz", {"z": "npz", "z_1": "npz", "z_b": "npz"}),
        ("a.jpg _latent_cache/a_Zm9v.npz", {"a": "jpg"}),
    ],
)
def test_arrays_are_samples_or_belong_to_one(tmp_path, read, names, expected):
    read(named(names))
    found = by_key(loose(tmp_path / "in"))
    assert {key: " ".join(sorted(own.keys() - {"txt"})) for key, own in found.items()} == expected


def test_a_folder_of_latents_is_bucketed_and_inspected(tmp_path, command):
    for n in range(8):
        write_files(tmp_path, {f"{n}_{n + 1}40x0480_flux.npz": npz(4, 6 + n % 2), f"{n}.txt": "x"})
    stages = wp.bucket(wp.Buckets.exact(), 4, size="flux.npz"), wp.decode_tensors(), wp.collate()
    shapes = [batch["flux.npz"]["latents"].shape for batch in loose(tmp_path, *stages)]
    assert shapes == [(4, 4, 4, 6), (4, 4, 4, 7)]
    summary = json.loads(command("inspect", tmp_path, "--json"))
    assert not summary["problems"] and summary["sizes"]["width"]["max"] == 7
    assert "size='flux.npz'), which makes 2 bucket(s)" in summary["advice"][0]


def test_a_state_still_loads_after_a_trainer_has_written_its_caches(tmp_path):
    write_files(tmp_path, named(each("#.jpg", "abc")))
    take(old := wp.Loader(loose(tmp_path)), 1)
    write_files(tmp_path, named(each("#_0640x0480_flux.npz", "abc")))
    (new := wp.Loader(loose(tmp_path))).load_state_dict(old.state_dict())
    assert [(sample["__key__"], "flux.npz" in sample) for sample in new] == [
        ("b", True),
        ("c", True),
    ]


def test_a_file_whose_name_says_nothing_is_known_by_its_bytes(read):
    files = {"a": JPG, "a.txt": "one", "b.image": PNG, "c.2020.05": clip_bytes(3), "d": npz()}
    files |= {"c.2020.05.txt": "three", "d.txt": "four", "e.jpg": JPG, "e.orig": JPG}
    files |= {"LICENSE": "words", "f.jpg.part": JPG, "GL01.LRV": clip_bytes(3), "model.bin": npz()}
    assert read(files) == {
        "a": {"jpg": JPG, "txt": b"one"},
        "b": {"png": PNG, "txt": b""},
        "c_2020_05": {"mp4": clip_bytes(3), "txt": b"three"},
        "d": {"npz": npz(), "txt": b"four"},
        "e": {"jpg": JPG, "orig": JPG, "txt": b""},
    }


def test_rows_may_name_files_without_an_extension(read, tmp_path):
    rows = jsonl({"file_name": "a", "mask_file_name": "b", "text": "x"})
    found = read({"a": JPG, "b": PNG, "metadata.jsonl": rows})
    assert found == {"a": {"jpg": JPG, "mask_file_name.png": PNG, "txt": b"x"}}
    records = wp.shards(tmp_path / "in/metadata.jsonl", passes=1), wp.read_records()
    (sample,) = wds.DataPipeline(*records, wp.fetch("file_name"))
    assert sample["jpg"] == JPG


@pytest.mark.parametrize("others", [0, 100])
def test_not_all_of_very_many_alike_files_are_opened(tmp_path, monkeypatch, others):
    write_files(tmp_path, {f"{n:03}": JPG if n >= others else "words" for n in range(400)})
    opened, open_file = [], second_look.open_file
    monkeypatch.setattr(second_look, "open_file", lambda *a: opened.append(a) or open_file(*a))
    assert wp.count(tmp_path) == 400 - others
    assert len(opened) > 400 if others else len(opened) < 100


@pytest.mark.parametrize("extension", ["ts", "3gp", "mpg", "flv", "xyz", "pdf"])
def test_a_captioned_file_is_never_left_out_in_silence(tmp_path, extension):
    write_files(tmp_path, named(f"a.mp4 a.txt b.{extension} b.txt"))
    if extension in ("xyz", "pdf"):
        with pytest.raises(wp.PipelineError, match=rf"b\.{extension} is not an image"):
            list(loose(tmp_path))
    else:
        assert keys(loose(tmp_path)) == ["a", "b"]


def test_the_remains_of_a_deleted_image_do_not_stop_the_run(read):
    assert list(read(named("a.jpg a.txt a.tags b.txt b.tags notes.txt notes.md"))) == ["a"]


@pytest.mark.parametrize("unpacked", [{}, {"a.jpg": JPG}])
def test_an_archive_that_the_rows_point_into_is_named(refusal, tmp_path, command, unpacked):
    with zipfile.ZipFile(output := io.BytesIO(), "w") as archive:
        archive.writestr("b.jpg", JPG)
    rows = jsonl(*({"file_name": name, "text": "x"} for name in ("a.jpg", "b.jpg")))
    message = refusal({"images.zip": output.getvalue(), "metadata.jsonl": rows, **unpacked})
    assert "images.zip is an archive" in message and "Unpack it" in message
    assert "images.zip is" in command("inspect", tmp_path / "in", status=0 if unpacked else 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["a\nb", "a\nb\n", "a\r\nb\r\n", "a\r\nb\r\n \r\n", "a\rb\r"])
def test_a_caption_is_the_same_whatever_its_line_ends(tmp_path, text, encoding):
    files = {"a.jpg": JPG, "a.txt": text.encode(encoding)}
    write_files(tmp_path, {"0.tar": tar_bytes(files.items())})
    (sample,) = loose(write_files(tmp_path / "in", files))
    (batch,) = in_order(tmp_path / "0.tar").compose(wp.batch(1), wp.collate())
    assert (sample["txt"], batch["txt"]) == (b"a\nb", ["a\nb"])


def test_inspect_names_every_file_that_would_stop_a_run_once(tmp_path, command):
    files = named(each("#.jpg #.txt masks/#.png", ["one", "two"]) + " x.xyz x.txt y.xyz y.txt")
    files |= {"p.heic": "", "q.heic": "", "r.psd": "", "cut.jpg": JPG[:-200], "cut.txt": "x"}
    files |= {"empty.jpg": "", "empty.txt": "x", "void.jpg": "", "void.txt": "x"}
    files |= {"bad.npz": "PK", "bad.txt": "x"}
    printed = command("inspect", write_files(tmp_path, files))
    wrong = "masks/one.png masks/two.png x.xyz y.xyz p.heic q.heic r.psd"
    for name in f"{wrong} cut.jpg empty.jpg void.jpg bad.npz".split():
        assert printed.count(name) == 1, name
