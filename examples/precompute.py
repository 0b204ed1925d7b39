"""Encodes images and captions on two ranks, survives a kill, and trains on the result.

    python examples/precompute.py

That runs the whole story on generated data. Each half also runs by itself, on any number of ranks:

    torchrun --nproc-per-node 2 examples/precompute.py encode
    torchrun --nproc-per-node 2 examples/precompute.py train
"""

import json
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from itertools import count

import numpy as np
import psutil
import torch
import torch.distributed as dist
import webdataset as wds
from common import SCRATCH, demo_shards, end_process_group, log, own_device, start_process_group
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import pipeline as wp

LATENTS = SCRATCH / "latents"
TABLE = wp.Buckets([(48, 80), (64, 64), (80, 48)])


class TextEncoder(nn.Module):
    """Gives each letter an embedding, as a real encoder does for each token."""

    def __init__(self) -> None:
        super().__init__()
        self.letters = nn.Embedding(256, 8)

    def forward(self, texts: list[str]) -> torch.Tensor:
        tokens = [list(text.encode()[:48].ljust(48)) for text in texts]
        return self.letters(torch.tensor(tokens, device=self.letters.weight.device))


class Denoiser(nn.Module):
    """A flow-matching model of latents, given a caption. Calling it returns the loss."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(13, 32, 3, padding=1), nn.SiLU(), nn.Conv2d(32, 4, 1))

    def forward(self, latent: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
        noise = torch.randn_like(latent)
        level = torch.rand(len(latent), 1, 1, 1, device=latent.device)
        hints = torch.cat([level, text.mean(1)[..., None, None]], dim=1)
        inputs = [noise.lerp(latent, level), hints.expand(-1, -1, *latent.shape[2:])]
        return nn.functional.mse_loss(self.net(torch.cat(inputs, dim=1)), latent - noise)


def encoders() -> tuple[nn.Module, nn.Module]:
    """Stands for loading a pretrained VAE and a text encoder."""
    torch.manual_seed(0)
    return nn.Conv2d(3, 4, 8, stride=8), TextEncoder()


def with_captions(sample: dict) -> dict:
    """Makes a long, a medium and a short caption out of one such as "gold circle on ivory"."""
    words = sample["txt"].decode().split()
    return sample | {"captions": [" ".join(words), " ".join(words[:2]), words[1]]}


def encode(vae: nn.Module, text_encoder: nn.Module) -> None:
    """Needs no process group. Run it again after a stop, and it writes only what is missing."""
    device = own_device()
    vae.to(device).eval()
    text_encoder.to(device).eval()

    @torch.no_grad()
    def encode_batch(batch: dict) -> dict:
        latents = vae(batch["image"].to(device) / 127.5 - 1)
        texts = text_encoder([text for captions in batch["captions"] for text in captions])
        return {
            "latent.npy": latents.half(),
            "text.safetensors": {"embeddings": texts.unflatten(0, (-1, 3)).bfloat16()},
            "captions.json": batch["captions"],
        }

    images = wds.DataPipeline(
        wp.shards(demo_shards()),
        wp.read_tars(),
        wds.map(with_captions),
        wp.bucket(TABLE, 16),
        wp.decode_images(),
        wp.collate(["image", "captions"]),
    )
    print(wp.write(images, LATENTS / "{shard}.tar", encode_batch, version="1", num_workers=2))


def draw_caption(sample: dict, rng: np.random.Generator) -> dict:
    """`rng` is seeded by the sample and its pass, so each pass draws anew."""
    embeddings = sample["text.safetensors"]["embeddings"]
    drawn = rng.integers(len(embeddings))
    captions = json.loads(sample["captions.json"])
    return sample | {"text": embeddings[drawn], "caption": captions[drawn]}


def training_data() -> wds.DataPipeline:
    return wds.DataPipeline(
        wp.shards(LATENTS),
        wp.split(),
        wp.read_tars(),
        wp.shuffle(100),
        wp.bucket(wp.Buckets.exact(), 16, sync=True, size="latent.npy"),
        wp.decode_tensors(),
        wp.map_samples(draw_caption),
        wp.collate(["latent.npy", "text", "caption"]),
    )


def train(steps: int = 40) -> None:
    device = own_device()
    start_process_group(device)
    model = DistributedDataParallel(Denoiser().to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    loader = wp.Loader(training_data(), num_workers=2, steps=steps)
    for step, batch in enumerate(loader, 1):
        loss = model(batch["latent.npy"].to(device).float(), batch["text"].to(device).float())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        log(dist.get_rank(), step, batch, loss, f" caption {batch['caption'][0]!r}")
    loader.close()
    del model
    end_process_group()


# The rest only stages the story.


def encode_and_hang() -> None:
    """Stops in the middle of its shards, so that the kill cannot come too late."""
    vae, text_encoder = encoders()
    batches = count(1)

    def hang(*_: object) -> None:
        if next(batches) == 17:
            time.sleep(3600)

    vae.register_forward_hook(hang)
    encode(vae, text_encoder)


def command(part: str, ranks: int) -> list[str]:
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return [sys.executable, "-m", "torch.distributed.run", *options, __file__, part]


def kill_midway(job: psutil.Popen) -> None:
    try:
        while len(list(LATENTS.glob("*.tar"))) < 4:
            if job.poll() is not None:
                sys.exit("The job has failed")
            time.sleep(0.1)
    finally:
        if job.poll() is None:
            for process in [job, *job.children(recursive=True)]:  # torchrun, ranks and workers
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            job.wait()


def story() -> None:
    demo_shards()
    shutil.rmtree(LATENTS, ignore_errors=True)
    print("Two ranks begin to encode eight shards.", flush=True)
    kill_midway(psutil.Popen(command("hang", ranks=2)))
    print("\nThey got SIGKILL after four. One rank finishes the job.", flush=True)
    subprocess.run(command("encode", ranks=1), check=True)
    print("Two ranks train on the latents.", flush=True)
    subprocess.run(command("train", ranks=2), check=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case []:
            story()
        case ["encode"]:
            encode(*encoders())
        case ["train"]:
            train()
        case ["hang"]:
            encode_and_hang()
        case _:
            sys.exit(__doc__)
