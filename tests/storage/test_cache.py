"""The disk cache, and how an object and its version are identified."""

import errno
import multiprocessing
import os
import resource
import shutil
import signal
import time
from email.utils import formatdate
from pathlib import Path
from urllib.parse import parse_qs, urlsplit
from zlib import crc32

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

import pipeline as wp
from pipeline.base.seeds import digest
from pipeline.storage.cache import DiskCache
from tests.support.data import (
    in_order,
    keys,
    plain,
    samples_of,
    take,
    tar_bytes,
    write_index,
    write_shards,
)
from tests.support.s3 import storage_at
from tests.support.servers import Files


@pytest.fixture
def server(tmp_path):
    write_shards(tmp_path / "data", [15] * 3, padding=100_000)
    with Files(tmp_path / "data") as server:
        server.shards = f"{server.url}/{{000..002}}.tar"
        server.expected = plain(list(in_order(tmp_path / "data")))
        yield server


def test_the_size_limit_holds_across_processes(server, tmp_path):
    storage = {"cache_dir": tmp_path / "cache", "cache_bytes": 2_500_000}
    assert (
        len(list(wp.Loader(samples_of(server.shards, passes=2, storage=storage), num_workers=3)))
        == 90
    )
    assert 0 < sum(path.stat().st_size for path in (tmp_path / "cache").iterdir()) <= 2_500_008


def die_while_writing(folder):
    # The system kills a process that writes past this limit, which leaves half of the block.
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
    DiskCache(folder, 1 << 20).put("key", b"x" * 1000)


def test_a_kill_leaves_no_half_file_in_use(tmp_path):
    process = multiprocessing.get_context("fork").Process(
        target=die_while_writing, args=(tmp_path,)
    )
    process.start()
    process.join()
    cache = DiskCache(tmp_path, 1 << 20)
    assert process.exitcode == -signal.SIGXFSZ and cache.get("key") is None
    assert (tmp_path / "block.partial").stat().st_size == 500
    cache.put("key", b"x" * 1000)
    assert cache.get("key") == b"x" * 1000
    (block,) = tmp_path.glob("*.block")
    block.write_bytes(block.read_bytes()[:500])  # as after a power cut
    assert cache.get("key") is None


def test_a_full_disk_only_turns_caching_off(server, tmp_path, monkeypatch):
    def on_a_full_disk(path, flags):
        return os.open("/dev/full" if "partial" in str(path) else path, flags & ~os.O_EXCL)

    cache = tmp_path / "cache"
    monkeypatch.setattr("pipeline.storage.cache._open_private", on_a_full_disk)
    with pytest.warns(UserWarning, match=f"Stopped caching in .*{os.strerror(errno.ENOSPC)}"):
        assert plain(list(in_order(server.shards, {"cache_dir": cache}))) == server.expected


def test_only_its_owner_can_read_the_cache(server, tmp_path):
    old_mask = os.umask(0)
    try:
        list(in_order(f"{server.url}/000.tar?sig=secret", {"cache_dir": tmp_path / "cache"}))
    finally:
        os.umask(old_mask)
    files = list((tmp_path / "cache").iterdir())
    assert len(files) > 2 and {path.stat().st_mode & 0o777 for path in files} == {0o600}
    assert (tmp_path / "cache").stat().st_mode & 0o777 == 0o700
    assert not any(b"secret" in path.name.encode() + path.read_bytes() for path in files)


@pytest.mark.parametrize("name", ["block.partial", "ledger"])
@pytest.mark.filterwarnings("ignore:Stopped caching")
def test_the_cache_does_not_write_through_a_link_that_was_left_in_its_folder(tmp_path, name):
    (tmp_path / "theirs").touch()
    (tmp_path / name).symlink_to("theirs")
    DiskCache(tmp_path, 1 << 20).put("key", b"private")
    assert (tmp_path / "theirs").read_bytes() == b""


class Downloads(Files):
    """Picks the file by the query. Files of equal size share an ETag, as on some servers."""

    def answer(self, request):
        request.headers.pop("if-match", None)
        number = parse_qs(urlsplit(request.path).query)["id"][0]
        status, headers, body = super().answer(request._replace(path=f"/{number}.tar"))
        return status, headers | {"etag": '"of one size"'}, body


def write_twins(folder):
    """Writes two different shards of the same size."""
    folder.mkdir()
    for name in "12":
        (folder / f"{name}.tar").write_bytes(tar_bytes((f"{name}{n}.txt", b"x") for n in "abc"))
    return folder


@pytest.mark.parametrize(
    "signing",
    [
        "X-Amz-Date={0}&X-Amz-Credential={0}&X-Amz-Signature={0}",
        "OSSAccessKeyId=k&Expires={0}&Signature={0}",
        "se={0}&sp=r&sig={0}",
    ],
)
def test_the_query_identifies_an_object_but_a_new_signature_does_not(tmp_path, signing):
    storage = {"cache_dir": tmp_path / "cache"}
    with Downloads(write_twins(tmp_path / "data")) as server:
        for signed_at in ("monday", "tuesday"):
            server.requests.clear()
            for number in "12":
                url = f"{server.url}/download?id={number}&{signing.format(signed_at)}"
                assert keys(in_order(url, storage)) == [number + letter for letter in "abc"]
        assert not server.gets()


