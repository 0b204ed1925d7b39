"""Loaders that run their own threads in the trainer's process.

They get the easier job: loose files that are already sorted into batches, and no captions.
"""

import json
import os
import tempfile
import warnings
from collections import defaultdict
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch

from benchmarks.data import FOLDER
from benchmarks.workers.stock import centre_box, encoded_batches, size_of


@contextmanager
def _loose_files(work, count=64):
    """Writes each batch as a folder of files.

    Yields the parent folder and, for each batch, (target size, {path: original size}).
    """
    with tempfile.TemporaryDirectory(dir=FOLDER) as root:
        written, batches = {}, []
        for number, (size, samples) in enumerate(islice(encoded_batches(work), count)):
            (folder := Path(root, str(number))).mkdir()
            paths = [folder / f"{at}-{s['__key__']}.{work.field}" for at, s in enumerate(samples)]
            for path, sample in zip(paths, samples, strict=True):
                if (first := written.setdefault(sample[work.field], path)) is path:
                    path.write_bytes(sample[work.field])
                else:
                    os.link(first, path)
            batches.append((size, dict(zip(paths, map(size_of, samples), strict=True))))
        yield root, batches


def _key(path):
    return str(path).rpartition("-")[2].partition(".")[0]


def datago(work):
    """datago uses a Lanczos filter and its own bucket table, with about as many pixels as ours."""
    from datago import DatagoClient

    os.environ["DATAGO_MAX_TASKS"] = "1"
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    widest = 1.0 if work.is_square else 2.0
    resizing = {"crop_and_resize": True, "default_image_size": work.side, "downsampling_ratio": 32}
    shapes = {"min_aspect_ratio": 1 / widest, "max_aspect_ratio": widest}
    with _loose_files(work) as (root, batches):
        config = {
            "source_type": "file",
            "source_config": {"root_path": root},
            "image_config": resizing | shapes,
            "limit": 10**6,
            "samples_buffer_size": work.batch_size,
        }
        originals = {_key(path): own for _, files in batches for path, own in files.items()}
        waiting = defaultdict(list)
        for sample in _passes(DatagoClient(json.dumps(config))):
            pixels = torch.from_numpy(sample.image.to_numpy_array()).permute(2, 0, 1)
            waiting[size := pixels.shape[1:]].append((_key(sample.id), pixels))
            if len(waiting[size]) == work.batch_size:
                keys, images = zip(*waiting.pop(size), strict=True)
                boxes = [_datago_box(originals[key], size) for key in keys]
                yield {"__key__": keys, "image": torch.stack(images), "crop_box": boxes}


def _passes(client):
    try:
        while True:
            client.start()
            yield from iter(client.get_sample, None)
    finally:
        client.stop()


def _datago_box(original, size):
    """datago scales the image to whole pixels, and then crops the middle."""
    (height, width), scale = original, max(size[0] / original[0], size[1] / original[1])
    left = width * (1 - size[1] / round(width * scale)) / 2
    top = height * (1 - size[0] / round(height * scale)) / 2
    return left, top, width - left, height - top


def dali(work):
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=work.batch_size, num_threads=1, device_id=None)
    def graph(batches):
        def geometry():
            for size, files in cycle(batches):
                boxes = _centre_boxes(size, files)
                starts = [(top, left) for left, top, _, _ in boxes]
                ends = [(bottom, right) for _, _, right, bottom in boxes]
                yield np.float32([size] * len(boxes)), np.float32(starts), np.float32(ends)

        encoded, _ = fn.readers.file(files=[str(path) for _, files in batches for path in files])
        size, start, end = fn.external_source(geometry, num_outputs=3)
        images = fn.decoders.image(encoded, device="cpu")
        cubic = types.INTERP_CUBIC
        images = fn.resize(images, size=size, roi_start=start, roi_end=end, interp_type=cubic)
        return fn.transpose(images, perm=[2, 0, 1])

    with _loose_files(work) as (_, batches):
        pipeline = graph(batches)
        for size, files in cycle(batches):
            (images,) = pipeline.run()
            yield {
                "__key__": list(map(_key, files)),
                "image": torch.from_dlpack(images.as_tensor()),
                "crop_box": _centre_boxes(size, files),
            }


def _centre_boxes(size, files):
    return [centre_box(original, size)[0] for original in files.values()]
