"""A rerun finishes a stopped job, redoes what is stale, and touches nothing else."""

import json
import os
import re
import shutil
from itertools import count
from threading import Lock

import fsspec
import pytest
import webdataset as wds

import pipeline as wp
from pipeline.media.description import SIZE_RULES
from pipeline.storage import unfinished
from pipeline.storage.access import open_file
from pipeline.storage.upload import Upload
from pipeline.writing import index_writer, indexing, origin, output
from tests.support.data import (
    RECORD_FIELDS,
    TABLE,
    in_order,
    keys,
    tar_bytes,
    write_index,
    write_records,
    write_shards,
)
from tests.support.layouts import jpeg, jsonl, write_files
from tests.support.writing import by_key, contents, encode, images, never, snapshot, tars

pytestmark = pytest.mark.filterwarnings("error:This reader's")


def counts(result):
    return result["written"], result["skipped"]


def assert_is_unfinished(out):
    assert not (out / "index.json").exists()
    with pytest.raises(wp.PipelineError, match="unfinished"):
        list(in_order(out))


def test_the_last_rank_to_finish_makes_it_whole(folder, all_keys, out, url):
    for version in ("1", "2"):
        for rank, written in ((3, 1), (0, 2), (2, 1)):
            result = wp.write(images(folder), url, encode, version=version, rank=rank, world_size=4)
            assert counts(result) == (written, 0)
            assert_is_unfinished(out)
        wp.write(images(folder), url, encode, version=version, rank=1, world_size=4)
        assert sorted(keys(in_order(out))) == sorted(all_keys)


@pytest.mark.parametrize("extension", ["tar", "parquet", "jsonl"])
def test_a_rerun_of_a_finished_job_does_nothing(folder, out, extension):
    data, url = tars(folder, wp.batch(4)), out / f"{{shard}}.{extension}"
    wp.write(data, url, lambda batch: {"txt": keys(batch)})
    before = snapshot(out), out.stat().st_mtime_ns
    assert wp.write(data, url, never) == {"written": 0, "skipped": 6, "samples": 0}
    for rank in range(8):
        assert wp.write(data, url, never, rank=rank, world_size=8, num_workers=2)["written"] == 0
    assert (snapshot(out), out.stat().st_mtime_ns) == before


class Killed(BaseException):
    pass


def kill_after(patch, steps):
    """Lets this many changes reach the store, and none after them."""
    left, lock = count(steps, -1), Lock()

    def mortal(change):
        def changed(*arguments):
            with lock:
                if next(left) <= 0:
                    raise Killed
                change(*arguments)

        return changed

    patch.setattr(Upload, "commit", mortal(Upload.commit))
    for module in (output, indexing, index_writer, unfinished):
        for name in {"write_file", "delete_file"} & set(vars(module)):
            patch.setattr(module, name, mortal(getattr(module, name)))


@pytest.mark.parametrize("extension", ["tar", "jsonl"])
@pytest.mark.parametrize("has_old_output", [False, True])
def test_a_kill_between_any_two_steps(tmp_path, monkeypatch, extension, has_old_output):
    monkeypatch.setattr(index_writer, "_SHARDS_PER_FILE", 2)
    every = write_shards(tmp_path / "data", [2, 0, 3])
    data = tars(tmp_path / "data", wp.batch(2))

    def run(out, version, **options):
        def labelled(batch):
            return {"v.txt": [version] * len(batch)}

        url = out / f"{{shard}}.{extension}"
        return wp.write(data, url, labelled, version=version, **options)

    def versions_in(out):
        reader = wp.read_tars() if extension == "tar" else wp.read_records()
        samples = list(wds.DataPipeline(wp.shards(out, passes=1), reader))
        assert sorted(sample.get("key", sample["__key__"]) for sample in samples) == every
        return {s["v.txt"] if extension == "jsonl" else s["v.txt"].decode() for s in samples}

    for steps in count():
        out = tmp_path / f"out{steps}"
        if has_old_output:
            run(out, "old")
        with pytest.MonkeyPatch.context() as patch:
            kill_after(patch, steps)
            try:
                run(out, "new")
                break
            except Killed:
                pass
        if steps:
            with pytest.raises(wp.PipelineError, match="unfinished"):
                versions_in(out)
        finished = {}
        for name, stamp in snapshot(out, f"*.{extension}").items():
            receipt = json.loads((out / f"{name}.receipt.json").read_text())
            if receipt["origin"]["settings"]["version"] == "new":
                finished[name] = stamp
        ranks = 1 + steps % 4
        reruns = [run(out, "new", rank=rank, world_size=ranks) for rank in reversed(range(ranks))]
        assert sum(rerun["written"] for rerun in reruns) == 3 - len(finished)
        assert finished.items() <= snapshot(out).items()
        assert versions_in(out) == {"new"} and wp.count(out / "index.json") == 5
    assert steps >= 11


