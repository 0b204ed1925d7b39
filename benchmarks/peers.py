"""Other loaders reading the same samples in one process, each set up as its manual advises.

All of them yield encoded bytes, so they do the same work.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from itertools import chain, islice
from pathlib import Path

from benchmarks import chains, data
from benchmarks.timing import Row, rate, versus

os.environ.update(HF_HUB_OFFLINE="1")


def _converted(urls, peer, convert):
    """Returns the folder with the data in the peer's own format, and converts it on first use."""
    folder = Path(f"{Path(urls[0]).parent}-{peer}")
    if not (done := folder / "converted").exists():
        shutil.rmtree(folder, ignore_errors=True)
        convert(folder)
        done.touch()
    return str(folder)


def hugging_face(urls):
    import datasets

    stream = datasets.load_dataset("webdataset", data_files=urls, split="train", streaming=True)
    return lambda: ({**sample, "jpg": sample["jpg"]["bytes"]} for sample in stream.decode(False))


def _samples_in(url):
    for sample in chains.stock_reading([url]):
        yield {name: sample[name] for name in ("__key__", "jpg", "txt", "json")}


def litdata(urls):
    import litdata

    def optimize(folder):
        litdata.optimize(
            _samples_in, urls, str(folder), chunk_bytes="64MB", num_workers=1, verbose=False
        )

    folder = _converted(urls, "litdata", optimize)
    return lambda: litdata.StreamingDataset(folder)


def energon(urls):
    from megatron import energon

    def prepare(folder):
        folder.mkdir()
        for url in urls:
            os.link(url, folder / Path(url).name)
        options = "--non-interactive --split-ratio 1,0,0 --sample-type CrudeWebdataset"
        command = [
            Path(sysconfig.get_path("scripts"), "energon"),
            "prepare",
            folder,
            *options.split(),
        ]
        subprocess.run(command, check=True, stdout=sys.stderr)

    class Raw(energon.TaskEncoder):
        decoder = None
        cookers = (energon.Cooker(energon.stateless(lambda sample: sample)),)

        def batch(self, samples):
            return samples

    folder = _converted(urls, "energon", prepare)
    options = {
        "batch_size": chains.BATCH,
        "shuffle_buffer_size": None,
        "max_samples_per_sequence": None,
    }
    alone = energon.WorkerConfig.default_worker_config(num_workers=0)

    def samples():
        dataset = energon.get_train_dataset(
            folder, worker_config=alone, task_encoder=Raw(), **options
        )
        return chain.from_iterable(energon.get_loader(dataset))

    return samples


def _rows(name, peer):
    small, photos = data.small(), data.photos()
    for work, urls, count in (
        ("Read 20 KB samples", small, 8000),
        ("Read 450 KB samples", photos, 1600),
    ):
        yield _reading(f"{work}, against {name}", chains.reading(urls), peer(urls), count)


def _reading(work, ours, theirs, count):
    return versus(
        work,
        lambda: rate(islice(ours, count), skip=1),
        lambda: rate(islice(theirs(), count), skip=1),
        rounds=3,
    )


def peers():
    for name, package, peer in (
        ("Hugging Face datasets", "datasets", hugging_face),
        ("LitData", "litdata", litdata),
        ("Megatron-Energon", "megatron", energon),
    ):
        yield from _rows(name, peer) if find_spec(package) else [Row(name, "", "not installed")]
