import os
import pty
import subprocess
from itertools import chain

import pytest
import webdataset as wds
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import pipeline as wp
from pipeline.chain.position import Position, find_position
from tests.support.data import TABLE, keys, plain, ranks, samples_of, sized, take, write_shards
from tests.support.readers import reader_at, readers

BY = ("rank", "node", "local_rank")


@given(
    st.lists(st.integers(0, 7), min_size=1, max_size=9),
    st.tuples(*[st.integers(1, 3)] * 3),
    st.sampled_from(BY),
    st.integers(1, 2),
    st.booleans(),
)
def test_every_layout_is_an_exact_partition(
    tmp_path_factory, counts, layout, by, passes, after_reading
):
    every = write_shards(folder := tmp_path_factory.mktemp("data"), counts)
    stages = [wp.split(by), wp.read_tars()][:: -1 if after_reading else 1]
    data = wds.DataPipeline(wp.shards(folder, passes=passes), *stages)
    found = [key for reader in readers(data, *layout) for key in keys(reader)]
    assert sorted(found) == sorted(every * passes)


def test_with_fewer_shards_than_readers_all_get_a_part(tmp_path):
    write_shards(tmp_path, [40, 40])
    assert {len(keys(reader)) for reader in readers(samples_of(tmp_path, passes=1), 2, 2, 2)} == {
        10
    }


