"""Distributed evaluation in which every sample counts exactly once.

torchrun --nproc-per-node 3 examples/evaluate.py
"""

import torch
import torch.distributed as dist
import webdataset as wds
from common import TINY, demo_shards, start_process_group

import pipeline as wp


def main() -> None:
    start_process_group(torch.device("cpu"))
    data = wds.DataPipeline(
        wp.shards(demo_shards() / "{00000..00002}.tar", shuffle=False, passes=1),
        wp.split(),
        wp.read_tars(),
        wp.bucket(TINY, 16),
        wp.decode_images(),
        wp.collate(),
    )
    total = torch.zeros(2, dtype=torch.float64)
    # With "pad", all ranks take the same number of steps, so the all_reduce cannot hang.
    for batch in wp.Loader(data, uneven="pad"):
        brightness = batch["image"].double().mean(dim=(1, 2, 3))[~batch["__filler__"]]
        step = torch.stack([brightness.sum(), torch.tensor(len(brightness))])
        dist.all_reduce(step)
        total += step
    if dist.get_rank() == 0:
        print(f"{total[1]:.0f} samples, mean brightness {total[0] / total[1]:.6f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
