"""`decode_images(into=)` and `size_of`, for samples with any number of further images."""

import io
import json
import math

import psutil
import pytest
import torch
import webdataset as wds
from PIL import Image

import pipeline as wp
from tests.support.data import (
    SHAPES,
    TABLE,
    assert_balanced,
    encoded,
    image_bytes,
    in_order,
    plain,
    ranks,
    samples_of,
    take,
    write_index,
)
from tests.support.images import gradient
from tests.support.jobs import source, write_samples
from tests.support.layouts import jsonl, parquet, write_files
from tests.support.parts import count_references, edit, number_of, reference_sizes

REFS = wp.decode_images(field="ref*", into="refs")


def opened(data):
    return Image.open(io.BytesIO(data))


def sizes(images):
    return [None if image is None else tuple(image.shape[1:]) for image in images]


def test_a_pattern_gives_its_images_in_natural_order_and_touches_nothing_else():
    names = ["ref.jpg", "ref1.png", "ref2.jpg", "ref10.jpg", "ref_a.jpg"]
    images = {name: image_bytes(8, 8 + at) for at, name in enumerate(names)}
    others = {"jpg": image_bytes(9, 9), "ref1.txt": b"a cat", "ref2.bin": b"\1", "ref_by": "me"}
    sample = dict(reversed(images.items())) | others
    (decoded,) = source([sample], REFS)
    expected = [(8, width) for width in range(8, 13)]
    assert sizes(decoded.pop("refs")) == wp.size_of(sample, "ref*") == expected
    assert decoded == others | {"__key__": "0"}
    assert wp.size_of(sample, "REF?") == wp.size_of(sample, "ref[12].*") == [(8, 9), (8, 10)]
    assert wp.size_of(sample, "other*") == []


def test_each_takes_its_own_nearest_size_and_the_pixels_of_a_main_image():
    exif = Image.Exif()
    exif[0x0112] = 6
    files = [image_bytes(*size) for size in SHAPES] + [encoded(gradient(24, 48), exif=exif)]
    sample = {"refs": files, "__bucket__": (5, 5)}
    (decoded,) = source([sample], wp.decode_images(field="refs", into="refs", size=TABLE))
    assert wp.size_of(sample, "refs") == [*SHAPES, (48, 24)]
    assert sizes(decoded["refs"]) == [(16, 16), (12, 24), (24, 12), (24, 12)]
    mains = source([{"jpg": data} for data in files], wp.decode_images(size=TABLE))
    assert plain(decoded["refs"]) == [plain(main["image"]) for main in mains]


def test_a_single_field_gives_a_tensor_that_is_stacked():
    samples = [{"jpg": image_bytes(32, 32), "face.png": image_bytes(*own)} for own in SHAPES]
    face = wp.decode_images(field="face", into="face", size=8)
    (batch,) = source(samples, wp.batch(3), face, wp.decode_images(), wp.collate())
    assert batch["face"].shape == (3, 3, 8, 8) and batch["original_size"] == [(32, 32)] * 3


def as_tars(folder):
    write_samples(folder, [12], edit)
    return in_order(folder), "ref*"


def as_addresses(folder):
    as_tars(folder)
    write_index(folder)
    return wds.DataPipeline(wp.shards(folder, passes=1), wp.read_addresses()), "ref*"


def as_scan(folder):
    as_tars(folder)
    return wds.DataPipeline(wp.shards(folder, passes=1), wp.read_addresses(scan=True)), "ref*"


def as_parquet(folder):
    rows = []
    for number in range(12):
        cells = [{"bytes": image_bytes(*size), "path": None} for size in reference_sizes(number)]
        rows.append({"target": image_bytes(32, 32), "refs": None if number == 4 else cells})
    write_files(folder, {"0.parquet": parquet(rows)})
    return wds.DataPipeline(wp.shards(folder, passes=1), wp.read_records()), "refs"


def as_paths(folder, has_gaps=False):
    write_files(folder, {f"{h}x{w}.jpg": image_bytes(h, w) for h, w in SHAPES})
    lists = [[f"{h}x{w}.jpg" for h, w in reference_sizes(number)] for number in range(12)]
    rows = [{"target": "32x32.jpg", "refs": own} for own in lists]
    if has_gaps:
        rows[4]["refs"] = None
        del rows[8]["refs"]
    write_files(folder, {"rows.jsonl": jsonl(*rows)})
    records = wds.DataPipeline(wp.shards(folder / "rows.jsonl", passes=1), wp.read_records())
    return records.compose(wp.fetch(["target", "refs"])), "refs"


