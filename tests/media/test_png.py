"""With the `png` extra, every file gives what Pillow alone gives."""

import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from pipeline.base.errors import BrokenSample
from pipeline.media.crop import Framing
from pipeline.media.image import png
from pipeline.media.image.chunks import without_metadata
from pipeline.media.image.decoding import Method, Placing, decode
from tests.support.breadth import LONG
from tests.support.data import encoded, image_bytes
from tests.support.profiles import DISPLAY_P3, with_chunks

pytest.importorskip("imagecodecs")
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (21, 34, 4), np.uint8))


def outcome(data, colors):
    try:
        pixels = decode(data, Placing(None, Framing()), Method(colors=colors)).pixels
    except BrokenSample as error:
        return str(error)
    return pixels.shape, pixels.numpy().tobytes()


def assert_as_with_pillow(data, colors="srgb"):
    found = outcome(data, colors)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(png, "_decoder", lambda: None)
        assert found == outcome(data, colors)
    return found


@pytest.mark.parametrize("options", [{}, {"icc_profile": DISPLAY_P3}, {"dpi": (72, 72)}])
@pytest.mark.parametrize("size", [(34, 21), (1, 1), (1, 3), (3, 1)])
@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
def test_plain_files_need_no_pillow_for_their_pixels(monkeypatch, mode, size, options):
    data = encoded(NOISE.resize(size).convert(mode), "PNG", **options)
    expected = assert_as_with_pillow(data)
    monkeypatch.delattr("PIL.PngImagePlugin.PngImageFile.load_read")
    assert outcome(data, "srgb") == expected and expected[0] == (3, size[1], size[0])


OTHERS = {
    "palette": encoded(NOISE.convert("P"), "PNG"),
    "one bit": encoded(NOISE.convert("1"), "PNG"),
    "16 bits": encoded(NOISE.convert("L").convert("I;16"), "PNG"),
    "grey and alpha": encoded(NOISE.convert("LA"), "PNG"),
    "a transparent colour": encoded(NOISE.convert("L"), "PNG", transparency=100),
    "animated": encoded(NOISE, "PNG", save_all=True, append_images=[NOISE.rotate(180)]),
    "without its end": image_bytes(8, 8, "PNG")[:-12],
    "an unknown chunk": with_chunks(image_bytes(8, 8, "PNG"), NEWS=b"for no decoder"),
    "a JPEG": image_bytes(8, 8),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_files_are_left_to_pillow(name):
    assert png.decode(without_metadata(OTHERS[name])) is None
    assert_as_with_pillow(OTHERS[name])


@pytest.mark.parametrize("colors", ["srgb", "stored"])
def test_the_public_suite_decodes_as_with_pillow(shared, colors):
    files = [path.read_bytes() for path in sorted(shared.glob("public/pngsuite/*.png"))]
    assert sum(png.decode(without_metadata(data)) is not None for data in files) == 3
    for data in files:
        shape, _ = assert_as_with_pillow(data, colors)
        assert shape == (3, 32, 32)


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def random_png(rng):
    """Its rows have any filter, and may be interlaced. Some are missing, or too many."""
    height, width, is_interlaced = rng.randint(8, 24), rng.randint(8, 24), rng.random() < 0.3
    colours, channels = rng.choice([(0, 1), (2, 3), (6, 4)])
    adam7 = (0, 8, 0, 8), (0, 8, 4, 8), (4, 8, 0, 4), (0, 4, 2, 4), (2, 4, 0, 2), (0, 2, 1, 2)
    rows = b""
    for top, down, left, across in (*adam7, (1, 2, 0, 1)) if is_interlaced else [(0, 1, 0, 1)]:
        for _ in range(top, height, down):
            values = rng.choices(range(0, 256, 37), k=channels * len(range(left, width, across)))
            rows += bytes([rng.randrange(5), *values])
    packed = zlib.compress(rng.choice([rows] * 6 + [rows[: -rng.randint(1, 99)], rows + bytes(9)]))
    cut = rng.randrange(len(packed))
    header = struct.pack(">IIBBBBB", width, height, 8, colours, 0, 0, is_interlaced)
    chunks = (b"IHDR", header), (b"IDAT", packed[:cut]), (b"IDAT", packed[cut:]), (b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*own) for own in chunks)


def test_whole_and_damaged_files_give_the_same_pixels_or_the_same_error():
    rng = random.Random(0)
    fast = broken = 0
    for _ in range(100_000 if LONG else 1500):
        data = bytearray(random_png(rng))
        damage = rng.randrange(3)
        if damage == 1:
            data[rng.randrange(24, len(data))] ^= 1 << rng.randrange(8)
        elif damage == 2:
            del data[-rng.randint(1, 40) :]
        broken += isinstance(assert_as_with_pillow(bytes(data)), str)
        fast += png.decode(bytes(data)) is not None
    assert fast > 300 and broken > 300
