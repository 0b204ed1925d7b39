"""JPEGs of the frame types and samplings that Pillow cannot write."""

import struct

import simplejpeg

FRAMES = [marker for marker in range(0xC0, 0xD0) if marker not in (0xC4, 0xC8, 0xCC)]
BASELINE, EXTENDED, PROGRESSIVE, LOSSLESS = FRAMES[:4]
SAMPLINGS = [
    "11",
    "22",
    "111111",
    "211111",
    "221111",
    "121111",
    "411111",
    "141111",
    "311111",
    "121212",
    "221212",
    "222112",
    "112222",
    "421111",
    "11111111",
    "22111122",
    "1111",
]


def segment(marker, body):
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def flat_jpeg(frame, sampling="111111", size=(512, 512), bits=8):
    """Builds a JPEG of the given frame type and sampling.

    With Huffman coding the image is mid grey: each table has one code, a zero bit for "no change".
    An arithmetic decoder accepts any bytes, so it decodes the same scan to some other picture.
    """
    factors = bytes.fromhex(sampling)
    is_lossless = frame & 3 == 3
    is_progressive = frame & 3 == 2
    names = b"RGB" if is_lossless and len(factors) == 3 else bytes(range(1, len(factors) + 1))
    components = b"".join(bytes([name, own, 0]) for name, own in zip(names, factors, strict=True))
    one_code = bytes([1, *[0] * 15, 0])
    band = [1, 0, 0] if is_lossless else [0, 0 if is_progressive else 63, 0]
    scan = bytes([len(names), *(byte for name in names for byte in (name, 0)), *band])

    across = [f >> 4 for f in factors]
    down = [f & 15 for f in factors]
    if len(factors) == 1:
        across = down = [1]
    side = 1 if is_lossless else 8
    units = -(-size[0] // (side * max(down))) * -(-size[1] // (side * max(across)))
    codes = units * sum(a * d for a, d in zip(across, down, strict=True))
    codes *= 1 if is_lossless or is_progressive else 2  # a difference, and the end of the block
    return b"".join(
        [
            b"\xff\xd8",
            segment(0xDB, bytes([0, *[1] * 64])),
            segment(frame, struct.pack(">BHHB", bits, *size, len(names)) + components),
            segment(0xC4, b"\x00" + one_code + b"\x10" + one_code),
            segment(0xDA, scan),
            bytes(-(-codes // 8)),
            b"\xff\xd9",
        ]
    )


def decoded_heights(monkeypatch):
    """Returns a list that collects the height of each JPEG that simplejpeg decodes."""
    heights = []
    decode = simplejpeg.decode_jpeg

    def noting_the_height(*arguments, **options):
        pixels = decode(*arguments, **options)
        heights.append(len(pixels))
        return pixels

    monkeypatch.setattr(simplejpeg, "decode_jpeg", noting_the_height)
    return heights
