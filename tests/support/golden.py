"""The jobs that tests/golden/1 pins, and the code that wrote their states and orders there.

`python -m tests.support.golden FOLDER` writes the files that the folder lacks. Run it on the
release that is to be pinned. It never rewrites a file.
"""

import argparse
import json
import os
import sys
import tarfile
from collections import Counter
from inspect import GEN_CLOSED, getgeneratorstate, signature
from pathlib import Path
from tempfile import TemporaryDirectory

import webdataset as wds
from PIL import Image

import pipeline as wp
from pipeline.cli.main import _parser
from tests.support.chains import chains, write_everything
from tests.support.data import (
    RECORD_FIELDS,
    TABLE,
    encoded,
    in_order,
    keys,
    ranks,
    samples_of,
    take,
    tar_bytes,
)

HERE = Path()  # the data's paths are relative, because a state holds a hash of them
SAVED_AT, STEPS = 5, 14
# These chains deliver different samples on different layouts. The first skips and repeats samples,
# and the second stops when one source ends.
DEPEND_ON_LAYOUT = ("balanced", "nested mix")
# Public classes whose constructors are not pinned, and those whose methods are.
NOT_CALLED = ("BrokenSample", "PipelineError", "StageContext", "Survey")
WITH_METHODS = ("Buckets", "Loader", "Stage", "StageContext", "Survey")


def trace(item):
    if isinstance(item, list):
        return " ".join(map(trace, item))
    return "|".join(
        str(item[name]) for name in ("__key__", "__bucket__", "crop_box") if name in item
    )


def layout(data):
    return ranks(data, 2, num_workers=2, steps=STEPS)


def endless_run(data, trace=trace):
    run = {"orders": [], "states": []}
    for loader in layout(data):
        batches = iter(loader)
        order = take(batches, SAVED_AT)
        run["states"].append(loader.state_dict())
        run["orders"].append(list(map(trace, [*order, *batches])))
    return run


def finite_run(data, stops=(1, 3), keys=keys):
    """Returns each rank's state after `stops` steps, and the keys that all ranks yield later."""
    states = []
    owed = []
    for loader, stop in zip(ranks(data, 2, num_workers=2), stops, strict=True):
        batches = iter(loader)
        take(batches, stop)
        assert getgeneratorstate(batches) != GEN_CLOSED, "the epoch is over already"
        states.append(loader.state_dict())
        owed += keys(batches)
    return {"states": states, "owed": " ".join(sorted(owed))}


def finite_runs():
    return {
        name: finite_run(data, (3, 3)) if name.startswith("late") else finite_run(data)
        for name, data in chains(HERE, passes=2).items()
        if name not in DEPEND_ON_LAYOUT
    }


def scepter_job():
    entries = {
        "wide": {"data_name": "xy", "total": 10, "image_size": [8, 16], "list": ["one.txt"]},
        "tall": {"data_name": "z", "total": 11, "image_type": "tall", "list": ["two.txt"]},
    }
    root = HERE / "lists/multi.json"
    root.write_text(json.dumps({key: {**e, "index_level": 3} for key, e in entries.items()}))
    source = wp.scepter_mix(
        root,
        2,
        fields=RECORD_FIELDS,
        multipliers={"xy": 2},
        image_sizes={"tall": (16, 8)},
        extra={"kind": "photo"},
        source_extra={"z": {"kind": "art"}},
        prompt_prefix="a ",
        buffer=4,
    )
    return wds.DataPipeline(source, wp.fetch("img_path"), wp.decode_images("random"))


def scepter_trace(batch):
    names = ("__source__", "data_name", "kind", "prompt")
    return " ".join("|".join([trace(s), *(s[name] for name in names)]) for s in batch)


def drop_last_job():
    return samples_of(HERE / "a", wp.shuffle(6), wp.bucket(TABLE, 5, drop_last=True), passes=6)


def uneven_epochs_job():
    return samples_of(HERE / "a", wp.shuffle(4), passes=1)


def turned_job():
    samples = samples_of(HERE / "turned.tar", passes=2)
    return samples.compose(wp.bucket(TABLE, 2, sync=wp.survey(samples), buffer=6))


