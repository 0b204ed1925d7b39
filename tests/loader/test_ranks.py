"""Real ranks over gloo, each in its own process. Their programs are in tests/programs."""

import sys
from collections import Counter

import pytest

from tests.support.chains import write_everything
from tests.support.data import write_shards
from tests.support.processes import run_ranks
from tests.support.servers import Files


def test_two_ranks(tmp_path, folder, all_keys, s3):
    uneven_keys = write_shards(tmp_path / "uneven", [10, 10, 3])
    url = s3.new_bucket(folder)
    zero, one = run_ranks(
        "two_ranks", tmp_path, url, tmp_path / "uneven", AWS_ENDPOINT_URL=s3.storage["endpoint_url"]
    )

    for how in ("fork", "spawn", "plain"):
        assert sorted(zero[how] + one[how]) == sorted(all_keys), how
        assert zero[how] == zero["fork"] and one[how] == one["fork"], how
    assert sorted(zero["alone"]) == sorted(all_keys)

    assert all(ours == theirs for ours, theirs in zero["shapes"])
    assert len({tuple(ours) for ours, _ in zero["shapes"]}) == 3

    assert len(zero["stop"]["steps"]) == len(one["stop"]["steps"]) == 5
    assert sum(zero["stop"]["stats"]["dropped"].values()) > 0
    assert len(zero["pad"]["steps"]) == len(one["pad"]["steps"]) == 7
    assert sorted(
        key for rank in (zero, one) for step in rank["pad"]["steps"] for key in step
    ) == sorted(uneven_keys)

    for rank in zero, one:
        assert rank["stop"]["after a skip"] == {"epoch": 1, "steps": 1, "epochs": [0] * 5 + [1]}
        assert rank["pad"]["after a skip"] == {"epoch": 1, "steps": 3, "epochs": [0] * 7 + [1]}

    assert zero["mismatch"] == one["mismatch"] and "num_workers must be the same" in one["mismatch"]
    assert zero["dcp"][0] == zero["dcp"][1] != one["dcp"][0] == one["dcp"][1]


# The first rank raises these errors themselves, and can send the others only their text.
CANNOT_BE_PICKLED = ("error: a function", "error: in a user's stage")


def test_the_first_rank_surveys_for_a_group_which_gets_what_one_process_gets(tmp_path):
    write_everything(tmp_path)
    write_shards(tmp_path / "large", [50] * 6, padding=100_000)
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/0.tar").write_bytes((tmp_path / "a/001.tar").read_bytes()[:30_000])
    (tmp_path / "broken/1.tar").write_bytes((tmp_path / "a/000.tar").read_bytes())
    with Files(tmp_path) as server:
        seen = run_ranks("surveys", tmp_path, server.url, ranks=3)

    assert seen[0]["shapes"] == seen[1]["shapes"] == seen[2]["shapes"]
    first, outsider, third = (rank["pair"] for rank in seen)
    assert first == third == seen[0]["alone"]["a part"] and "that this rank is in" in outsider
    for name, alone in seen[0]["alone"].items():
        assert alone.startswith("error") == name.startswith("error"), (name, alone)
        received = alone
        if name in CANNOT_BE_PICKLED:
            received = "error: The first rank of the group failed with Local: as planned"
            if sys.version_info < (3, 11):  # without add_note, the note is part of the message
                received += "\n" + alone.partition("\n")[2]
        assert [rank["shared"][name] for rank in seen] == [alone, received, received], name

    readers = Counter(request.headers.get("x-reader") for request in server.requests)
    del readers[None]
    assert set(readers) == {"survey 0", "loader 0", "loader 1", "loader 2"}
    assert readers["loader 1"] + readers["loader 2"] < readers["loader 0"] / 3


@pytest.mark.parametrize("backend", ["", "cuda:gloo"], ids=["no backend", "none for the CPU"])
def test_uneven_runs_on_the_cpu_whatever_the_backend(tmp_path, backend):
    write_shards(tmp_path / "data", [10, 10, 3])
    seen = run_ranks("backends", tmp_path, tmp_path / "data", backend, ranks=3)
    assert [rank["world"] for rank in seen] == [{"stop": [3, 3], "pad": [10, 10]}] * 3
    assert [rank.get("pair") for rank in seen] == [13, None, 13]
