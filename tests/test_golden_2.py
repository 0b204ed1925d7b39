"""Release 0.2's files must still load, and the orders of its new stages must repeat."""

from pathlib import Path

import pytest

import pipeline as wp
from tests.programs.gathered_states import jobs
from tests.support import golden, golden_2
from tests.support.data import assert_balanced, keys
from tests.support.processes import ROOT
from tests.test_golden import assert_reproduced, resumed, stored

GOLDEN = ROOT / "tests/golden/2"


@pytest.fixture(scope="module", autouse=True)
def in_the_data_folder(tmp_path_factory):
    golden.unpack(GOLDEN, folder := tmp_path_factory.mktemp("golden"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        yield


@pytest.fixture(scope="module")
def chains(in_the_data_folder):
    return {passes: golden_2.chains(passes) for passes in (None, 2)}


@pytest.mark.parametrize("name", stored("runs.json", GOLDEN))
def test_stored_orders_and_states(name, chains):
    assert_reproduced(chains[None][name], stored("runs.json", GOLDEN)[name], golden_2.trace)


@pytest.mark.parametrize("name", stored("finite.json", GOLDEN))
def test_a_stored_state_gives_the_remaining_samples_on_a_different_layout(name, chains):
    run = stored("finite.json", GOLDEN)[name]
    loaders = resumed(chains[2][name], run["states"], 1)
    assert " ".join(sorted(keys(map(list, loaders)))) == run["owed"]
    assert all(assert_balanced(loader)["held"] == 0 for loader in loaders)


@pytest.mark.parametrize(
    ("name", "run"), stored("gathered.json", GOLDEN).items(), ids=["early", "late"]
)
def test_a_stored_gathered_state(name, run):
    data = jobs(Path())[name]
    assert run["state"]["wds_pipeline_state"] == 2
    same = resumed(data, run["state"], 2, num_workers=2)
    assert [[*map(keys, loader)] for loader in same] == run["rest"]
    if name == "early":
        remaining = sorted(key for rank in run["rest"] for batch in rank for key in batch)
        assert sorted(keys(map(list, resumed(data, run["state"], 3)))) == remaining


def test_stored_indexes_of_clips_latents_and_pairs():
    assert golden_2.indexed() == stored("indexed.json", GOLDEN)


def test_stored_surveys_with_each_optional_part():
    for part, survey in golden_2.surveys().items():
        path = Path(f"{part}.survey.json")
        assert f'"{part}"' in path.read_text() and wp.Survey.load(path) == survey
