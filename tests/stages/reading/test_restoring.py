"""A resume reads a shard that cannot seek twice, however many of its samples were held."""

import gzip
import random
import tracemalloc

import pytest
import webdataset as wds

import pipeline as wp
from pipeline.stages.reading import restoring
from tests.support.breadth import LONG
from tests.support.data import keys, plain, ranks, samples_of, take, tar_bytes
from tests.support.servers import Files

SAMPLES, HELD = 300, 150  # samples in each of two shards; samples held by each of two ranks
SAMPLE_BYTES = 4000


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    """Scales the limits down to suit these small shards."""
    monkeypatch.setattr("pipeline.runtime.context._RESTORED_AT_ONCE", 8)
    monkeypatch.setenv("WDS_PIPELINE_MAX_READ_AHEAD_BYTES", str(128 << 10))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("shards"), random.Random(0)
    for shard in range(2):
        members = [(f"{shard}-{n}.bin", rng.randbytes(SAMPLE_BYTES)) for n in range(SAMPLES)]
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


def reads(server):
    """Counts the reads on a server without ranges. Each opens the shard by asking for one byte."""
    opened = sum(request.headers.get("range") == "bytes=0-0" for request in server.gets())
    # A read that starts in the middle of a plain tar takes the head in a request of its own.
    assert len(server.gets()) <= 2.5 * opened
    return opened


KINDS = [("tar.gz", True), ("jsonl.gz", True), ("tar", False), ("tar.gz", False)]
CASES = [(usual, *kind) for kind in KINDS] + [(mixed, *kind) for kind in KINDS[: 4 if LONG else 1]]


@pytest.mark.parametrize(("build", "end", "has_ranges"), CASES)
def test_the_held_samples_take_one_read_and_the_rest_another(root, build, end, has_ranges):
    reader = wp.read_tars() if "tar" in end else wp.read_records()
    with Files(root, ranges=has_ranges) as server:
        loader, seen = resumed(build(wp.shards(f"{server.url}/{{0,1}}.{end}", passes=1), reader))
        server.requests.clear()
        sent = server.bytes_sent
        samples = list(loader)
        if has_ranges:
            # A list's first lines, which are long here, are read again to detect its format.
            assert server.bytes_sent - sent < (1.9 if "tar" in end else 2.4) * size_of(root, end)
        else:
            assert reads(server) == 2 * 2
    assert len({*seen, *keys(samples)}) == len(seen) + len(samples) == 2 * SAMPLES
    # Files that can seek must give the same samples in the same order.
    seekable = root / f"seekable-{end}"
    seekable.mkdir(exist_ok=True)
    for shard in range(2):
        content = (root / f"{shard}.{end.removesuffix('.gz')}").read_bytes()
        (seekable / f"{shard}.{end}").write_bytes(content)
    expected, _ = resumed(build(wp.shards(f"{seekable}/{{0,1}}.{end}", passes=1), reader))
    assert plain(samples) == plain(list(expected))


def test_several_buffers_on_the_same_layout_share_one_read(root):
    with Files(root, ranges=False) as server:
        data = samples_of(f"{server.url}/0.tar", *[wp.shuffle(20, seed) for seed in range(3)])
        take(stream := iter(loader := wp.Loader(data)), 50)
        expected_state, expected = loader.state_dict(), take(stream, 100)
        stream.close()
        loader = wp.Loader(data)
        loader.load_state_dict(expected_state)
        server.requests.clear()
        assert plain(take(loader, 100)) == plain(expected)
    assert reads(server) == 2


def test_the_backlog_of_a_split_after_reading_comes_in_one_read(root):
    with Files(root) as server:
        source = wp.shards(f"{server.url}/0.tar.gz", passes=1)
        data = wds.DataPipeline(source, wp.read_tars(), wp.split(), wp.shuffle(50))
        loader, _ = resumed(data)
        sent = server.bytes_sent
        assert len(list(loader)) == SAMPLES - 100
        assert server.bytes_sent - sent < 2 * (root / "0.tar.gz").stat().st_size


def test_a_command_runs_twice_for_each_shard(root, tmp_path):
    def piped(shard):
        return shard | {"url": f"pipe:echo >> {tmp_path}/runs; cat {shard['url']}"}

    source = wp.shards(f"{root}/{{0,1}}.tar", passes=1)
    data = wds.DataPipeline(source, wp.split(), wds.map(piped), wp.read_tars(), wp.shuffle(HELD))
    loader, seen = resumed(data)
    (tmp_path / "runs").unlink()
    assert len(list(loader)) == 2 * SAMPLES - len(seen)
    assert (tmp_path / "runs").read_text() == "\n" * 2 * 2


def test_a_backlog_is_never_held_whole(tmp_path, monkeypatch):
    size = 40_000
    for shard in range(2):
        members = [(f"{shard}-{n}.bin", b"x" * size) for n in range(HELD + 10)]
        (tmp_path / f"{shard}.tar.gz").write_bytes(gzip.compress(tar_bytes(members), 1))
    monkeypatch.setattr(restoring, "_MOST_EARLY_BYTES", HELD // 3 * size)
    data = samples_of(tmp_path, wp.shuffle(HELD), passes=1)
    old = ranks(data, 2)
    for loader in old:
        take(loader, 1)
    loader = wp.Loader(samples_of(tmp_path, passes=1))
    loader.load_state_dict([each.state_dict() for each in old], strict=False)
    tracemalloc.start()
    count = sum(1 for _ in zip(range(2 * HELD), loader, strict=False))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 2 * HELD and peak < 2 * HELD * size * 0.4


def test_with_little_room_a_shard_is_read_more_often_and_nothing_is_lost(root, monkeypatch):
    monkeypatch.setattr(restoring, "_MOST_EARLY_BYTES", HELD // 3 * SAMPLE_BYTES)
    with Files(root, ranges=False) as server:
        data = usual(wp.shards(f"{server.url}/{{0,1}}.tar", passes=1), wp.read_tars())
        loader, seen = resumed(data)
        server.requests.clear()
        samples = list(loader)
    assert len({*seen, *keys(samples)}) == len(seen) + len(samples) == 2 * SAMPLES
    assert 2 * 2 < reads(server) <= 2 * 5
