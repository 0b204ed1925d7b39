"""What this release stored and yielded, which every later one must load and yield too.

`python -m tests.test_golden FOLDER` writes such files, for a new format version.
"""

import json
import os
import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import webdataset as wds

import pipeline as wp
from tests.support.chains import chains, write_everything
from tests.support.data import in_order, keys, ranks, take
from tests.support.processes import ROOT, python

GOLDEN = ROOT / "tests/golden/1"
HERE = Path()  # the data's paths are relative, because a state remembers them
SAVED_AT, STEPS = 5, 14


def trace(item):
    if isinstance(item, list):
        return " ".join(map(trace, item))
    return "|".join(
        str(item[name]) for name in ("__key__", "__bucket__", "crop_box") if name in item
    )


def layout(data):
    return ranks(data, 2, num_workers=2, steps=STEPS)


def anonymous(member):
    member.uname = member.gname = ""
    return member


def write(folder):
    folder.mkdir(parents=True)
    with TemporaryDirectory() as scratch, tarfile.open(folder / "data.tar.xz", "w:xz") as archive:
        os.chdir(scratch)
        write_everything(HERE)
        wp.survey(in_order("a")).save("survey.json")
        archive.add(".", filter=anonymous)
        runs = {}
        for name, data in chains(HERE).items():
            runs[name] = {"orders": [], "states": []}
            for loader in layout(data):
                order = take(batches := iter(loader), SAVED_AT)
                runs[name]["states"].append(loader.state_dict())
                runs[name]["orders"].append([*map(trace, [*order, *batches])])
    (folder / "runs.json").write_text(json.dumps(runs, indent=1) + "\n")


def stored_runs():
    return json.loads((GOLDEN / "runs.json").read_text())


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    with tarfile.open(GOLDEN / "data.tar.xz") as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("golden"), filter="data")
    return folder


def test_stored_orders_and_states(unpacked, monkeypatch):
    monkeypatch.chdir(unpacked)
    built = chains(HERE)
    for name, run in stored_runs().items():
        fresh, resumed = layout(built[name])[1], layout(built[name])[1]
        resumed.load_state_dict(run["states"][1])
        assert [*map(trace, fresh)] == run["orders"][1], name
        assert [*map(trace, resumed)] == run["orders"][1][SAVED_AT:], name
        (elastic := wp.Loader(built[name])).load_state_dict(run["states"])
        assert len(take(elastic, 3)) == 3


def test_a_stored_index_and_survey(unpacked):
    data = wds.DataPipeline(wp.walk_index(unpacked / "a/index.json", passes=1), wp.read_addresses())
    assert sorted(keys(data.compose(wp.fetch()))) == sorted(keys(in_order(unpacked / "a")))
    assert (
        wp.Survey.load(unpacked / "survey.json")
        == wp.survey(data)
        == wp.survey(in_order(unpacked / "a"))
    )


ONE_RANK = """
import json, sys
from tests.test_golden import *
rank, finite = int(sys.argv[1]), chains(HERE, passes=1)
orders = {name: [*map(trace, layout(data)[rank])] for name, data in chains(HERE).items()}
print(json.dumps([orders, keys(ranks(finite["mix of samples"], 2)[rank])]))
"""


def test_new_processes_agree_whatever_their_hash_seeds(unpacked):
    shares = []
    for rank in (0, 1):
        orders, share = json.loads(
            python("-c", ONE_RANK, rank, cwd=unpacked, PYTHONHASHSEED=str(rank + 1))
        )
        assert orders == {name: run["orders"][rank] for name, run in stored_runs().items()}
        shares += share
    assert sorted(shares) == sorted(keys(in_order([unpacked / "a", unpacked / "b"])))


if __name__ == "__main__":
    write(Path(sys.argv[1]).resolve())
