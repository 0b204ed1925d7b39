"""Runs the code in the manual's pages, and writes the datasets that the code reads."""

import re

from tests.support.jobs import latent, pair, write_loose_pairs, write_samples
from tests.support.layouts import (
    jpeg,
    parquet,
    write_files,
    write_hub_parquet,
    write_image_folder,
    write_img2dataset,
    write_kohya,
)
from tests.support.parts import edit


def code_in(text):
    return re.findall(r"^```python\n(.*?)^```", text, re.M | re.S)


def programs_in(page):
    """Returns `{heading: code}`, for a page that has at most one program in each section."""
    _, *sections = re.split(r"^## (.*)", page.read_text(), flags=re.M)
    programs = {}
    for heading, text in zip(sections[::2], sections[1::2], strict=True):
        blocks = code_in(text)
        if blocks:
            (programs[heading],) = blocks
    assert len(programs) == len(code_in(page.read_text()))
    return programs


def run_program(code, edits=()):
    """Runs `code` in a new namespace, and returns the namespace.

    `edits` is `{old text: new text}`, for a variant that the page describes in words. The
    arguments of each `print` are collected in the namespace's `printed`.
    """
    for old, new in dict(edits).items():
        assert old in code, old
        code = code.replace(old, new)
    printed = []
    names = {"__name__": "page", "printed": printed, "print": lambda *row: printed.append(row)}
    exec(compile(code, "page", "exec"), names)
    return names


def write_datasets(root):
    """Writes one small dataset of each kind that the pages mention, apart from `data/`."""
    write_samples(root / "pairs", [12] * 4, pair)
    write_samples(root / "references", [48], edit)
    write_loose_pairs(root / "pairs", 24)
    write_samples(root / "latents", [40] * 4, latent)
    parallel = {"image/x/1.jpg": jpeg(0), "mask/x/1.png": pair(0, (24, 48))["mask.png"]}
    write_files(root / "edits", parallel | {"captions/x/1.txt": "a cat"})
    write_kohya(root / "kohya")
    write_files(root, {f"kohya/reg/1_dog/{number}.jpg": jpeg(number) for number in range(20)})
    write_image_folder(root / "imagefolder", 12)
    write_hub_parquet(root / "hub", [12, 12])
    every = write_img2dataset(root / "web", [20, 20])
    for shard in ("00000", "00001"):
        # The keys are integers, as they are after pandas has read them from a CSV file.
        own = [int(key) for key in sorted(every) if key.startswith(shard)]
        rows = [{"key": key, "caption": f"new {key}", "aesthetic": key % 10 + 0.5} for key in own]
        write_files(root, {f"recaptioned/{shard}.parquet": parquet(rows)})
