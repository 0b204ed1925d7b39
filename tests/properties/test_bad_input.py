"""Oversized and mutated inputs, which must give a correct result or a PipelineError."""

import gzip
import io
import json
import os
import struct
import tarfile
import zlib
from contextlib import suppress

import pytest
import webdataset as wds
from braceexpand import braceexpand
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import pipeline as wp
from pipeline.formats.braces import _count
from pipeline.media.image.header import upright_size
from tests.support.breadth import LONG
from tests.support.data import (
    TABLE,
    encoded,
    image_bytes,
    in_order,
    keys,
    members,
    members_of,
    samples_of,
    take,
    tar_bytes,
    write_index,
    write_shards,
)
from tests.support.processes import python

pytestmark = pytest.mark.filterwarnings("ignore")
many = settings(max_examples=150)


def mutations(data, reach=None):
    """A strategy for `data` with a few bytes changed, removed or inserted."""

    def apply(edits):
        mutated = bytearray(data)
        for at, removed, inserted in edits:
            mutated[at : at + removed] = inserted
        return bytes(mutated)

    place = st.integers(0, reach or len(data))
    byte = st.binary(min_size=1, max_size=1)
    edit = st.tuples(place, st.just(1), byte) | st.tuples(
        place, st.integers(0, 600), st.binary(max_size=4)
    )
    return st.lists(edit, min_size=1, max_size=3).map(apply)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("mutated")


TAR = tar_bytes(
    [(f"{key}.{field}", b"x" * 512) for key in ("a", "b" * 120, "c") for field in ("p", "q")]
)


@many
@given(mutations(TAR, 9000) | mutations(gzip.compress(TAR, mtime=0)))
def test_a_mutated_tar_gives_what_tarfile_reads_or_an_error(scratch, data):
    (scratch / "a.tar").write_bytes(data)
    with suppress(wp.PipelineError):
        found = [
            (f"{s['__key__']}.{k}", v)
            for s in in_order(scratch / "a.tar")
            for k, v in list(members(s).items())[1:]
        ]
        with tarfile.open(fileobj=io.BytesIO(data), ignore_zeros=True) as archive:
            named = [m for m in archive if "." in m.name.rpartition("/")[2][1:]]
            assert [v for _, v in found] == [archive.extractfile(m).read() for m in named]
        assert len(found) >= 4  # only a long name has no checksum to protect it


TURNED = Image.Exif()
TURNED[0x0112] = 6
IMAGES = [
    encoded(Image.new("RGB", (30, 20), "teal"), kind, exif=TURNED)
    for kind in ("JPEG", "PNG", "WEBP", "GIF", "TIFF")
]