@pytest.mark.parametrize("age", [0, 3600])
def test_a_file_with_only_a_time_is_cached_once_no_write_can_share_that_time(tmp_path, age):
    class Dated(Files):
        def answer(self, request):
            status, headers, body = super().answer(request)
            del headers["etag"]
            return status, headers | {"last-modified": written}, body

    written = formatdate(time.time() - age, usegmt=True)
    folder, storage = write_twins(tmp_path / "data"), {"cache_dir": tmp_path / "cache"}
    with Dated(folder) as server:
        assert keys(in_order(f"{server.url}/1.tar", storage))[0] == "1a"
        shutil.copy(folder / "2.tar", folder / "1.tar")
        assert keys(in_order(f"{server.url}/1.tar", storage))[0] == ("1a" if age else "2a")


def test_one_key_on_two_endpoints_is_two_objects(tmp_path):
    class Store(Downloads):
        def answer(self, request):
            return super().answer(request._replace(path=f"/?id={self.number}"))

    folder = write_twins(tmp_path / "data")
    with Store(folder) as one, Store(folder) as other:
        for server, server.number in ((one, "1"), (other, "2")):
            storage = storage_at(server.port, cache_dir=tmp_path / "cache")
            assert keys(in_order("s3://bucket/a.tar", storage))[0] == f"{server.number}a"


class Terse(LocalFileSystem):
    """A store whose `info` has only a size, and a version under the key in the option `says`."""

    protocol = "terse"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("terse://"))

    def info(self, path, **options):
        data, name = Path(self._strip_protocol(path)).read_bytes(), self.storage_options["says"]
        version = "long ago" if name == "created" else f"{crc32(data)}"
        return {"name": path, "type": "file", "size": len(data), name: version}


fsspec.register_implementation("terse", Terse)


@pytest.mark.parametrize(
    ("says", "is_cached"),
    [("blob_id", True), ("xet_hash", True), ("created", False), ("unheard_of", False)],
)
def test_a_store_with_an_odd_version_or_none_gives_fresh_bytes(tmp_path, recwarn, says, is_cached):
    folder = write_twins(tmp_path / "data")
    url, storage = f"terse://{folder}/1.tar", {"cache_dir": tmp_path / "cache", "says": says}
    assert keys(in_order(url, storage))[0] == "1a"
    shutil.copy(folder / "2.tar", folder / "1.tar")
    assert keys(in_order(url, storage))[0] == "2a"
    assert bool(list(tmp_path.glob("cache/*.block"))) == is_cached
    assert any("are not cached" in str(warning.message) for warning in recwarn) != is_cached


def test_a_resume_detects_a_changed_shard_with_the_same_name_and_version(tmp_path):
    def resume(then, now, storage=None, between=lambda: None):
        take(loader := wp.Loader(in_order(then, storage)), 1)
        between()
        (resumed := wp.Loader(in_order(now, storage))).load_state_dict(loader.state_dict())
        return keys(resumed)

    folder = write_twins(tmp_path / "data")
    with Downloads(folder) as server:
        url = f"{server.url}/download?id="
        assert resume(f"{url}1&token=old", f"{url}1&token=new") == ["1b", "1c"]
        with pytest.raises(wp.PipelineError, match="was replaced"):
            resume(f"{url}1", f"{url}2")
    url, storage = f"terse://{folder}/1.tar", {"says": "unheard_of"}
    assert resume(url, url, storage) == ["1b", "1c"]
    with pytest.raises(wp.PipelineError, match="was replaced"):
        resume(url, url, storage, lambda: shutil.copy(folder / "2.tar", folder / "1.tar"))


@pytest.mark.parametrize("says", ["blob_id", "unheard_of"])
def test_a_state_that_was_saved_without_a_version_loads(tmp_path, says):
    data = in_order(f"terse://{write_twins(tmp_path / 'data')}/1.tar", {"says": says})
    with pytest.MonkeyPatch.context() as as_released:
        as_released.setattr(
            "pipeline.stages.reading.shard_versions._tag_of", lambda _: digest("")[:8]
        )
        take(loader := wp.Loader(data), 1)
    (resumed := wp.Loader(data)).load_state_dict(loader.state_dict())
    assert keys(resumed) == ["1b", "1c"]


def test_index_redoes_the_sidecar_of_a_shard_without_a_version(tmp_path):
    folder = write_twins(tmp_path / "data")
    for _ in range(2):
        options = "--output", tmp_path / "out", "--storage", '{"says": "unheard_of"}'
        write_index(f"terse://{folder}/1.tar", *options)
        shutil.copy(folder / "2.tar", folder / "1.tar")
    assert '"2a"' in (tmp_path / "out/1.tar.index.json").read_text()
