"""Jobs under the real torchrun: on several nodes, restarted after SIGKILL, and at full size."""

import subprocess
from collections import Counter

import psutil
import pytest

from tests.programs import preemptible
from tests.support.data import SHAPES, ranks, write_shards
from tests.support.ports import free_port
from tests.support.processes import python, results_in, start, torchrun


def test_two_nodes_of_two_ranks(tmp_path):
    every = write_shards(tmp_path / "data", [5, 3, 6, 4, 2])
    port = free_port()
    program = "-m", "tests.programs.two_nodes", tmp_path, tmp_path / "data"
    with start(*torchrun(*program, nodes=2, node=1, port=port)) as other_node:
        python(*torchrun(*program, nodes=2, node=0, port=port))
    assert other_node.returncode == 0
    seen = results_in(tmp_path, 4)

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
    url = s3.new_bucket(folder)
    program = "-m", "tests.programs.preemptible", tmp_path, url
    with start(*torchrun(*program, 17), stdout=subprocess.PIPE) as launcher:
        assert "hanging" in launcher.stdout.readline()
        for process in [psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children(True)]:
            process.kill()
    python(*torchrun(*program, -1))
    unbroken = ranks(preemptible.job(url), 2, num_workers=2, steps=preemptible.STEPS)
    for found, loader in zip(results_in(tmp_path, 2), unbroken, strict=True):
        assert found == {"resumed_at": 14, "seen": [preemptible.trace(batch) for batch in loader]}


def test_the_readmes_chain_on_tars_that_are_sorted_by_shape(tmp_path):
    shapes = [SHAPES[0]] * 3 + [SHAPES[1]] * 2 + [SHAPES[2]]
    write_shards(tmp_path / "data", [1500] * 6, lambda shard: [shapes[shard]])
    python(*torchrun("-m", "tests.programs.sorted_shards", tmp_path, tmp_path / "data"))
    zero, one = results_in(tmp_path, 2)

    orders = [[tuple(step[0]) for step in rank["first"] + rank["second"]] for rank in (zero, one)]
    shares = {shape[2:]: count / 300 for shape, count in Counter(orders[0]).items()}
    assert orders[0] == orders[1]
    assert shares == pytest.approx({(16, 16): 3 / 6, (12, 24): 2 / 6, (24, 12): 1 / 6}, abs=0.02)
    for rank in (zero, one):
        stats = rank["stats"]
        assert rank["resumed"] == rank["second"] and stats["worst_crop"] == 0
        assert max(stats["repeated"], sum(stats["dropped"].values())) <= 0.05 * stats["delivered"]
