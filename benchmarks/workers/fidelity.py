"""How near a side's pixels are to Pillow's full decode and bicubic resize of the same box."""

import tempfile
from pathlib import Path

import webdataset as wds

from benchmarks import chains
from benchmarks.data import FOLDER
from benchmarks.quality import psnr_of


def psnrs(side, work):
    """Returns the PSNR of each distinct image in the row's first shard."""
    distinct = {sample[work.field]: sample for sample in chains.stock_reading(work.urls()[:1])}
    unseen = {sample["__key__"]: data for data, sample in distinct.items()}
    with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
        with wds.TarWriter(url := str(Path(folder, "distinct.tar"))) as writer:
            for sample in distinct.values():
                writer.write(
                    {name: sample[name] for name in ("__key__", work.field, "txt", "json")}
                )
        values = []
        for batch in side.batches(work._replace(urls=lambda: [url], batch_size=1, shuffle=0)):
            if data := unseen.pop(batch["__key__"][0], None):
                box = [float(edge) for edge in batch["crop_box"][0]]
                values.append(psnr_of(batch["image"][0], data, box))
            if not unseen:
                return values
