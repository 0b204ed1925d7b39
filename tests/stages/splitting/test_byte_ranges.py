"""`split(byte_ranges=True)`: the ranges add up to the shard, and readers read little else."""

import gzip
import random
import tarfile

import pytest
import webdataset as wds
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline as wp
from tests.support.breadth import LONG
from tests.support.chains import roll
from tests.support.data import (
    in_order,
    keys,
    members,
    plain,
    ranks,
    samples_of,
    take,
    tar_bytes,
    write_index,
    write_shards,
)
from tests.support.readers import readers
from tests.support.servers import Files

FORMATS = (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT)
READING_STAGES = {
    "read_tars": lambda: [wp.read_tars()],
    "scan": lambda: [wp.read_addresses(scan=True), wp.fetch()],
    "sidecars": lambda: [wp.read_addresses(), wp.fetch()],
}


def cut(urls, *stages, passes=1):
    source = wp.shards(urls, passes=passes)
    return wds.DataPipeline(source, wp.split(byte_ranges=True), *stages or [wp.read_tars()])


def in_parts(data, count):
    """Returns the samples from `count` readers of one shard, in the order of their ranges."""
    return [sample for reader in readers(data, count, 1, 1) for sample in reader]


def placed(samples):
    return [(members(sample), sample["__address__"][1:3]) for sample in samples]


def entry(name, kind=tarfile.REGTYPE, target="", mtime=0):
    header = tarfile.TarInfo(name)
    header.type, header.linkname, header.mtime = kind, target, mtime
    return header


def random_archive(rng, name, inner_tars=0.0):
    """Returns a tar with long names, empty and large members, folders, stray files and links."""
    format, found, files = rng.choice(FORMATS), [], []
    for number in range(rng.randint(0, 14)):
        key = f"{name}{number}"
        if rng.random() < 0.4:  # long names that differ only beyond the header's name field
            key = f"{'d' * 120}/{key}" if format == tarfile.USTAR_FORMAT else "k" * 700 + key
        if rng.random() < 0.2:
            found.append((entry(f"folder{number}", tarfile.DIRTYPE), b""))
        for field in rng.sample(["a", "b", "c.d", "e"], rng.randint(1, 4)):
            targets = [file for file in files if len(file) < 100 or format != tarfile.USTAR_FORMAT]
            if targets and rng.random() < 0.15:
                found.append((entry(f"{key}.{field}", tarfile.LNKTYPE, rng.choice(targets)), b""))
                continue
            data = rng.randbytes(rng.choice([0, 0, 1, 511, 512, 513, 3000, 70_000]))
            if rng.random() < 0.1:  # looks like a header, but has a wrong checksum
                data = (bytes(257) + b"ustar\0").ljust(1024, b"x")
            if rng.random() < inner_tars:
                data = random_archive(rng, "inner")
            found.append((entry(f"{key}.{field}", mtime=rng.choice([0, 1.5])), data))
            files.append(f"{key}.{field}")
            if rng.random() < 0.1:
                found.append((f"README{number}{field[0]}", b"of no sample"))
    return tar_bytes(found, format)


def random_shard(folder, rng, **options):
    archives = [random_archive(rng, name, **options) for name in "xyz"[: rng.choice([1, 1, 2, 3])]]
    (folder / "a.tar").write_bytes(b"".join(archives))
    return folder / "a.tar"


@settings(max_examples=60 if LONG else 25)
@given(st.integers(0, 1 << 30), st.integers(1, 24))
def test_the_ranges_add_up_to_the_whole_read(tmp_path_factory, seed, count):
    path = random_shard(tmp_path_factory.mktemp("data"), random.Random(seed))
    assert placed(in_parts(cut(path), count)) == placed(in_order(path))


@settings(max_examples=10 if LONG else 5)
@given(st.integers(0, 1 << 30), st.integers(2, 9), st.sampled_from(sorted(READING_STAGES)))
def test_the_ranges_add_up_on_a_server_for_every_reading_stage(
    tmp_path_factory, seed, count, reader
):
    path = random_shard(folder := tmp_path_factory.mktemp("data"), random.Random(seed))
    if not (whole := placed(in_order(path))):
        return
    write_index(folder)
    with Files(folder) as server:
        found = in_parts(cut(f"{server.url}/a.tar", *READING_STAGES[reader]()), count)
    for sample in found:
        sample.pop("height", None), sample.pop("width", None)
    assert placed(found) == whole


