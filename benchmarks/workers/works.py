"""The rows of the whole job. Each names a set of images and a target size."""

from collections.abc import Callable
from typing import NamedTuple

import pipeline as wp
from benchmarks import data

ROUNDS = 15  # many short ones, since a shared machine's speed changes within seconds


class Work(NamedTuple):
    title: str
    urls: Callable
    field: str
    side: int
    is_square: bool = False
    batch_size: int = 16
    batches_per_round: int = 2
    shuffle: int = 100  # small, since all sides hold their samples at once

    def table(self):
        if self.is_square:
            return wp.Buckets([(self.side, self.side)])
        return wp.Buckets.preset(f"pixart-{self.side}")


WORKS = {
    "512": Work("1.6 MP JPEG to 512 px", data.photos, "jpg", 512),
    "1024": Work("1.6 MP JPEG to 1024 px", data.photos, "jpg", 1024),
    "224": Work(
        "20 KB JPEG to 224 px, batch 256",
        data.small,
        "jpg",
        224,
        is_square=True,
        batch_size=256,
        batches_per_round=1,
    ),
    "scans": Work("Grey scans to 512 px", data.scans, "jpg", 512),
    "png": Work("1 MP PNG to 1024 px", data.pngs, "png", 1024, batches_per_round=1),
    "webp": Work("1.6 MP WebP to 512 px", data.webps, "webp", 512, batches_per_round=1),
}
