"""`split(slice_samples=)`: each sample comes once a pass, from all over, and resumes exactly."""

import csv
import gzip
import json
import random
import tarfile
from collections import Counter
from itertools import pairwise, product

import pyarrow
import pyarrow.parquet
import pytest
import webdataset as wds
from hypothesis import given
from hypothesis import strategies as st

import pipeline as wp
from pipeline.chain.position import Position
from pipeline.stages.reading import slicing
from pipeline.stages.sources.order import SpreadOrder
from pipeline.stages.sources.tree import Tree
from tests.support.breadth import LONG
from tests.support.data import (
    assert_balanced,
    in_order,
    keys,
    members,
    plain,
    ranks,
    take,
    tar_bytes,
    write_index,
    write_shards,
)
from tests.support.readers import decisions_of, reader_at, readers
from tests.support.servers import Files
from tests.support.sorted_data import LANDSCAPE, write_list, write_tars

COUNTS = [60, 0, 200, 3, 90]


def sliced(urls, *stages, samples=4, passes=1, by="rank", source=wp.shards):
    split = wp.split(by, slice_samples=samples)
    return wds.DataPipeline(source(urls, passes=passes), split, *stages or [wp.read_tars()])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("slices")
    write_shards(root / "tars", COUNTS)
    write_index(root / "tars")
    (root / "parquet").mkdir()
    for number, count in enumerate(COUNTS):
        if count:
            write_list(root / f"lists/{number}.csv", [LANDSCAPE] * count)
        table = pyarrow.table({"row": pyarrow.array(range(count), pyarrow.int64())})
        pyarrow.parquet.write_table(table, root / f"parquet/{number}.parquet", row_group_size=25)
    (root / "one.txt").write_text("tars/000.tar\ntars/001.tar")
    (root / "two.txt").write_text("tars/{002..004}.tar")
    (root / "root.txt").write_text("one.txt\ntwo.txt")
    return root


def a_mix(root, split):
    def source(name, reader):
        return wds.DataPipeline(wp.shards(root / name, passes=2), split, reader)

    return [wp.mix({"a": source("tars", wp.read_tars()), "b": source("lists", wp.read_records())})]


def a_mix_of_shards(root, split):
    sources = {name: wp.shards(root / f"tars/00{name}.tar", passes=2) for name in "024"}
    return [wp.mix(sources), split, wp.read_tars()]


def from_folder(name, *stages):
    return lambda root, split: [wp.shards(root / name, passes=2), split, *stages]


CHAINS = {
    "tars": from_folder("tars", wp.read_tars()),
    "scan": from_folder("tars", wp.read_addresses(scan=True), wp.fetch()),
    "sidecars": from_folder("tars", wp.read_addresses(), wp.fetch()),
    "lists": from_folder("lists", wp.read_records()),
    "parquet": from_folder("parquet", wp.read_records()),
    "index": lambda root, split: [
        wp.walk_index(root / "root.txt", passes=2),
        split,
        wp.read_tars(),
    ],
    "filtered shards": lambda root, split: [
        *(wp.shards(root / "tars", passes=2), wds.select(lambda shard: "004" not in shard["url"])),
        *(split, wp.read_tars()),
    ],
    "mix": a_mix,
    "mix of shards": a_mix_of_shards,
}


def by_key(samples):
    return sorted(map(members, samples), key=lambda sample: sample["__key__"])


# 120 readers are more than there are slices.
READER_COUNTS = [(name, 3) for name in CHAINS] + [("tars", 1), ("tars", 120), ("parquet", 120)]
if LONG:
    READER_COUNTS = list(product(CHAINS, [1, 3, 120]))


@pytest.mark.parametrize(("name", "count"), READER_COUNTS)
def test_the_slices_hold_what_whole_shards_hold(root, name, count):
    whole = list(wds.DataPipeline(*CHAINS[name](root, wp.split())))
    data = wds.DataPipeline(*CHAINS[name](root, wp.split(slice_samples=4)))
    found = [sample for reader in readers(data, count, 1, 1) for sample in reader]
    assert by_key(found) == by_key(whole) and keys(found) != keys(whole)


# The mix resumes tars and lists too.
@pytest.mark.parametrize("name", [name for name in CHAINS if LONG or name not in ("tars", "lists")])
def test_a_resume_is_exact_and_on_another_layout_loses_and_repeats_nothing(root, name):
    data = wds.DataPipeline(*CHAINS[name](root, wp.split(slice_samples=4)), wp.shuffle(20))
    seen, states = [], []
    for rank, loader in enumerate(ranks(data, 2)):
        seen += take(samples := iter(loader), 30 + 190 * rank)
        states.append(json.loads(json.dumps(loader.state_dict())))
        again = wp.Loader(data, rank=rank, world_size=2)
        again.load_state_dict(states[-1])
        assert plain(list(again)) == plain(list(samples))
    for loader in ranks(data, 3):
        loader.load_state_dict(states)
        seen += loader
        assert assert_balanced(loader)["held"] == 0
    assert Counter(keys(seen)) == Counter(keys(data))