def test_an_error_in_fn_keeps_the_shards_before_it(folder, out, url):
    def fails(batch):
        if batch["__key__"][0].startswith("s4"):
            raise MemoryError
        return encode(batch)

    with pytest.raises(MemoryError):
        wp.write(images(folder), url, fails)
    assert_is_unfinished(out)
    assert not list(out.glob(".*"))
    assert counts(wp.write(images(folder), url, encode)) == (2, 4)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_damaged_shard_is_an_error_and_gets_no_output(folder, out, url, workers):
    whole = (folder / "004.tar").read_bytes()
    (folder / "004.tar").write_bytes(whole[:9000])
    with pytest.raises(wp.PipelineError, match=r"^\S*004\.tar"):
        wp.write(tars(folder), url, num_workers=workers)
    assert not (out / "004.tar").exists()
    assert_is_unfinished(out)
    (folder / "004.tar").write_bytes(whole)
    wp.write(tars(folder), url)
    assert wp.count(out) == 48


def at_least(least):
    return wds.select(lambda sample: json.loads(sample["json"])["number"] >= least)


def test_a_changed_chain_or_version_is_redone(folder, out, url, caplog):
    small = wp.Buckets([(8, 8)])
    for data, fn, version, reason, samples in [
        (images(folder), encode, "", "", 48),
        (images(folder), encode, "2", "version", 48),
        (images(folder, table=small), encode, "2", "(bucket)", 48),
        (images(folder, at_least(1), table=small), encode, "2", "(wds.select)", 43),
        (images(folder, at_least(2), table=small), encode, "2", "(wds.select)", 38),
        (tars(folder, wp.batch(2)), None, "2", "fn", 48),
    ]:
        caplog.clear()
        assert wp.write(data, url, fn, version=version)["written"] == 6
        assert reason in caplog.text and wp.count(out) == samples
        assert wp.write(data, url, fn, version=version)["written"] == 0


def test_only_changed_and_new_shards_are_redone(tmp_path, out, url):
    folder = tmp_path / "data"
    write_shards(folder, [3, 3, 3], padding=100_000)
    data = tars(folder)
    wp.write(data, url)
    # The same size, and the same bytes at both ends.
    old = (folder / "001.tar").read_bytes()
    (folder / "001.tar").write_bytes(old.replace(b"caption of s1-1", b"CAPTION OF s1-1"))
    os.utime(folder / "001.tar", (0, 0))
    (folder / "000b.tar").write_bytes(tar_bytes([("new.txt", b"")]))
    assert counts(wp.write(data, url)) == (2, 2)
    assert by_key(in_order(out))["s1-1"]["txt"] == b"CAPTION OF s1-1" and wp.count(out) == 10


def test_a_replaced_object_on_a_store_is_redone(folder, s3, url):
    bucket = s3.new_bucket(folder)
    wp.write(tars(bucket, storage=s3.storage), url)
    s3.put(f"{bucket}/003.tar", (folder / "003.tar").read_bytes().replace(b"caption", b"CAPTION"))
    assert counts(wp.write(tars(bucket, storage=s3.storage), url)) == (1, 5)