def assigned_in_turn(shards, readers, reader):
    """A reference implementation of the assignment in release 0.1, without optimisations."""
    ahead = take(shards, 2 * readers)
    slices, place, in_pass = -(-readers // len({s["url"] for s in ahead})), 0, 0
    for shard in chain(ahead, shards):
        if (pass_number := shard["__address__"].shard_pass.pass_number) > in_pass:
            place, in_pass = 0, pass_number
        for phase in range(slices):
            if (place * slices + in_pass + phase) % readers == reader:
                yield shard["url"], phase, slices
        place += 1


def numbered(count, name="s"):
    return wp.shards([f"http://127.0.0.1:9/{name}{number}.tar" for number in range(count)])


@given(st.integers(1, 40), st.integers(2, 150), st.sampled_from(["plain", "shuffled", "mixed"]))
def test_shards_are_assigned_as_in_release_0_1(shards, ranks, kind):
    before = {
        "plain": [numbered(shards)],
        "shuffled": [numbered(shards), wp.shuffle(1 + shards * 3 // 4)],
        "mixed": [wp.mix({"a": numbered(1, "a"), "b": numbered(shards)}, {"a": 30, "b": 1})],
    }[kind]
    for rank in (0, ranks // 2):
        actual = reader_at(wds.DataPipeline(*before, wp.split()), Position(rank, ranks))
        expected = assigned_in_turn(reader_at(wds.DataPipeline(*before), Position()), ranks, rank)
        assert [(s["url"], *s["__address__"][3:5]) for s in take(actual, 6)] == take(expected, 6)


def test_one_of_8192_readers_starts_after_a_few_passes_over_20_shards():
    seen = []
    data = wds.DataPipeline(numbered(20), wds.map(lambda s: seen.append(s) or s), wp.split())
    (shard,) = take(reader_at(data, Position(1000, 1024, 8, 7, 8)), 1)
    assert shard["__address__"].stride == 410 and len(seen) <= 41


@pytest.mark.parametrize(
    ("by", "owner_of"), [("node", lambda r: r // 2), ("local_rank", lambda r: r % 2)]
)
def test_owners_keep_their_shards_in_every_pass_and_epoch(tmp_path, by, owner_of):
    write_shards(tmp_path, [1] * 8)
    for rank, loader in enumerate(
        ranks(samples_of(tmp_path, by=by, passes=9), 4, ranks_per_node=2)
    ):
        assert set(keys(loader) + keys(loader)) == {f"s{n}-0" for n in range(owner_of(rank), 8, 2)}


def test_an_owner_without_shards_does_not_spin(tmp_path):
    write_shards(tmp_path, [3])
    with pytest.raises(wp.PipelineError, match="owns no shard"):
        take(wp.Loader(samples_of(tmp_path, by="node"), rank=1, world_size=2, ranks_per_node=1), 1)


SLURM_STEP = "SLURM_JOB_ID=1 SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_NTASKS=4"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", (0, 1, 1)),
        ("RANK=5 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4", (5, 8, 4)),
        ("SLURM_PROCID=5 SLURM_NTASKS=8 SLURM_NNODES=2", (5, 8, 4)),
        ("SLURM_JOB_ID=1 SLURM_PROCID=0 SLURM_NTASKS=8", (0, 1, 1)),
        ("SLURM_PROCID=1 SLURM_NTASKS=2 RANK=5 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4", (5, 8, 4)),
        ("WORLD_SIZE=2 LOCAL_RANK=1 NODE_RANK=0", (1, 2, None)),
        ("WORLD_SIZE=8 LOCAL_RANK=1 NODE_RANK=1 LOCAL_WORLD_SIZE=4", (5, 8, 4)),
        (f"{SLURM_STEP} SLURM_PTY_PORT=4000", (0, 1, 1)),
        (f"{SLURM_STEP} SLURM_PTY_PORT=4000 SLURM_TASK_PID=99999999", (0, 4, None)),
        (f"{SLURM_STEP} SLURM_PTY_PORT=4000 PMI_RANK=0 PMI_SIZE=4", (0, 1, 1)),
        (f"{SLURM_STEP} SLURM_PTY_PORT=4000 RANK=1 WORLD_SIZE=2", (1, 2, None)),
        (f"{SLURM_STEP} SLURM_PROCID=3 PMI_RANK=3 PMI_SIZE=4 SLURM_NNODES=2", (3, 4, 2)),
        ("OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_SIZE=4", (5, 8, 4)),
        (f"{SLURM_STEP} OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8", (5, 8, None)),
        (f"{SLURM_STEP} PMI_RANK=0 PMI_SIZE=8 MPI_LOCALNRANKS=2", (0, 8, 2)),
        ("PMI_RANK=5 PMI_SIZE=8", (5, 8, None)),
        ("MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=2", (1, 2, None)),
        ("PMI_RANK=1 PMI_SIZE=2 RANK=5 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4", (5, 8, 4)),
    ],
)
def test_the_position_comes_from_the_launcher_unless_it_is_given(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "isatty", lambda descriptor: False)  # even if pytest runs in a terminal
    for assignment in variables.split():
        monkeypatch.setenv(*assignment.split("="))
    position = find_position()
    assert (position.rank, position.world_size, position.ranks_per_node) == expected
    assert find_position(rank=2, world_size=3).rank == 2


@pytest.mark.parametrize(("task", "world_size"), [("shell", 1), ("nested srun", 4), ("python", 4)])
def test_only_a_shell_with_the_terminal_is_alone(monkeypatch, task, world_size):
    ends = pty.openpty()
    stdin = ends[1] if task == "shell" else subprocess.PIPE
    with subprocess.Popen(["sleep", "60"], stdin=stdin) as process:
        pid = os.getpid() if task == "python" else process.pid
        for assignment in f"{SLURM_STEP} SLURM_PTY_PORT=4000 SLURM_TASK_PID={pid}".split():
            monkeypatch.setenv(*assignment.split("="))
        found = find_position().world_size
        process.kill()
    for end in ends:
        os.close(end)
    assert found == world_size


def test_a_launcher_that_hides_the_rank_is_an_error(monkeypatch, folder):
    monkeypatch.setenv("PMIX_RANK", "1")
    with pytest.raises(wp.PipelineError, match="does not say of how many"):
        take(wp.Loader(samples_of(folder)), 1)
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(wp.PipelineError, match="does not tell this process's rank"):
        take(wp.Loader(samples_of(folder)), 1)


def test_peers_with_one_data_parallel_rank_get_identical_batches(monkeypatch, folder):
    data = samples_of(
        folder, wp.shuffle(9), wp.bucket(wp.Buckets([(8, 4)]), 3), wp.decode_images("random")
    )
    runs = []
    monkeypatch.setenv("WORLD_SIZE", "4")
    for process in range(4):
        monkeypatch.setenv("RANK", str(process))
        runs.append(plain(take(wp.Loader(data, 2, rank=process // 2, world_size=2), 6)))
    assert runs[0] == runs[1] != runs[2] == runs[3]


SYNCED = wp.survey(sized([(8, 8)]))


@pytest.mark.parametrize("in_a_mix", [False, True])
@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([wp.read_tars()], "no split"),
        ([wp.split(), wp.read_tars(), wp.split()], "Two splits"),
        ([wp.split(), wds.split_by_worker, wp.read_tars()], "Two splits"),
        ([wds.split_by_node, wp.read_tars()], "split_by_node ignores"),
        ([wds.shuffle(9), wp.split(), wp.read_tars()], "differs from reader to reader"),
        ([wp.split(), wds.tarfile_to_samples()], "stock tar reader"),
        (
            [wp.split(), wp.read_tars(), wp.bucket(TABLE, global_batch_size=8)],
            "needs split_batches",
        ),
        (
            [wp.read_addresses(), wp.bucket(TABLE, 8), wp.split_batches()],
            "global_batch_size=|mix after split_batches",
        ),
        ([wp.split(), wp.read_tars(), wp.bucket(TABLE, 8, SYNCED), wds.select(len)], "out of step"),
    ],
)
def test_a_chain_that_would_duplicate_or_lose_data_is_refused(folder, stages, message, in_a_mix):
    data = wds.DataPipeline(wp.shards(folder), *stages)
    if in_a_mix:
        data = wds.DataPipeline(wp.mix({"good": samples_of(folder), "bad": data}))
    with pytest.raises(wp.PipelineError, match=message):
        take(wp.Loader(data, rank=0, world_size=8), 4)


def test_tarfile_to_samples_is_stopped_under_a_plain_dataloader_too(folder, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    data = wds.DataPipeline(wp.shards(folder / "000.tar"), wp.split(), wds.tarfile_to_samples())
    with pytest.raises(wp.PipelineError, match="stock tar reader"):
        take(DataLoader(data, batch_size=None), 1)


def test_no_split_is_fine_when_it_is_meant(folder, all_keys):
    data = wds.DataPipeline(wp.shards(folder, passes=1), wp.read_tars())
    assert [len(keys(loader)) for loader in ranks(data, 2, allow_unsplit=True)] == [
        len(all_keys)
    ] * 2


def test_stop_and_pad_need_a_process_group(folder):
    with pytest.raises(wp.PipelineError, match="needs a process group"):
        list(wp.Loader(samples_of(folder), rank=0, world_size=2, uneven="pad"))