@given(st.integers(1, 700), st.integers(0, 2**64 - 1))
def test_the_order_of_slices_is_a_permutation(count, seed):
    order = SpreadOrder(count, seed)
    assert sorted(order[place] for place in range(count)) == list(range(count))


@pytest.mark.parametrize("count", [1, 2, 8, 89, 144, 233])
def test_every_reader_gets_slices_from_all_over(count):
    """A reader of every 144th golden step alone would creep along in steps of 0.3%."""
    order = SpreadOrder(1_000_000, seed=5)
    tenths = Counter(order[place] // 100_000 for place in range(0, 100 * count, count))
    assert len(tenths) == 10 and max(tenths.values()) <= 20


@pytest.mark.parametrize("slices", [7, 16, 62, 63, 64, 625])
def test_a_stretch_of_slices_comes_from_more_shards_than_by_chance(slices):
    """128 random draws from 128 shards hit 81 of them."""
    order = SpreadOrder(128 * slices, seed=5)
    assert len({order[place] // slices for place in range(128)}) > 81


def test_slices_have_about_the_size_asked_for_in_shards_of_any_length(tmp_path):
    write_tars(tmp_path, [[LANDSCAPE] * count for count in (3000, 200, 200, 200)])
    found = keys(sliced(tmp_path, wp.read_tars(interleave=1), samples=16))
    places = [tuple(map(int, key.split("-"))) for key in found]
    jumps = Counter(b[0] for a, b in pairwise(places) if b != (a[0], a[1] + 1))
    assert 12 < 3000 / jumps[0] < 20 and 12 < 200 / jumps[1] < 20


def test_each_pass_has_its_own_order_and_ends_before_the_next(root):
    found = keys(sliced(root / "tars", passes=2))
    first, second = found[: sum(COUNTS)], found[sum(COUNTS) :]
    assert sorted(first) == sorted(second) and first != second


@pytest.mark.parametrize("by", ["rank", "node"])
def test_a_reader_never_looks_at_the_slices_of_others(tmp_path, monkeypatch, by):
    write_tars(tmp_path, [[LANDSCAPE] * 2000] * 4)
    samples = reader_at(sliced(tmp_path, passes=None, by=by), Position(5, 16, 8, 3, 8))
    take(samples, 40)
    made, shard = [], Tree.shard
    monkeypatch.setattr(Tree, "shard", lambda *arguments: made.append(1) or shard(*arguments))
    assert len(take(samples, 400)) == 400 and len(made) < 130


def test_slices_stay_on_their_node(root):
    streams = readers(sliced(root / "tars", by="node"), 2, 2, 1)
    zero, one = (keys([*streams[at], *streams[at + 1]]) for at in (0, 2))
    assert sorted(zero + one) == sorted(keys(in_order(root / "tars")))
    assert {key[1] for key in zero} == set("024") and {key[1] for key in one} == set("3")


@pytest.mark.parametrize("kind", ["tar", "sidecar", "csv", "parquet"])
def test_a_remote_slice_takes_at_most_three_requests(tmp_path, kind):
    """Each reader gets one slice, of a shard that it has not opened before."""
    rng = random.Random(0)
    if kind == "csv":
        write_list(tmp_path / "000.csv", [LANDSCAPE] * 8000)
    elif kind == "parquet":
        table = pyarrow.table({"image": [rng.randbytes(30_000) for _ in range(160)]})
        pyarrow.parquet.write_table(table, tmp_path / "000.parquet", row_group_size=80)
    else:
        sizes = [int(rng.lognormvariate(10, 0.6)) for _ in range(160)]
        files = [(f"{n}.bin", rng.randbytes(size)) for n, size in enumerate(sizes)]
        (tmp_path / "000.tar").write_bytes(tar_bytes(files))
        write_index(tmp_path)
    stage = {"tar": wp.read_tars, "sidecar": wp.read_addresses}.get(kind, wp.read_records)()
    with Files(tmp_path) as server:
        url = f"{server.url}/000.{kind.replace('sidecar', 'tar')}"
        data = sliced(url, stage, samples=800 if kind == "csv" else 16)
        slices = decisions_of(data)["shards"]["usual"]
        assert 7 < slices < 14
        for samples in readers(data, slices, 1, 1):
            server.requests.clear()
            assert list(samples) and len(server.requests) <= 3


@pytest.mark.parametrize(
    ("start", "is_cached"), [("spawn", False), ("spawn" if LONG else "fork", True)]
)
def test_slices_from_s3_in_workers(root, s3, tmp_path, start, is_cached):
    storage = s3.storage | ({"cache_dir": str(tmp_path)} if is_cached else {})
    source = wp.shards(s3.new_bucket(root / "tars"), passes=1, storage=storage)
    data = wds.DataPipeline(source, wp.split(slice_samples=16), wp.read_tars())
    workers = 2 if LONG or start == "fork" else 1
    found = wp.Loader(data, num_workers=workers, multiprocessing_context=start)
    assert by_key(found) == by_key(in_order(root / "tars"))


def test_further_slices_of_a_remote_shard_take_one_request_each(tmp_path):
    write_shards(tmp_path, [800], padding=5000)
    with Files(tmp_path) as server:
        samples = iter(wp.Loader(sliced(f"{server.url}/000.tar", samples=16)))
        server.requests.clear()
        server.bytes_sent = 0
        assert len(list(samples)) == 800
    assert 45 < len(server.requests) < 60
    assert server.bytes_sent < 1.6 * (tmp_path / "000.tar").stat().st_size


@pytest.mark.parametrize("seed", range(8 if LONG else 4))
def test_tars_of_any_format_with_members_of_any_size(tmp_path, seed):
    rng = random.Random(seed)
    names = [f"{'long/' * rng.choice([0, 25])}{number}" for number in range(80)]
    files = [
        (f"{name}.{field}", rng.randbytes(rng.choice([0, 9, 700, 90_000])))
        for name in names
        for field in "abc"[: rng.randint(1, 3)]
    ]
    form = rng.choice([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT, tarfile.USTAR_FORMAT])
    (tmp_path / "0.tar").write_bytes(tar_bytes(files, form))
    assert by_key(sliced(tmp_path, samples=rng.choice([1, 5]))) == by_key(in_order(tmp_path))


def write_untidy_list(path, kind):
    rng = random.Random(0)
    captions = ["plain", 'a "quoted" word', "two\nlines", "a, b\n\nc, 1, 2\nend", "é"]
    rows = [[f"{n}.jpg", rng.choice(captions), 64, 48] for n in range(600)]
    names = ["path", "caption", "height", "width"]
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        if kind == "jsonl":
            file.writelines(json.dumps(dict(zip(names, row, strict=True))) + "\n\n" for row in rows)
            return
        writer = csv.writer(file, delimiter=";" if kind == "semicolons" else ",")
        writer.writerows([["My photos"], [], names])
        for row in rows:
            writer.writerows([row, []] if rng.random() < 0.1 else [row])


@pytest.mark.parametrize("kind", ["commas", "semicolons", "jsonl"])
@pytest.mark.parametrize("is_large", [False, True])
def test_lists_with_line_breaks_in_cells_and_blank_rows(tmp_path, monkeypatch, kind, is_large):
    write_untidy_list(path := tmp_path / "list.txt", kind)
    if is_large:
        monkeypatch.setattr(slicing, "_COUNTED_BYTES", 0)
    whole = {r["path"]: r for r in wds.DataPipeline(wp.shards(path, passes=1), wp.read_records())}
    loader = wp.Loader(data := sliced(path, wp.read_records(), wp.shuffle(50), samples=3))
    found = take(records := iter(loader), 100)
    again = wp.Loader(data)
    again.load_state_dict(loader.state_dict())
    found += (rest := list(records))
    assert plain(list(again)) == plain(rest) and len(found) == len(whole) == 600
    for record in found:
        expected = whole.pop(record["path"])
        key = f"list.txt@{expected['__address__'][1]}" if is_large else expected["__key__"]
        assert members(record) == members(expected) | {"__key__": key}


def test_a_large_list_keeps_its_keys_for_a_join(tmp_path, monkeypatch):
    monkeypatch.setattr(slicing, "_COUNTED_BYTES", 0)
    write_list(tmp_path / "list.csv", [LANDSCAPE] * 100)
    (tmp_path / "scores.jsonl").write_text(
        "".join(f'{{"key": "list.csv:{n}", "score": {n}}}\n' for n in range(100))
    )
    data = sliced(tmp_path / "list.csv", wp.read_records(), wp.join(tmp_path / "scores.jsonl"))
    assert {r["path"]: r["score"] for r in data} == {f"list/{n}.jpg": n for n in range(100)}


@pytest.mark.parametrize("is_large", [False, True])
def test_a_bad_row_is_reported_with_its_line(tmp_path, monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr(slicing, "_COUNTED_BYTES", 0)
    write_list(path := tmp_path / "list.csv", [LANDSCAPE] * 300)
    path.write_text(path.read_text().replace("list/200.jpg,768", "list/200.jpg,tall"))
    with pytest.raises(wp.PipelineError, match="line 202"):
        list(sliced(path, wp.read_records()))


def test_a_tar_that_is_cut_short_raises(tmp_path):
    write_shards(tmp_path, [100])
    (tmp_path / "000.tar").write_bytes((tmp_path / "000.tar").read_bytes()[:200_300])
    with pytest.raises(wp.PipelineError, match="cut short"):
        list(sliced(tmp_path))


def test_what_cannot_be_sliced_is_refused(root, tmp_path):
    def refused(why, data):
        with pytest.raises(wp.PipelineError, match=why):
            iter(wp.Loader(data))

    tar = (root / "tars/000.tar").read_bytes()
    (tmp_path / "0.tgz").write_bytes(gzip.compress(tar))
    (tmp_path / "nested.tar").write_bytes(tar_bytes([("a.tar", tar), ("b.tar", tar)]))
    (tmp_path / "wide.csv").write_text((root / "lists/0.csv").read_text(), "utf-16")
    refused("0.tgz is compressed. Store the shards uncompressed", sliced(tmp_path / "0.tgz"))
    refused("holds tars as members", sliced(tmp_path / "nested.tar"))
    refused("Save it as UTF-8", sliced(tmp_path / "wide.csv", wp.read_records()))
    with Files(root, ranges=False) as server:
        refused("without ranges", sliced(f"{server.url}/tars/000.tar"))
    split, stock = wp.split(slice_samples=4), wds.SimpleShardList(str(root / "tars/000.tar"))
    refused("Start with shards", wds.DataPipeline(stock, split, wp.read_tars()))
    refused("before read_tars", wds.DataPipeline(wp.shards(root / "tars"), wp.read_tars(), split))
    refused("before read_tars", sliced(root / "tars", wds.tarfile_to_samples()))


def test_the_size_of_slices_cannot_change_on_a_resume(root):
    loader = wp.Loader(sliced(root / "tars"), steps=5)
    list(loader)
    for samples in (None, 8):
        with pytest.raises(wp.PipelineError, match="split cannot resume with different arguments"):
            changed = wp.Loader(sliced(root / "tars", samples=samples))
            changed.load_state_dict(loader.state_dict(), strict=False)


def test_a_source_that_joins_a_mix_of_shards_is_sliced_like_the_others(tmp_path):
    for name in "ab":
        write_shards(tmp_path / name, [200] * 2, name=name)

    def loader(names):
        mix = wp.mix({name: wp.shards(tmp_path / name) for name in names})
        return wp.Loader(
            wds.DataPipeline(mix, wp.split(slice_samples=4), wp.read_tars()), steps=400
        )

    old, new = loader("a"), loader("ab")
    list(old)
    new.load_state_dict(old.state_dict(), strict=False)
    assert Counter(sample["__source__"] for sample in new)["b"] == pytest.approx(200, abs=30)


def test_a_source_keeps_its_place_among_its_slices_while_its_weight_is_0(root):
    def loader(weight, state=None):
        sources = {"a": sliced(root / "tars"), "b": sliced(root / "lists", wp.read_records())}
        new = wp.Loader(wds.DataPipeline(wp.mix(sources, {"a": weight, "b": 1})))
        if state:
            new.load_state_dict(state, strict=False)
        return new

    seen, state = [], None
    for weight, steps in ((1, 50), (0, 20), (2, None)):
        seen += take(current := loader(weight, state), steps)
        state = current.state_dict()
    assert sorted(keys(seen)) == sorted(keys(loader(1)))


@pytest.mark.parametrize("world_size", [2, 3])
def test_a_resume_with_a_changed_list_is_refused(root, world_size):
    old = ranks(sliced(root / "tars/{000..002}.tar"), 2)
    for rank, loader in enumerate(old):
        take(loader, 20 + 40 * rank)
    states = [loader.state_dict() for loader in old]
    for loader in ranks(sliced(root / "tars"), world_size):
        with pytest.raises(wp.PipelineError, match="strict=False"):
            loader.load_state_dict(states)
        with pytest.raises(wp.PipelineError, match="cannot resume with a changed list"):
            loader.load_state_dict(states, strict=False)
            list(loader)
