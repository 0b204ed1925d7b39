"""What looks like data is read or raises. An unfinished or stale set never passes for whole."""

import gzip
import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
import webdataset as wds

import pipeline as wp
from pipeline.cli.parallel import in_parallel
from pipeline.writing import index_writer, output
from tests.support.breadth import LONG
from tests.support.data import in_order, keys, tar_bytes, write_index, write_shards
from tests.support.folders import LENGTH_FILES, found, touch, write_lengths
from tests.support.layouts import write_image_folder
from tests.support.processes import start
from tests.support.s3_mock import Buckets
from tests.support.servers import Files


@pytest.fixture(params=["disk", "s3"])
def listed(request, tmp_path):
    """Creates empty files, and returns those that `shards` finds."""
    with Buckets(tmp_path) as server:

        def listed(names, pattern=""):
            touch(tmp_path / "bucket/d", *names.split())
            root = tmp_path / "bucket/d" if request.param == "disk" else "s3://bucket/d"
            return " ".join(found(root, pattern, server.storage))

        yield listed


SPARK = "a.parquet _SUCCESS _temporary/0/b.parquet _delta_log/1.checkpoint.parquet _log/x.csv"


@pytest.mark.parametrize(
    ("names", "pattern", "expected"),
    [
        (SPARK, "", "a.parquet"),
        (SPARK, "**/*.parquet", "a.parquet"),
        (SPARK, "_temporary", "_temporary/0/b.parquet"),
        (SPARK, "_t*/*/*.parquet", "_temporary/0/b.parquet"),
        ("_a.parquet _k=1/b.parquet README.txt", "", "_a.parquet _k=1/b.parquet"),
        ("0.tar _extra/1.tar _temporary/2.tar", "", "0.tar _extra/1.tar"),
        ("0.tar 0.tar.zst 0.tar.npy 1.tar.md5 1.tar.index.json a.csv.zst", "", "0.tar"),
        ("0.tar.parquet 1.parquet.gzip a.csv.jpg", "", "0.tar.parquet 1.parquet.gzip"),
        ("0.tar 1.tar.zst", "*.tar", "0.tar"),
        ("a.jsonl b.jsonl.xz c.ndjson", "", "a.jsonl b.jsonl.xz c.ndjson"),
        ("a.parquet b.parquet/0.parquet", "*.parquet", "a.parquet b.parquet/0.parquet"),
        ("a/0.tar b/0.tar b/UNFINISHED", "a*/0*.tar", "a/0.tar"),
    ],
)
def test_the_shards_of_a_folder_or_a_glob(listed, names, pattern, expected):
    assert listed(names, pattern) == expected


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("0.parquet 1.parquet stats.csv", r"both Parquet.*stats\.csv.*d/\*\*/\*\.parquet"),
        ("0.tar 1.tar.zst", r"1\.tar\.zst is named like a shard.*unpack"),
        ("0.tar 0.tar.gz", r"0\.tar\.gz seems to be a copy of .*0\.tar,"),
        ("0.tar 0.tgz", "would come twice"),
        ("a.csv a.csv.xz", "would come twice"),
        ("0.tar 1.tar.part", r"1\.tar\.part is named like a shard.*partial download"),
        ("0.tar.lz4 0.parquet", r"0\.tar\.lz4 is named like"),
        ("0.parquet 1.parquet.incomplete", "incomplete is named like"),
        ("0.jsonl 1.jsonl.zst", "zst is named like"),
    ],
)
def test_a_folder_does_not_leave_out_what_looks_like_data(listed, names, message):
    with pytest.raises(wp.PipelineError, match=message):
        listed(names)


@pytest.mark.parametrize(
    ("link", "pattern"),
    [("a/1.tar", ""), ("a/1.tar", "a/*.tar"), ("b", ""), ("b", "*/*.tar"), ("a/b", "**/*.tar")],
)
def test_a_broken_link_is_an_error(tmp_path, link, pattern):
    touch(tmp_path, "a/0.tar")
    (tmp_path / link).symlink_to("unmounted")
    with pytest.raises(wp.PipelineError, match=f"{link} is a symbolic link.*Restore"):
        found(tmp_path, pattern)


def test_a_broken_link_among_loose_files_is_an_error(tmp_path):
    write_image_folder(tmp_path, 2)
    (tmp_path / "train/gone.jpg").symlink_to("unmounted")
    with pytest.raises(wp.PipelineError, match=r"gone\.jpg is a symbolic link"):
        list(wds.DataPipeline(wp.files(tmp_path, passes=1)))


