"""What mypy makes of a user's program."""

import re
import subprocess
import sys

import pytest

import pipeline as wp
from tests.support.processes import ROOT

pytest.importorskip("mypy")

# A comment names the error that its line must get. All other lines must pass.
PROGRAM = """\
import json
from collections.abc import Iterator
from typing import Any

import webdataset as wds

import pipeline as wp

Sample = dict[str, Any]


def figure(sample: Sample) -> str:
    return str(json.loads(sample["json"])["figure"])


class pairs(wp.Stage):
    def run(self, samples: Iterator[Sample], context: wp.StageContext) -> Iterator[list[Sample]]:
        held = context.buffer("held")
        for sample in samples:
            mates = [at for at, other in enumerate(held) if figure(other) == figure(sample)]
            if not mates:
                held.append(sample)
                continue
            context.state["made"] = context.state.get("made", 0) + 1
            context.observe("waiting", len(held))
            yield [held.pop(mates[0]), sample]
        while held:
            context.drop(figure(held[-1]), samples=1)
            held.pop()

    def restore_sample(self, sample: Sample) -> Sample:
        return sample

    def merge_states(self, states: list[dict[str, Any]]) -> dict[str, Any]:
        return {"made": max(state.get("made", 0) for state in states)}


data = wds.DataPipeline(wp.shards("data/"), wp.split(), wp.read_tars(), pairs(), wp.shuffle(4))
wp.check_resume(data, steps=10)
loader = wp.Loader(data, num_workers=2, pin_memory=True)
for item in loader:
    loader.load_state_dict(loader.state_dict())


class wrong(wp.Stage):
    def run(self, items: Iterator[Any], context: wp.StageContext) -> Iterator[Any]:
        yield context.stat  # attr-defined
        context.buffer("held").extend(items)  # attr-defined
        context.drop("too long", samples="all")  # arg-type


class mistaken(wp.Stage):
    def run(self, items: Iterator[Any], context: dict[str, Any]) -> Iterator[Any]:  # override
        return items


wp.shufle(4)  # attr-defined
wp.shuffle("4")  # arg-type
wp.shuffle(4, sead=1)  # call-arg
wp.split(slice_sample=4)  # call-arg
"""


def test_mypy_knows_every_name_and_finds_just_the_mistakes(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(PROGRAM + "".join(f"wp.{name}\n" for name in wp.__all__))
    # In the checkout, mypy finds the package, and shares the cache of `make lint`.
    command = [sys.executable, "-m", "mypy", "--strict", program]
    done = subprocess.run(command, cwd=ROOT, text=True, capture_output=True)
    found = re.findall(r"program\.py:(\d+): error: .*\[([\w-]+)\]$", done.stdout, re.M)
    expected = set()
    for number, line in enumerate(PROGRAM.splitlines(), 1):
        if "  # " in line:
            expected.add((str(number), line.partition("  # ")[2]))
    assert set(found) == expected, done.stdout + done.stderr