def test_a_copy_of_the_input_or_of_the_output_is_not_redone(folder, tmp_path, out, url, s3):
    wp.write(images(folder), url, encode)
    shutil.copytree(folder, tmp_path / "staged", copy_function=shutil.copyfile)
    assert counts(wp.write(images(tmp_path / "staged"), url, never)) == (0, 6)
    uploaded = f"{s3.new_bucket(out)}/{{shard}}.tar"
    assert counts(wp.write(images(folder), uploaded, never, storage=s3.storage)) == (0, 6)


@pytest.mark.parametrize("table", ["{shard}.jsonl", "all.jsonl", "notes"])
def test_a_changed_table_is_changed_input(tmp_path, out, url, table):
    write_shards(tmp_path / "data", [1, 1])
    data = tars(tmp_path / "data", wp.join(tmp_path / "tables" / table))
    for text in ("old", "newer"):
        rows = [{"key": "s0-0", "new.txt": "same"}, {"key": "s1-0", "new.txt": text}]
        files = {f"00{at}.jsonl": jsonl(row) for at, row in enumerate(rows)}
        files |= {f"notes/{row['key']}.new.txt": row["new.txt"] for row in rows}
        write_files(tmp_path / "tables", files | {"all.jsonl": jsonl(*rows)})
        result = wp.write(data, url)
        assert by_key(in_order(out))["s1-0"]["new.txt"] == text.encode()
    assert result["written"] == (1 if "{shard}" in table else 2)


def test_a_changed_loose_file_redoes_its_group(tmp_path, out, url):
    names = [f"{number:02}" for number in range(40)]
    folder = write_files(tmp_path / "in", {f"{name}.jpg": jpeg(0) for name in names})
    data = wds.DataPipeline(wp.files(folder, passes=1), wp.fetch())
    wp.write(data, url)
    for files in ({"07.txt": "a caption"}, {"07.txt": "another"}, {"new.jpg": jpeg(1)}):
        write_files(folder, files)
        assert counts(wp.write(data, url)) == (1, 3)
    assert by_key(in_order(out))["07"]["txt"] == b"another" and wp.count(out) == 41
    for name in names[10:]:
        (folder / f"{name}.jpg").unlink()
    for rank in (2, 1, 0):
        wp.write(data, url, rank=rank, world_size=3)
    assert sorted(keys(in_order(out))) == [*names[:10], "new"]
    assert len(list(out.iterdir())) == 2 * 3 + 1


def test_deleted_files_are_made_again(folder, out, url):
    wp.write(tars(folder), url)
    before = contents(out)
    for name in ("001.tar", "003.tar.index.json", "index.json"):
        (out / name).unlink()
    assert counts(wp.write(tars(folder), url)) == (1, 5)
    assert contents(out) == before and len(list(out.iterdir())) == 6 * 3 + 1


def test_sidecars_with_more_fields_are_kept(folder, out, url):
    wp.write(tars(folder), url)
    write_index(out, "--fields", "number")
    before = snapshot(out)
    assert counts(wp.write(tars(folder), url)) == (0, 6) and snapshot(out) == before


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("003.tar", "was not written by"),
        ("003.tar.index.json", "was not written by"),
        ("003.tar.receipt.json", "was not written by"),
        ("index.json", "was not written by"),
        ("other/0.tar", "different dataset"),
    ],
)
def test_files_of_others_are_never_overwritten(folder, out, url, name, message):
    write_files(out, {name: "{}", "README.md": "mine"})
    before = contents(out, "*.*")
    with pytest.raises(wp.PipelineError, match=f"{name}.*{message}"):
        wp.write(tars(folder), url)
    assert contents(out, "*.*") == before and not (out / "UNFINISHED").exists()


def test_an_output_that_was_changed_or_appears_meanwhile_is_kept(folder, out, url):
    def intrudes(batch):
        write_files(out, {"005.tar": "mine"})
        return encode(batch)

    with pytest.raises(wp.PipelineError, match=r"005\.tar exists, and was not written by"):
        wp.write(images(folder), url, intrudes)
    (out / "005.tar").rename(out / "001.tar")
    with pytest.raises(wp.PipelineError, match=r"001\.tar exists, and has changed"):
        wp.write(images(folder), url, encode, version="2")
    assert (out / "001.tar").read_text() == "mine"


