"""`wds-pipeline demo`: streams some batches, and reports where the time went."""

import io
import math
import random
import time
from argparse import Namespace
from collections import Counter
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import webdataset as wds
from PIL import Image, ImageDraw
from tqdm import tqdm

import pipeline as wp
from pipeline.base.errors import ArgumentError, StateError
from pipeline.base.sample import Sample
from pipeline.media import resize
from pipeline.planning.advice import GAIN_OF_A_THREAD, useful_threads, workers_and_threads
from pipeline.storage.access import write_file
from pipeline.storage.location import Location

_SHARDS, _SAMPLES_PER_SHARD = 8, 80
_ASPECTS = {(1, 1): 5, (3, 4): 5, (2, 3): 4, (9, 16): 2, (4, 3): 3, (3, 2): 2, (16, 9): 1}
_COLOURS = ("crimson", "orange", "gold", "seagreen", "royalblue", "purple")
_GROUNDS = ("ivory", "lavender", "lightgray")
_FIGURES = {"triangle": 3, "square": 4, "hexagon": 6, "circle": 64}


class Costs(NamedTuple):
    """What a Loader has delivered so far, and the seconds that it took."""

    images: int
    waiting: float
    stages: dict[str, float]

    @classmethod
    def of(cls, loader: wp.Loader) -> "Costs":
        return cls(loader.stats()["delivered"], **loader.timings())


def run(arguments: Namespace) -> None:
    buckets = wp.Buckets.preset(arguments.buckets)
    if arguments.url and arguments.keep:
        raise ArgumentError("--keep is for the generated dataset, so it cannot be used with a URL")
    with TemporaryDirectory() as scratch:
        url = arguments.url or arguments.keep or scratch
        if not arguments.url:
            if any(Path(url).glob("*.tar")):
                raise ArgumentError(f"{url} already holds shards. Pass it as the URL instead.")
            write_demo_data(Path(url))
            print(f"Wrote a small dataset to {url}")
        if arguments.steps:
            data, workers = _chain(url, buckets, arguments), arguments.workers
            worker_bytes = _dry_run(data, workers)
            with closing(wp.Loader(data, workers, arguments.steps, rank=0, world_size=1)) as loader:
                _stream(loader, workers, arguments.rate, worker_bytes)


def _dry_run(data: wds.DataPipeline, workers: int) -> int:
    """Prints the length of a pass, and returns a worker's memory."""
    try:
        found = wp.dry_run(data, num_workers=workers)
    except StateError as error:  # a pipe: URL can still be timed
        print(f"No dry run. {error}")
        return 0
    images, steps = found["sources"][""]["samples"], found["steps_per_pass"]
    print(f"One pass is {images:,} images in {steps:,} steps.")
    for reason in found["estimated"]:
        print(f"  Estimated: {reason}")
    return int(found["worker_bytes"])


def _chain(url: str, buckets: wp.Buckets, arguments: Namespace) -> wds.DataPipeline:
    return wds.DataPipeline(
        wp.shards(url, storage=arguments.storage),
        wp.split(),
        wp.read_tars(),
        wp.shuffle(500),
        wp.bucket(buckets, arguments.batch_size, sync=True),
        wp.decode_images(),
        wp.collate(fields=["image"]),
    )


def _stream(loader: wp.Loader, workers: int, wanted_rate: int, worker_bytes: int) -> None:
    # A worker's first batch includes filling its buffers, which says nothing of its later rate.
    first_batches = max(1, workers)
    warm_up = first_batches if len(loader) > first_batches else 0
    shapes: Counter[tuple[int, ...]] = Counter()
    warm = Costs.of(loader)
    started = time.perf_counter()
    for step, batch in enumerate(tqdm(loader, unit="batch"), 1):
        shapes[tuple(batch["image"].shape)] += 1
        if step == warm_up:
            warm = Costs.of(loader)
    seconds = time.perf_counter() - started
    stats = loader.stats()

    for shape, count in shapes.most_common():
        print(f"{count:5} batches of uint8 {list(shape)}")
    print(
        f"{stats['delivered']:,} images at {stats['delivered'] / seconds:,.0f} images/s with "
        f"{workers} worker(s), start-up included; mean crop {stats['mean_crop']:.1%}"
    )
    print(f"Resized by {resize.in_use()}\n")
    print(account(warm, Costs.of(loader), wanted_rate, worker_bytes))


def account(warm: Costs, final: Costs, wanted_rate: int, worker_bytes: int) -> str:
    """Describes the work between two moments."""
    images = final.images - warm.images
    stages = {name: seconds - warm.stages[name] for name, seconds in final.stages.items()}
    total = sum(stages.values())
    width = max(map(len, stages))
    if warm.images:
        lines = [f"Start-up took {warm.waiting:.1f} s. Where the time went after that:"]
    else:
        lines = ["Where the time went, start-up included (run more --steps to leave it out):"]
    for name, seconds in [*stages.items(), ("total", total)]:
        each = 1000 * seconds / images
        lines.append(f"  {name:{width}} {each:8.3f} ms per image {seconds / total:5.0%}")

    rate = images / total
    workers, threads = math.ceil(wanted_rate / rate), 1
    decoding = stages["decode_images"]
    useful = useful_threads(decoding, total - decoding)
    if workers > 1 and useful > 1:
        cores = math.ceil(wanted_rate / rate / GAIN_OF_A_THREAD)
        workers, threads = workers_and_threads(cores, useful)
    layout = f"num_workers={workers} with a core for each"
    if threads > 1:
        layout = f"decode_images(threads={threads}) and {layout} thread"
    lines += [
        f"At that pace, one worker with one thread delivers about {rate:,.0f} images/s.",
        f"For {wanted_rate:,} images/s on a rank (--rate), use {layout}.",
    ]
    if worker_bytes:
        lines.append(
            f"That takes about {workers * worker_bytes / 1e6:,.0f} MB of memory: "
            f"{worker_bytes / 1e6:,.0f} MB for each worker, once its buffers are full."
        )
    return "\n".join(lines)


def write_demo_data(folder: Path) -> None:
    """Writes a small captioned dataset of coloured figures, in mixed shapes."""
    rng = random.Random(0)
    for shard in range(_SHARDS):
        output = io.BytesIO()
        with wds.TarWriter(output) as writer:
            for number in range(_SAMPLES_PER_SHARD):
                writer.write(_sample(f"{shard:05}{number:04}", rng))
        write_file(Location(str(folder / f"{shard:05}.tar")), output.getvalue())


def _sample(key: str, rng: random.Random) -> Sample:
    ((rows, columns),) = rng.choices(list(_ASPECTS), list(_ASPECTS.values()))
    unit = rng.uniform(520, 760) / (rows * columns) ** 0.5
    height, width = round(rows * unit), round(columns * unit)
    colour, ground, figure = map(rng.choice, (_COLOURS, _GROUNDS, list(_FIGURES)))
    image = Image.new("RGB", (width, height), ground)
    radius = min(height, width) * rng.uniform(0.25, 0.4)
    centre = [rng.uniform(radius, side - radius) for side in (width, height)]
    ImageDraw.Draw(image).regular_polygon((*centre, radius), _FIGURES[figure], fill=colour)
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=90)
    return {
        "__key__": key,
        "jpg": encoded.getvalue(),
        "txt": f"{colour} {figure} on {ground}",
        "json": {"width": width, "height": height, "figure": figure},
    }