def turned_shard():
    """Returns a tar of wide images. A third of them have an orientation, but only in their XMP."""
    turn = {"xmp": b'<x tiff:Orientation="6"/>'}
    return tar_bytes(
        (f"t{n}.jpg", encoded(Image.new("RGB", (16, 8)), **({} if n % 3 else turn)))
        for n in range(16)
    )


def fixed_later():
    """Returns states of the chains whose order or resume was changed by a later fix."""
    runs = {"turned": finite_run(turned_job(), (1, 2))}
    for name, data, steps in (
        ("drop_last", drop_last_job(), 4),
        ("uneven epochs", uneven_epochs_job(), 20),
    ):
        loaders = ranks(data, 2, steps=steps)
        seen = Counter(key for loader in loaders for key in keys(loader))
        runs[name] = {"states": [loader.state_dict() for loader in loaders], "seen": seen}
    return runs


def synced_jobs():
    """Returns the chains in which release 0.1's `sync=` cropped more than it should have."""
    sources = {name: samples_of(HERE / name, passes=3) for name in "ab"}
    ramp = wds.DataPipeline(wp.mix(sources, {"a": 1, "b": [(0, 0), (9, 0), (20, 1)]}))
    return {
        "max_crop": sources["a"].compose(
            wp.bucket(TABLE, 3, sync=wp.survey(sources["a"]), buffer=60, max_crop=0.2)
        ),
        "weight schedule": ramp.compose(wp.bucket(TABLE, 3, sync=wp.survey(ramp, 9), buffer=6)),
    }


def parameters(function):
    return [
        [p.name, p.kind.name, *([] if p.default is p.empty else [repr(p.default)])]
        for p in signature(function).parameters.values()
    ]


def public_signatures():
    """Returns the signature of every public name and method."""
    found = {}
    for name in wp.__all__:
        value = getattr(wp, name)
        found[name] = None if name in NOT_CALLED else parameters(value)
        for member in dir(value) if name in WITH_METHODS else ():
            if not member.startswith("_"):
                method = getattr(value, member)
                found[f"{name}.{member}"] = parameters(method) if callable(method) else None
    return found


def command_flags():
    """Returns, for each command, the number of values and the default of each argument."""
    (commands,) = (a for a in _parser()._actions if isinstance(a, argparse._SubParsersAction))
    found = {}
    for name, command in commands.choices.items():
        flags = found[name] = {"positional": []}
        for action in command._actions:
            if not action.option_strings:
                flags["positional"].append([action.nargs, action.default])
            for flag in action.option_strings:
                # The default of --jobs depends on the machine.
                flags[flag] = [action.nargs, None if flag == "--jobs" else action.default]
    return found


def interface():
    return {"signatures": public_signatures(), "flags": command_flags()}


def anonymous(member):
    member.uname = member.gname = ""
    return member


def write_data():
    write_everything(HERE)
    wp.survey(in_order("a")).save("survey.json")


def unpack(folder, target):
    with tarfile.open(folder / "data.tar.xz") as archive:
        archive.extractall(target, filter="data")
    for shard in folder.glob("*.tar"):
        (target / shard.name).write_bytes(shard.read_bytes())


DOCUMENTS = {
    "runs.json": lambda: {name: endless_run(data) for name, data in chains(HERE).items()},
    "finite.json": finite_runs,
    "scepter_mix.json": lambda: endless_run(scepter_job(), scepter_trace),
    "fixed_later.json": fixed_later,
    "synced.json": lambda: {name: finite_run(job, (3, 3)) for name, job in synced_jobs().items()},
    "interface.json": interface,
}


def write(folder, write_data, documents):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "data.tar.xz"
    if not path.exists():
        with TemporaryDirectory() as scratch, tarfile.open(path, "w:xz") as archive:
            os.chdir(scratch)
            write_data()
            archive.add(".", filter=anonymous)
    with TemporaryDirectory() as scratch:
        unpack(folder, Path(scratch))
        os.chdir(scratch)
        for name, make in documents.items():
            if not (folder / name).exists():
                (folder / name).write_text(json.dumps(make(), indent=1) + "\n")


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "turned.tar").exists():
        (folder / "turned.tar").write_bytes(turned_shard())
    write(folder, write_data, DOCUMENTS)
