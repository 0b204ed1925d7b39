"""`read_addresses(scan=True)`, and the skimming that it shares with `survey`."""

import gzip
import io
import json
import os
import random
import struct
import zlib

import numpy as np
import pytest
import webdataset as wds
from PIL import Image

import pipeline as wp
from pipeline.stages.bucketing.survey.result import counts_of
from tests.support.data import (
    TABLE,
    assert_balanced,
    encoded,
    image_bytes,
    in_order,
    keys,
    plain,
    ranks,
    samples_of,
    take,
    tar_bytes,
    write_index,
    write_shards,
)
from tests.support.servers import Crowd, Files


def scanned(urls, *stages, passes=1, **options):
    source = wp.shards(urls, passes=passes)
    return wds.DataPipeline(source, wp.split(), wp.read_addresses(scan=True, **options), *stages)


def write_photos(folder, shards, samples, data=None, field="jpg"):
    """Writes samples of about 500 KB, in two shapes. Returns the total size of the shards."""
    photos = [data] if data else [image_bytes(800, 1000), image_bytes(1100, 750)]
    for shard in range(shards):
        with wds.TarWriter(str(folder / f"{shard}.tar")) as writer:
            for n in range(samples):
                photo = photos[n % len(photos)]
                writer.write(
                    {"__key__": f"{shard}-{n}", field: photo, "json": {"n": n}, "txt": "a"}
                )
    return sum(path.stat().st_size for path in folder.glob("*.tar"))


@pytest.mark.parametrize("padding", [0, 100_000])
def test_a_scan_gives_what_sidecars_give(tmp_path, padding):
    write_shards(tmp_path, [9, 0, 5], padding=padding)
    found = list(scanned(tmp_path)), list(scanned(tmp_path, wp.fetch()))
    write_index(tmp_path, "--fields", "number")
    indexed = wds.DataPipeline(wp.shards(tmp_path, passes=1), wp.split(), wp.read_addresses())
    assert found == (list(indexed), list(indexed.compose(wp.fetch())))
    assert "jpg" not in found[0][0] and found[1][0]["jpg"][:2] == b"\xff\xd8"


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def large_images():
    """Each image is stored as 300 x 400. Those named "turned" are 400 x 300 when upright."""
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 400, 3), np.uint8))
    (exif := Image.Exif())[0x0112] = 6
    turn, xmp = exif.tobytes(), b'<x tiff:Orientation="6"/>'
    jpeg, png = encoded(noise, quality=98), encoded(noise, "PNG")
    comments = (b"\xff\xfe" + struct.pack(">H", 60_002) + bytes(60_000)) * 2
    turned_jpeg = encoded(noise, quality=98, exif=turn)
    text = png_chunk(b"tEXt", b"note\0" + b"x" * 70_000)
    noise.save(frames := io.BytesIO(), "WEBP", save_all=True, append_images=[noise.rotate(9)])
    return {
        "plain.jpg": jpeg,
        "progressive.jpg": encoded(noise, quality=98, progressive=True),
        "turned.jpg": turned_jpeg,
        "turned far in.jpg": turned_jpeg[:2] + comments + turned_jpeg[2:],
        "turned by xmp.jpg": encoded(noise, quality=98, xmp=xmp),
        "junk between segments.jpg": jpeg[:20] + b"junk" + jpeg[20:],
        "without an extension of its kind.bin": jpeg,
        "really a png.jpg": png,
        "plain.png": png,
        "turned.png": encoded(noise, "PNG", exif=turn),
        "turned at the end.png": png[:-12] + png_chunk(b"eXIf", turn[6:]) + png[-12:],
        "turned before a text.png": png[:-12] + png_chunk(b"eXIf", turn[6:]) + text + png[-12:],
        "with a text first.png": png[:33] + text + png[33:],
        "lossy.webp": encoded(noise, "WEBP", quality=99),
        "lossless.webp": encoded(noise, "WEBP", lossless=True),
        "with a profile.webp": encoded(noise, "WEBP", quality=99, icc_profile=b"x" * 200),
        "turned.webp": encoded(noise, "WEBP", quality=99, exif=turn),
        "animated.webp": frames.getvalue(),
        "plain.tiff": encoded(noise, "TIFF", compression="tiff_lzw"),
        "plain.bmp": encoded(noise, "BMP"),
    }


def test_skimmed_images_get_the_sizes_of_whole_ones(tmp_path):
    images = large_images()
    assert min(map(len, images.values())) > 64 << 10
    named = [(f"{n} {name}", data) for n, (name, data) in enumerate(images.items())]
    (tmp_path / "a.tar").write_bytes(tar_bytes(named))
    expected = [(400, 300) if name.startswith("turned") else (300, 400) for name in images]
    with Files(tmp_path) as server:
        for url in (tmp_path, f"{server.url}/a.tar"):
            assert [(s["height"], s["width"]) for s in scanned(url)] == expected


