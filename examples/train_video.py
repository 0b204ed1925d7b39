"""Flow matching on images and clips together, at two resolutions, with one shape on all ranks.

    torchrun --nproc-per-node 2 examples/train_video.py

Run it again, on any number of processes, and it continues from its checkpoint.
"""

import tempfile
from contextlib import suppress
from itertools import product
from pathlib import Path

import av
import numpy as np
import torch
import webdataset as wds
from common import SCRATCH, TINY, Flow, demo_shards, wds_pipeline
from train_ddp import options, train

import pipeline as wp


def write_clip(path: Path, frames: int, height: int, width: int) -> None:
    """Writes a clip of a bright bar that moves across a dark background."""
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", 24, height=height, width=width)
        for number in range(frames):
            picture = np.full((height, width, 3), 40, np.uint8)
            picture[:, number : number + 8] = 240, 180, 60
            file.mux(stream.encode(av.VideoFrame.from_ndarray(picture)))
        file.mux(stream.encode())


def demo_clips() -> Path:
    """Returns a folder of shards of captioned clips, which is generated on first use."""
    folder = SCRATCH / "clips"
    if not folder.exists():
        SCRATCH.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=SCRATCH) as draft:
            shapes = ((36, 64), (72, 128), (128, 72))
            for number, (frames, size) in enumerate(product(range(15, 39, 3), shapes)):
                write_clip(Path(draft, f"bar{number}.mp4"), frames, *size)
                Path(draft, f"bar{number}.txt").write_text("a bar that moves to the right")
            wds_pipeline("pack", draft, f"{draft}/packed", "--shard-samples=6", "--jobs=1")
            with suppress(OSError):  # another rank was quicker
                Path(draft, "packed").rename(folder)
    return folder


def batch_size(bucket: tuple[int, int, int]) -> int:
    """Gives every batch about the same number of pixels."""
    frames, height, width = bucket
    return max(1, min(8, 20_000 // (frames * height * width)))


def training_data() -> wds.DataPipeline:
    """Buffers addresses instead of bytes, because only about 800 real clips fit in 2 GiB."""

    def addresses(shards: Path) -> wds.DataPipeline:
        return wds.DataPipeline(wp.shards(shards), wp.split(), wp.read_addresses(scan=True))

    larger = wp.Buckets([(48, 80), (64, 64), (80, 48)])
    table = wp.Buckets.levels([TINY, larger], keep=[1, 0.5]).with_frames([1, 5, 9], fps=8)
    sources = {"images": addresses(demo_shards()), "clips": addresses(demo_clips())}
    return wds.DataPipeline(
        wp.mix(sources, {"images": 2, "clips": 1}),
        wp.shuffle(200),
        wp.bucket(table, batch_size, sync=True, max_crop=0.4),
        wp.fetch(),
        wp.decode_videos(crop="random"),
        wp.collate(["video", "txt"]),
    )


if __name__ == "__main__":
    torch.manual_seed(0)  # the same first weights, so that a run can be repeated
    train(training_data, Flow(axes=3), "video", **options(__doc__, SCRATCH / "video.pt", steps=20))
