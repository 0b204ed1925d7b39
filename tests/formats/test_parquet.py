"""`read_records` on Parquet."""

import datetime
import gzip
import random
import sys
from collections import Counter
from decimal import Decimal

import pyarrow as pa
import pytest
import webdataset as wds

import pipeline as wp
from tests.support.clips import clip_bytes
from tests.support.data import TABLE, assert_balanced, image_bytes, keys, ranks, take
from tests.support.layouts import IMAGE, jpeg, parquet, write_files, write_hub_parquet
from tests.support.servers import Files


def records(url, *stages, fields=None, split=None, storage=None, **options):
    source = wp.shards(url, passes=1, storage=storage)
    return wds.DataPipeline(
        source, split or wp.split(), wp.read_records(fields, **options), *stages
    )


@pytest.fixture
def read(tmp_path):
    def read(data, *stages, **options):
        (tmp_path / "list.parquet").write_bytes(data if isinstance(data, bytes) else parquet(data))
        samples = records(tmp_path / "list.parquet", *stages, **options)
        return [{k: v for k, v in sample.items() if not k.startswith("__")} for sample in samples]

    return read


def noise(rows, size):
    return [random.Random(row).randbytes(size) for row in range(rows)]


def test_values_keep_their_types(read):
    row = {"url": "猫.jpg", "n": 2**60, "score": 0.5, "ok": True, "raw": b"\xff\0", "none": None}
    row |= {"tags": ["a", "b"], "box": {"x": 1}, "price": Decimal("1.50"), "mask.png": b"x"}
    row |= {"day": datetime.date(2020, 1, 2)}
    assert read([row]) == [row]
    as_pandas_writes = {
        "at": pa.array([1_000_000_001_001], pa.timestamp("ns")),
        "kind": pa.array(["cat"]).dictionary_encode(),
    }
    when = datetime.datetime(1970, 1, 1, 0, 16, 40, 1)
    assert read(as_pandas_writes) == [{"at": when, "kind": "cat"}]


def test_columns_and_sizes_are_matched_as_in_other_lists(read):
    laion = {"URL": ["a", "b"], "TEXT": ["x", "y"], "WIDTH": [640.0, float("nan")]}
    assert read(laion, fields=["width", "text"]) == [
        {"width": 640, "text": "x"},
        {"width": None, "text": "y"},
    ]
    assert list(read(laion)[0]) == ["URL", "TEXT", "width"]
    assert read({"__key__": ["a"], "n": [1]}) == [{"original_key": "a", "n": 1}]


def test_embedded_files_become_their_bytes_or_else_their_paths(read):
    cells = [{"bytes": b"x", "path": "a.jpg"}, {"bytes": None, "path": "b.jpg"}, None]
    table = {"image": pa.array(cells, IMAGE), "views": pa.array([cells, [], None], pa.list_(IMAGE))}
    assert read(table) == [
        {"image": b"x", "views": [b"x", "b.jpg", None]},
        {"image": "b.jpg", "views": []},
        {"image": None, "views": None},
    ]


def test_a_hugging_face_set_reaches_the_decoders(tmp_path, s3):
    every = write_hub_parquet(tmp_path, [9, 0, 7])
    stages = wp.bucket(TABLE, 2), wp.decode_images(), wp.collate()
    for url in (tmp_path, s3.new_bucket(tmp_path) + "/data"):
        batches = list(wp.Loader(records(url, *stages, storage=s3.storage), num_workers=2))
        assert sorted(keys(batches)) == every
        for batch in batches:
            assert batch["image"].shape[1:] == (3, *batch["__bucket__"])
            assert {TABLE.sizes[label % 3] for label in batch["label"]} == {batch["__bucket__"]}
    clips = {"video": pa.array([{"bytes": clip_bytes(12), "path": None}], IMAGE)}
    write_files(tmp_path, {"clips.parquet": parquet(clips)})
    (clip,) = records(tmp_path / "clips.parquet", wp.decode_videos())
    assert clip["video"].shape == (3, 12, 32, 64)


