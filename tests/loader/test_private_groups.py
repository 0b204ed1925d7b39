"""Our calls between ranks never meet the job's own. These are real ranks, on loopback."""

import inspect
import re

import pytest
import torch.distributed as dist

from tests.support.data import keys, ranks, samples_of, write_shards
from tests.support.processes import python, results_in, run_ranks, torchrun


@pytest.fixture
def job(tmp_path):
    write_shards(tmp_path / "data", [6, 2, 5, 3])
    return tmp_path


def expected(job, world_size):
    """What the program's `everything` returns on each member of a group."""
    samples = samples_of(job / "data", passes=1, shuffle=False)
    own = [keys(loader) for loader in ranks(samples, world_size)]
    padded = [[] for _ in own]
    for step in range(max(map(len, own))):
        filler = next(theirs[step] for theirs in own if step < len(theirs))
        for member, theirs in enumerate(own):
            padded[member].append(theirs[step] if step < len(theirs) else filler)
    return [{"surveyed": True, "keys": theirs, "states": world_size} for theirs in padded]


def test_beside_an_asynchronous_save_on_the_same_group(job):
    seen = run_ranks("private_groups", job, "async_save")
    assert [rank["beside"] for rank in seen] == expected(job, 2)
    assert all(rank["resumed"] == rank["rest"] and len(rank["rest"]) == 3 for rank in seen)


def test_ranks_have_different_numbers_of_groups_and_keep_them(job):
    seen = run_ranks("private_groups", job, "subgroups", ranks=4)
    assert [seen[rank]["trio"] for rank in (0, 1, 3)] == expected(job, 3)
    assert [rank["world"] for rank in seen] == expected(job, 4)
    assert [rank["names"] for rank in seen] == [["3", 4], ["3", 3], ["3", 2], ["3", 3]]


def test_two_data_parallel_groups_of_a_device_mesh(job):
    first, second = expected(job, 2)
    assert run_ranks("private_groups", job, "mesh", ranks=4) == [first, first, second, second]


@pytest.mark.skipif(
    "sort_ranks" not in inspect.signature(dist.new_group).parameters,
    reason="this torch sorts the ranks of every group",
)
def test_a_group_whose_ranks_are_not_sorted(job):
    seen = run_ranks("private_groups", job, "unsorted", ranks=3)
    assert [seen[rank] for rank in (2, 0, 1)] == expected(job, 3)


def test_two_loaders_on_one_group_in_turn_and_on_threads(job):
    each = {"in turn": [11] * 5, "train": 5, "validation": 11, "state": 2}
    assert run_ranks("private_groups", job, "two_loaders") == [each, each]


def test_the_timeout_is_that_of_the_users_group(job):
    seen = run_ranks("private_groups", job, "timeouts", ranks=4)
    assert [rank["hours"] for rank in seen] == [[3, 5]] * 4
    for rank in (0, 2):
        assert re.search("(?is)did not answer.*of 0:00:04. The cause:.*time", seen[rank]["error"])


def test_a_job_starts_again_on_the_same_store_however_far_it_got(job):
    seen = run_ranks("private_groups", job, "again")
    assert [rank["last"] for rank in seen] == expected(job, 2)
    for rank in seen:
        assert rank["steps"] == [5] * 4
        assert rank["uses"] == [1] * 4, "gloo could read the addresses of an earlier start"
        assert len(rank["errors"]) == 1 and "Every rank of the group" in rank["errors"][0]
        assert rank["threads"][-1] <= rank["threads"][0], "ours should end with the user's group"


def test_torchrun_restarts_a_job_which_then_exits_cleanly(job):
    program = "-m", "tests.programs.private_groups", job, "restarted"
    python(*torchrun("--max-restarts", 1, *program))
    assert results_in(job, 2) == [5, 5]
