"""Real ranks over gloo. Starting them is slow, so each launch checks several things."""

import json
import subprocess
from collections import Counter

import psutil
import pytest

from tests.programs import preemptible
from tests.support.chains import write_everything
from tests.support.data import ranks, write_shards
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


def test_a_group_shares_a_survey_and_gets_what_one_process_gets(tmp_path):
    write_everything(tmp_path)
    write_shards(tmp_path / "large", [50] * 6, padding=100_000)
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/0.tar").write_bytes((tmp_path / "a/001.tar").read_bytes()[:30_000])
    (tmp_path / "broken/1.tar").write_bytes((tmp_path / "a/000.tar").read_bytes())
    with Files(tmp_path) as server:
        python(*torchrun("-m", "tests.programs.surveys", tmp_path, server.url, ranks=3))
    seen = results(tmp_path, 3)

    assert all("the ranks differ" in rank.pop("other arguments") for rank in seen)
    first, outsider, third = (rank.pop("pair") for rank in seen)
    assert first == third == seen[0]["a part"][0] and "that this rank is in" in outsider
    for name, (alone, shared) in (case for rank in seen for case in rank.items()):
        assert alone.startswith("error") == name.startswith("error"), (name, alone)
        assert shared == alone or "Local: as planned" in shared, name

    # Each rank's own survey reads the four tables, and the shared survey reads them once more.
    assert len([r for r in server.gets(".parquet") if "scores" in r.path]) == 4 * (3 + 1)

    read = Counter()
    for request in server.gets():
        first, last = request.headers["range"].removeprefix("bytes=").split("-")
        read[request.headers.get("x-reader")] += int(last or first) - int(first) + 1
    for name, margin in (("bytes", 1), ("headers", 1.05)):  # headers are read a little ahead
        shares = [read[f"{name} {rank}"] for rank in range(3)]
        assert sum(shares) <= margin * read[f"{name} alone"] and max(shares) < 0.4 * sum(shares)


@pytest.mark.parametrize("backend", ["", "cuda:gloo"], ids=["no backend", "none for the CPU"])
def test_uneven_runs_on_the_cpu_whatever_the_backend(tmp_path, backend):
    write_shards(tmp_path / "data", [10, 10, 3])
    python(
        *torchrun("-m", "tests.programs.backends", tmp_path, tmp_path / "data", backend, ranks=3)
    )
    seen = results(tmp_path, 3)
    assert [rank["world"] for rank in seen] == [{"stop": [3, 3], "pad": [10, 10]}] * 3
    assert [rank.get("pair") for rank in seen] == [13, None, 13]