def test_a_row_without_its_image_is_bad_data_and_not_a_wrong_chain(tmp_path):
    write_files(tmp_path, {"a.parquet": parquet({"jpg": [jpeg(0), None, b"junk", jpeg(1)]})})
    loader = wp.Loader(records(tmp_path, wp.decode_images()))
    assert len(list(loader)) == 2 and loader.stats()["dropped"] == {"no file": 1, "broken": 1}
    write_files(tmp_path, {"a.parquet": parquet({"path": ["a.jpg"]})})
    with pytest.raises(ValueError, match=r"Put fetch\(\) before it"):
        list(records(tmp_path, wp.decode_images()))


def test_an_embedded_image_is_bucketed_by_its_own_size(tmp_path):
    """LAION's columns hold an image's original size, not that of the resized download."""
    table = {"jpg": [jpeg(0), jpeg(1)], "height": [32, 32], "width": [32, 32]}
    write_files(tmp_path, {"a.parquet": parquet(table)})
    batches = records(tmp_path, wp.bucket(TABLE, 1))
    assert [batch[0]["__bucket__"] for batch in batches] == TABLE.sizes[:2]


def test_binary_cells_count_towards_a_buffers_cap(tmp_path):
    write_files(tmp_path, {"a.parquet": parquet({"bin": noise(50, 1000)})})
    loader = wp.Loader(records(tmp_path, wp.shuffle(40, max_bytes=5000)))
    take(loader, 1)
    assert loader.stats()["held"] == 5


@pytest.mark.parametrize("byte_ranges", [False, True])
def test_rows_split_and_resume_on_another_layout(tmp_path, byte_ranges):
    every = write_hub_parquet(tmp_path, [31, 10])
    data = records(tmp_path, wp.shuffle(4), split=wp.split(byte_ranges=byte_ranges))
    old = ranks(data, 5)
    seen = [sample for loader in old for sample in take(loader, 2)]
    states = [loader.state_dict() for loader in old]
    for loader in ranks(data, 3):
        loader.load_state_dict(states)
        seen += loader
        assert_balanced(loader)
    assert Counter(keys(seen)) == Counter(every)
    assert all(sample["__key__"].endswith(f":{sample['label']}") for sample in seen)


def test_only_the_columns_and_row_groups_that_are_needed_are_read(tmp_path):
    table = {"n": range(200), "large": noise(200, 40_000), "text": [f"t{n}" for n in range(200)]}
    size = len(data := parquet(table, row_group_size=10))
    with Files(write_files(tmp_path, {"a.parquet": data})) as server:

        def share_read(loader):
            server.bytes_sent = 0
            return list(loader), server.bytes_sent / size

        url = f"{server.url}/a.parquet"
        found, share = share_read(records(url, fields=["text", "n"]))
        assert [(s["n"], s["text"]) for s in found] == [(n, f"t{n}") for n in range(200)]
        assert share < 0.03
        found, share = share_read(records(url))
        assert [sample["large"] for sample in found] == table["large"] and share < 1.03
        found, share = share_read(ranks(records(url, split=wp.split(byte_ranges=True)), 20)[19])
        assert len(found) == 10 and share < 0.6

        first, resumed = (wp.Loader(records(url, wp.shuffle(2))) for _ in range(2))
        take(batches := iter(first), 190)
        resumed.load_state_dict(first.state_dict())
        rest = list(batches)
        found, share = share_read(resumed)
        assert found == rest and share < 0.25


def test_a_large_row_group_is_streamed(tmp_path):
    data = parquet({"large": noise(600, 50_000)}, use_dictionary=False, write_batch_size=10)
    with Files(write_files(tmp_path, {"a.parquet": data})) as server:
        assert len(take(records(f"{server.url}/a.parquet"), 5)) == 5
        assert server.bytes_sent < len(data) / 3


