"""A resume on a different layout reads each shard only once, even if it cannot seek."""

import gzip
import random
import tracemalloc

import pytest
import webdataset as wds

import pipeline as wp
from pipeline.storage.reads.read_ahead import budget
from tests.support.data import keys, plain, ranks, samples_of, take, tar_bytes
from tests.support.servers import Files

SAMPLES, HELD = 300, 150  # samples in each of two shards; samples held by each of two ranks


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    """Scales the limits down to suit these small shards."""
    monkeypatch.setattr("pipeline.runtime.context._RESTORED_AT_ONCE", 8)
    monkeypatch.setenv("WDS_PIPELINE_MAX_READ_AHEAD_BYTES", str(128 << 10))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("shards"), random.Random(0)
    for shard in range(2):
        members = [(f"{shard}-{n}.bin", rng.randbytes(10_000)) for n in range(SAMPLES)]
        lines = "".join(f'{{"name": "{name}", "text": "{data.hex()}"}}\n' for name, data in members)
        for end, content in (("tar", tar_bytes(members)), ("jsonl", lines.encode())):
            (folder / f"{shard}.{end}").write_bytes(content)
            (folder / f"{shard}.{end}.gz").write_bytes(gzip.compress(content, 1))
    return folder


def usual(source, reader):
    return wds.DataPipeline(source, wp.split(), reader, wp.shuffle(HELD))


def mixed(source, reader):
    sources = {"only": wds.DataPipeline(source, wp.split(), reader)}
    return wds.DataPipeline(wp.mix(sources), wp.shuffle(HELD))


def resumed(data):
    """Resumes two ranks on one, which gets each shard's held samples and its unread part."""
    old, loader = ranks(data, 2), wp.Loader(data)
    with pytest.MonkeyPatch.context() as patch:  # no read-ahead, so no request is left running
        patch.setenv("WDS_PIPELINE_MAX_READ_AHEAD_BYTES", "1")
        seen = [key for each in old for key in keys(take(each, 50))]
    loader.load_state_dict([each.state_dict() for each in old])
    return loader, seen


def size_of(root, end):
    return sum(path.stat().st_size for path in root.glob(f"?.{end}"))


@pytest.mark.parametrize("build", [usual, mixed])
@pytest.mark.parametrize(
    ("end", "has_ranges"), [("tar.gz", True), ("jsonl.gz", True), ("tar", False), ("tar.gz", False)]
)
def test_held_samples_and_the_rest_come_in_one_read(root, build, end, has_ranges):
    reader = wp.read_tars() if "tar" in end else wp.read_records()
    with Files(root, ranges=has_ranges) as server:
        loader, seen = resumed(build(wp.shards(f"{server.url}/{{0,1}}.{end}", passes=1), reader))
        requests, sent = len(server.gets()), server.bytes_sent
        samples = list(loader)
        if has_ranges:
            # A list's first lines, which are long here, are read again to detect its format.
            assert server.bytes_sent - sent < (1.1 if "tar" in end else 1.4) * size_of(root, end)
        else:  # each shard needs one extra request, to discover that ranges do not work
            assert len(server.gets()) - requests == 2 * 2
    assert len({*seen, *keys(samples)}) == len(seen) + len(samples) == 2 * SAMPLES
    # Files that can seek must give the same samples in the same order.
    seekable = root / f"seekable-{end}"
    seekable.mkdir(exist_ok=True)
    for shard in range(2):
        content = (root / f"{shard}.{end.removesuffix('.gz')}").read_bytes()
        (seekable / f"{shard}.{end}").write_bytes(content)
    expected, _ = resumed(build(wp.shards(f"{seekable}/{{0,1}}.{end}", passes=1), reader))
    assert plain(samples) == plain(list(expected))


def test_what_was_read_ahead_is_kept_while_there_is_room(root, monkeypatch):
    monkeypatch.delenv("WDS_PIPELINE_MAX_READ_AHEAD_BYTES")
    with Files(root) as server:
        data = usual(wp.shards(f"{server.url}/{{0,1}}.tar.gz", passes=1), wp.read_tars())
        loader, _ = resumed(data)
        sent = server.bytes_sent
        list(loader)
        assert server.bytes_sent - sent == size_of(root, "tar.gz")


def test_the_backlog_of_a_split_after_reading_comes_in_one_read(root):
    with Files(root) as server:
        source = wp.shards(f"{server.url}/0.tar.gz", passes=1)
        data = wds.DataPipeline(source, wp.read_tars(), wp.split(), wp.shuffle(50))
        loader, _ = resumed(data)
        sent = server.bytes_sent
        assert len(list(loader)) == SAMPLES - 100
        assert server.bytes_sent - sent < 1.2 * (root / "0.tar.gz").stat().st_size


def test_a_command_runs_once_for_each_shard(root, tmp_path):
    def piped(shard):
        return shard | {"url": f"pipe:echo >> {tmp_path}/runs; cat {shard['url']}"}

    source = wp.shards(f"{root}/{{0,1}}.tar", passes=1)
    data = wds.DataPipeline(source, wp.split(), wds.map(piped), wp.read_tars(), wp.shuffle(HELD))
    loader, seen = resumed(data)
    (tmp_path / "runs").unlink()
    assert len(list(loader)) == 2 * SAMPLES - len(seen)
    assert (tmp_path / "runs").read_text() == "\n" * 2


def test_a_backlog_is_never_held_whole(root):
    data = samples_of(f"{root}/{{0,1}}.tar.gz", wp.shuffle(HELD), passes=1)
    old = ranks(data, 2)
    for loader in old:
        take(loader, 1)
    loader = wp.Loader(samples_of(f"{root}/{{0,1}}.tar.gz", passes=1))
    loader.load_state_dict([each.state_dict() for each in old], strict=False)
    tracemalloc.start()
    count = sum(1 for _ in zip(range(2 * HELD), loader, strict=False))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 2 * HELD and peak < 2 * HELD * 10_000 * 0.6


def test_a_waiting_shard_leaves_the_read_ahead_to_others(root, monkeypatch):
    # A stream that an earlier test left to the garbage collector would take a share of the budget.
    monkeypatch.setattr(budget, "claims", {})
    with Files(root) as server:
        loader, _ = resumed(usual(wp.shards(f"{server.url}/{{0,1}}.tar.gz"), wp.read_tars()))
        assert not budget.claims
        take(stream := iter(loader), HELD // 2)  # by now it restores from the second shard
        assert len(budget.claims) == 1
        stream.close()
        assert not budget.claims


def test_only_so_many_shards_wait_for_their_rest(root, monkeypatch):
    monkeypatch.setattr("pipeline.stages.reading.kept_shards._MOST_PAUSED", 1)
    with Files(root, ranges=False) as server:
        data = usual(wp.shards(f"{server.url}/{{0,1}}.tar", passes=1), wp.read_tars())
        loader, seen = resumed(data)
        requests = len(server.gets())
        assert len(list(loader)) == 2 * SAMPLES - len(seen)
        assert len(server.gets()) - requests > 2 * 2
