"""Streams from S3, through a disk cache.

    python examples/stream_s3.py [s3://bucket/train/]

With a URL, the credentials come from the usual AWS variables and files. Without a URL, the script
starts a local S3 server that holds the demo data.
"""

import sys

import webdataset as wds
from common import SCRATCH, TINY, demo_shards

import pipeline as wp

if __name__ == "__main__":
    if sys.argv[1:]:
        url, storage = sys.argv[1], {}
    else:
        from local_store import serve

        url, storage = "s3://demo/", serve(demo_shards(), "demo")

    storage |= {"cache_dir": SCRATCH / "cache", "cache_bytes": 1 << 30, "deadline": 120}
    data = wds.DataPipeline(
        wp.shards(url, storage=storage),
        wp.split(),
        wp.read_tars(),
        wp.shuffle(200),
        wp.bucket(TINY, 16),
        wp.decode_images(),
        wp.collate(),
    )
    loader = wp.Loader(data, num_workers=2, steps=6)
    for batch in loader:
        print(list(batch["image"].shape), batch["txt"][0])
    print(loader.stats())