@pytest.mark.parametrize("pattern", ["", "*/*.tar", "**/*.tar"])
def test_a_closed_folder_is_an_error_unless_the_system_made_it(tmp_path, monkeypatch, pattern):
    touch(tmp_path, "a/0.tar", "lost+found/x")
    # Root may read any folder, so permissions cannot be used here.
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path).name not in ("b", "lost+found"))
    assert found(tmp_path, pattern) == ["a/0.tar"]
    touch(tmp_path, "b/1.tar")
    with pytest.raises(wp.PipelineError, match=r"No permission to read the folder .*/b"):
        found(tmp_path, pattern)


def stop_at(patch, module, function, name):
    """Interrupts the command when it is about to write or delete the file with this name."""
    real = getattr(module, function)

    def stopping(location, *arguments):
        if location.url.endswith(name):
            raise KeyboardInterrupt
        real(location, *arguments)

    patch.setattr(module, function, stopping)


@pytest.mark.parametrize("where", ["disk", "s3"])
def test_a_pack_that_stopped_is_unfinished_until_a_rerun(tmp_path, command, s3, where):
    write_image_folder(tmp_path / "in", 9)
    top = tmp_path / "sets" if where == "disk" else f"{s3.new_bucket()}/sets"
    out, storage = f"{top}/out", ("--storage", json.dumps(s3.storage))
    pack = "pack", tmp_path / "in", out, "--shard-samples", 3, "--jobs", 1, *storage
    ways = [out, top, f"{out}/*.tar", f"{out}/0*.tar", f"{top}/*/*.tar", f"{top}/**/*.tar"]
    if where == "disk":
        ways += [[f"{out}/00000.tar"], f"{out}/0000{{0..0}}.tar"]
    stops = ("write_file", "00001.tar.receipt.json"), ("delete_file", "00000.tar")
    for stop, options in zip(stops, ([], ["--overwrite"]), strict=True):
        with pytest.MonkeyPatch.context() as patch:
            stop_at(patch, output, *stop)
            command(*pack, *options, status=130)
        for urls in ways:
            with pytest.raises(wp.PipelineError, match=r"out/ is unfinished.*Run it again"):
                list(in_order(urls, s3.storage))
        for urls in ways[:3]:
            with pytest.raises(wp.PipelineError, match="unfinished"):
                wp.count(urls, storage=s3.storage)
        with pytest.raises(wp.PipelineError, match="unfinished"):
            wp.survey(in_order(out, s3.storage))
        for name in ("inspect", "index"):
            assert "unfinished" in command(name, out, *storage, status=1)
        command(*pack, *options)
        assert len(list(in_order(out, s3.storage))) == wp.count(out, storage=s3.storage) == 9


def workers_of(process):
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    return [
        int(pid) for pid in children if "spawn_main" in Path(f"/proc/{pid}/cmdline").read_text()
    ]


def stall_shards(request):
    """The command itself first looks for a marker and a receipt, and must get its answers."""
    return "stall" if request.path.endswith(".tar") else None


def kill_while_stalled(server, arguments, victim):
    """Kills a process once two workers wait for the server. Returns the status and stderr."""
    with start("-c", *arguments, stderr=subprocess.PIPE) as process:
        try:
            while process.poll() is None:
                if {"/000.tar", "/001.tar"} <= {request.path for request in server.requests}:
                    break
                time.sleep(0.05)
            os.kill(victim(process), signal.SIGKILL)
            _, errors = process.communicate(timeout=30)  # the workers hold this pipe too
        finally:
            process.kill()
    return process.returncode, errors


def test_a_killed_worker_is_an_error():
    with pytest.raises(wp.PipelineError, match="worker process died"):
        list(in_parallel(signal.raise_signal, [signal.SIGCONT, signal.SIGKILL], 2))


@pytest.mark.skipif(not LONG, reason="three new processes import torch")
@pytest.mark.skipif(not Path("/proc/thread-self/children").exists(), reason="needs Linux's /proc")
def test_a_killed_worker_ends_the_command(folder, tmp_path):
    program = "import sys; from pipeline.cli.main import main; sys.exit(main())"
    with Files(folder, fault=stall_shards) as server:
        index = "index", f"{server.url}/00{{0,1}}.tar", "--output", tmp_path / "out", "--jobs", 2
        status, errors = kill_while_stalled(server, [program, *index], lambda p: workers_of(p)[0])
    assert status == 1 and "worker process died" in errors and "Traceback" not in errors


