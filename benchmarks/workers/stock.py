"""What a careful user writes behind stock webdataset, with Pillow or with OpenCV."""

import io
import json
import math
from collections import defaultdict
from functools import partial

import numpy as np
import torch
import webdataset as wds
from PIL import Image
from torch.utils.data import DataLoader, default_collate

from benchmarks import chains


def size_of(sample):
    return sample["json"]["height"], sample["json"]["width"]


def centre_box(original, size):
    """Returns the largest central box with the shape of `size`, and its scale against `size`."""
    (height, width), scale = original, min(original[0] / size[0], original[1] / size[1])
    left, top = max(0, width - size[1] * scale) / 2, max(0, height - size[0] * scale) / 2
    return (left, top, width - left, height - top), scale


def encoded_batches(work):
    """Yields (size, samples) without end.

    Samples are grouped before they are decoded, so that no round decodes images for the next.
    """
    table, waiting = work.table(), defaultdict(list)
    samples = chains.stock_reading(work.urls()).repeat()
    for sample in wds.shuffle(work.shuffle)(iter(samples)) if work.shuffle else samples:
        sample["json"] = json.loads(sample["json"])
        height, width = size_of(sample)
        size = table.nearest(height=height, width=width)
        waiting[size].append(sample)
        if len(waiting[size]) == work.batch_size:
            yield size, waiting.pop(size)


def _collated(work, decode):
    for size, samples in encoded_batches(work):
        decoded = [decode(sample[work.field], size_of(sample), size) for sample in samples]
        yield {
            "__key__": [sample["__key__"] for sample in samples],
            "txt": [sample["txt"].decode() for sample in samples],
            "json": [sample["json"] for sample in samples],
            "crop_box": [box for _, box in decoded],
            # In a worker this stacks straight into shared memory.
            "image": default_collate([torch.from_numpy(p).permute(2, 0, 1) for p, _ in decoded]),
        }


def _in_a_worker(work, decode):
    chain = wds.DataPipeline(partial(_collated, work, decode))
    return DataLoader(chain, batch_size=None, num_workers=1, collate_fn=lambda batch: batch)


def pillow(work, draft=False):
    def decode(data, original, size):
        image, factor = Image.open(io.BytesIO(data)), 1
        box, scale = centre_box(original, size)
        if draft:
            _, whole = image.draft("RGB", [math.ceil(side / scale) for side in image.size])
            factor = round(original[1] / whole[2])
        image = image if image.mode == "RGB" else image.convert("RGB")
        return np.array(image.resize(size[::-1], Image.BICUBIC, [e / factor for e in box])), box

    return _in_a_worker(work, decode)


def pillow_draft(work):
    return pillow(work, draft=True)


def opencv(work):
    import cv2

    cv2.setNumThreads(1)
    flags = {1: cv2.IMREAD_COLOR}
    if work.field == "jpg":  # other formats would be decoded in full, and then resized twice
        flags |= {n: getattr(cv2, f"IMREAD_REDUCED_COLOR_{n}") for n in (2, 4, 8)}

    def decode(data, original, size):
        box, scale = centre_box(original, size)
        factor = max(n for n in flags if n <= max(1, scale))
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags[factor])
        left, top = (round(edge / factor) for edge in box[:2])
        right, bottom = (int(edge / factor) for edge in box[2:])
        # The cubic filter is much faster, but does not antialias.
        method = cv2.INTER_CUBIC if scale / factor < 2 else cv2.INTER_AREA
        pixels = cv2.resize(pixels[top:bottom, left:right], size[::-1], interpolation=method)
        box = tuple(edge * factor for edge in (left, top, right, bottom))
        return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB), box

    return _in_a_worker(work, decode)
