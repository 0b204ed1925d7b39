"""Loaders that run their own threads in the trainer's process.

They get the easier job: loose files that are already sorted into batches, and no captions.
"""

import json
import os
import tempfile
from collections import defaultdict
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch

from benchmarks.data import FOLDER
from benchmarks.workers.stock import centre_box, encoded_batches, size_of


@contextmanager
def _loose_files(work, count=80):
    """A folder with a folder for each batch, and for each its (paths, size, crop boxes)."""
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
            batches.append((paths, size, [centre_box(size_of(s), size)[0] for s in samples]))
        yield root, batches


def _key(path):
    return Path(path).stem.partition("-")[2]


def datago(work):
    """It has a bucket table of its own, with about as many pixels, and a Lanczos filter."""
    from datago import DatagoClient

    os.environ["DATAGO_MAX_TASKS"] = "1"
    widest = 1.0 if work.is_square else 2.0
    resizing = {"crop_and_resize": True, "default_image_size": work.side, "downsampling_ratio": 32}
    shapes = {"min_aspect_ratio": 1 / widest, "max_aspect_ratio": widest}
    with _loose_files(work) as (root, _):
        config = {
            "source_type": "file",
            "source_config": {"root_path": root},
            "image_config": resizing | shapes,
            "limit": 10**6,
            "samples_buffer_size": work.batch_size,
        }
        client, waiting = DatagoClient(json.dumps(config)), defaultdict(list)
        try:
            while True:
                client.start()
                while sample := client.get_sample():
                    image = sample.image.get_payload()
                    waiting[size := (image.height, image.width)].append((_key(sample.id), image))
                    if len(waiting[size]) == work.batch_size:
                        yield _datago_batch(*zip(*waiting.pop(size), strict=True))
        finally:
            client.stop()


def _datago_batch(keys, images):
    pixels = [np.frombuffer(i.data, np.uint8).reshape(i.height, i.width, 3) for i in images]
    stacked = torch.stack([torch.from_numpy(own).permute(2, 0, 1) for own in pixels])
    return {"__key__": keys, "image": stacked, "crop_box": list(map(_datago_box, images))}


def _datago_box(image):
    """It scales the whole image to whole pixels, and then cuts out the middle."""
    height, width = image.original_height, image.original_width
    scale = max(image.height / height, image.width / width)
    left = width * (1 - image.width / round(width * scale)) / 2
    top = height * (1 - image.height / round(height * scale)) / 2
    return left, top, width - left, height - top


def dali(work):
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=work.batch_size, num_threads=1, device_id=None)
    def graph(batches):
        def geometry():
            for _, size, boxes in cycle(batches):
                corners = np.float32(boxes)
                yield np.float32([size] * len(boxes)), corners[:, [1, 0]], corners[:, [3, 2]]

        files = [str(path) for paths, _, _ in batches for path in paths]
        encoded, _ = fn.readers.file(files=files)
        size, start, end = fn.external_source(geometry, num_outputs=3)
        images = fn.decoders.image(encoded, device="cpu")
        cubic = types.INTERP_CUBIC
        images = fn.resize(images, size=size, roi_start=start, roi_end=end, interp_type=cubic)
        return fn.transpose(images, perm=[2, 0, 1])

    with _loose_files(work) as (_, batches):
        pipeline = graph(batches)
        for paths, _, boxes in cycle(batches):
            (images,) = pipeline.run()
            stacked = torch.from_dlpack(images.as_tensor())
            yield {"__key__": list(map(_key, paths)), "image": stacked, "crop_box": boxes}
