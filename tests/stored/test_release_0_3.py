"""Release 0.3's states and outputs must still load, and its new orders must repeat."""

import base64
import json
import os
import shutil
import sys
import zlib
from pathlib import Path

import pytest
import torch
import webdataset as wds

import pipeline as wp
from tests.support import golden, golden_2, golden_3, golden_outputs
from tests.support.data import assert_balanced, fresh_keys, in_order, ranks, tar_bytes
from tests.support.golden_outputs import PACKED, WRITTEN, contents_of, described
from tests.support.processes import ROOT
from tests.support.stored_runs import (
    assert_gathered_resumes,
    assert_reproduced,
    resumed,
    stored,
)
from tests.support.writing import never, snapshot, tars

GOLDEN = ROOT / "tests/golden/3"
RUNS = stored("runs.json", GOLDEN)
FINITE = stored("finite.json", GOLDEN)
HISTORIES = stored("histories.json", GOLDEN)
OUTPUTS = stored("outputs.json", GOLDEN)
CONTENTS = OUTPUTS["contents"]
JOBS = [Path(folder).name for folder in CONTENTS if Path(folder).parent == WRITTEN]


@pytest.fixture(scope="module", autouse=True)
def in_the_data_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("golden")
    golden.unpack(GOLDEN, folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        yield


@pytest.fixture
def in_a_copy(tmp_path, monkeypatch):
    """For the tests that may change the files."""
    shutil.copytree(".", tmp_path / "copy")
    monkeypatch.chdir(tmp_path / "copy")


@pytest.fixture(scope="module")
def chains(in_the_data_folder):
    return {passes: golden_3.chains(passes) for passes in (None, 2)}


@pytest.mark.parametrize("name", RUNS)
def test_stored_orders_and_states(name, chains):
    assert_reproduced(chains[None][name], RUNS[name], golden_3.trace)


@pytest.mark.parametrize("name", FINITE)
def test_a_stored_state_gives_the_remaining_samples_on_a_different_layout(name, chains):
    run = FINITE[name]
    world_size = 1 if name.startswith("late") else 3  # three ranks cannot share every global batch
    loaders = resumed(chains[2][name], run["states"], world_size)
    assert " ".join(sorted(fresh_keys(map(list, loaders)))) == run["owed"]
    assert all(assert_balanced(loader)["held"] == 0 for loader in loaders)


@pytest.mark.parametrize("name", HISTORIES)
def test_a_stored_history_goes_on_with_the_same_batches_and_counts(name):
    run = HISTORIES[name]
    assert golden_3.rest_of(golden_3.histories()[name], run["states"]) == run["rest"]


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize("name", HISTORIES)
def test_a_stored_history_accounts_for_every_sample_on_a_different_layout(name, world_size):
    history = golden_3.histories()[name]
    run = HISTORIES[name]
    found = run["seen"].split()
    dropped = 0
    for loader in ranks(history.last, world_size):
        loader.load_state_dict(run["states"], history.is_strict)
        found += fresh_keys(loader)
        stats = assert_balanced(loader)
        assert stats["held"] == 0
        dropped += sum(stats["dropped"].values())
    assert len(found) == len(set(found)) == history.samples - dropped


def document_in(state):
    """Decodes the state of rank 0 as checkpoint/stored.py describes it."""
    assert state["wds_pipeline_state"] == 3
    return json.loads(zlib.decompress(base64.b64decode(state["rank_0"].partition(":")[2])))


def test_the_stored_states_have_each_optional_part():
    documents = {name: document_in(run["states"][0]) for name, run in HISTORIES.items()}
    assert "survey" in documents["own survey"]["decisions"]["bucket"]
    assert "shards" not in documents["own survey"]["decisions"]
    assert documents["sorted tars"]["decisions"]["shards"]["usual"] > 1
    assert documents["sorted list"]["decisions"]["shards"]["cut"] == 3
    assert documents["long list"]["decisions"]["shards"]["cut"] == 2
    assert documents["shared shard"]["decisions"]["split"]["may_cut"]
    assert documents["renamed source"]["decisions"]["#origins"]
    assert documents["weight of 0"]["decisions"]["#dormant"]
    assert documents["removed source"]["parked"]
    assert documents["removed shard"]["lists"]
    assert [["dropped", "skipped"], 4] in documents["skipped"]["counts"]
    assert document_in(RUNS["rotated split"]["states"][0])["decisions"]["split"]["rotates"]
    assert "#steps" in document_in(RUNS["own survey"]["states"][0])["decisions"]


@pytest.mark.parametrize("name", ["early", "late"])
def test_a_stored_gathered_state(name):
    assert_gathered_resumes(name, stored("gathered.json", GOLDEN)[name], version=3)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", stored("lightning.json", GOLDEN))
def test_a_stored_entry_of_a_lightning_checkpoint(name, tmp_path):
    """The rest of the checkpoint comes from a run with another seed, whose state would not load."""
    pytest.importorskip("lightning")
    from tests.support.lightning_jobs import model_of

    run = stored("lightning.json", GOLDEN)[name]
    path = tmp_path / "saved.ckpt"
    other = model_of(lambda _: golden_3.lightning_job(seed=1))
    golden_3.fit(other, run["steps"]).save_checkpoint(path)
    checkpoint = torch.load(path)
    checkpoint["loops"]["fit_loop"]["state_dict"] = run["entry"]
    torch.save(checkpoint, path)
    model = model_of(lambda _: golden_3.lightning_job())
    golden_3.fit(model, 12, path)
    assert model.seen[run["steps"] :] == run["rest"]


def test_stored_indexes_and_sidecars():
    assert golden_3.indexed() == stored("indexed.json", GOLDEN)


def test_a_stored_index_notices_a_changed_shard_of_the_same_size(in_a_copy):
    shard = Path("a/000.tar")
    shard.write_bytes(tar_bytes([("only.txt", b"one")]).ljust(shard.stat().st_size, b"\0"))
    assert wp.count("a/index.json") == 40 - 9 + 1
    with pytest.raises(wp.PipelineError, match=r"000\.tar"):
        list(golden_2.addresses("a").compose(wp.fetch()))


def test_stored_surveys_load_whole(tmp_path):
    """Surveys with the same counts are equal, so only saving one again shows its neighbours."""
    for name, survey in golden_3.surveys().items():
        path = Path(f"{name}.survey.json")
        loaded = wp.Survey.load(path)
        assert loaded == survey
        loaded.save(tmp_path / path)
        again = json.loads((tmp_path / path).read_text())
        assert again.items() >= json.loads(path.read_text()).items()
    assert json.loads(Path("sorted.survey.json").read_text())["neighbours"]


@pytest.mark.parametrize("folder", CONTENTS)
def test_a_stored_output_is_read(folder):
    assert contents_of(folder) == CONTENTS[folder]
    assert wp.count(f"{folder}/index.json") == len(CONTENTS[folder])
    if any(Path(folder).glob("*.tar")):
        from_the_tars = described(in_order(folder))
        assert from_the_tars.keys() == CONTENTS[folder].keys()
        for key, fields in CONTENTS[folder].items():
            from_the_sidecar = {side: fields[side] for side in ("height", "width")}
            assert from_the_tars[key] | from_the_sidecar == fields


@pytest.mark.parametrize("name", ["latents", "scores", "joined", "mixed", "groups", "rows"])
def test_a_stored_output_is_joined_to_its_input(name):
    inputs = {
        "mixed": wds.DataPipeline(wp.mix({name: tars(name) for name in "ab"})),
        "groups": wds.DataPipeline(wp.files("loose", passes=1)),
        "rows": wds.DataPipeline(wp.shards("pairs/list.csv", passes=1), wp.read_records()),
    }
    url = golden_outputs.url_of(name, golden_outputs.jobs()[name])
    fields = ["latent.npy", "refs"] if name == "latents" else ["score", "tags"]
    joined = inputs.get(name, tars("a")).compose(wp.join(url, fields=fields, missing="drop"))
    found = described({field: s[field] for field in ("__key__", *fields)} for s in joined)
    rows = CONTENTS[f"{WRITTEN}/{name}"]
    assert found == {key: {field: row[field] for field in fields} for key, row in rows.items()}


def test_a_stored_receipt_keeps_join_from_a_changed_list(in_a_copy):
    path = Path("pairs/list.csv")
    header, *rows = path.read_text().splitlines()
    path.write_text("\n".join([header, *reversed(rows)]))
    records = wds.DataPipeline(wp.shards(path, passes=1), wp.read_records())
    with pytest.raises(wp.PipelineError, match="has changed since"):
        list(records.compose(wp.join(WRITTEN / "rows/{shard}.parquet")))


@pytest.mark.parametrize("name", JOBS)
def test_a_rerun_of_write_finds_a_stored_output_finished(name, in_a_copy):
    """It has only the checksums to go by, as on a copy of the input that has other times."""
    for path in Path().rglob("*"):
        os.utime(path)
    before = snapshot(WRITTEN)
    job = golden_outputs.jobs()[name]
    result = golden_outputs.run(name, job._replace(fn=job.fn and never))
    # A user's function is known by its bytecode, as docs/writing.md says.
    if name == "filtered" and list(sys.version_info[:2]) != OUTPUTS["python"]:
        assert contents_of(WRITTEN / name) == CONTENTS[f"{WRITTEN}/{name}"]
    else:
        assert result["written"] == 0 and snapshot(WRITTEN) == before


def test_a_rerun_of_write_replaces_the_stored_outputs_that_are_stale(in_a_copy):
    job = golden_outputs.jobs()["latents"]
    shard = Path("a/000.tar")
    shard.write_bytes(shard.read_bytes().replace(b"caption of", b"picture of"))
    assert golden_outputs.run("latents", job) == {"written": 1, "skipped": 4, "samples": 9}
    assert golden_outputs.run("latents", job, version="2")["written"] == 5
    assert contents_of(WRITTEN / "latents") == CONTENTS[f"{WRITTEN}/latents"]


def test_a_stored_unfinished_output_is_refused_until_a_rerun_finishes_it(in_a_copy):
    with pytest.raises(wp.PipelineError, match="is unfinished"):
        list(in_order(WRITTEN / "unfinished"))
    result = golden_outputs.run("unfinished", golden_outputs.jobs()["latents"])
    assert result == {"written": 2, "skipped": 3, "samples": 19}
    assert contents_of(WRITTEN / "unfinished") == CONTENTS[f"{WRITTEN}/latents"]


@pytest.mark.parametrize("name", PACKED)
def test_a_rerun_of_pack_keeps_the_stored_shards_and_adds_a_missing_one(name, in_a_copy):
    folder = Path("packed", name)
    before = snapshot(folder)
    assert golden_outputs.pack(name) == 0
    assert snapshot(folder) == before
    (folder / "00001.tar").unlink()
    assert golden_outputs.pack(name) == 0
    assert snapshot(folder)["00000.tar"] == before["00000.tar"]
    assert contents_of(folder) == CONTENTS[str(folder)]
