"""Several images to a sample, with one crop and one flip."""

import numpy as np
import pytest
import torch
import webdataset as wds
from PIL import Image

import pipeline as wp
from tests.support.data import encoded, image_bytes

PAIR = {"jpg": "bicubic", "mask": "nearest"}


def decoded(samples, **options):
    keyed = [{"__key__": str(n), **sample} for n, sample in enumerate(samples)]
    return list(wds.DataPipeline(lambda: map(dict, keyed), wp.decode_images(**options)))


def png(values):
    return encoded(Image.fromarray(values), "PNG")


@pytest.mark.parametrize("dtype, labels", [(np.uint8, [0, 7, 255]), (np.uint16, [1, 300, 65535])])
def test_a_mask_keeps_its_values(dtype, labels):
    mask = np.random.default_rng(0).choice(labels, (45, 60)).astype(dtype)
    pair = {"jpg": image_bytes(90, 120), "mask.png": png(mask)}
    (sample,) = decoded([pair], fields=PAIR, size=32, crop="random", flip=1)
    assert sample["mask"].shape == (1, 32, 32) and sample["jpg"].shape == (3, 32, 32)
    assert sample["mask"].unique().tolist() == labels


def test_a_flip_mirrors_every_image():
    pair = {"jpg": image_bytes(40, 64), "mask.png": image_bytes(40, 64, "PNG")}
    (plain,), (mirrored,) = (decoded([pair], fields=PAIR, size=40, flip=p) for p in (0, 1))
    assert mirrored["flipped"] and not plain["flipped"]
    assert all(torch.equal(mirrored[name], plain[name].flip(-1)) for name in PAIR)
