import pickle

import pytest
import webdataset as wds

import pipeline as wp
from tests.support.data import TABLE, in_order, keys, samples_of, take, tar_bytes, write_shards


def names(source):
    return [shard["url"].rpartition("/")[2] for shard in wds.DataPipeline(source)]


@pytest.mark.parametrize("where", ["disk", "file://", "s3"])
def test_every_way_to_name_shards(tmp_path, s3, where):
    write_shards(tmp_path, [1, 1, 1])
    (tmp_path / "000.parquet").write_text("not a shard")
    root = {"disk": str(tmp_path), "file://": f"file://{tmp_path}"}.get(where) or s3.new_bucket(
        tmp_path
    )
    for urls in (
        root,
        f"{root}/",
        f"{root}/{{000..002}}.tar",
        f"{root}/*.tar",
        f"{root}/000.tar::{root}/00{{1,2}}.tar",
        [f"{root}/000.tar", f"{root}/00[12].tar"],
    ):
        source = wp.shards(urls, shuffle=False, passes=1, storage=s3.storage)
        assert names(source) == ["000.tar", "001.tar", "002.tar"], urls


@pytest.mark.parametrize("where", ["disk", "s3"])
@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("{000..009}.tar", r"00\d\.tar does not exist"),
        ("*.tgz", "matches no file"),
        ("none/", "none"),
    ],
)
def test_a_missing_shard_is_named(folder, s3, where, pattern, message):
    root = folder if where == "disk" else s3.new_bucket(folder)
    with pytest.raises(wp.PipelineError, match=message):
        list(wp.Loader(samples_of(f"{root}/{pattern}", passes=1, storage=s3.storage)))


def test_names_that_stock_webdataset_reads(folder, all_keys, monkeypatch):
    monkeypatch.chdir(folder.parent)
    with pytest.raises(wp.PipelineError, match="variable WDS_DATA or DATA"):
        wp.shards("${DATA}/000.tar")
    monkeypatch.setenv("DATA", str(folder))
    assert keys(in_order("pipe:cat ${DATA}/000.tar")) == keys(in_order("${DATA}"))[:9]
    monkeypatch.setenv("DATA", "elsewhere")
    monkeypatch.setenv("WDS_DATA", str(folder))
    for urls in ("${DATA}/{000..005}.tar", "file:data/{000..005}.tar", f"file:{folder}"):
        assert keys(in_order(urls)) == all_keys
    with pytest.raises(wp.PipelineError, match=r"chains of protocols.*cache_dir"):
        wp.shards("simplecache::file://data/000.tar")


def test_a_line_of_an_index_may_be_a_brace_pattern_but_no_glob(folder):
    (folder / "list.txt").write_text("{000..002}.tar\n00{3,5}.tar\nodd{.tar")
    expected = [*(f"00{number}.tar" for number in "01235"), "odd{.tar"]
    assert names(wp.walk_index(folder / "list.txt", False, 1)) == expected
    (folder / "list.txt").write_text("*.tar")
    with pytest.raises(wp.PipelineError, match=r"lists the glob '\*.tar'"):
        names(wp.walk_index(folder / "list.txt"))