@settings(max_examples=400)
@given(st.one_of(*map(mutations, IMAGES)))
def test_a_mutated_image_is_bucket_sized_or_refused(data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WDS_PIPELINE_MAX_PIXELS", "1000000")
        source = wds.DataPipeline([{"__key__": "a", "jpg": data}].__iter__)
        for (sample,) in source.compose(wp.bucket(TABLE, 1), wp.decode_images()):
            assert sample["image"].shape == (3, *sample["__bucket__"])
            assert sample["original_size"] == upright_size(data)


def test_no_image_makes_a_native_decoder_kill_the_process():
    program = "-m", "tests.programs.mutated_images", 400 if LONG else 12
    outcomes = json.loads(python(*program, WDS_PIPELINE_MAX_PIXELS="1000000"))
    assert outcomes["image"] > 500 and outcomes["broken"] > 500


@pytest.fixture(scope="module")
def indexed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("indexed")
    write_shards(folder, [3, 2])
    write_index(folder)
    return folder, {sample["__key__"]: members(sample) for sample in in_order(folder)}


JSON_VALUES = st.sampled_from([None, -1, 0, 512, 2**70, 1.5, "", "x", [], [[]], {}, True])


def with_one_value_replaced(choose, document):
    if (
        not isinstance(document, (dict, list))
        or not document
        or choose.draw(st.integers(0, 5)) == 0
    ):
        return choose.draw(JSON_VALUES)
    at = choose.draw(
        st.sampled_from(list(document) if isinstance(document, dict) else range(len(document)))
    )
    document[at] = with_one_value_replaced(choose, document[at])
    return document


@settings(max_examples=300)
@given(st.data(), st.sampled_from(["index.json", "000.tar.index.json"]), st.booleans())
def test_a_mutated_index_never_gives_wrong_bytes(indexed, choose, name, keep_it_json):
    folder, expected = indexed
    original = (folder / name).read_bytes()
    if keep_it_json:
        mutated = json.dumps(with_one_value_replaced(choose, json.loads(original))).encode()
    else:
        # The sidecar holds a timestamp, so the draws must not depend on its bytes.
        at = choose.draw(st.integers(0, 400))
        byte = choose.draw(st.binary(max_size=1))
        mutated = original[:at] + byte + original[at + 1 :]
    (folder / name).write_bytes(mutated)
    addresses = wds.DataPipeline(
        wp.walk_index(folder / "index.json", passes=1), wp.read_addresses()
    )
    try:
        with suppress(wp.PipelineError):
            stage = wp.bucket(TABLE, 2, sync=wp.survey(addresses))
            for batch in addresses.compose(stage, wp.fetch()):
                assert all(expected.get(s["__key__"], {0: 0}).items() <= s.items() for s in batch)
    finally:
        (folder / name).write_bytes(original)


@many
@given(st.integers(0, 900), st.text(max_size=2), st.integers(0, 2))
def test_a_mutated_state_resumes_rightly_or_is_refused(indexed, at, inserted, removed):
    data = samples_of(indexed[0], wp.shuffle(2))
    loader = wp.Loader(data)
    stream = iter(loader)
    take(stream, 2)
    text = json.dumps(loader.state_dict())
    resumed = wp.Loader(data)
    with suppress(json.JSONDecodeError, wp.PipelineError):
        resumed.load_state_dict(json.loads(text[:at] + inserted + text[at + removed :]))
        assert keys(take(resumed, 4)) == keys(take(stream, 4))


def header_claiming(size, kind=tarfile.REGTYPE):
    header = tarfile.TarInfo("a.bin")
    header.size, header.type = size, kind
    return header.tobuf(tarfile.GNU_FORMAT) + bytes(2048)


def png_claiming(side):
    image = bytearray(image_bytes(8, 8, "PNG"))
    image[16:24] = struct.pack(">II", side, side)
    image[29:33] = struct.pack(">I", zlib.crc32(image[12:29]))
    return bytes(image)


UNDER_A_CAP = """
import logging, resource, sys, webdataset as wds, pipeline as wp
folder, tars = sys.argv[1], wp.read_tars()
huge_buckets = wp.bucket(wp.Buckets.exact(), 1, size=lambda sample: (10**6, 10**6))
logging.basicConfig(stream=sys.stdout, format="%(message)s")
resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
for stages in (
    [wp.shards(f"{folder}/member.tar"), tars],
    [wp.shards(f"{folder}/header.tar"), tars],
    [wp.shards(f"{folder}/pixels.tar", passes=1), tars, wp.decode_images()],
    [wp.shards(f"{folder}/line.txt.gz"), wp.read_records(["a"])],
    [wp.walk_index(f"{folder}/line.txt.gz")],
    [wp.walk_index(f"{folder}/0.lst")],
    [wp.shards("{0..99999}/{0..99999}.tar")],
    [wp.shards("{a,b}" * 40)],
    [wp.shards("{a,b}" + "{0..1999999}" * 12)],
    [wp.shards("{0..1999999}" + "x" * 9999)],
    [wp.walk_index(f"{folder}/patterns.txt")],
    [wp.shards(f"{folder}/zeros inside.tgz"), tars],
    [wp.shards(f"{folder}/zeros behind.tgz"), tars],
    [wp.shards(f"{folder}/zeros behind.tar"), tars],
    [wp.walk_index(f"{folder}/letters.txt")],
    [wp.walk_index(f"{folder}/letters.json")],
    [wp.shards(f"{folder}/small.tar"), tars, huge_buckets, wp.decode_images()],
):
    try:
        list(wds.DataPipeline(*stages))
    except wp.PipelineError as error:
        print(error)
"""


def test_past_a_default_limit_the_refusal_fits_in_2_gb(tmp_path):
    (tmp_path / "member.tar").write_bytes(header_claiming(50 << 30))
    (tmp_path / "header.tar").write_bytes(header_claiming(7 << 30, tarfile.XHDTYPE))
    (tmp_path / "pixels.tar").write_bytes(tar_bytes([("a.png", png_claiming(60_000))]))
    (tmp_path / "line.txt.gz").write_bytes(gzip.compress(b"a" * (16 << 20)) * 256)
    for level in range(40):
        (tmp_path / f"{level}.lst").write_text(f"{level + 1}.lst")
    (tmp_path / "patterns.txt").write_text("{a,b}" * 40)
    small = tar_bytes(members_of("a-0", (8, 8)))
    (tmp_path / "small.tar").write_bytes(small)
    packed = gzip.compress(small)
    (tmp_path / "zeros inside.tgz").write_bytes(packed + gzip.compress(bytes(16 << 20)) * 3840)
    for name, data in (("zeros behind.tgz", packed), ("zeros behind.tar", small)):
        (tmp_path / name).write_bytes(data)
        os.truncate(tmp_path / name, 60 << 30)
    (tmp_path / "letters.txt").write_text("a\n" * (32 << 20))
    (tmp_path / "letters.json").write_text("[" + '"a",' * (16 << 20) + '"a"]')
    refused = [
        line.rpartition("WDS_PIPELINE_MAX_")[2]
        for line in python("-c", UNDER_A_CAP, tmp_path).splitlines()
    ]
    limits = "MEMBER_BYTES HEADER_BYTES PIXELS LINE_BYTES DOCUMENT_BYTES INDEX_DEPTH PATTERN_URLS"
    limits += " PATTERN_URLS PATTERN_URLS DOCUMENT_BYTES PATTERN_URLS" + " PADDING_BYTES" * 3
    limits += " INDEX_ENTRIES INDEX_ENTRIES PIXELS"
    assert refused == [f"{limit}." for limit in limits.split()]


CRAFTED_STATES = """
import base64, json, resource, sys, zlib, webdataset as wds, pipeline as wp
from pipeline.checkpoint.stored import _digest
loader = wp.Loader(wds.DataPipeline(wp.shards(sys.argv[1]), wp.split()))
sound = zlib.decompress(base64.b64decode(loader.state_dict()["rank_0"].partition(":")[2]))
resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
for parts in (
    [b"[", *[b"[]," * (1 << 20)] * 100, b"[]]"],
    [b"[" * 10**6],
    [json.dumps(json.loads(sound) | {"world_size": 10**15}).encode()],
    [json.dumps(json.loads(sound) | {"epoch": "x"}).encode()],
):
    packer = zlib.compressobj(1)
    text = base64.b64encode(b"".join([*map(packer.compress, parts), packer.flush()])).decode()
    try:
        loader.load_state_dict([{"wds_pipeline_state": 1, "rank_0": f"{_digest(text)}:{text}"}])
    except wp.PipelineError as error:
        print(error)
"""


def test_a_crafted_state_with_a_right_digest_is_refused_within_2_gb(folder):
    said = python("-c", CRAFTED_STATES, folder).splitlines()
    causes = ("far more than", "too deep", "lacks the states of ranks [1, 2,", "invalid rank")
    assert all(cause in line for cause, line in zip(causes, said, strict=True))


def test_a_state_that_compresses_unusually_well_still_loads(folder, monkeypatch):
    monkeypatch.setattr("pipeline.checkpoint.stored._ALWAYS_ALLOWED_BYTES", 1)
    monkeypatch.setattr("pipeline.checkpoint.stored._LARGEST_RATIO", 1)
    loader, resumed = (wp.Loader(samples_of(folder, wp.shuffle(9)), steps=3) for _ in range(2))
    list(loader)
    resumed.load_state_dict(loader.state_dict())
    assert keys(resumed) == keys(loader)


@many
@given(st.lists(st.sampled_from([*"{},a", "{1..3}", "{9..0..4}", "{a..c}", "{x,y}"]), max_size=9))
def test_patterns_are_counted_rightly_before_they_are_expanded(parts):
    with suppress(ValueError):
        pattern = "".join(parts)
        count = _count(pattern)
        assert count == len(list(braceexpand(pattern, escape=False)))


@pytest.mark.parametrize("limit", ["MEMBER_BYTES", "SAMPLE_BYTES", "DECOMPRESSED_BYTES"])
def test_limits_are_adjustable(tmp_path, monkeypatch, limit):
    (tmp_path / "a.tar").write_bytes(
        gzip.compress(tar_bytes(members_of("a-0", (8, 8), padding=5000)))
    )
    monkeypatch.setenv(f"WDS_PIPELINE_MAX_{limit}", "4000")
    with pytest.raises(wp.PipelineError, match=f"raise WDS_PIPELINE_MAX_{limit}"):
        list(in_order(tmp_path))
    monkeypatch.setenv(f"WDS_PIPELINE_MAX_{limit}", "40000")
    assert keys(in_order(tmp_path)) == ["a-0"]