def test_outputs_of_shards_that_are_no_longer_read_are_kept(folder, out, url):
    wp.write(tars(folder), url)
    before = snapshot(out)
    with pytest.raises(wp.PipelineError, match=r"002\.tar belongs .* input that is no longer read"):
        wp.write(tars(folder / "00[01].tar"), url)
    assert snapshot(out) == before


def test_a_changed_file_that_a_list_names_is_changed_input(tmp_path, out, url):
    for name in "ab":
        write_records(tmp_path / f"in/{name}.txt", 4, name)
    records = wp.shards(tmp_path / "in/*.txt"), wp.read_records(RECORD_FIELDS), wp.shuffle(3)
    data = wds.DataPipeline(*records, wp.batch(3), wp.fetch("img_path"))
    wp.write(data, url)
    assert counts(wp.write(data, url)) == (0, 2)
    write_files(tmp_path / "in", {"b2.jpg": jpeg(0)})
    assert counts(wp.write(data, url)) == (1, 1)
    assert by_key(in_order(out))["b_txt:2"]["jpg"] == jpeg(0)


def test_a_filter_with_a_memory_sees_each_row_once(tmp_path, url):
    write_records(tmp_path / "in/a.txt", 4)
    seen = []
    is_new = wds.select(lambda row: row["prompt"] not in seen and not seen.append(row["prompt"]))
    records = wp.shards(tmp_path / "in/a.txt"), wp.read_records(RECORD_FIELDS)
    assert wp.write(wds.DataPipeline(*records, is_new, wp.fetch("img_path")), url)["samples"] == 4


def test_seeds_of_shuffles_and_caps_on_memory_are_no_change(folder, out, url):
    for rank, written in ((0, 3), (1, 3), (0, 0)):
        stock = wds.WebDataset(f"{folder}/00{{0..5}}.tar", shardshuffle=3).shuffle(5 + rank)
        caps = {"buffer": 9 + written, "max_bytes": 90_000 + written}
        data = stock.compose(wp.shuffle(5, seed=rank), wp.bucket(TABLE, 2, **caps))
        assert wp.write(data, url, rank=rank, world_size=2)["written"] == written
    assert wp.count(out / "index.json") == 48


def test_ranks_with_different_chains_say_so(folder, url, caplog):
    def as_rank(rank, fn):
        return wp.write(images(folder, at_least(rank)), url, fn, rank=rank, world_size=2)

    def meanwhile(batch):
        as_rank(1, encode)
        return encode(batch)

    difference = "was written with a difference in stage 2 (wds.select)"
    with pytest.raises(wp.PipelineError, match=re.escape(difference)):
        as_rank(0, meanwhile)
    caplog.clear()
    assert as_rank(0, never)["written"] == 0 and difference in caplog.text


def with_other_times(folder):
    for path in folder.iterdir():
        os.utime(path, (0, 0))


def recaption(shard):
    shard.write_bytes(shard.read_bytes().replace(b"caption", b"CAPTION"))
    os.utime(shard, (0, 0))


@pytest.mark.parametrize("changed", [[1], [0, 1], range(80)])
def test_a_rank_sees_that_anothers_input_has_changed(tmp_path, out, url, changed):
    write_shards(tmp_path / "data", [1] * 80)
    wp.write(tars(tmp_path / "data"), url)
    if 0 in changed:
        with_other_times(tmp_path / "data")
    for shard in changed:
        recaption(tmp_path / f"data/{shard:03}.tar")
    (out / "002.tar").unlink()
    wp.write(tars(tmp_path / "data"), url, rank=0, world_size=2)
    assert_is_unfinished(out)


def test_no_rank_reads_all_of_a_staged_copy(tmp_path, out, url, monkeypatch):
    write_shards(tmp_path / "data", [1] * 80)
    data = tars(tmp_path / "data")
    wp.write(data, url)
    with_other_times(tmp_path / "data")
    recaption(tmp_path / "data/001.tar")
    read = []
    monkeypatch.setattr(origin, "open_file", lambda at: read.append(at.url) or open_file(at))
    assert counts(wp.write(data, url, rank=0, world_size=40)) == (0, 2) and len(read) <= 34

    def fails(upload):
        raise MemoryError

    with pytest.MonkeyPatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(Upload, "commit", fails)
        wp.write(data, url, rank=1, world_size=40)
    wp.write(data, url, rank=0, world_size=40)
    assert_is_unfinished(out)
    assert counts(wp.write(data, url, rank=1, world_size=40)) == (1, 1)
    assert by_key(in_order(out))["s1-0"]["txt"] == b"CAPTION of s1-0"


