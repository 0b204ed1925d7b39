"""A tar whose members would form half samples, or lose samples, is a damaged shard."""

import gzip
import json
import random
import tarfile

import pytest
import webdataset as wds

import pipeline as wp
from pipeline.formats.tar import names as tar_names
from tests.support.data import image_bytes, in_order, keys, ranks, special, tar_bytes, write_index
from tests.support.servers import Files

JPG = image_bytes(32, 32)
APART = r"a\.tar holds .* apart from each other.*--sort=name"


def each(numbers, *fields):
    return [(f"{n:03}.{f}", JPG * 4 if f == "jpg" else b"{}") for n in numbers for f in fields]


WHOLE = each(range(120), "jpg", "txt")
LAYOUTS = {
    "captions appended": each(range(120), "jpg") + each(range(120), "txt"),
    "some appended": each(range(70), "jpg", "txt")
    + each(range(70, 120), "jpg")
    + each(range(70, 120), "txt"),
    "one appended": [m for m in WHOLE if m[0] != "060.txt"] + each([60], "txt"),
    "after metadata": each(range(120), "jpg", "json") + each(range(120), "txt"),
    "directory order": random.Random(0).sample(WHOLE, len(WHOLE)),
}
# Here the first half looks like a whole sample.
LATE_LAYOUTS = {
    "labels appended": WHOLE + each(range(120), "json"),
    "captions replaced": WHOLE + each(range(50), "txt"),
}


def written(folder, members, compress=bytes):
    (folder / "a.tar").write_bytes(compress(tar_bytes(members)))
    return folder / "a.tar"


def before_error(data, message=APART):
    delivered = []
    with pytest.raises(wp.PipelineError, match=message):
        delivered.extend(data)
    return delivered


def are_whole(samples):
    return all("jpg" in sample and "txt" in sample for sample in samples)


@pytest.mark.parametrize("layout", LAYOUTS | LATE_LAYOUTS)
def test_on_disk_the_error_comes_before_any_half(tmp_path, command, layout):
    path = written(tmp_path, (LAYOUTS | LATE_LAYOUTS)[layout])
    delivered = before_error(in_order(path))
    assert are_whole(delivered) and (layout in LAYOUTS or not delivered)
    scanned = wds.DataPipeline(wp.shards(path, passes=1), wp.read_addresses(scan=True), wp.fetch())
    assert are_whole(before_error(scanned))
    with pytest.raises(wp.PipelineError, match=APART):
        wp.count(path)
    assert "--sort=name" in command("index", path, status=1)


@pytest.mark.parametrize("layout", LAYOUTS | LATE_LAYOUTS)
@pytest.mark.parametrize("slice_samples", [None, 4])
def test_on_a_store_and_in_slices_no_half_is_delivered(tmp_path, layout, slice_samples):
    path = written(tmp_path, (LAYOUTS | LATE_LAYOUTS)[layout])
    with Files(tmp_path) as server:
        for url in (path, f"{server.url}/a.tar"):
            split = wp.split(slice_samples=slice_samples)
            data = wds.DataPipeline(wp.shards(url, passes=1), split, wp.read_tars())
            delivered, errors = [], []
            for loader in ranks(data, 3):
                try:
                    delivered.extend(loader)
                except wp.PipelineError as error:
                    errors.append(str(error))
            assert errors and all("--sort=name" in error for error in errors)
            assert are_whole(delivered)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_stream_raises_as_soon_as_it_can(tmp_path, layout):
    path = written(tmp_path, LAYOUTS[layout], gzip.compress)
    for url in (path, f"pipe:gunzip < {path}"):
        delivered = before_error(in_order(url), "apart from each other")
        assert layout != "directory order" or not delivered


def test_a_handler_skips_and_counts_the_shard(tmp_path):
    written(tmp_path, LAYOUTS["captions appended"])
    (tmp_path / "b.tar").write_bytes(tar_bytes(WHOLE))
    loader = wp.Loader(in_order(tmp_path, handler=wds.ignore_and_continue))
    samples = list(loader)
    assert len(samples) == 120 and are_whole(samples) and loader.stats()["skipped_shards"] == 1


def test_halves_are_found_in_a_tar_with_more_keys_than_are_remembered(tmp_path, monkeypatch):
    monkeypatch.setattr(tar_names, "_KEYS_REMEMBERED", 10)
    before_error(in_order(written(tmp_path, LAYOUTS["captions appended"])))


def test_an_earlier_releases_sidecar_does_not_hide_halves(tmp_path, command, monkeypatch):
    path = written(tmp_path, LAYOUTS["captions appended"])
    with monkeypatch.context() as earlier:
        earlier.setattr(tar_names.NameChecks, "check", lambda *_: None)
        write_index(path)
    sidecar = json.loads((tmp_path / "a.tar.index.json").read_text())
    del sidecar["shard_ends"]
    (tmp_path / "a.tar.index.json").write_text(json.dumps(sidecar))
    assert not before_error(wds.DataPipeline(wp.shards(path, passes=1), wp.read_addresses()))
    assert "--sort=name" in command("index", path, status=1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("members", "count"),
    [
        (WHOLE + WHOLE, 240),
        (WHOLE + each(range(9), "png", "txt") + each(range(9), "jpg"), 138),
        (each(range(9), "jpg") + each(range(9, 20), "png") + each(range(20, 30), "txt"), 30),
        (each(range(9), "0.jpg", "0.txt", "1.jpg", "1.txt", "json"), 9),
    ],
    ids=["joined", "shared keys", "unlike samples", "numbered parts"],
)
def test_whole_samples_may_share_a_key_or_differ_in_their_fields(tmp_path, members, count):
    assert len(list(in_order(written(tmp_path, members)))) == wp.count(tmp_path) == count


@pytest.mark.parametrize(
    ("member", "message"),
    [
        (special("060b.jpg", tarfile.SYMTYPE, "001.jpg"), r"060b\.jpg as a symb.*--dereference"),
        (special("more", tarfile.SYMTYPE, "/data/more"), "more as a symbolic.*--dereference"),
        (("060b", JPG), "060b, which is in no sample.*no extension"),
    ],
    ids=["link", "link to a folder", "no extension"],
)
@pytest.mark.parametrize("slice_samples", [None, 4])
def test_a_member_that_would_be_lost_is_an_error(tmp_path, member, message, slice_samples):
    path = written(tmp_path, [*WHOLE[:122], member, ("060b.txt", b""), *WHOLE[122:]])
    split = wp.split(slice_samples=slice_samples)
    data = wds.DataPipeline(wp.shards(path, passes=1), split, wp.read_tars())
    assert are_whole(before_error(wp.Loader(data), message))


def test_links_that_hide_no_sample_are_passed_over(tmp_path):
    links = [special(name, tarfile.SYMTYPE, "v1") for name in ("latest", ".env", "__x__/a.jpg")]
    assert keys(in_order(written(tmp_path, [*links, *WHOLE[:2]]))) == ["000"]


def test_captioned_images_with_dotted_names_do_not_become_one_sample(tmp_path):
    path = written(tmp_path, each([1], "0.jpg", "0.txt", "1.jpg", "1.txt"))
    assert not before_error(in_order(path), r"001\.0\.\* and 001\.1\.\* became one.*rename")