@pytest.mark.filterwarnings("ignore")
def test_skimmed_damaged_images_get_the_same_sizes_as_in_a_sidecar(tmp_path):
    rng, named = random.Random(0), []
    for name, data in list(large_images().items()) * 12:
        data = bytearray(data[: rng.choice([None, None, 70_000, -1, -13])])
        for _ in range(rng.randrange(3)):
            data[rng.choice([rng.randrange(40), rng.randrange(700), -rng.randrange(30)])] ^= 0xFF
        named.append((f"{len(named)} {name}", bytes(data)))
    (tmp_path / "a.tar").write_bytes(tar_bytes(named))
    found = [(s["__key__"], s["height"], s["width"]) for s in scanned(tmp_path)]
    write_index(tmp_path)
    indexed = wds.DataPipeline(wp.shards(tmp_path, passes=1), wp.read_addresses())
    assert found == [(s["__key__"], s["height"], s["width"]) for s in indexed]
    assert 20 < sum(not height for _, height, _ in found) < 200


@pytest.mark.parametrize(("field", "requests"), [("jpg", 1), ("webp", 1), ("mp4", 1), ("png", 2)])
def test_large_samples_cost_a_request_or_two_and_few_bytes(tmp_path, field, requests):
    data = {
        "png": image_bytes(400, 420, "PNG"),
        "webp": image_bytes(800, 1000, "WEBP"),
        "mp4": bytes(500_000),
    }.get(field)
    size = write_photos(tmp_path, 1, 30, data, field)
    with Files(tmp_path) as server:
        assert [sample["n"] for sample in scanned(f"{server.url}/0.tar")] == list(range(30))
    assert len(server.gets()) <= 30 * requests + 2 and server.bytes_sent < size * 0.04 * requests


def test_small_samples_are_streamed(tmp_path):
    write_shards(tmp_path, [300], padding=10_000)
    with Files(tmp_path) as server:
        assert len(list(scanned(f"{server.url}/000.tar"))) == 300
    assert len(server.gets()) < 30


def test_open_shards_are_scanned_at_once(tmp_path):
    write_photos(tmp_path, 4, 6)
    with Files(tmp_path) as server:
        stream = iter(scanned(f"{server.url}/{{0..3}}.tar"))
        take(stream, 8)
        server.crowd = Crowd(3)
        assert len(list(stream)) == 16 and server.crowd.has_formed


def test_large_samples_resume_without_their_bytes_and_on_a_new_layout(tmp_path):
    size = write_photos(tmp_path, 3, 8)
    with Files(tmp_path) as server:
        addresses = scanned(f"{server.url}/{{0..2}}.tar", wp.shuffle(12), wp.bucket(TABLE, 2))
        take(stream := iter(loader := wp.Loader(addresses)), 2)
        (resumed := wp.Loader(addresses)).load_state_dict(loader.state_dict())
        assert list(resumed) == list(stream) and server.bytes_sent < size / 5

        data = addresses.compose(wp.fetch())
        before = ranks(data, 2)
        found = [batch for loader in before for batch in take(loader, 2)]
        for loader in ranks(data, 3):
            loader.load_state_dict([old.state_dict() for old in before])
            found += loader
            assert_balanced(loader)
    photos = {sample["__key__"]: sample["jpg"] for sample in in_order(tmp_path)}
    assert sorted(keys(found)) == sorted(photos)
    assert all(sample["jpg"] == photos[sample["__key__"]] for batch in found for sample in batch)


def with_json(folder, *documents):
    named = []
    for number, document in enumerate(documents):
        text = document if isinstance(document, bytes) else json.dumps(document).encode()
        named += [(f"{number}.jpg", image_bytes(32, 32)), (f"{number}.json", text)]
        named.append((f"{number}.txt", b"the member"))
    (folder / "a.tar").write_bytes(tar_bytes(named))


def test_json_entries_become_fields_but_displace_nothing(tmp_path):
    entries = {"score": 7, "height": 9, "txt": "the entry", "__bucket__": [1, 1], "__key__": "x"}
    with_json(tmp_path, entries, entries)
    first, _ = scanned(tmp_path)
    assert plain(first) == {
        "__key__": "0",
        "score": 7,
        "txt": "the entry",
        "height": 32,
        "width": 32,
    }

    def reword(sample):
        return sample | {"txt": "the user's"} if sample["__key__"] == "1" else sample

    fetched = scanned(tmp_path, wds.map(reword), wp.fetch())
    assert [sample["txt"] for sample in fetched] == [b"the member", "the user's"]


