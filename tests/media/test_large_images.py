"""Images that are large in pixels or in metadata, and what they may cost."""

import os
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
import webdataset as wds
from PIL import Image, PngImagePlugin, features

import pipeline as wp
from pipeline.cli.main import main
from pipeline.media.image.opening import opened
from tests.support.data import encoded, tar_bytes
from tests.support.images import decoded, gradient, pixels, source

pytestmark = pytest.mark.filterwarnings("ignore:This reader's .* yielded no sample")

PICTURE = gradient(24, 40)
PLAIN = encoded(PICTURE, "PNG")
XMP = b"XML:com.adobe.xmp\0\1\0\0\0"


def chunk(kind, contents):
    crc = zlib.crc32(kind + contents)
    return struct.pack(">I4s", len(contents), kind) + contents + struct.pack(">I", crc)


def with_chunks(chunks, place):
    at = 33 if place == "before" else len(PLAIN) - 12
    return PLAIN[:at] + chunks + PLAIN[at:]


@pytest.mark.parametrize("place", ["before", "after"])
@pytest.mark.parametrize(
    ("kind", "start", "megabytes", "count"),
    [(b"iTXt", XMP, 2, 1), (b"zTXt", b"workflow\0\0", 1, 70), (b"iCCP", b"icc\0\0", 2, 2)],
)
def test_a_png_with_large_metadata(kind, start, megabytes, count, place):
    data = with_chunks(count * chunk(kind, start + zlib.compress(b" " * (megabytes << 20))), place)
    assert np.array_equal(pixels(decoded(data)), PICTURE)
    assert (PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY) == (1 << 20, 64 << 20)


def test_an_orientation_at_the_end_of_large_xmp():
    text = b" " * (2 << 20) + b'tiff:Orientation="6"'
    data = with_chunks(chunk(b"iTXt", XMP + zlib.compress(text)), "before")
    assert np.array_equal(pixels(decoded(data)), np.rot90(PICTURE, -1))


@pytest.mark.parametrize(
    ("kind", "start"), [(b"iTXt", XMP), (b"zTXt", b"a\0\0"), (b"iCCP", b"a\0\0")]
)
def test_metadata_that_unpacks_to_gigabytes_is_not_unpacked(kind, start):
    packer = zlib.compressobj()
    first, again = (packer.compress(bytes(1 << 20)) + packer.flush(zlib.Z_FULL_FLUSH) for _ in "12")
    data = with_chunks(chunk(kind, start + first + 2000 * again), "before")
    tracemalloc.start()
    try:
        assert np.array_equal(pixels(decoded(data)), PICTURE)
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.skipif("avif" not in features.get_supported_modules(), reason="needs Pillow 11.3")
@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads as Linux does")
@pytest.mark.parametrize("format", ["AVIF", "WEBP", "JPEG2000", "TIFF"])
def test_an_image_is_decoded_without_threads(format, monkeypatch):
    from PIL import AvifImagePlugin

    data = encoded(gradient(256, 256), format)
    monkeypatch.setattr(AvifImagePlugin, "DEFAULT_MAX_THREADS", 8)
    before = set(os.listdir("/proc/self/task"))
    with opened(data) as image:
        image.load()
        assert set(os.listdir("/proc/self/task")) <= before
        assert AvifImagePlugin.DEFAULT_MAX_THREADS == 8


def png_header(height, width, padding):
    header = chunk(b"IHDR", struct.pack(">II5B", width, height, 8, 2, 0, 0, 0))
    return PLAIN[:8] + header + PLAIN[33:] + bytes(padding)


def webp_header(side, padding):
    contents = struct.pack("<BI", 0x2F, side - 1 | side - 1 << 14) + bytes(padding + 1)
    rest = b"WEBPVP8L" + struct.pack("<I", len(contents)) + contents
    return b"RIFF" + struct.pack("<I", len(rest)) + rest


GIF = encoded(PICTURE, "GIF")
REFUSED = {
    "wide": (png_header(1, 10**8, 1 << 20), "it is too large or too wide for Pillow"),
    "tall": (png_header(10**8, 1, 400_000), "The memory for its pixels, as a multiple"),
    "WebP": (webp_header(16_000, 0), "Its pixels: 256,000,000 is over the limit"),
    "long WebP": (webp_header(16_000, 1 << 20), "Its pixels: 256,000,000 is over the limit"),
    "GIF": (
        GIF[:6] + b"\xff" * 4 + GIF[10:],
        f"it has more than {2 * Image.MAX_IMAGE_PIXELS:,} pix",
    ),
    "no width": (png_header(5, 0, 0), "a broken image (Pillow cannot read its png header)"),
    "empty": (b"", "not a readable image; it is empty"),
}


@pytest.mark.parametrize("reader", ["bytes", "scan"])
@pytest.mark.parametrize("case", REFUSED)
def test_the_reason_for_refusing_an_image_is_short_and_true(tmp_path, case, reader, caplog):
    data, reason = REFUSED[case]
    (tmp_path / "0.tar").write_bytes(tar_bytes([("a.png", data)]))
    stages = [wp.bucket(wp.Buckets([(8, 8)]), 1), wp.decode_images()]
    if reader == "scan":
        stages.insert(1, wp.fetch())
        chain = wds.DataPipeline(wp.shards(tmp_path, passes=1), wp.read_addresses(scan=True))
    else:
        chain = source(data, field="png")
    assert not list(chain.compose(*stages))
    (message,) = (line for line in caplog.messages if "sample '" in line)
    assert f": {reason}" in message and len(message.replace(str(tmp_path), "")) < 300


@pytest.mark.parametrize("field", [None, "png"])
def test_a_sidecars_mark_for_a_broken_image_is_not_quoted_as_a_size(tmp_path, field):
    (tmp_path / "0.tar").write_bytes(tar_bytes([("a.png", b""), ("b.png", PLAIN)]))
    assert main(["index", str(tmp_path), "--jobs", "1"]) == 0
    broken, _ = wds.DataPipeline(wp.shards(tmp_path, passes=1), wp.read_addresses())
    with pytest.raises(wp.BrokenSample, match="it is broken or over a limit"):
        wp.size_of(broken, field)
