"""A small captioned dataset of coloured figures, in mixed shapes."""

import io
import random
from pathlib import Path

import webdataset as wds
from PIL import Image, ImageDraw

from pipeline.base.sample import Sample
from pipeline.storage.access import write_file
from pipeline.storage.location import Location

_SHARDS, _SAMPLES_PER_SHARD = 8, 80
_ASPECTS = {(1, 1): 5, (3, 4): 5, (2, 3): 4, (9, 16): 2, (4, 3): 3, (3, 2): 2, (16, 9): 1}
_COLOURS = ("crimson", "orange", "gold", "seagreen", "royalblue", "purple")
_GROUNDS = ("ivory", "lavender", "lightgray")
_FIGURES = {"triangle": 3, "square": 4, "hexagon": 6, "circle": 64}


def write_demo_data(folder: Path) -> None:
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