def as_written_lists(folder):
    samples, _ = as_parquet(folder / "table")
    wp.write(samples, folder / "tars/{shard}.tar")
    return wds.DataPipeline(wp.shards(folder / "tars", passes=1), wp.read_addresses()), "refs"


def as_written_paths(folder):
    samples, _ = as_paths(folder / "list")
    wp.write(samples, folder / "tars/{shard}.tar")
    return in_order(folder / "tars"), "refs"


@pytest.mark.parametrize(
    "write",
    [as_tars, as_addresses, as_scan, as_parquet, as_paths, as_written_lists, as_written_paths],
)
@pytest.mark.parametrize("is_main_first", [False, True])
def test_every_way_to_store_them_gives_the_same(tmp_path, write, is_main_first):
    samples, field = write(tmp_path)
    expected = list(map(reference_sizes, range(12)))
    assert [wp.size_of(sample, field) for sample in samples] == expected
    assert [wp.size_of(sample, "re?*") for sample in samples] == expected
    stages = [wp.decode_images(field=field, into="refs"), wp.decode_images(field="target", size=8)]
    fetch = [wp.fetch()] if samples.pipeline[-1].kind == "read_addresses" else []
    stages = stages[::-1] if is_main_first else stages
    (batch,) = samples.compose(wp.batch(12), *fetch, *stages, wp.collate(["image", "refs"]))
    assert list(map(sizes, batch["refs"])) == expected and batch["image"].shape == (12, 3, 8, 8)


def test_rows_without_a_list_of_paths_have_no_images(tmp_path, command):
    fetched, _ = as_paths(tmp_path / "list", has_gaps=True)
    command("pack", tmp_path / "list/rows.jsonl", tmp_path / "tars", "--path-field", "target")
    for samples in (fetched, in_order(tmp_path / "tars")):
        decoded = samples.compose(wp.decode_images(field="refs", into="refs"))
        found = [sizes(sample["refs"]) for sample in decoded]
        assert sorted(found) == sorted(map(reference_sizes, range(12)))


@pytest.mark.parametrize("are_paths", [False, True])
def test_numbered_columns_may_be_empty(tmp_path, are_paths):
    write_files(tmp_path, {"a.png": image_bytes(8, 8, "PNG")})
    file = "a.png" if are_paths else image_bytes(8, 8)
    cells = [(file, file), (file, None), (None, None)]
    write_files(tmp_path, {"0.parquet": parquet([{"ref1": a, "ref2": b} for a, b in cells])})
    samples = wds.DataPipeline(wp.shards(tmp_path / "0.parquet", passes=1), wp.read_records())
    samples = samples.compose(wp.fetch(["ref1", "ref2"])) if are_paths else samples
    (batch,) = samples.compose(wp.batch(3), REFS, wp.collate())
    assert list(map(len, batch["refs"])) == [2, 1, 0] and "ref2" not in batch


def test_a_null_in_a_column_of_single_images_is_no_empty_list(tmp_path):
    write_files(tmp_path, {"0.parquet": parquet([{"face": image_bytes(8, 8)}, {"face": None}])})
    samples = wds.DataPipeline(wp.shards(tmp_path, passes=1), wp.read_records())
    face = wp.decode_images(field="face", into="face")
    (batch,) = samples.compose(wp.batch(2), face, wp.collate())
    assert batch["face"].shape == (2, 3, 8, 8) and batch["__filler__"].tolist() == [False, True]
    with pytest.raises(wp.PipelineError, match="Found no size"):
        [wp.size_of(sample, "face") for sample in samples]


def test_a_stand_in_for_a_whole_batch_has_as_many_references(tmp_path):
    def members(number, size):
        files = edit(number, (32, 32))
        return files | {"target.jpg": files["target.jpg"][: -300 if number % 7 == 0 else None]}

    write_samples(tmp_path, [40, 40], members)
    bucket = wp.bucket(TABLE, 1, sync=True, size="target", by=count_references)
    loaders = ranks(samples_of(tmp_path, bucket, REFS, wp.decode_images()), 2, steps=60)
    one, other = ([len(sample["refs"]) for (sample,) in loader] for loader in loaders)
    assert one == other and loaders[0].stats()["dropped"]["broken"] > 3


def test_a_survey_sees_the_samples_as_bucket_gets_them(tmp_path):
    write_samples(tmp_path, [24], edit)
    bucket = wp.bucket(TABLE, 2, sync=True, by=lambda sample: len(sample["refs"]))
    for batch in wp.Loader(samples_of(tmp_path, REFS, bucket), steps=5):
        assert len({len(sample["refs"]) for sample in batch}) == 1


