"""Reads a scepter-style multi-source index on OSS.

    python examples/scepter_oss.py [oss://bucket/index/root.json]

With a URL, set OSS_ENDPOINT, OSS_ACCESS_KEY_ID and OSS_ACCESS_KEY_SECRET. Without a URL, the
script builds a small index and serves it from a local server.
"""

import json
import sys
from pathlib import Path

import webdataset as wds
from common import SCRATCH, demo_shards

import pipeline as wp


def write_index(folder: Path) -> Path:
    """Writes loose images, a record list for each source, and a root index of the lists."""
    root = {}
    for shard, (name, size) in enumerate({"wide": [48, 64], "tall": [64, 48]}.items()):
        (folder / name).mkdir(parents=True, exist_ok=True)
        urls, lines = demo_shards() / f"{shard:05}.tar", []
        for sample in wds.DataPipeline(wp.shards(urls, passes=1), wp.read_tars(), wds.slice(20)):
            (folder / name / f"{sample['__key__']}.jpg").write_bytes(sample["jpg"])
            lines.append(f"{sample['__key__']}.jpg#;#{sample['txt'].decode()}\n")
        (folder / name / "list.txt").write_text("".join(lines))
        entry = {"data_name": name, "total": len(lines), "image_size": size}
        root[name] = {**entry, "index_level": 2, "list": [f"{name}/list.txt"]}
    (folder / "root.json").write_text(json.dumps(root))
    return folder


if __name__ == "__main__":
    if sys.argv[1:]:
        url, storage = sys.argv[1], {}
    else:
        from local_store import serve

        url, storage = "oss://demo/root.json", serve(write_index(SCRATCH / "scepter"), "demo")

    batches = wp.scepter_mix(
        url, 4, fields=["img_path", "prompt"], prompt_prefix="a drawing of a ", storage=storage
    )
    data = wds.DataPipeline(batches, wp.fetch("img_path"), wp.decode_images(), wp.collate())
    for batch in wp.Loader(data, num_workers=2, steps=6):
        print(batch["__source__"][0], list(batch["image"].shape), batch["prompt"][0])
