"""What a survey reads."""

import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import webdataset as wds

import pipeline as wp
from benchmarks import chains, data
from benchmarks.scale.process import in_fresh_process
from benchmarks.scale.store import serving
from benchmarks.timing import Row
from tests.support import sorted_data
from tests.support.data import image_bytes, write_index


def _has_caption(sample):
    return bool(sample["txt"])


def _survey(store, has_function):
    samples = chains.reading(store.shards(1000), passes=None)
    wp.survey(samples.compose(wds.select(_has_caption)) if has_function else samples)


def _row(what, path, has_function=False):
    with serving(path, latency=0.03) as store:
        in_fresh_process(_survey, store, has_function)
        counts = store.counts()
    work = f"`survey` of 1,000 shards, {what}"
    return Row(work, f"{counts['requests']:,} requests", f"{counts['bytes'] / 1e9:.2f} GB")


def _sorted_shard(folder, sample_bytes):
    def image(height, width):
        return image_bytes(height // 16, width // 16).ljust(sample_bytes, b"\0")

    shard = [sorted_data.LANDSCAPE] * 600 + [sorted_data.PORTRAIT] * 400
    sorted_data.write_tars(folder, [shard], image)
    with redirect_stdout(sys.stderr):  # stdout is for the table
        write_index(folder)
    return folder / "0000.tar"


def survey():
    yield _row("500 KB samples, with a filter", data.large_shard(), has_function=True)
    yield _row("500 KB samples", data.large_shard())
    yield _row("20 KB samples", data.long_shard())
    for name, sample_bytes in (("500 KB", 500_000), ("20 KB", 20_000)):
        with tempfile.TemporaryDirectory() as folder:
            yield _row(
                f"{name} samples, sorted by shape", _sorted_shard(Path(folder), sample_bytes)
            )