def test_a_field_that_a_sample_lacks_has_no_size_before_fetch_either(tmp_path):
    addresses, _ = as_addresses(tmp_path)
    for samples in (addresses, addresses.compose(wp.fetch())):
        for field in ("refs", "ref0.jpg"):
            with pytest.raises(wp.PipelineError, match="Found no size"):
                wp.size_of(next(iter(samples)), field)


def test_a_missing_entry_keeps_its_place(tmp_path):
    members = {"refs[0]": b"", "refs[1].jpg": image_bytes(24, 48), "refs[2]": b""}
    write_samples(tmp_path, [1], lambda *_: members)
    (address,) = wds.DataPipeline(wp.shards(tmp_path, passes=1), wp.read_addresses(scan=True))
    (sample,) = in_order(tmp_path)
    (decoded,) = in_order(tmp_path).compose(REFS)
    found = wp.size_of(address, "refs"), wp.size_of(sample, "refs"), sizes(decoded["refs"])
    assert found == ([None, (24, 48), None],) * 3


def test_ranks_agree_on_the_bucket_and_on_the_number_of_references(tmp_path):
    write_samples(tmp_path, [40, 40], edit)
    bucket = wp.bucket(TABLE, 2, sync=True, size="target", by=count_references)
    data = samples_of(tmp_path, bucket, REFS, wp.decode_images(), wp.collate(["image", "refs"]))
    one, other = (
        [(batch["image"].shape, *map(len, batch["refs"])) for batch in loader]
        for loader in ranks(data, 2, steps=12)
    )
    assert one == other and {own[1:] for own in one} == {(n, n) for n in range(4)}