def test_workers_end_with_a_killed_command(folder):
    program = (
        "import sys; from urllib.request import urlopen; "
        "from pipeline.cli.parallel import in_parallel; list(in_parallel(urlopen, sys.argv[1:], 2))"
    )
    with Files(folder, fault=stall_shards) as server:
        urls = f"{server.url}/000.tar", f"{server.url}/001.tar"
        status, _ = kill_while_stalled(server, [program, *urls], lambda process: process.pid)
    assert status == -signal.SIGKILL


@pytest.mark.parametrize("elsewhere", [False, True])
def test_an_index_of_other_shards_is_not_replaced(folder, tmp_path, command, elsewhere):
    options = ["--jobs", 1, *(["--output", tmp_path / "out"] if elsewhere else [])]
    index = (tmp_path / "out" if elsewhere else folder) / "index.json"
    command("index", folder / "00[01].tar", *options)
    said = command("index", folder / "00[45].tar", *options, status=1)
    assert "index of other shards" in said and "--output" in said and wp.count(index) == 23
    command("index", folder, *options)
    (folder / "000.tar").unlink()
    command("index", folder, *options)
    assert wp.count(index) == 48 - 9


def test_an_index_that_stopped_between_its_parts_is_not_read(folder, command, monkeypatch):
    monkeypatch.setattr(index_writer, "_SHARDS_PER_FILE", 3)
    write_index(folder)
    shutil.copy(folder / "000.tar", folder / "000b.tar")
    stop_at(monkeypatch, index_writer, "write_file", "index-00002.json")
    command("index", folder, "--jobs", 1, status=130)
    with pytest.raises(wp.PipelineError, match=r"index\.json does not exist"):
        wp.count(folder / "index.json")
    assert wp.count(folder) == 48 + 9


def as_release_0_2_wrote_it(folder):
    for path in folder.glob("*.json"):
        document = json.loads(path.read_text())
        document.pop("shard_ends", None)
        for shard in document.get("shards", ()):
            del shard["stamp"]
        path.write_text(json.dumps(document))


@pytest.mark.parametrize("release", ["this", "0.2"])
@pytest.mark.parametrize("change", ["size", "only bytes"])
def test_count_and_sidecars_notice_a_rewritten_shard(folder, release, change):
    write_index(folder)
    if release == "0.2":
        as_release_0_2_wrote_it(folder)
    size = (folder / "004.tar").stat().st_size if change == "only bytes" else 0
    (folder / "004.tar").write_bytes(tar_bytes([("new.txt", b"")]).ljust(size, b"\0"))
    assert wp.count(folder) == wp.count(folder / "004.tar") + 48 - 12 == 37
    with Files(folder) as copy:
        for index in (folder / "index.json", f"{copy.url}/index.json"):
            assert wp.count(index) == 37
            with pytest.raises(wp.PipelineError, match=r"004\.tar no longer matches its sidecar"):
                list(wds.DataPipeline(wp.walk_index(index, passes=1), wp.read_addresses()))
    (folder / "index.json").unlink()
    assert wp.count(folder) == 37


@pytest.mark.parametrize("release", ["this", "0.2"])
def test_survey_notices_a_rewritten_shard(folder, release):
    write_index(folder)
    if release == "0.2":
        as_release_0_2_wrote_it(folder)
    samples = wds.DataPipeline(wp.walk_index(folder / "index.json", passes=1), wp.read_tars())
    before = wp.survey(samples, n=5)
    assert before == wp.survey(in_order(folder))
    write_shards(folder, [9], shapes=[(20, 60)])
    assert wp.survey(samples) == wp.survey(in_order(folder)) != before


def test_a_set_that_was_indexed_on_a_store_is_checked_without_reading(folder, tmp_path):
    (folder / "001.tar").write_bytes(gzip.compress((folder / "001.tar").read_bytes()))
    with Files(folder) as server:
        write_index(f"{server.url}/00{{0..5}}.tar", "--output", tmp_path / "out")
        server.requests.clear()
        assert wp.count(tmp_path / "out/index.json") == 48 and not server.gets(".tar")
        (folder / "002.tar").write_bytes(tar_bytes([("new.txt", b"")]))  # of the same size
        assert wp.count(tmp_path / "out/index.json") == 49


@pytest.mark.parametrize("kind", LENGTH_FILES)
def test_other_tools_counts_are_not_believed_after_a_rewrite(folder, kind):
    write_lengths(folder, kind)
    for path in folder.iterdir():
        os.utime(path, (1, 1))
    write_shards(folder, [2])
    assert wp.count(folder) == len(keys(in_order(folder))) == 48 - 9 + 2
    write_shards(folder, [1] * 6)
    with Files(folder) as server:
        assert wp.count(f"{server.url}/00{{0..5}}.tar") == 6