@pytest.mark.parametrize("rows", ["b a c", "b c"])
def test_join_refuses_outputs_for_the_rows_of_an_edited_list(tmp_path, out, url, rows):
    def listing(rows):
        write_files(tmp_path, {"in/l.jsonl": jsonl(*({"text": row} for row in rows.split()))})
        return wds.DataPipeline(wp.shards(tmp_path / "in", passes=1), wp.read_records())

    def upper(batch):
        return {"txt": [row["text"].upper() for row in batch]}

    wp.write(listing("a b c").compose(wp.batch(2)), url, upper)
    with pytest.raises(wp.PipelineError, match=r"l\.jsonl has changed since .*Run write"):
        list(listing(rows).compose(wp.join(url)))
    wp.write(listing(rows).compose(wp.batch(2)), url, upper)
    joined = listing(rows).compose(wp.join(url))
    assert [row["txt"].decode() for row in joined] == rows.upper().split()


def test_new_sidecars_get_the_options_of_an_earlier_index(folder, out, url):
    def with_scores(batch):
        return encode(batch) | {"json": batch["json"]}

    wp.write(images(folder / "00[0-3].tar"), url, with_scores)
    write_index(out, "--size", "latent.npy", "--fields", "number")
    assert counts(wp.write(images(folder), url, with_scores)) == (2, 4)
    rows = wds.DataPipeline(wp.walk_index(out / "index.json", passes=1), wp.read_addresses())
    assert all(row["height"] and row["number"] < 14 for row in rows)
    assert sum(count for *_, count in json.loads((out / "index.json").read_text())["sizes"]) == 48


def test_a_version_with_spaces_is_not_taken_for_an_option_of_index(folder, tmp_path):
    out = f"memory://{tmp_path.name}"  # whose versions are a date and a time
    for rank in (0, 1):
        wp.write(tars(folder), f"{out}/{{shard}}.tar", rank=rank, world_size=2)
    store = fsspec.filesystem("memory")
    sidecars = store.cat(f"{out}/*.tar.index.json").values()
    store.rm(out, recursive=True)
    tags = [json.loads(sidecar)["shard_tag"] for sidecar in sidecars]
    assert [tag.split(" ")[2:] for tag in tags] == [[str(SIZE_RULES)]] * 6


def test_the_digest_of_the_kept_buckets_is_that_of_release_0_3(folder, out, url):
    """It takes in a bucket's name in messages, so rewording that would make outputs stale."""
    wp.write(tars(folder, wp.bucket(TABLE, 4, min_share=0.01)), url)
    settings = json.loads((out / "000.tar.receipt.json").read_text())["origin"]["settings"]
    assert settings["stage 2 (bucket)"] == "fca756509eaf05ed6220c1dccb44bea5"


def test_a_pack_is_never_taken_for_a_stale_output(tmp_path, out, url, command):
    write_files(tmp_path, {"in/a.jpg": jpeg(0), "other/00000.tar": tar_bytes([("b.txt", b"")])})
    command("pack", tmp_path / "in", out, "--jobs", 1)
    with pytest.raises(wp.PipelineError, match="comes from pack"):
        wp.write(tars(tmp_path / "other"), url)
    assert keys(in_order(out)) == ["a"]


def test_a_run_on_the_wrong_input_loses_nothing_if_it_is_stopped(folder, tmp_path, out, url):
    wp.write(images(folder), url, encode)
    write_shards(tmp_path / "other", [30] * 6)
    with pytest.raises(AssertionError):
        wp.write(images(tmp_path / "other"), url, never)
    assert counts(wp.write(images(folder), url, never)) == (0, 6) and wp.count(out) == 48
