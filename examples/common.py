"""What the examples share: demo data, a chain over it, a small model, and a process group."""

import gc
import os
import subprocess
import sysconfig
import tempfile
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist
import webdataset as wds
from torch import nn

import pipeline as wp

SCRATCH = Path(tempfile.gettempdir()) / "wds-pipeline-examples"
TINY = wp.Buckets([(24, 40), (32, 32), (40, 24)])


def wds_pipeline(*arguments: str) -> None:
    subprocess.run([Path(sysconfig.get_path("scripts"), "wds-pipeline"), *arguments], check=True)


def demo_shards() -> Path:
    """Returns a folder of eight shards, which is generated on first use."""
    folder = SCRATCH / "shards"
    if not folder.exists():
        SCRATCH.mkdir(exist_ok=True)
        draft = tempfile.mkdtemp(dir=SCRATCH)
        wds_pipeline("demo", "--keep", draft, "--steps", "0")
        with suppress(OSError):  # another rank was quicker
            Path(draft).rename(folder)
    return folder


def training_data() -> wds.DataPipeline:
    """Two sources mixed 3 to 1, in batches that have one shape on all ranks."""

    def source(shards: str) -> wds.DataPipeline:
        return wds.DataPipeline(wp.shards(demo_shards() / shards), wp.split(), wp.read_tars())

    sources = {"large": source("{00000..00005}.tar"), "small": source("{00006..00007}.tar")}
    return wds.DataPipeline(
        wp.mix(sources, {"large": 3, "small": 1}),
        wp.shuffle(100),
        wp.bucket(TINY, 8, sync=True),
        wp.decode_images(crop="random"),
        wp.collate(),
    )


class Flow(nn.Module):
    """A flow-matching model for images, or for video with `axes=3`. Calling it returns the loss."""

    def __init__(self, width: int = 32, axes: int = 2) -> None:
        super().__init__()
        conv = {2: nn.Conv2d, 3: nn.Conv3d}[axes]
        self.net = nn.Sequential(
            conv(4, width, 3, padding=1),
            nn.SiLU(),
            conv(width, width, 3, padding=1),
            nn.SiLU(),
            conv(width, 3, 3, padding=1),
        )

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        image = pixels / 127.5 - 1
        noise = torch.randn_like(image)
        time = torch.rand(len(image), *[1] * (image.ndim - 1), device=image.device)
        inputs = torch.cat([noise.lerp(image, time), time.expand_as(image[:, :1])], dim=1)
        return nn.functional.mse_loss(self.net(inputs), image - noise)


def log(rank: int, step: int, batch: dict, loss: torch.Tensor, note: str = "") -> None:
    size, first = "x".join(map(str, batch["__bucket__"])), batch["__key__"][0]
    line = f"rank {rank} step {step} size {size} first {first} loss {loss.item():.3f}{note}\n"
    print(line, end="", flush=True)  # a single write, so that the ranks' lines do not mix


def own_device() -> torch.device:
    """Returns this rank's GPU, or the CPU if there is not a GPU for every rank."""
    if torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        return torch.device("cpu")
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cuda", torch.cuda.current_device())


def start_process_group(device: torch.device) -> None:
    """Joins torchrun's ranks, or else makes a group of one."""
    backend = "nccl" if device.type == "cuda" else "gloo"
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


def end_process_group() -> None:
    """Call this once the model is out of scope.

    torch can deadlock at the end of a run if a DDP model outlives its gloo group.
    """
    gc.collect()
    if dist.is_initialized():
        dist.destroy_process_group()