def test_a_packed_batch_counts_their_tokens(tmp_path):
    def patches(sample):
        nearest = [TABLE.nearest(height=h, width=w) for h, w in wp.size_of(sample, "*")]
        return sum(map(math.prod, nearest)) // 16

    samples, _ = as_addresses(tmp_path)
    decode = wp.decode_images(field="*", into="images", size=TABLE)
    batches = list(samples.compose(wp.batch(90, patches), wp.fetch(), decode, wp.collate()))
    loads = [sum(i[0].numel() for own in b["images"] for i in own) // 16 for b in batches]
    assert max(loads) <= 90 and sum(loads) == sum(map(patches, samples)) > 400


def test_each_gets_its_own_crop_and_all_get_the_main_images_flip(tmp_path):
    ramp = encoded(gradient(16, 200), "PNG")
    write_samples(tmp_path, [16], lambda *_: dict.fromkeys(["png", "ref0.png", "ref1.png"], ramp))
    options = {"crop": "random", "size": 16, "flip": 0.5}
    main = wp.decode_images(field="png", **options)
    refs = wp.decode_images(field="ref*", into="refs", **options)
    samples = list(in_order(tmp_path).compose(refs, main))
    assert plain([s["image"] for s in samples]) == plain(
        [s["image"] for s in in_order(tmp_path).compose(main)]
    )
    assert {sample["flipped"] for sample in samples} == {False, True}
    assert sum(not torch.equal(*sample["refs"]) for sample in samples) > 12
    for sample in samples:
        images = torch.stack([sample["image"], *sample["refs"]]).int()
        slopes = (images[..., -1] - images[..., 0]).sum((1, 2))
        assert all(slopes < 0) if sample["flipped"] else all(slopes > 0)


@pytest.mark.parametrize("name", ["ref0.jpg", "ref0.heic"])
def test_a_broken_one_makes_its_sample_broken(tmp_path, caplog, name):
    def members(number, size):
        broken = {name: b"junk"} if number == 1 else {}
        return {"jpg": image_bytes(*size), "ref1.jpg": image_bytes(*size)} | broken

    write_samples(tmp_path, [4], members)
    stages = wp.batch(4), REFS, wp.decode_images(size=8), wp.collate()
    loader = wp.Loader(in_order(tmp_path).compose(*stages))
    (batch,) = loader
    assert batch["__filler__"].tolist() == [False, True, False, False]
    assert assert_balanced(loader)["dropped"] == {"broken": 1} and f"in its {name}" in caplog.text
    scan = wds.DataPipeline(wp.shards(tmp_path, passes=1), wp.read_addresses(scan=True))
    for samples in (in_order(tmp_path), scan):
        with pytest.raises(wp.BrokenSample):
            wp.size_of(take(samples, 2)[1], "ref*")


def test_a_column_or_a_download_that_is_no_image_is_not_passed_over(tmp_path):
    write_files(tmp_path, {"0.parquet": parquet([{"ref1": b"junk", "ref2": image_bytes(8, 8)}])})
    write_files(tmp_path, {"rows.jsonl": jsonl({"ref1": "page"}), "page": b"<html>"})
    table, rows = (wp.shards(tmp_path / name, passes=1) for name in ("0.parquet", "rows.jsonl"))
    for stages in ([table, wp.read_records()], [rows, wp.read_records(), wp.fetch(["ref1"])]):
        loader = wp.Loader(wds.DataPipeline(*stages, REFS))
        assert not list(loader) and loader.stats()["dropped"] == {"broken": 1}


def test_their_pixels_have_a_limit_together(monkeypatch):
    monkeypatch.setenv("WDS_PIPELINE_MAX_CLIP_PIXELS", "2500")
    loader = wp.Loader(source([{"refs": [image_bytes(32, 32)] * n} for n in (3, 2)], REFS))
    assert [len(sample["refs"]) for sample in loader] == [2]


def test_a_worker_sends_them_in_one_block():
    samples = [{"refs": [image_bytes(*size) for size in SHAPES]}] * 70
    data = source(samples, wp.batch(70), REFS, wp.collate())
    before = psutil.Process().num_fds()
    (batch,) = wp.Loader(data, 1)
    assert psutil.Process().num_fds() < before + 50
    assert plain(batch["refs"]) == plain(next(iter(data))["refs"])


def test_an_older_sidecar_is_refused_until_it_is_written_again(tmp_path):
    samples, _ = as_addresses(tmp_path)
    sidecar = tmp_path / "000.tar.index.json"
    document = json.loads(sidecar.read_text())
    del document["image_names"]
    sidecar.write_text(json.dumps(document))
    with pytest.raises(wp.PipelineError, match="Run `wds-pipeline index` again"):
        list(map(count_references, samples))
    write_index(tmp_path)
    assert [count_references(own) for own in samples] == [number_of(own) % 4 for own in samples]


def test_images_that_were_not_fetched_are_an_error_and_not_an_empty_list(tmp_path):
    paths, _ = as_paths(tmp_path / "list")
    unfetched = wds.DataPipeline(*paths.pipeline[:-1])
    write_files(tmp_path / "loose", {"a.jpg": image_bytes(8, 8)})
    loose = wds.DataPipeline(wp.files(tmp_path / "loose", passes=1))
    columns = source([{"ref1": "a.png", "ref2.jpg": image_bytes(8, 8)}])
    cases = [(unfetched, "refs"), (unfetched, "ref*"), (loose, "ref*"), (columns, "ref*")]
    for samples, field in cases:
        with pytest.raises(wp.PipelineError, match=r"Put fetch\(\) before"):
            [wp.size_of(sample, field) for sample in samples]
    for samples, field in [*cases, as_addresses(tmp_path / "tars")]:
        with pytest.raises(wp.PipelineError, match=r"Put fetch\(\) before"):
            list(samples.compose(wp.decode_images(field=field, into="refs")))


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (lambda: [wp.decode_images(into="refs")], "into= needs field="),
        (lambda: [wp.decode_images(field="ref*")], "Name its field with into="),
        (lambda: [wp.decode_images(field="a", into="__key__")], "a field of your own"),
        (lambda: [wp.decode_images(field="list")], "is a list. Decode it with field= and into="),
        (lambda: [wp.decode_images()], "first decode the others with field= and into="),
        (lambda: [wp.decode_images(field="ref*", into="jpg")], "would overwrite the jpg"),
        (lambda: [REFS, REFS], "The refs of .* is decoded already"),
        (
            lambda: [wds.map_dict(**{"ref0.jpg": opened}), REFS],
            "The ref0.jpg of .* is decoded already",
        ),
        (lambda: [wp.decode_images(field="ref*", into="crop_box")], "would overwrite the crop_box"),
        (lambda: [wp.decode_images(field="typo", into="b")], r"no encoded typo .* Check field="),
        (
            lambda: [wp.decode_images(field="ref0", into="a"), wp.decode_images()],
            "would overwrite the crop_box",
        ),
    ],
)
def test_wrong_uses(stages, message):
    image = image_bytes(8, 8)
    sample = {"jpg": image, "ref0.jpg": image, "list": [image], "crop_box": "my own"}
    with pytest.raises(wp.PipelineError, match=message):
        list(source([sample] * 20, *stages()))