@pytest.mark.parametrize("where", ["disk", "s3"])
def test_brackets_may_be_part_of_a_name(tmp_path, s3, where):
    for name in ("a[1].tar", "a1.tar", "set[2]/b.tar"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(tar_bytes([(f"{name[:-4]}.txt", b"")]))
    root = tmp_path if where == "disk" else s3.new_bucket(tmp_path)
    for pattern, key in (
        ("a[1].tar", "a[1]"),
        ("a[12].tar", "a1"),
        ("set[2]", "set[2]/b"),
        ("set[2]/*.tar", "set[2]/b"),
    ):
        assert keys(in_order(f"{root}/{pattern}", s3.storage)) == [key]


def test_passes_and_epochs_are_all_different_permutations(tmp_path):
    write_shards(tmp_path, [0] * 12)
    source = wp.shards(tmp_path, passes=3)
    two_epochs = names(source) + names(source)
    passes = [tuple(two_epochs[at : at + 12]) for at in range(0, 72, 12)]
    assert len(two_epochs) == 72 and len(set(passes)) == 6
    assert all(len(set(order)) == 12 for order in passes)
    assert (
        names(wp.shards(tmp_path, passes=3))
        == two_epochs[:36]
        != names(wp.shards(tmp_path, passes=3, seed=1))
    )


def test_pickled_stages_yield_the_same_batches(folder):
    samples = samples_of(folder)
    data = wds.DataPipeline(
        wp.mix({"a": samples, "b": samples}),
        wp.shuffle(10),
        wp.bucket(TABLE, 3, sync=wp.survey(samples)),
        wp.decode_images(),
        wp.collate(),
    )
    copy = pickle.loads(pickle.dumps(data))
    assert keys(take(copy, 10)) == keys(take(data, 10))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: wp.shards([]), "empty"),
        (lambda: wp.shards(5), "urls"),
        (lambda: wp.shards("a.tar", passes=0), "passes"),
        (lambda: wp.shards("a.tar", seed="1"), "seed"),
        (lambda: wp.shards("a.tar", storage="anon"), "storage"),
        (lambda: names(wp.shards("{0..1.tar")), "braces"),
        (lambda: wp.walk_index("pipe:cat x"), "one file"),
        (lambda: wp.split("gpu"), "'rank', 'node', 'local_rank'"),
        (lambda: wp.shuffle(0), "size"),
        (lambda: wp.read_tars(handler="skip"), "handler"),
        (lambda: wp.read_records(fields="prompt"), "fields"),
        (lambda: wp.fetch(missing="skip"), "missing"),
        (lambda: wp.bucket(TABLE, 0), "batch_size"),
        (lambda: wp.bucket(TABLE), "batch_size"),
        (lambda: wp.bucket(TABLE, 4, global_batch_size=8), "batch_size"),
        (lambda: wp.bucket("sdxl", 4), "Buckets.preset"),
        (lambda: wp.bucket(TABLE, 4, sync="yes"), "takes True.*wp.survey"),
        (lambda: wp.split(slice_samples=0), "slice_samples"),
        (lambda: wp.bucket(TABLE, 4, buffer=3), "buffer"),
        (lambda: wp.bucket(TABLE, 4, merge_leftovers=True), "orientation"),
        (lambda: wp.Buckets([(0, 5)]), "height"),
        (lambda: wp.Buckets.preset("sd-xl"), "'sdxl'"),
        (lambda: wp.Buckets.generate(1024, max_side=512), "max_side"),
        (lambda: wp.decode_images(crop="centre"), "'center'"),
        (lambda: wp.decode_images(background=(0, 0, 256)), "background"),
        (lambda: wp.map_samples(None), "function"),
        (lambda: wp.collate("txt"), "list"),
        (lambda: wp.Loader("a.tar"), "DataPipeline"),
        (lambda: wp.Loader(wds.DataPipeline(wp.split())), "before it"),
        (lambda: wp.Loader(wds.DataPipeline(wp.shards("a"), wp.shards("b"))), "first stage"),
        (lambda: wp.Loader(samples_of("a"), num_workers=-1), "num_workers"),
        (lambda: wp.Loader(samples_of("a"), batch_size=4), "batch_size"),
        (lambda: wp.Loader(samples_of("a"), rank=0), "world_size"),
        (lambda: wp.Loader(samples_of("a"), rank=2, world_size=2), "rank 2"),
        (lambda: wp.Loader(samples_of("a").with_epoch(5)), "steps="),
        (lambda: wp.Loader(samples_of("a").repeat(2)), "steps="),
    ],
)
def test_a_bad_argument_is_named(build, message):
    with pytest.raises(wp.PipelineError, match=message):
        build()


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([wp.bucket(TABLE, 2)], r"read_tars\(\) before"),
        ([wp.read_tars(), wp.read_tars()], "takes shards"),
        ([wp.read_tars(), wp.collate()], r"bucket\(\) before"),
        ([wp.read_tars(), wp.fetch()], "read_addresses"),
        ([wp.read_records()], "is a tar|empty|limit"),
    ],
)
def test_a_stage_out_of_place_is_named(folder, stages, message):
    with pytest.raises(wp.PipelineError, match=message):
        take(wds.DataPipeline(wp.shards(folder / "000.tar"), *stages), 1)