def test_samples_whose_json_differs_share_a_batch(tmp_path):
    with_json(tmp_path, {"a": 1}, {"b": 2}, [3], b"{not json")
    stages = wp.bucket(TABLE, 3), wp.fetch(), wp.decode_images(), wp.collate()
    (batch,) = loader = wp.Loader(scanned(tmp_path, *stages))
    assert (batch["a"], batch["b"]) == ([1, None, None], [None, 2, None])
    assert loader.stats()["dropped"] == {"broken": 1}


def test_fields_picks_the_entries(tmp_path):
    with_json(tmp_path, {"a": 1, "long": "x" * 100_000}, {"b": 2})
    assert [(s["a"], "long" in s, "b" in s) for s in scanned(tmp_path, fields=["a"])] == [
        (1, False, False),
        (None, False, False),
    ]
    assert [len(s.get("long", "")) for s in scanned(tmp_path)] == [100_000, 0]


def test_bucket_takes_the_size_of_the_image_that_it_names(tmp_path):
    pair = [("0.jpg", image_bytes(24, 48)), ("0.mask.png", image_bytes(48, 24, "PNG"))]
    (tmp_path / "a.tar").write_bytes(tar_bytes([("first.jpg", image_bytes(32, 32)), *pair]))
    for field, bucket in (("jpg", (12, 24)), ("mask.png", (24, 12))):
        batches = scanned(tmp_path, wp.bucket(TABLE, 1, size=field))
        assert [batch[0]["__bucket__"] for batch in batches] == [(16, 16), bucket]


def test_a_shard_that_is_cut_short_or_replaced_is_an_error(tmp_path):
    write_photos(tmp_path, 1, 3)
    data, addresses = (path := tmp_path / "0.tar").read_bytes(), list(scanned(tmp_path))
    path.write_bytes(data[:700_000] + b"other" + data[700_005:])
    os.utime(path, (1, 1))
    with pytest.raises(wp.PipelineError, match="was replaced"):
        list(wp.fetch()(iter(addresses)))
    path.write_bytes(data[:700_000])
    with pytest.raises(
        wp.PipelineError, match=r"cut short: it ends at byte 700000, inside 0-1\.jpg"
    ):
        list(scanned(tmp_path))


def test_what_cannot_be_scanned_is_refused(tmp_path):
    write_shards(tmp_path, [4])
    (tmp_path / "a.tgz").write_bytes(gzip.compress((tmp_path / "000.tar").read_bytes()))
    with pytest.raises(wp.PipelineError, match=r"compressed.*cannot be scanned.*Use read_tars"):
        list(scanned(tmp_path / "a.tgz"))
    unsplit = wds.DataPipeline(wp.shards(tmp_path), wp.read_addresses(scan=True))
    for later in ([wp.split()], [wp.bucket(TABLE, global_batch_size=2), wp.split_batches()]):
        for run in (wp.Loader, iter):
            with pytest.raises(wp.PipelineError, match=r"Put split\(\) before it"):
                take(run(unsplit.compose(*later)), 1)
    for options, why in [
        ({"scan": True, "sidecars": "x"}, "reads no sidecars"),
        ({"fields": ["a"]}, "fields= needs scan=True"),
        ({"scan": True, "fields": "a"}, "must be a list of names"),
    ]:
        with pytest.raises(ValueError, match=why):
            wp.read_addresses(**options)


def test_a_buffer_of_addresses_mixes_shards_of_one_class(tmp_path):
    write_shards(tmp_path, [40] * 16)
    found = keys(take(scanned(tmp_path, wp.shuffle(640), passes=None), 640))
    shards, places = np.array([key[1:].split("-") for key in found], int).T
    assert np.mean([len(set(batch)) for batch in shards.reshape(-1, 16)]) > 10  # 10.3 is perfect
    assert abs(np.corrcoef(places, range(640))[0, 1]) < 0.1


def identity(sample):
    return sample


def test_a_survey_reads_only_headers_unless_a_function_may_need_more(tmp_path):
    write_photos(tmp_path, 4, 16)
    with Files(tmp_path) as server:
        samples, costs = samples_of(f"{server.url}/{{0..3}}.tar"), []
        mixed = wds.DataPipeline(wp.mix({"a": samples}), wp.shuffle(5))
        for chain, options in [
            (samples, {}),
            (mixed, {"size": "jpg", "by": "__source__"}),
            (samples.compose(wds.map(identity)), {}),
            (mixed.compose(wds.select(lambda sample: len(sample["jpg"]) > 400_000)), {}),
            (samples, {"by": lambda sample: len(sample["jpg"]) > 400_000}),
        ]:
            server.bytes_sent = 0
            counts = counts_of(wp.survey(chain, 64, **options)).counts
            assert sorted(shape.size for _, shape in counts) == [(800, 1000), (1100, 750)]
            assert set(counts.values()) == {32}
            assert {group for group, _ in counts} <= {None, "a", True}
            costs.append(server.bytes_sent)
    assert max(costs[:2]) < 64 * 500_000 / 10 and min(costs[2:]) > 64 * 450_000
