"""Decodes images of every kind, intact and mutated. The argument is the mutations per image.

It runs as a separate process, because a failing decoder crashes with a signal. It prints how many
inputs gave an image and how many were broken.
"""

import faulthandler
import json
import logging
import random
import sys
import warnings
from collections import Counter
from itertools import product

import numpy as np
import webdataset as wds
from PIL import Image, features

import pipeline as wp
from tests.support.data import encoded
from tests.support.jpegs import BASELINE, FRAMES, LOSSLESS, SAMPLINGS, flat_jpeg, segment

SIZE = (136, 200)


def originals():
    for frame, sampling in product(FRAMES, SAMPLINGS):
        yield flat_jpeg(frame, sampling, SIZE)
    for frame, bits in product(FRAMES, (2, 12, 16)):
        yield flat_jpeg(frame, size=SIZE, bits=bits)
    # A lossless frame hidden in a fake segment before a safe frame, and one after a safe frame.
    safe = flat_jpeg(BASELINE, size=SIZE)[2:]
    lossless = flat_jpeg(LOSSLESS, size=SIZE)[2:]
    for marker in (0x00, 0x01, 0xD0, 0xD8, 0xD9, 0xFF):
        yield b"\xff\xd8" + segment(marker, lossless) + safe
    yield b"\xff\xd8" + safe[:-2] + lossless

    noise = np.random.default_rng(0).integers(0, 256, (17, 25, 3), np.uint8)
    photo = Image.fromarray(noise).resize(SIZE[::-1])
    for mode, subsampling, progressive in product(("RGB", "L", "CMYK"), (0, 1, 2), (False, True)):
        yield encoded(photo.convert(mode), subsampling=subsampling, progressive=progressive)
    for kind in ("PNG", "WEBP", "GIF", "BMP", "TIFF", "JPEG2000", "PPM"):
        yield encoded(photo, kind)
    for compression in ("jpeg", "tiff_lzw", "tiff_adobe_deflate"):
        yield encoded(photo, "TIFF", compression=compression)
    if "avif" in features.get_supported_modules():
        yield encoded(photo, "AVIF")


def mutated(data, rng):
    changed = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(rng.choice([130, 700, len(changed)])) % len(changed)
        value = rng.choice([rng.randrange(256), rng.choice(FRAMES), 0, 0xFF, 0x11, 0x22, 8])
        changed[at : at + rng.choice([1, 1, 1, 1, 0, 5])] = [value]
    return bytes(changed)


def outcome(data, side):
    table = wp.Buckets([(side, side)])
    source = [{"__key__": "a", "jpg": data}].__iter__
    for (sample,) in wds.DataPipeline(source, wp.bucket(table, 1), wp.decode_images()):
        assert sample["image"].shape == (3, side, side)
        return "image"
    return "broken"


if __name__ == "__main__":
    faulthandler.enable()
    logging.disable()
    warnings.simplefilter("ignore")
    rng = random.Random(0)
    outcomes = Counter()
    for data in originals():
        outcomes.update(outcome(data, side) for side in (8, 30, 64, 136))  # each scale of decoding
        for _ in range(int(sys.argv[1])):
            outcomes[outcome(mutated(data, rng), rng.choice([8, 30, 64, 136]))] += 1
    print(json.dumps(outcomes))
