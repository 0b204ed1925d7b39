"""Real ranks over gloo. Starting them is slow, so each launch checks several things."""

import json
import subprocess
from collections import Counter

import psutil
import pytest

from tests.programs import preemptible
from tests.support.chains import write_everything
from tests.support.data import SHAPES, ranks, write_shards
from tests.support.processes import python, start, torchrun
from tests.support.s3 import free_port
from tests.support.servers import Files


def results(folder, world_size):
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(world_size)]


def test_two_ranks(tmp_path, folder, all_keys, s3):
    uneven_keys = write_shards(tmp_path / "uneven", [10, 10, 3])
    url = s3.new_bucket(folder)
    program = "-m", "tests.programs.two_ranks", tmp_path, url, tmp_path / "uneven"
    python(*torchrun(*program), AWS_ENDPOINT_URL=s3.storage["endpoint_url"])
    zero, one = results(tmp_path, 2)

    for how in ("fork", "spawn", "plain"):
        assert sorted(zero[how] + one[how]) == sorted(all_keys), how
        assert zero[how] == zero["fork"]
    assert sorted(zero["alone"]) == sorted(all_keys)

    assert all(ours == theirs for ours, theirs in zero["shapes"])
    assert len({tuple(ours) for ours, _ in zero["shapes"]}) == 3

    assert len(zero["stop"]["steps"]) == len(one["stop"]["steps"]) == 5
    assert sum(zero["stop"]["stats"]["dropped"].values()) > 0
    assert len(zero["pad"]["steps"]) == len(one["pad"]["steps"]) == 7
    assert sorted(
        key for rank in (zero, one) for step in rank["pad"]["steps"] for key in step
    ) == sorted(uneven_keys)

    assert zero["mismatch"] == one["mismatch"] and "num_workers must be the same" in one["mismatch"]
    assert zero["dcp"][0] == zero["dcp"][1] != one["dcp"][0] == one["dcp"][1]


def test_two_nodes_of_two_ranks(tmp_path):
    every, port = write_shards(tmp_path / "data", [5, 3, 6, 4, 2]), free_port()
    program = "-m", "tests.programs.two_nodes", tmp_path, tmp_path / "data"
    with start(*torchrun(*program, nodes=2, node=1, port=port)) as other_node:
        python(*torchrun(*program, nodes=2, node=0, port=port))
    assert other_node.returncode == 0
    seen = results(tmp_path, 4)

    for by in ("rank", "node", "local_rank"):
        assert Counter(key for rank in seen for key in rank[by]) == Counter(every * 2)
    for rank, own in enumerate(seen):
        assert {int(key[1]) % 2 for key in own["node"]} == {rank // 2}
        assert {int(key[1]) % 2 for key in own["local_rank"]} == {rank % 2}
        assert {key[0] for key in own["pinned"]} == {"ab"[rank % 2]}
    assert len({key for rank in seen for key in rank["pinned"]}) == 2 * len(every)
    parallel = [rank["model parallel"] for rank in seen]
    assert parallel[0] == parallel[1] and sorted(parallel[0] + parallel[2]) == sorted(every)


def test_a_job_on_s3_is_killed_and_restarted(tmp_path, folder, s3, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.storage["endpoint_url"])
    program = "-m", "tests.programs.preemptible", tmp_path, (url := s3.new_bucket(folder))
    with start(*torchrun(*program, 17), stdout=subprocess.PIPE) as launcher:
        assert "hanging" in launcher.stdout.readline()
        for process in [psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children(True)]:
            process.kill()
    python(*torchrun(*program, -1))
    unbroken = ranks(preemptible.job(url), 2, num_workers=2, steps=preemptible.STEPS)
    for found, loader in zip(results(tmp_path, 2), unbroken, strict=True):
        assert found == {"resumed_at": 14, "seen": [preemptible.trace(batch) for batch in loader]}


def test_the_readmes_chain_on_tars_that_are_sorted_by_shape(tmp_path):
    shapes = [SHAPES[0]] * 3 + [SHAPES[1]] * 2 + [SHAPES[2]]
    write_shards(tmp_path / "data", [1500] * 6, lambda shard: [shapes[shard]])
    python(*torchrun("-m", "tests.programs.sorted_shards", tmp_path, tmp_path / "data"))
    zero, one = results(tmp_path, 2)

    orders = [[tuple(step[0]) for step in rank["first"] + rank["second"]] for rank in (zero, one)]
    shares = {shape[2:]: count / 300 for shape, count in Counter(orders[0]).items()}
    assert orders[0] == orders[1]
    assert shares == pytest.approx({(16, 16): 3 / 6, (12, 24): 2 / 6, (24, 12): 1 / 6}, abs=0.02)
    for rank in (zero, one):
        stats = rank["stats"]
        assert rank["resumed"] == rank["second"] and stats["worst_crop"] == 0
        assert max(stats["repeated"], sum(stats["dropped"].values())) <= 0.05 * stats["delivered"]


def test_the_first_rank_surveys_for_a_group_which_gets_what_one_process_gets(tmp_path):
    write_everything(tmp_path)
    write_shards(tmp_path / "large", [50] * 6, padding=100_000)
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/0.tar").write_bytes((tmp_path / "a/001.tar").read_bytes()[:30_000])
    (tmp_path / "broken/1.tar").write_bytes((tmp_path / "a/000.tar").read_bytes())
    with Files(tmp_path) as server:
        python(*torchrun("-m", "tests.programs.surveys", tmp_path, server.url, ranks=3))
    seen = results(tmp_path, 3)

    assert seen[0].pop("shapes") == seen[1].pop("shapes") == seen[2].pop("shapes")
    first, outsider, third = (rank.pop("pair") for rank in seen)
    assert first == third == seen[0]["a part"][0] and "that this rank is in" in outsider
    for name, (alone, shared) in (case for rank in seen for case in rank.items()):
        assert alone.startswith("error") == name.startswith("error"), (name, alone)
        assert shared == alone or "Local: as planned" in shared, name

    readers = Counter(request.headers.get("x-reader") for request in server.requests)
    del readers[None]
    assert set(readers) == {"survey 0", "loader 0", "loader 1", "loader 2"}
    assert readers["loader 1"] + readers["loader 2"] < readers["loader 0"] / 3


@pytest.mark.parametrize("backend", ["", "cuda:gloo"], ids=["no backend", "none for the CPU"])
def test_uneven_runs_on_the_cpu_whatever_the_backend(tmp_path, backend):
    write_shards(tmp_path / "data", [10, 10, 3])
    python(
        *torchrun("-m", "tests.programs.backends", tmp_path, tmp_path / "data", backend, ranks=3)
    )
    seen = results(tmp_path, 3)
    assert [rank["world"] for rank in seen] == [{"stop": [3, 3], "pad": [10, 10]}] * 3
    assert [rank.get("pair") for rank in seen] == [13, None, 13]
