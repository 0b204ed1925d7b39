"""Flow matching under DDP, on a weighted mix with synchronised buckets.

    torchrun --nproc-per-node 2 examples/train_ddp.py

Run it again, on any number of processes, and it continues from its checkpoint.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from common import (
    SCRATCH,
    Flow,
    end_process_group,
    log,
    own_device,
    start_process_group,
    training_data,
)
from torch.nn.parallel import DistributedDataParallel

import pipeline as wp


def train(
    data: Callable[[], Any], net: torch.nn.Module, field: str, checkpoint: Path, steps: int
) -> None:
    device = own_device()
    start_process_group(device)

    loader = wp.Loader(
        data(), num_workers=2, steps=steps, gather_state=True, pin_memory=device.type == "cuda"
    )
    model = DistributedDataParallel(net.to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    step = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location=device, weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["loader"])
        step = saved["step"]

    for batch in loader:
        step += 1
        torch.manual_seed(step << 20 | dist.get_rank())  # so that the noise resumes too
        loss = model(batch[field].to(device, non_blocking=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        log(dist.get_rank(), step, batch, loss)

    loader_state = loader.state_dict()  # a collective call, so all ranks make it
    if dist.get_rank() == 0:
        saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        saved |= {"loader": loader_state, "step": step}
        torch.save(saved, checkpoint.with_suffix(".draft"))
        checkpoint.with_suffix(".draft").replace(checkpoint)
    loader.close()
    del model
    end_process_group()


def options(description: str, checkpoint: Path, steps: int) -> dict[str, Any]:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--checkpoint", type=Path, default=checkpoint)
    parser.add_argument("--steps", type=int, default=steps)
    return vars(parser.parse_args())


if __name__ == "__main__":
    torch.manual_seed(0)  # the same first weights, so that a run can be repeated
    train(training_data, Flow(), "image", **options(__doc__, SCRATCH / "ddp.pt", steps=40))
