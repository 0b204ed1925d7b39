"""The sides of the whole job. Each yields endless batches of `__key__`, `image` and `crop_box`."""

from collections.abc import Callable
from importlib.util import find_spec
from itertools import cycle, islice
from typing import NamedTuple

import simplejpeg
import torch

from benchmarks import chains
from benchmarks.workers import native, ours, stock


class Side(NamedTuple):
    title: str
    batches: Callable
    needs: str = "pipeline"
    only_rows: tuple = ()
    has_pixels: bool = True

    def is_installed(self):
        try:
            return find_spec(self.needs) is not None
        except ModuleNotFoundError:  # the parent package is missing
            return False

    def does(self, row):
        return row in self.only_rows or not self.only_rows


def _entropy_decoding(work):
    """Decodes to grey at an eighth of the size, which is the least that libjpeg-turbo can do."""
    samples = cycle(islice(chains.stock_reading(work.urls()), 400))
    while batch := list(islice(samples, work.batch_size)):
        for sample in batch:
            simplejpeg.decode_jpeg(sample["jpg"], "GRAY", min_height=1, min_width=1)
        yield {"image": torch.zeros((len(batch), 3, 1, 1), dtype=torch.uint8)}


_JPEGS = ("512", "1024", "224", "scans")
SIDES = {
    "ours": Side("ours", ours.batches),
    "no-kernel": Side("ours without the C kernel", ours.without_kernel, "pipeline.media.resize"),
    "sync": Side("ours with sync=", ours.synchronised, only_rows=("512",)),
    "pillow": Side("Pillow", stock.pillow),
    "draft": Side("Pillow with draft", stock.pillow_draft, only_rows=_JPEGS),
    "opencv": Side("OpenCV", stock.opencv, "cv2"),
    "datago": Side("datago", native.datago, "datago"),
    "dali": Side("DALI on the CPU", native.dali, "nvidia.dali"),
    "floor": Side("entropy decoding alone", _entropy_decoding, only_rows=_JPEGS, has_pixels=False),
}