def test_tars_inside_tars_are_read_right_or_refused(tmp_path):
    outcomes = set()
    for seed in range(60 if LONG else 25):
        rng = random.Random(seed)
        path = random_shard(tmp_path, rng, inner_tars=rng.choice([0.05, 0.5]))
        # The handler must not hide the error.
        data = cut(path, wp.read_tars(handler=wds.ignore_and_continue))
        try:
            found = in_parts(data, rng.randint(2, 20))
        except wp.PipelineError as error:
            assert "holds a tar" in str(error) and "Remove or compress" in str(error)
            outcomes.add("refused")
        else:
            assert placed(found) == placed(in_order(path)), seed
            outcomes.add("right")
    assert outcomes == {"right", "refused"}


def without_magic(data):
    """Removes the ustar magic from each header, which gives the oldest tar format."""
    data = bytearray(data)
    for at in range(0, len(data), 512):
        if data[at + 257 : at + 262] == b"ustar":
            data[at + 257 : at + 265], data[at + 148 : at + 156] = bytes(8), b" " * 8
            data[at + 148 : at + 156] = b"%06o\0 " % sum(data[at : at + 512])
    return bytes(data)


def test_a_shard_that_cannot_be_searched_is_cut_evenly_all_the_same(tmp_path):
    frames = tar_bytes([(f"{number}.jpg", bytes([number]) * 900) for number in range(20)])
    clips = tar_bytes([(f"clip{number}.frames", frames) for number in range(12)])
    old = without_magic(tar_bytes([(f"{number}.bin", b"x" * 40_000) for number in range(12)]))
    for data in (clips, old):
        (path := tmp_path / "a.tar").write_bytes(data)
        assert placed(in_parts(cut(path), 4)) == placed(in_order(path))
        assert {len(list(reader)) for reader in readers(cut(path), 4, 1, 1)} <= {2, 3, 4}


def test_compressed_shards_and_lists_are_shared_by_turns(tmp_path):
    every = write_shards(tmp_path, [12])
    (tmp_path / "a.tgz").write_bytes(gzip.compress((tmp_path / "000.tar").read_bytes()))
    found = [keys(reader) for reader in readers(cut(tmp_path / "a.tgz"), 3, 1, 1)]
    assert found == [every[0::3], every[1::3], every[2::3]]
    with Files(tmp_path, ranges=False) as server:
        assert [keys(r) for r in readers(cut(f"{server.url}/000.tar"), 3, 1, 1)] == found
    (tmp_path / "list.jsonl").write_text("".join(f'{{"n": {n}}}\n' for n in range(6)))
    records = readers(cut(tmp_path / "list.jsonl", wp.read_records()), 2, 1, 1)
    assert [[record["n"] for record in reader] for reader in records] == [[0, 2, 4], [1, 3, 5]]


@pytest.mark.parametrize("damage", ["cut short", "a wrong checksum"])
def test_damage_is_raised_by_the_one_reader_that_has_it(tmp_path, damage):
    every = write_shards(tmp_path, [40])
    data = bytearray((path := tmp_path / "000.tar").read_bytes())
    at = data.index(b"s0-25.txt")
    data[at] = ord("?")
    path.write_bytes(data[: at - 700] if damage == "cut short" else data)
    errors = []
    found = keys(in_parts(cut(path, wp.read_tars(handler=lambda e: errors.append(e) or True)), 4))
    assert len(errors) == 1 and found[:25] == every[:25] and len(set(found)) == len(found)
    assert "s0-25" not in found and ("s0-39" in found) == (damage != "cut short")


@pytest.mark.parametrize(("padding", "parts"), [(0, 12), (20_000, 12), (300_000, 4)])
def test_a_reader_with_ten_samples_reads_little_more_than_those(tmp_path, padding, parts):
    every = write_shards(tmp_path, [10 * parts], padding=padding)
    with Files(tmp_path) as server:
        found = in_parts(cut(f"{server.url}/000.tar"), parts)
    assert keys(found) == every
    assert server.bytes_sent < 1.5 * sum(sample["__address__"][2] for sample in found)


