"""Checks a chain against the runs and states that a release has stored."""

import json
from collections import Counter

from tests.programs.gathered_states import jobs
from tests.support.data import assert_balanced, fresh_keys, keys, ranks
from tests.support.golden import HERE, SAVED_AT, layout
from tests.support.processes import ROOT

GOLDEN = ROOT / "tests/golden/1"


def stored(name, folder=GOLDEN):
    return json.loads((folder / name).read_text())


def resumed(data, states, world_size, **options):
    loaders = ranks(data, world_size, **options)
    for loader in loaders:
        loader.load_state_dict(states)
    return loaders


def assert_reproduced(data, run, trace):
    fresh = layout(data)[1]
    restored = layout(data)[1]
    restored.load_state_dict(run["states"][1])
    assert list(map(trace, fresh)) == run["orders"][1]
    assert list(map(trace, restored)) == run["orders"][1][SAVED_AT:]
    (elastic,) = resumed(data, run["states"], 1, steps=3)
    assert len(list(elastic)) == 3


def assert_continued(data, run):
    """For a corrected order: the states load with all that they hold, and the ranks agree."""
    loaders = layout(data)
    for loader, state in zip(loaders, run["states"], strict=True):
        loader.load_state_dict(state)
    one, other = ([batch[0]["__bucket__"] for batch in loader] for loader in loaders)
    assert one == other and len(one) == len(run["orders"][0]) - SAVED_AT
    for loader in loaders:
        assert set(assert_balanced(loader)["dropped"]) <= {"balance", "too short"}
    (elastic,) = resumed(data, run["states"], 1, steps=3)
    assert len(list(elastic)) == 3


def assert_delivers(loaders, owed, passes=2):
    """Checks that the resumed loaders yield the keys that the old release went on to yield.

    Two corrections may show, and both are counted or marked. `sync=` drops a sample rather than
    crop another by over 30%. The late split delivers the leftovers that it used to drop.
    """
    before = sum(loader.stats()["dropped"].get("balance", 0) for loader in loaders)
    # The stored keys are joined by spaces, and some have spaces of their own.
    owed = Counter(owed.split())
    found = Counter(" ".join(fresh_keys(map(list, loaders))).split())
    stats = [assert_balanced(loader) for loader in loaders]
    assert all(own["held"] == 0 for own in stats)
    assert (owed - found).total() == sum(s["dropped"].get("balance", 0) for s in stats) - before
    is_late = loaders[0]._links[-1].flow.is_split_late
    if is_late and any(own["repeated"] for own in stats):
        assert max(found.values()) <= passes and not any("leftover" in s["dropped"] for s in stats)
    else:
        assert not found - owed


def assert_gathered_resumes(name, run, version):
    data = jobs(HERE)[name]
    assert run["state"]["wds_pipeline_state"] == version
    same = resumed(data, run["state"], 2, num_workers=2)
    assert [list(map(keys, loader)) for loader in same] == run["rest"]
    if name == "early":
        remaining = sorted(key for rank in run["rest"] for batch in rank for key in batch)
        assert sorted(keys(map(list, resumed(data, run["state"], 3)))) == remaining
