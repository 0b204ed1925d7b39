"""`join` of a folder: parallel folders, paired by key."""

import pickle
import unicodedata

import pytest
import webdataset as wds

import pipeline as wp
from tests.support.data import (
    assert_balanced,
    image_bytes,
    in_order,
    keys,
    members,
    take,
    tar_bytes,
)
from tests.support.layouts import jpeg, jsonl, parquet, write_files
from tests.support.s3 import storage_at
from tests.support.servers import Crowd, Proxy

KEYS = [f"{folder}/{number}" for folder in "xy" for number in range(12)]


def mask(key):
    return image_bytes(24, 48, "PNG") + key.encode()


@pytest.fixture
def root(tmp_path):
    for key in KEYS:
        files = {f"image/{key}.png": image_bytes(24, 48, "PNG"), f"mask/{key}.png": mask(key)}
        write_files(tmp_path, files | {f"captions/{key}.txt": f"of {key}\r\n"})
    return tmp_path


def images(root, *stages, **options):
    return wds.DataPipeline(wp.files(f"{root}/image", passes=1, **options), wp.split(), *stages)


@pytest.mark.parametrize("place", ["before fetch", "after fetch", "in batches"])
def test_masks_and_captions_from_parallel_folders(root, place):
    joins = wp.join(root / "mask"), wp.join(root / "captions")
    stages = {
        "before fetch": (*joins, wp.fetch(), wp.batch(4)),
        "after fetch": (wp.fetch(), *joins, wp.batch(4)),
        "in batches": (wp.batch(4), *joins, wp.fetch()),
    }[place]
    loader = wp.Loader(images(root, *stages), 2)
    samples = [sample for batch in loader for sample in batch]
    assert sorted(keys(samples)) == sorted(KEYS) and assert_balanced(loader)
    for sample in samples:
        key = sample["__key__"]
        assert (sample["mask.png"], sample["txt"]) == (mask(key), f"of {key}".encode())
    pairs = wp.decode_images(fields={"image": "bicubic", "mask": "nearest"}), wp.collate()
    (batch,) = take(images(root, *stages, *pairs), 1)
    assert batch["mask"].shape[-2:] == batch["image"].shape[-2:] == (24, 48)


def test_a_folder_on_a_store_is_read_concurrently_and_listed_once(root, s3):
    url = s3.new_bucket(root)
    with Proxy(s3.port) as proxy:
        stage = wp.join(f"{url}/mask", storage=storage_at(proxy.port))
        stage.config()
        proxy.requests.clear()
        proxy.crowd = Crowd(2, after=1)  # the first file shows how large they are
        found = list(images(root, pickle.loads(pickle.dumps(stage))))
        assert all(sample["mask.png"] == mask(sample["__key__"]) for sample in found)
        assert proxy.crowd.has_formed and len(proxy.requests) == len(KEYS)


def test_tars_are_joined_too(root):
    write_files(root, {"0.tar": tar_bytes((f"./{key}.jpg", jpeg(0)) for key in KEYS)})
    found = in_order(root / "0.tar").compose(wp.join(root / "mask"))
    assert [sample["mask.png"] for sample in found] == list(map(mask, KEYS))


@pytest.mark.parametrize(
    ("fields", "name"),
    [(["png"], None), (["mask.png"], "mask.png"), ({"png": "m.png"}, "m.png"), (["jpg"], None)],
)
def test_fields_choose_and_rename(root, fields, name):
    data = images(root, wp.fetch(), wp.join(root / "mask", fields=fields))
    if name:
        assert all(sample[name] == mask(sample["__key__"]) for sample in data)
    else:
        with pytest.raises(wp.PipelineError, match=r"would overwrite the png|no column 'jpg'"):
            list(data)


@pytest.mark.parametrize("is_fetched", [False, True])
def test_a_caption_that_an_image_has_is_replaced_only_on_purpose(root, is_fetched):
    write_files(root, {"image/x/1.txt": "own"})

    def captions(**options):
        stages = [wp.join(root / "captions", **options), wp.fetch()]
        return {s["txt"] for s in images(root, *(stages[::-1] if is_fetched else stages))}

    with pytest.raises(wp.PipelineError, match="would overwrite the txt"):
        captions()
    assert b"of x/1" in captions(fields={"txt": "txt"})