def test_a_file_that_cannot_seek(tmp_path, read):
    assert read(gzip.compress(parquet({"n": [1, 2]}))) == [{"n": 1}, {"n": 2}]
    write_hub_parquet(tmp_path, [5])
    with Files(tmp_path / "data", ranges=False) as server:
        assert len(list(records(f"{server.url}/train-00000-of-00001.parquet"))) == 5


def test_a_folder_with_text_lists_and_parquet_needs_a_pattern(tmp_path):
    write_files(tmp_path, {"a.parquet": parquet({"n": [1]}), "b.jsonl": '{"n": 2}'})
    with pytest.raises(wp.PipelineError, match="both Parquet files and text lists"):
        list(records(tmp_path))
    assert [sample["n"] for sample in records(tmp_path / "*.jsonl")] == [2]


def damaged_in_its_third_group():
    table = {"text": [f"row {n:03}" for n in range(40)]}
    options = {"compression": "none", "write_statistics": False, "write_page_checksum": True}
    return parquet(table, row_group_size=10, **options).replace(b"row 025", b"ROW 025")


@pytest.mark.parametrize(
    ("data", "fields", "message"),
    [
        (parquet({"n": [1]}), ["m"], r" has no column 'm' among \['n'\]"),
        (parquet(pa.table([[1], [2]], ["n", "n"])), None, " names the column 'n' twice"),
        (parquet({"n": range(99)})[:-20], None, " is cut short or damaged"),
        (parquet({"width": [8.0, 1.5]}), None, ", row 2: width must be a whole number.*1.5"),
        (
            parquet({"text": pa.array([b"a", b"b", b"\xff"]).view(pa.string())}),
            None,
            ", row 3: cannot read its text",
        ),
        (damaged_in_its_third_group(), None, ", row 21: the file is damaged.*checksum"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_error_for_a_bad_file_names_the_row_and_the_cause(read, data, fields, message):
    with pytest.raises(wp.PipelineError, match=rf"list\.parquet{message}"):
        read(data, fields=fields)


def test_a_handler_skips_damage_but_never_a_failure_of_the_store(tmp_path, read):
    assert len(read(damaged_in_its_third_group(), handler=lambda error: True)) == 20
    write_files(tmp_path, {"a.parquet": parquet({"large": noise(40, 40_000)}, row_group_size=10)})
    with Files(tmp_path) as server:
        samples = iter(records(f"{server.url}/a.parquet", handler=lambda error: True))
        next(samples)
        server.fault = lambda request: "403"
        with pytest.raises(wp.PipelineError, match="403"):
            list(samples)


def test_mutated_files_give_rows_or_our_error(read):
    table = {"image": pa.array([{"bytes": image_bytes(2, 2)[:20], "path": "a"}] * 9, IMAGE)}
    table |= {"text": list("abcdefghi"), "tags": [[1, 2]] * 9}
    data, rng, errors = parquet(table, row_group_size=4), random.Random(0), 0
    for _ in range(300):
        mutated = bytearray(data)
        mutated[rng.randrange(5, len(data))] = rng.randrange(256)
        try:
            assert len(read(bytes(mutated))) == 9
        except wp.PipelineError as error:
            assert "list.parquet" in str(error)
            errors += 1
    assert errors > 50


def test_limits_on_size(read, monkeypatch):
    run_of_zeros = parquet({"zeros": [[0] * 200_000]})
    monkeypatch.setenv("WDS_PIPELINE_MAX_ROW_GROUP_BYTES", "1000000")
    with pytest.raises(wp.PipelineError, match=r"row group of .*list\.parquet.*ROW_GROUP_BYTES"):
        read(run_of_zeros)
    monkeypatch.setenv("WDS_PIPELINE_MAX_TABLE_BYTES", "100000")
    with pytest.raises(wp.PipelineError, match=r"list\.parquet.*TABLE_BYTES"):
        read({"large": noise(2, 200_000)})
    assert len(run_of_zeros) < 10_000


def test_without_pyarrow_the_error_says_what_to_install(read, monkeypatch):
    data = parquet({"n": [1]})
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(wp.PipelineError, match="pip install 'pyarrow"):
        read(data, handler=lambda error: True)
