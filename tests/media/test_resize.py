"""The C kernel against the torch path. `make test-asan` runs this under AddressSanitizer."""

import os
import platform
import random
from pathlib import Path

import numpy as np
import pytest

from pipeline.media import resize

CASES = int(os.environ.get("RESIZE_CASES", 400))
SIDES = (1, 2, 3, 5, 15, 16, 17, 31, 32, 33, 63, 64, 65, 97)  # around the tile and the strip

needs_kernel = pytest.mark.skipif(not resize.kernel, reason=resize.in_use())


def test_the_kernel_is_in_use_wherever_it_can_be():
    """The kernel is optional, so without this test a broken build would only cause skips."""
    if platform.system() != "Linux":
        pytest.skip("reads /proc/cpuinfo")
    assert bool(resize.kernel) == ("avx2" in Path("/proc/cpuinfo").read_text().split())


def side(rng):
    return rng.choice(SIDES) if rng.random() < 0.5 else rng.randint(1, 260)


def picture(rng):
    shape = side(rng), side(rng), rng.choice((3, 3, 1))
    pixels = np.random.default_rng(rng.getrandbits(32)).integers(256, size=shape, dtype=np.uint8)
    if rng.random() < 0.5:  # hard edges overshoot, and must be clamped at the same step
        pixels = np.where(pixels < 128, 0, 255).astype(np.uint8)
    return pixels


def box_in(pixels, rng):
    def span(length):
        if rng.random() < 0.3:
            return 0, length
        return [edge / parts for edge in sorted(rng.sample(range(length * parts + 1), 2))]

    parts = rng.choice((1, 1, 2, 8))
    (top, bottom), (left, right) = map(span, pixels.shape[:2])
    return left, top, right, bottom


def resized(pixels, box, size, mirrors=(False, False)):
    planes = np.empty((3, *size), np.uint8)
    resize.resize_into(planes, pixels, box, *mirrors)
    return planes


def difference(monkeypatch, *case):
    ours = resized(*case)
    with monkeypatch.context() as patch:
        patch.setattr(resize, "kernel", None)
        return ours.astype(int) - resized(*case)


@needs_kernel
def test_the_kernel_is_within_two_levels_of_torch_for_any_size_and_box(monkeypatch):
    means = []
    for seed in range(CASES):
        pixels = picture(rng := random.Random(seed))
        mirrors = rng.random() < 0.5, rng.random() < 0.5
        case = pixels, box_in(pixels, rng), (side(rng), side(rng)), mirrors
        found = difference(monkeypatch, *case)
        assert np.abs(found).max() <= 2, (seed, pixels.shape, *case[1:])
        means.append(found.mean())
    assert abs(np.mean(means)) < 0.02  # no bias towards darker or lighter


@needs_kernel
@pytest.mark.parametrize(
    ("stored", "size"),
    [
        ((1024, 1023), (32, 32)),
        ((1025, 999), (32, 2)),
        ((1, 9001), (1, 283)),
        ((2, 3), (1025, 1023)),
    ],
)
def test_the_kernel_is_within_two_levels_at_extreme_scales(monkeypatch, stored, size):
    pixels = np.random.default_rng(0).integers(256, size=(*stored, 3), dtype=np.uint8)
    pixels[: stored[0] // 2, : stored[1] // 3] = 255
    assert np.abs(difference(monkeypatch, pixels, (0, 0, *stored[::-1]), size)).max() <= 2


@needs_kernel
def test_a_flat_colour_and_an_unscaled_crop_are_exact():
    for seed in range(40):
        pixels = picture(rng := random.Random(seed))
        height, width, _ = pixels.shape
        top, left = rng.randrange(height), rng.randrange(width)
        part = resized(pixels, (left, top, width, height), (height - top, width - left))
        assert (part == pixels[top:, left:].transpose(2, 0, 1)).all()
        pixels[...] = level = rng.choice((1, 128, 254, 255))
        assert (resized(pixels, box_in(pixels, rng), (side(rng), side(rng))) == level).all()


@needs_kernel
def test_the_kernel_writes_nothing_around_its_output():
    for seed in range(40):
        pixels = picture(rng := random.Random(seed))
        box, (height, width) = box_in(pixels, rng), (side(rng), side(rng))
        canvas = np.full((3, height + 2, width + 2), 7, np.uint8)
        resize.resize_into(canvas[:, 1:-1, 1:-1], pixels, box, False, False)
        alone = resized(pixels, box, (height, width))
        assert (canvas == np.pad(alone, ((0, 0), (1, 1), (1, 1)), constant_values=7)).all()


@needs_kernel
def test_the_kernel_refuses_arguments_that_are_out_of_bounds():
    pixels, planes, box = np.zeros((8, 9, 3), np.uint8), np.zeros((3, 4, 5), np.uint8), (0, 0, 9, 8)
    read_only = np.frombuffer(bytes(60), np.uint8).reshape(3, 4, 5)
    boxes = (0, 0, 9.1, 8), (0, 0, 9, 9), (-1, 0, 9, 8), (3, 0, 3, 8), (0, np.nan, 9, 8)
    sources = pixels[0], pixels[:0], pixels[..., :2], pixels[..., ::-1], pixels.astype(np.int16)
    outputs = planes[0], planes[:, :0], planes[:2], planes[..., ::2], read_only
    for case in (
        *((pixels, wrong, planes) for wrong in boxes),
        *((wrong, box, planes) for wrong in (*sources, pixels[:, ::-1])),
        *((pixels, box, wrong) for wrong in outputs),
        (np.zeros((8, 161, 3), np.uint8), (0, 0, 161, 8), planes),
    ):
        with pytest.raises(ValueError, match=r"must|read-only"):
            resize.kernel(*case, False, False)
