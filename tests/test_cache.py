import errno
import multiprocessing
import os
import signal
from pathlib import Path

import pytest

import pipeline as wp
from pipeline.storage.cache import DiskCache
from tests.support.data import in_order, plain, samples_of, write_shards
from tests.support.servers import Files


@pytest.fixture
def server(tmp_path):
    write_shards(tmp_path / "data", [15] * 3, padding=100_000)
    with Files(tmp_path / "data") as server:
        server.shards = f"{server.url}/{{000..002}}.tar"
        server.expected = plain(list(in_order(tmp_path / "data")))
        yield server


def test_the_second_pass_makes_no_data_request_whichever_process_read_first(server, tmp_path):
    storage = {"cache_dir": tmp_path / "cache"}
    list(wp.Loader(samples_of(server.shards, passes=1, storage=storage), num_workers=3))
    server.requests.clear()
    assert plain(list(in_order(server.shards, storage))) == server.expected and not server.gets()


def test_a_replaced_shard_is_not_served_from_the_cache(server, tmp_path):
    storage = {"cache_dir": tmp_path / "cache"}
    list(in_order(server.shards, storage))
    path = tmp_path / "data/000.tar"
    path.write_bytes(path.read_bytes().replace(b"caption", b"CAPTION"))
    assert next(iter(in_order(server.shards, storage)))["txt"].startswith(b"CAPTION")


def test_the_size_limit_holds_across_processes(server, tmp_path):
    storage = {"cache_dir": tmp_path / "cache", "cache_bytes": 2_500_000}
    assert (
        len(list(wp.Loader(samples_of(server.shards, passes=2, storage=storage), num_workers=3)))
        == 90
    )
    assert 0 < sum(path.stat().st_size for path in (tmp_path / "cache").iterdir()) <= 2_500_008


def die_while_writing(folder):
    def half(path, data):
        with open(path, "wb") as file:
            file.write(data[: len(data) // 2])
        os.kill(os.getpid(), signal.SIGKILL)

    Path.write_bytes = half
    DiskCache(folder, 1 << 20).put("key", b"x" * 1000)


def test_a_kill_leaves_no_half_file_in_use(tmp_path):
    process = multiprocessing.get_context("fork").Process(
        target=die_while_writing, args=(tmp_path,)
    )
    process.start()
    process.join()
    cache = DiskCache(tmp_path, 1 << 20)
    assert process.exitcode == -signal.SIGKILL and cache.get("key") is None
    cache.put("key", b"x" * 1000)
    assert cache.get("key") == b"x" * 1000
    (block,) = tmp_path.glob("*.block")
    block.write_bytes(block.read_bytes()[:500])  # as after a power cut
    assert cache.get("key") is None


def test_a_full_disk_only_turns_caching_off(server, tmp_path):
    (cache := tmp_path / "cache").mkdir()
    (cache / "block.partial").symlink_to("/dev/full")
    with pytest.warns(UserWarning, match=f"is off.*{os.strerror(errno.ENOSPC)}"):
        assert plain(list(in_order(server.shards, {"cache_dir": cache}))) == server.expected