@pytest.mark.parametrize("reader", READING_STAGES)
def test_a_resume_is_exact_and_a_new_layout_gives_each_sample_once(tmp_path, reader):
    every = write_shards(tmp_path, [40, 33], padding=3000)
    write_index(tmp_path)
    first, *later = READING_STAGES[reader]()
    data = cut(tmp_path, first, wp.shuffle(4), *later, wp.map_samples(roll), passes=2)
    wp.check_resume(data, steps=20, rank=3, world_size=5)
    found, states = [], None
    for world_size, workers, steps in [(5, 0, 6), (2, 2, 9), (7, 0, 3), (1, 0, 5), (3, 0, None)]:
        loaders = ranks(data, world_size, num_workers=workers)
        for rank, loader in enumerate(loaders):
            if states:
                loader.load_state_dict(states)
            found += take(loader, steps and steps - rank % 3)
        states = [loader.state_dict() for loader in loaders]
    assert sorted(keys(found)) == sorted(every * 2)

    def rolls(samples):
        return sorted((sample["__key__"], sample["roll"]) for sample in samples)

    assert rolls(found) == rolls(wp.Loader(data))  # seeds belong to the sample, on any layout
    assert len({sample["roll"] for sample in found}) > len(every)


def test_a_resume_cannot_switch_byte_ranges_on_or_off(tmp_path):
    write_shards(tmp_path, [20])
    both = [cut(tmp_path), samples_of(tmp_path, passes=1)]
    for saved, loaded in (both, both[::-1]):
        take(loader := wp.Loader(saved, rank=0, world_size=2), 3)
        for strict in (True, False):
            with pytest.raises(wp.PipelineError, match=r"in byte ranges|split cannot resume"):
                wp.Loader(loaded, rank=0, world_size=2).load_state_dict(loader.state_dict(), strict)


def test_a_signed_url_resumes(tmp_path):
    """The shard's version includes its first bytes, which lie outside this reader's range."""
    write_shards(tmp_path, [30], padding=5000)
    with Files(tmp_path) as server:
        data = cut(f"{server.url}/000.tar?sig=1", wp.read_tars(), wp.shuffle(3))
        wp.check_resume(data, steps=4, rank=1, world_size=2)


def test_wrong_places_are_refused(tmp_path):
    write_shards(tmp_path, [4])
    late = wds.DataPipeline(wp.shards(tmp_path), wp.read_tars(), wp.split(byte_ranges=True))
    with pytest.raises(wp.PipelineError, match=r"cuts shards\. Put it before the reading stage"):
        take(late, 1)
    stock = cut(tmp_path, wds.tarfile_to_samples())
    with pytest.raises(wp.PipelineError, match="the stock tar reader would give every reader"):
        take(wp.Loader(stock, rank=0, world_size=2), 1)
    assert plain(list(stock)) == plain(list(in_order(tmp_path)))


@pytest.mark.parametrize("reader", [wp.read_tars(), wp.read_addresses(scan=True)], ids=repr)
def test_more_than_four_readers_of_a_shard_read_only_their_ranges(tmp_path, reader):
    every = write_shards(tmp_path, [300], padding=20_000)
    times_read = {}
    with Files(tmp_path) as server:
        data = wds.DataPipeline(wp.shards(f"{server.url}/000.tar", passes=1), wp.split(), reader)
        for count in (4, 5):
            server.bytes_sent = 0
            assert sorted(keys(in_parts(data, count))) == sorted(every)
            times_read[count] = server.bytes_sent / (tmp_path / "000.tar").stat().st_size
    assert times_read[4] > 3.9 and times_read[5] < 1.2


def test_readers_of_a_sidecar_do_not_search_the_tar(tmp_path):
    every = write_shards(tmp_path, [300], padding=20_000)
    write_index(tmp_path)
    with Files(tmp_path) as server:
        source = wp.shards(f"{server.url}/000.tar", passes=1)
        found = in_parts(wds.DataPipeline(source, wp.split(), wp.read_addresses()), 8)
    assert sorted(keys(found)) == sorted(every) and len(server.gets(".tar")) == 8
