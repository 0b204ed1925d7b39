"""Joining tables, listing a million loose files, and counting samples."""

import csv
import json
import random
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import webdataset as wds

import pipeline as wp
from benchmarks import chains, data
from benchmarks.scale.process import medians, megabytes
from benchmarks.timing import Row, overhead, rate, versus

FILES = 1_000_000
TABLES = ("{shard}.parquet", "{shard}.jsonl", "{shard}.csv", "{shard}.tar", "all.parquet")


def _write_tables(urls, folder):
    """Writes a new caption and a score for each sample, in random order and in each format."""
    rng, every = random.Random(0), []
    for url in urls:
        rows = [
            {"key": key, "new": f"a longer caption, of photo {key} " * 6, "score": rng.random()}
            for key in (sample["__key__"] for sample in chains.reading([url]))
        ]
        rng.shuffle(rows)
        every += rows
        stem = folder / Path(url).stem
        pq.write_table(pa.Table.from_pylist(rows), f"{stem}.parquet", row_group_size=100)
        Path(f"{stem}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        with open(f"{stem}.csv", "w", newline="") as file:
            (writer := csv.DictWriter(file, rows[0])).writeheader()
            writer.writerows(rows)
        with wds.TarWriter(f"{stem}.tar") as writer:
            for row in rows:
                writer.write({"__key__": row["key"], "new.txt": row["new"]})
    pq.write_table(pa.Table.from_pylist(every), folder / "all.parquet")


def join():
    reading = chains.reading(urls := data.small())
    with tempfile.TemporaryDirectory() as folder:
        _write_tables(urls, Path(folder))
        for name in TABLES:
            yield overhead(
                f"`join` of `{name}`, on top of reading 20 KB samples",
                lambda name=name: rate(reading.compose(wp.join(f"{folder}/{name}"))),
                lambda: rate(reading),
                rounds=11,
            )


def _loose_files(kind):
    """Makes a folder of empty files. That is enough, because listing opens only the metadata."""
    folder = data.FOLDER / f"loose-{kind}"
    if not (folder / ".done").exists():
        folder.mkdir(parents=True, exist_ok=True)
        numbers = range(FILES if kind == "metadata" else FILES // 2)
        for number in numbers:
            for extension in ("jpg",) if kind == "metadata" else ("jpg", "txt"):
                (folder / f"photo_{number:07}.{extension}").touch()
        if kind == "metadata":
            rows = (
                {"file_name": f"photo_{n:07}.jpg", "text": f"photo {n}, with a short caption"}
                for n in random.Random(0).sample(numbers, len(numbers))
            )
            (folder / "metadata.jsonl").write_text("".join(json.dumps(r) + "\n" for r in rows))
        (folder / ".done").touch()
    return folder


def _list(folder):
    data = wds.DataPipeline(wp.files(folder, passes=1), wp.split())
    before, started = megabytes(), time.perf_counter()
    next(samples := iter(wp.Loader(data, rank=0, world_size=64)))
    seconds = time.perf_counter() - started
    return seconds, rate(samples, lambda _: 64), megabytes() - before


def listing():
    for kind in ("captions", "metadata"):
        seconds, names, memory = medians(_list, _loose_files(kind))
        yield Row(
            f"`files` on a million files, with {kind}",
            f"{seconds:.0f} s and {memory:.0f} MB",
            f"a reader then goes through {names:,.0f} samples/s",
        )


def count():
    def per_second(urls):
        started = time.perf_counter()
        return wp.count(urls) / (time.perf_counter() - started)

    for work, urls in (("20 KB", data.small()), ("450 KB", data.photos())):
        with tempfile.TemporaryDirectory() as folder:  # so that count finds no index
            for url in urls:
                Path(folder, Path(url).name).symlink_to(url)
            yield versus(
                f"`count` from the headers of {work} samples, against stock's reading",
                lambda: per_second(folder),
                lambda urls=urls: rate(chains.stock_reading(urls[:2])),
            )
