"""Runs the README's chain on sorted tars under torchrun, and resumes it.

Arguments: the output folder, and the folder of the tars.
"""

import json
import sys
from zlib import crc32

import torch.distributed as dist
import webdataset as wds

import pipeline as wp
from tests.programs import finish
from tests.support.data import TABLE


def new_loader(folder):
    data = wds.DataPipeline(
        wp.shards(folder),
        wp.split(),
        wp.read_tars(),
        wp.shuffle(2000),
        wp.bucket(TABLE, 16, sync=True),
        wp.decode_images(),
        wp.collate(),
    )
    return wp.Loader(data, num_workers=2, steps=150)


def traced(loader):
    return [(b["image"].shape, b["__key__"], crc32(b["image"].numpy().tobytes())) for b in loader]


def main(folder):
    dist.init_process_group("gloo")
    loader = new_loader(folder)
    resumed = new_loader(folder)
    first = traced(loader)
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    second = traced(loader)
    finish({"first": first, "second": second, "resumed": traced(resumed), "stats": loader.stats()})


if __name__ == "__main__":
    main(sys.argv[2])
