"""Release 0.2's files must still load, and the orders of its new stages must repeat."""

from pathlib import Path

import pytest

import pipeline as wp
from tests.support import golden, golden_2
from tests.support.chains import roll
from tests.support.data import keys, samples_of
from tests.support.processes import ROOT
from tests.support.stored_runs import (
    assert_continued,
    assert_delivers,
    assert_gathered_resumes,
    assert_reproduced,
    resumed,
    stored,
)

GOLDEN = ROOT / "tests/golden/2"


@pytest.fixture(scope="module", autouse=True)
def in_the_data_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("golden")
    golden.unpack(GOLDEN, folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        yield


@pytest.fixture(scope="module")
def chains(in_the_data_folder):
    return {passes: golden_2.chains(passes) for passes in (None, 2)}


# Their orders are corrected: release 0.2 moved samples to buckets that cropped half of them.
CROPPED_TOO_MUCH = ("clips", "scanned clips", "changing weights")


@pytest.mark.parametrize("name", stored("runs.json", GOLDEN))
def test_stored_orders_and_states(name, chains):
    data = chains[None][name]
    run = stored("runs.json", GOLDEN)[name]
    if name in CROPPED_TOO_MUCH:
        assert_continued(data, run)
    else:
        assert_reproduced(data, run, golden_2.trace)


@pytest.mark.parametrize("name", stored("finite.json", GOLDEN))
def test_a_stored_state_gives_the_remaining_samples_on_a_different_layout(name, chains):
    run = stored("finite.json", GOLDEN)[name]
    assert_delivers(resumed(chains[2][name], run["states"], 1), run["owed"])


@pytest.mark.parametrize(
    ("name", "run"), stored("gathered.json", GOLDEN).items(), ids=["early", "late"]
)
def test_a_stored_gathered_state(name, run):
    assert_gathered_resumes(name, run, version=2)


def test_a_state_from_before_shared_shards_were_cut_goes_on_by_turns():
    run = stored("later_defaults.json", GOLDEN)["shared"]
    same = resumed(golden_2.shared_shard(), run["states"], 2, num_workers=3)
    assert list(map(keys, same)) == run["rest"]
    for world_size in (1, 7):
        loaders = resumed(golden_2.shared_shard(), run["states"], world_size)
        assert_delivers(loaders, " ".join(run["rest"][0] + run["rest"][1]))


@pytest.mark.parametrize(("world_size", "workers"), [(2, 3), (3, 0)])
def test_a_state_from_before_surveys_read_from_all_over(caplog, world_size, workers):
    """Its order is corrected, because the same call now counts different samples."""
    run = stored("later_defaults.json", GOLDEN)["surveyed"]
    loaders = resumed(golden_2.partly_surveyed(), run["states"], world_size, num_workers=workers)
    assert_delivers(loaders, " ".join(run["rest"][0] + run["rest"][1]))
    assert "survey was" in caplog.text


def test_a_state_from_before_weight_schedules_outlasted_an_epoch():
    """Its order is corrected from the next epoch on, where the schedule used to begin again."""
    run = stored("short_epochs.json", GOLDEN)
    found = keys(*resumed(golden_2.fading_source(), run["state"], 1, steps=200))
    assert found[:43] == run["rest"][:43] and len(set(found[:43])) == 43
    assert {key[0] for key in run["rest"][80:]} == {"a", "b"}
    assert {key[0] for key in found[80:]} == {"a"}


def test_a_state_from_before_the_global_generators_were_always_seeded():
    run = stored("seeded_globals.json", GOLDEN)
    for options in ({"seed_globals": True}, {}):
        data = samples_of(Path("a"), wp.map_samples(roll, **options), passes=1)
        assert keys(*resumed(data, run["state"], 1)) == run["rest"]


def test_stored_indexes_of_clips_latents_and_pairs():
    assert golden_2.indexed() == stored("indexed.json", GOLDEN)


def test_stored_surveys_with_each_optional_part():
    for part, survey in golden_2.surveys().items():
        path = Path(f"{part}.survey.json")
        assert f'"{part}"' in path.read_text() and wp.Survey.load(path) == survey