def test_a_missing_file_is_a_missing_row(root):
    (root / "mask/x/1.png").unlink()
    write_files(root, {"mask/README.md": ""})
    with pytest.raises(wp.PipelineError, match=r"mask/ has no row for sample 'x/1'.*look like 'y/"):
        list(images(root, wp.join(root / "mask")))
    loader = wp.Loader(images(root, wp.join(root / "mask", missing="drop")))
    assert len(list(loader)) == 23 and assert_balanced(loader)["dropped"] == {"no row": 1}
    kept = {s["__key__"]: members(s) for s in images(root, wp.join(root / "mask", missing="keep"))}
    assert kept["x/1"] == {"__key__": "x/1", "mask.png": None} and kept["x/10"]["mask.png"]
    (batch,) = images(root, wp.batch(24), wp.join(root / "mask", missing="drop"))
    assert len(batch) == 24 and sum("__filler__" in sample for sample in batch) == 1


APART = unicodedata.normalize("NFD", "é")


@pytest.mark.parametrize(
    ("own", "others", "expected"),
    [
        ("v1.2.jpg v1.jpg", "v1.2.png v1.png", {"v1_2": "m.png=v1.2.png", "v1": "m.png=v1.png"}),
        ("a.jpg", "a.jpg.png", {"a": "m.png=a.jpg.png"}),
        ("a.jpg", "a.depth.jpg a.zh.txt", {"a": "depth.jpg=a.depth.jpg zh.txt=a.zh.txt"}),
        ("a.jpg b.jpg", "a_x.png b_x.png", {"a": "x.png=a_x.png", "b": "x.png=b_x.png"}),
        ("a.jpg a_b.jpg", "a.png a_b.png", {"a": "m.png=a.png", "a_b": "m.png=a_b.png"}),
        ("a.jpg", "a.png a_64x48.png", {"a": "m.png=a.png"}),
        ("a.jpg b.jpg", "a.PNG b.jpg", {"a": "m.png=a.PNG", "b": "m.jpg=b.jpg"}),
        ("a.jpg a.webp", "a.png", {"a": "m.png=a.png", "a_": "m.png=a.png"}),
        ("é.jpg", f"{APART}.png", {"é": f"m.png={APART}.png"}),
        ("a.jpg", "a.caption a.txt a.npy", {"a": "npy=a.npy txt=a.txt"}),
    ],
)
def test_how_names_become_keys_and_fields(tmp_path, own, others, expected):
    write_files(tmp_path / "image", dict.fromkeys(own.split(), jpeg(0)))
    write_files(tmp_path / "m", {name: name for name in others.split()})
    found = {}
    for sample in map(members, images(tmp_path, wp.join(tmp_path / "m"))):
        key = sample.pop("__key__")
        found[key] = " ".join(f"{name}={sample[name].decode()}" for name in sorted(sample))
    assert found == expected


def test_an_image_with_two_rows_gets_its_mask_twice_and_a_namesake_does_not(tmp_path):
    rows = jsonl(*({"file_name": "a.jpg", "text": text} for text in "xy"))
    files = {"image/a.jpg": jpeg(0), "image/a_.jpg": jpeg(1), "image/metadata.jsonl": rows}
    write_files(tmp_path, files | {"mask/a.png": mask("a")})
    found = images(tmp_path, wp.join(tmp_path / "mask", missing="drop"), wp.fetch())
    assert sorted(sample["txt"] for sample in found) == [b"x", b"y"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({".keep": ""}, "holds no files"),
        ({"part-0.parquet": parquet([{"key": "a"}]), "_SUCCESS": ""}, "is a folder of tables"),
        ({"x/1.jpg.txt": "", "x/1.png.txt": ""}, "would both be the txt of 'x/1'"),
    ],
)
def test_a_folder_that_cannot_be_joined(root, files, message):
    with pytest.raises(wp.PipelineError, match=message):
        list(images(root, wp.join(write_files(root / "other", files), missing="keep")))


def test_a_resume_notices_other_files(root):
    def loader():
        return wp.Loader(images(root, wp.join(root / "mask"), wp.shuffle(5), wp.fetch()))

    seen = take(old := loader(), 7)
    write_files(root, {"mask/z.png": ""})
    with pytest.raises(wp.PipelineError, match="version"):
        loader().load_state_dict(old.state_dict())
    (new := loader()).load_state_dict(old.state_dict(), strict=False)
    seen += new
    assert sorted(sample["mask.png"] for sample in seen) == sorted(map(mask, KEYS))
