"""Random resized crops and pairs against Pillow, and how full packed batches are."""

import io
import math
import random
from functools import partial
from itertools import count, islice
from operator import itemgetter

import numpy as np
import torch
import webdataset as wds
from PIL import Image

import pipeline as wp
from benchmarks import chains, data
from benchmarks.quality import psnr_of
from benchmarks.timing import Row, paired, rate, versus

_SAMPLES = 64


def _pillow(sample, filters, side, scale, rng, drafts):
    """Crops and resizes each image in one call. With `drafts`, a JPEG is decoded scaled down."""
    area, down, across, is_flipped = rng.uniform(*scale), rng.random(), rng.random(), rng.random()
    tensors = {}
    for field, resample in filters.items():
        image = Image.open(io.BytesIO(sample[field]))
        if drafts:
            image.draft("RGB", (math.ceil(side / area**0.5),) * 2)
        length = min(image.size) * area**0.5
        left, top = across * (image.width - length), down * (image.height - length)
        image = image.resize((side, side), resample, (left, top, left + length, top + length))
        image = image.transpose(Image.FLIP_LEFT_RIGHT) if is_flipped < 0.5 else image
        tensors[field] = torch.from_numpy(np.array(image))
    return tensors


def _with_mask(sample):
    """Adds a mask with eight labels, as a PNG of half the photo's size."""
    half = Image.open(io.BytesIO(sample["jpg"])).convert("L").reduce(2)
    half.point(lambda level: level // 32).save(mask := io.BytesIO(), "PNG")
    return sample | {"mask.png": mask.getvalue()}


def _lowest_psnr(samples, side, scale):
    decode = wp.decode_images("random", "jpg", size=side, scale=scale)
    pairs = zip(wds.DataPipeline(samples.__iter__, decode), samples, strict=True)
    return min(psnr_of(ours["image"], sample["jpg"], ours["crop_box"]) for ours, sample in pairs)


def crops():
    def rows(work, samples, filters, side, scale):
        fields = {field: resample.name.lower() for field, resample in filters.items()}
        decode = wp.decode_images("random", fields=fields, size=side, scale=scale, flip=0.5)
        ours = wds.DataPipeline(lambda: map(dict, samples), decode)
        pillow = partial(_pillow, filters=filters, side=side, scale=scale, rng=random.Random(0))
        lowest = _lowest_psnr(samples, side, scale)
        for peer, drafts in (("Pillow", False), ("Pillow with draft", True)):
            theirs = wds.DataPipeline(samples.__iter__, wds.map(partial(pillow, drafts=drafts)))
            row = versus(f"{work}, against {peer}", partial(rate, ours), partial(rate, theirs), 21)
            yield row._replace(detail=f"{row.detail}; our lowest PSNR {lowest:.1f} dB")

    photos = list(islice(chains.reading(data.photos()[:1]), _SAMPLES))
    one, both = {"jpg": Image.Resampling.BICUBIC}, {"mask.png": Image.Resampling.NEAREST}
    yield from rows("Crops of 0.9 to 1 of a photo, to 224 pixels", photos, one, 224, (0.9, 1))
    yield from rows("Crops of 0.08 to 1 of a photo, to 224 pixels", photos, one, 224, (0.08, 1))
    pairs = list(map(_with_mask, photos))
    yield from rows("A photo and its mask, to 512 pixels", pairs, one | both, 512, (1, 1))


_COSTS = {
    "even from 16 to 1,024": lambda rng: rng.randint(16, 1024),
    "even from 64 to 2,048": lambda rng: rng.randint(64, 2048),
    "8 to 48 patches on each side": lambda rng: rng.randint(8, 48) * rng.randint(8, 48),
    "log-normal, with a median of 400": lambda rng: math.ceil(rng.lognormvariate(6, 0.8)),
    "256, 1,024 or 2,304, and a caption": lambda rng: (
        rng.choice([256, 1024, 2304]) + rng.randint(5, 77)
    ),
    "even from 400 to 500": lambda rng: rng.randint(400, 500),
    "even from 1 to 4,096": lambda rng: rng.randint(1, 4096),
    "even from 900 to 1,100": lambda rng: rng.randint(900, 1100),
}


def packing():
    for name, draw in _COSTS.items():
        rng = random.Random(0)
        samples = [{"__key__": str(number), "cost": draw(rng)} for number in range(50_000)]
        chain = wds.DataPipeline(samples.__iter__, wp.batch(4096, itemgetter("cost")))
        speed = rate(loader := wp.Loader(chain), len)
        fill = f"{loader.stats()['fill']:.1%} full"
        yield Row(f"Packing to 4,096, costs {name}", fill, f"{speed:,.0f} samples/s")
    yield from _two_budgets()
    yield from _large_buffers()


def _image_or_clip(rng):
    """Its tokens, and its seconds, as in the recipe for equal time on all ranks."""
    tokens = rng.choice([1024, 4096] if rng.random() < 0.8 else [8190, 18720, 32760])
    return tokens, 5e-5 * tokens + 2.5e-9 * tokens**2


def _packed(budgets, draw, buffer=200, seed=0):
    rng = random.Random(seed)
    samples = ({"__key__": "", "cost": draw(rng)} for _ in count())
    return wds.DataPipeline(lambda: samples, wp.batch(budgets, itemgetter("cost"), buffer))


def _two_budgets():
    """A counting model of 64 ranks, in which each step takes as long as its slowest rank."""
    ways = {"tokens": (65_536, 1e9), "time": (1e9, 4.5), "both": (65_536, 4.5)}
    for name, budgets in ways.items():
        loads = []  # by rank, step and budget
        for rank in range(64):
            batches = islice(_packed(budgets, _image_or_clip, seed=rank), 200)
            loads.append([np.sum([own["cost"] for own in batch], axis=0) for batch in batches])
        tokens, seconds = np.array(loads).transpose(2, 0, 1)
        busy = f"ranks {seconds.mean() / seconds.max(axis=0).mean():.1%} busy"
        yield Row(f"Packing images and clips by {name}", busy, f"up to {tokens.max():,.0f} tokens")


def _large_buffers():
    draws = {
        "one budget": (4096, lambda rng: rng.randint(16, 1024)),
        "two budgets": ((4096, 3000), lambda rng: (rng.randint(16, 1024), rng.randint(16, 1024))),
    }
    for name, (budgets, draw) in draws.items():
        streams = [iter(_packed(budgets, draw, buffer)) for buffer in (200, 20_000)]
        small, large = (partial(lambda own: rate(islice(own, 1000), skip=1), c) for c in streams)
        ratio, fast, slow = paired(small, large, rounds=7)
        times = f"{1000 / slow:.2f} against {1000 / fast:.2f} ms"
        yield Row(f"A batch from a buffer of 20,000 against 200, {name}", f"{ratio:.2f}x", times)
