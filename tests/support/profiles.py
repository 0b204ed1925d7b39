"""ICC profiles and colour chunks, built from their specifications."""

import struct
import zlib
from itertools import product

import numpy as np

D50 = (0.9642, 1.0, 0.8249)
# The XYZ of red, green and blue, as the published profiles have them.
SRGB = (0.43607, 0.22249, 0.01392), (0.38515, 0.71687, 0.09708), (0.14307, 0.06061, 0.71410)
P3 = (0.51512, 0.24120, -0.00105), (0.29198, 0.69225, 0.04189), (0.15710, 0.06657, 0.78407)
ADOBE = (0.60974, 0.31111, 0.01947), (0.20528, 0.62567, 0.06087), (0.14919, 0.06322, 0.74457)
PROPHOTO = (0.79767, 0.28804, 0.0), (0.13519, 0.71188, 0.0), (0.03134, 0.00009, 0.82491)


def fixed(*numbers):
    return b"".join(struct.pack(">i", round(number * 65536)) for number in numbers)


def xyz(point):
    return b"XYZ \0\0\0\0" + fixed(*point)


def gamma(exponent):
    return b"curv\0\0\0\0" + struct.pack(">IH", 1, round(exponent * 256))


def srgb_curve(points=1024):
    signal = np.linspace(0, 1, points)
    light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return (
        b"curv\0\0\0\0" + struct.pack(">I", points) + np.rint(light * 65535).astype(">u2").tobytes()
    )


def profile(channels, tags, kind=b"mntr", connection=b"XYZ "):
    tags = {b"wtpt": xyz(D50)} | tags
    start = 132 + 12 * len(tags)
    table = b""
    body = b""
    for name, tag in tags.items():
        table += name + struct.pack(">II", start + len(body), len(tag))
        body += tag + bytes(-len(tag) % 4)
    header = struct.pack(">I4xI", start + len(body), 0x02100000) + kind + channels + connection
    header += bytes(12) + b"acsp" + bytes(28) + fixed(*D50)
    return header.ljust(128, b"\0") + struct.pack(">I", len(tags)) + table + body


def rgb_profile(primaries, curve, more=()):
    tags = dict(more)
    for channel, point in zip((b"r", b"g", b"b"), primaries, strict=True):
        tags |= {channel + b"XYZ": xyz(point), channel + b"TRC": curve}
    return profile(b"RGB ", tags)


def grey_profile(curve):
    return profile(b"GRAY", {b"kTRC": curve})


def cmyk_profile():
    """A press with dull inks. Its table has the Lab colour of each mixture of full inks."""
    corners = []
    for c, m, y, k in product((0, 1), repeat=4):
        lightness = (100 - 35 * c - 40 * m - 10 * y) * (1 - k)
        a = (1 - k) * (-30 * c + 55 * m)
        b = (1 - k) * (-35 * c + 60 * y)
        corners += [round(lightness * 2.55), 128 + a, 128 + b]
    ramp = bytes(range(256))
    table = b"mft1\0\0\0\0" + bytes([4, 3, 2, 0]) + fixed(*np.eye(3).flat)
    table += 4 * ramp + bytes(corners) + 3 * ramp
    return profile(b"CMYK", {b"A2B0": table}, b"prtr", b"Lab ")


DISPLAY_P3 = rgb_profile(P3, srgb_curve())


def with_chunks(png, **chunks):
    """Inserts chunks straight after a PNG's header."""
    added = b""
    for kind, body in chunks.items():
        named = kind.encode() + body
        added += struct.pack(">I", len(body)) + named + struct.pack(">I", zlib.crc32(named))
    return png[:33] + added + png[33:]


def png_numbers(*numbers):
    return b"".join(struct.pack(">I", round(number * 100_000)) for number in numbers)
