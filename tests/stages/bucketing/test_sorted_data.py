"""`bucket(sync=True)` gives all ranks one shape, in the data's own shares, from any order."""

import json
import random
from collections import Counter
from functools import partial
from importlib.metadata import version
from itertools import product

import pyarrow
import pyarrow.parquet
import pytest
import webdataset as wds
from torch.utils.data import DataLoader

import pipeline as wp
from pipeline.media.shape import Shape
from pipeline.stages.bucketing import preparing
from pipeline.stages.bucketing.survey.result import counts_of
from tests.support import sorted_data
from tests.support.breadth import LONG
from tests.support.data import (
    SHAPES,
    TABLE,
    assert_balanced,
    image_bytes,
    keys,
    plain,
    ranks,
    samples_of,
    sized,
    take,
    write_index,
    write_shards,
)
from tests.support.servers import Files
from tests.support.sorted_data import (
    LANDSCAPE,
    PORTRAIT,
    SDXL,
    SIX_SHAPES,
    outcome_of,
    photo_sizes,
    synchronised,
    tars_in,
    write_tars,
)

SQUARE, WIDE, TALL = SHAPES


WRITERS = {
    "a shape a shard": partial(sorted_data.one_shape_a_shard, samples=1500),
    "within": sorted_data.sorted_within_shards,
    "within long shards": partial(sorted_data.sorted_within_shards, shards=4, samples=5000),
    "across": partial(sorted_data.sorted_across_shards, samples=30_000 if LONG else 8000),
    "a list": sorted_data.one_sorted_list,
    "an index": partial(sorted_data.index_grouped_by_shape, more_lists=1),
}


@pytest.mark.parametrize("name", WRITERS if LONG else ["across", "an index"])
def test_sorted_data_is_delivered_in_its_own_shares(tmp_path, name, full_surveys):
    samples, sizes = WRITERS[name](tmp_path)
    sync = True if LONG else wp.survey(samples)  # one survey for both ranks
    outcome = outcome_of(synchronised(samples, sync=sync), sizes, steps=700 if LONG else 150)
    assert outcome.dropped <= 0.05 and outcome.repeated <= 0.05
    assert outcome.share_error <= 0.04 and outcome.differing_steps == 0


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("sorted")
    write_tars(root / "sorted", [[size] * 600 for size in SIX_SHAPES])
    sizes = photo_sizes(0)
    write_tars(root / "mixed", [take(sizes, 600) for _ in range(8)])
    return root


def shards_seen(data):
    """Four whole shards are open at a time, whereas slices come from all over."""
    return len({key.partition("-")[0] for key in keys(take(data, 12))})


def in_small_batches(samples, **options):
    return samples.compose(wp.bucket(SDXL, 4, buffer=200, **options))


def test_only_a_synchronised_bucket_has_clumped_data_sliced(root, tmp_path):
    samples = tars_in(root / "sorted")
    wp.survey(samples).save(saved := tmp_path / "survey.json")
    document = json.loads(saved.read_text())
    del document["neighbours"]
    (older := tmp_path / "older.json").write_text(json.dumps(document))
    for sync in (True, wp.survey(samples), wp.Survey.load(saved), wp.Survey.load(older)):
        assert shards_seen(in_small_batches(samples, sync=sync)) > 4
    assert shards_seen(in_small_batches(samples, temperature=2)) > 4
    assert shards_seen(in_small_batches(samples, min_share=0.01)) == 4
    assert shards_seen(in_small_batches(samples)) == 4
    one_bucket = samples.compose(wp.bucket([(64, 64)], 4, sync=True))
    assert shards_seen(one_bucket) == 4


def test_an_index_with_totals_is_sliced_too(tmp_path):
    write_tars(tmp_path, [[size] * 300 for size in SIX_SHAPES])
    write_index(tmp_path)
    samples = wds.DataPipeline(wp.walk_index(tmp_path / "index.json"), wp.split(), wp.read_tars())
    assert shards_seen(in_small_batches(samples, sync=True)) > 4


def test_in_a_mix_only_the_clumped_source_is_sliced(root):
    mix = wp.mix({name: tars_in(root / name) for name in ("sorted", "mixed")})
    found = [
        s for batch in take(in_small_batches(wds.DataPipeline(mix), sync=True), 90) for s in batch
    ]
    shards = Counter(source for source, _ in {(s["__source__"], s["__url__"]) for s in found})
    assert shards == {"sorted": 6, "mixed": 4}


def test_well_mixed_data_is_read_with_the_same_requests_as_without_sync(root):
    def requests(**options):
        with Files(root / "mixed") as server:
            source = wp.shards(f"{server.url}/{{0000..0007}}.tar", passes=1)
            samples = wds.DataPipeline(source, wp.split(), wp.read_tars())
            batches = iter(wp.Loader(samples.compose(wp.bucket(SDXL, 4, **options))))
            server.requests.clear()
            assert len(set(keys(batches))) > 4700
        return sorted((r.method, r.path, r.headers.get("range", "")) for r in server.requests)

    assert requests(sync=True) == requests()


@pytest.mark.parametrize("name", ["sorted", "mixed"])
def test_the_state_keeps_the_survey(root, monkeypatch, name):
    data = synchronised(tars_in(root / name))
    loader = wp.Loader(data, steps=10, rank=1, world_size=2)
    list(loader)
    state, expected = json.loads(json.dumps(loader.state_dict())), plain(list(loader))
    for function in ("survey_chain", "find_neighbours", "decide_slices"):
        monkeypatch.delattr(preparing, function)
    again = wp.Loader(data, steps=10, rank=1, world_size=2)
    again.state_dict()  # as torch.distributed.checkpoint does before it loads
    again.load_state_dict(state)
    assert plain(list(again)) == expected


def test_a_state_from_before_the_first_batch_loads(root):
    data = synchronised(tars_in(root / "sorted"))
    loader, again = wp.Loader(data, steps=3), wp.Loader(data, steps=3)
    again.load_state_dict(loader.state_dict())
    assert plain(list(again)) == plain(list(loader))


def test_a_changed_table_is_surveyed_again_and_the_slices_go_on(root):
    samples = wds.DataPipeline(wp.shards(root / "sorted", passes=1), wp.split(), wp.read_tars())
    loader = wp.Loader(synchronised(samples))
    seen = keys(take(loader, 20))
    changed = wp.Loader(synchronised(samples, wp.Buckets.orientation()))
    changed.load_state_dict(loader.state_dict(), strict=False)
    seen += keys(batches := list(changed))
    assert len(seen) == len(set(seen)) == 3600
    assert {batch[0]["__bucket__"] for batch in batches} == {"portrait", "landscape"}


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_plain_dataloader_slices_alike_even_in_an_inner_chain(root, is_nested):
    if is_nested and version("webdataset") == "0.2.86":
        pytest.skip("this webdataset cannot iterate over a DataPipeline within another")
    samples, later = tars_in(root / "sorted"), (wp.shuffle(50), wp.bucket(SDXL, 4, sync=True))
    expected = keys(take(wp.Loader(samples.compose(*later)), 30))
    data = samples.compose(*later)
    if is_nested:
        data = wds.DataPipeline(tars_in(root / "sorted"), *later)
    assert keys(take(DataLoader(data, batch_size=None, collate_fn=list), 30)) == expected


def test_the_stage_surveys_with_its_own_size_and_groups(tmp_path):
    write_shards(tmp_path, [40, 40])
    by = {"by": lambda sample: (sample["txt"][11:13], 1), "size": lambda sample: (12, 24)}
    own, given = (
        keys(take(wp.Loader(samples_of(tmp_path, wp.bucket(TABLE, 4, sync, **by))), 30))
        for sync in (True, wp.survey(samples_of(tmp_path), **by))
    )
    assert own == given and {key[:2] for key in own} == {"s0", "s1"}


def test_a_survey_that_could_differ_by_rank_or_cannot_be_kept_is_refused(tmp_path):
    write_shards(tmp_path, [9])
    stage = wp.bucket(TABLE, 4, sync=True)
    resampled = wds.DataPipeline(wds.ResampledShards("0.tar"), wp.split(), wp.read_tars())
    for samples in (resampled, sized(SHAPES)):
        with pytest.raises(wp.PipelineError, match="may differ from rank to rank"):
            wp.Loader(samples.compose(stage), rank=0, world_size=2, allow_unsplit=True)
    assert list(wp.Loader(sized(SHAPES * 9).compose(wp.split(), stage), rank=0, world_size=2))
    with pytest.raises(wp.PipelineError, match="only as a stage of a"):
        next(stage(iter(sized(SHAPES))))
    with pytest.raises(wp.PipelineError, match="cannot keep a survey with the by= value"):
        iter(wp.Loader(samples_of(tmp_path, wp.bucket(TABLE, 4, True, by=lambda sample: int))))


def test_clumped_data_that_cannot_be_sliced_is_refused_at_the_start(root, tmp_path):
    def refused(cure, samples):
        with pytest.raises(wp.PipelineError, match=f"beside others of their shape.*{cure}"):
            iter(wp.Loader(synchronised(samples)))

    write_tars(tmp_path / "across", [[size] * 600 for size in SIX_SHAPES], suffix=".tgz")
    refused("Store the shards uncompressed", tars_in(tmp_path / "across"))
    shard = [LANDSCAPE] * 3000 + [PORTRAIT] * 2000
    write_tars(tmp_path / "within", [shard] * (2 if LONG else 1), suffix=".tgz")
    refused("Store the shards uncompressed", tars_in(tmp_path / "within"))
    with Files(root / "sorted", ranges=False) as server:
        refused("a store that has ranges", tars_in(f"{server.url}/{{0000..0005}}.tar"))
    heights, widths = zip(*[LANDSCAPE] * 30_000, *[PORTRAIT] * 20_000, strict=True)
    captions = [f"{n:0100}" for n in range(len(heights))]
    table = pyarrow.table({"height": heights, "width": widths, "caption": captions})
    pyarrow.parquet.write_table(table, path := tmp_path / "all.parquet")
    records = wds.DataPipeline(wp.shards(path), wp.split(), wp.read_records())
    refused("row_group_size=", records)
    pyarrow.parquet.write_table(table, path, row_group_size=5000)
    if LONG:
        sizes = list(zip(heights, widths, strict=True))
        assert outcome_of(synchronised(records), sizes, steps=300).share_error < 0.04
    else:
        iter(wp.Loader(synchronised(records)))


def test_a_sorted_folder_in_its_own_order_is_refused(tmp_path):
    for number in range(1500):
        (tmp_path / f"{number:04}.jpg").write_bytes(image_bytes(*SHAPES[number // 500]))

    def loader(shuffle):
        samples = wds.DataPipeline(wp.files(tmp_path, shuffle), wp.split(), wp.fetch())
        return wp.Loader(samples.compose(wp.bucket(TABLE, 4, sync=True)), steps=3)

    assert len(list(loader(shuffle=True))) == 3
    with pytest.raises(wp.PipelineError, match="Pass shuffle=True"):
        iter(loader(shuffle=False))


def test_compressed_shards_work_if_their_clumps_fit_in_the_buffers(tmp_path):
    shards = 130 if LONG else 20
    sizes = write_tars(tmp_path, [[LANDSCAPE] * 60 + [PORTRAIT] * 40] * shards, suffix=".tgz")
    outcome = outcome_of(synchronised(tars_in(tmp_path)), sizes, steps=500 if LONG else 100)
    assert outcome.dropped < 0.05 and outcome.share_error < 0.04


def test_a_move_never_crops_over_30_percent_or_over_the_own_bucket(tmp_path):
    shapes = [(1344, 756), (756, 1344), (1000, 1000), (900, 1100), (100, 1500)]
    write_tars(tmp_path, [[shapes[shard % 5]] * 20 for shard in range(40)])
    loader = wp.Loader(tars_in(tmp_path).compose(wp.bucket(SDXL, 8, True, 30)), steps=100)
    crops = {}
    for sample in (sample for batch in loader for sample in batch):
        (height, width), (rows, columns) = wp.size_of(sample), sample["__bucket__"]
        areas = height * columns, width * rows
        crops.setdefault((height, width), set()).add(1 - min(areas) / max(areas))
    assert len(crops.pop((100, 1500))) == 1 and max(map(max, crops.values())) <= 0.3
    assert loader.stats()["borrowed"] > 0


def test_ranks_agree_when_steps_run_past_the_end_of_a_finite_source(tmp_path):
    write_shards(tmp_path, [50, 90, 20])
    data = samples_of(tmp_path, wp.bucket(TABLE, 4, sync=True), passes=1)
    one, other = ([batch[0]["__bucket__"] for batch in own] for own in ranks(data, 2, steps=600))
    assert one == other
    mixed = wds.DataPipeline(wp.mix({"a": data}))
    with pytest.raises(wp.PipelineError, match="Make the source endless"):
        list(wp.Loader(mixed, steps=600, rank=0, world_size=2))


@pytest.mark.parametrize(
    ("every", "temperature"), list(product([20, 4], [None, 1])) if LONG else [(20, None)]
)
def test_a_shape_that_recurs_at_a_fixed_interval_reaches_every_rank(
    tmp_path, every, temperature, full_surveys
):
    for number in range(400):
        size = SQUARE if number % every else WIDE
        (tmp_path / f"{number:04}.jpg").write_bytes(image_bytes(*size))
    samples = wds.DataPipeline(wp.files(tmp_path, shuffle=False), wp.split(), wp.fetch())
    stage = wp.bucket(wp.Buckets.exact(), 4, True, temperature=temperature)
    for loader in ranks(samples.compose(stage), 2, steps=200):
        assert sum(batch[0]["__bucket__"] == WIDE for batch in loader) == 200 // every
        assert assert_balanced(loader)["repeated"] < 20  # without the shape, it would be 40 or 200


@pytest.mark.parametrize("rank", [0, 77, 255] if LONG else [255])
def test_two_samples_feed_256_readers(tmp_path, rank):
    every = write_shards(tmp_path, [2])
    data = samples_of(tmp_path, wds.select(lambda sample: sample["__key__"].endswith("0")))
    assert set(keys(wp.Loader(samples_of(tmp_path), steps=4, rank=rank, world_size=256))) == {
        *every
    }
    assert keys(wp.Loader(data, steps=3, rank=rank, world_size=256)) == every[:1] * 3


def test_a_rare_bucket_takes_samples_from_elsewhere_rather_than_drop_thousands(
    tmp_path, full_surveys
):
    """With by="node", the second node never gets the shard with the portraits."""
    write_tars(tmp_path, [[LANDSCAPE] * 1990 + [PORTRAIT] * 10, [LANDSCAPE] * 2000])
    samples = wds.DataPipeline(wp.shards(tmp_path), wp.split("node"), wp.read_tars())
    data, place = samples.compose(wp.bucket(SDXL, 4, True, 100)), {"ranks_per_node": 1}
    loader, again = (wp.Loader(data, rank=1, world_size=2, **place) for _ in range(2))
    batches = take(stream := iter(loader), 400)
    (tall,) = [batch for batch in batches if batch[0]["__bucket__"] == PORTRAIT]
    assert all(wp.size_of(sample) == PORTRAIT and "__repeat__" in sample for sample in tall)
    assert assert_balanced(loader)["dropped"]["balance"] < 150
    again.load_state_dict(loader.state_dict())
    assert plain(take(again, 500)) == plain(take(stream, 500))


def test_balancing_finds_a_shape_that_this_reader_never_gets(tmp_path):
    write_tars(tmp_path, [[LANDSCAPE] * 90 + [PORTRAIT] * 10, [LANDSCAPE] * 100])
    samples = wds.DataPipeline(wp.shards(tmp_path), wp.split("node"), wp.read_tars())
    data = samples.compose(wp.bucket(SDXL, 4, temperature=float("inf")))
    loader = wp.Loader(data, steps=10, rank=1, world_size=2, ranks_per_node=1)
    assert Counter(wp.size_of(batch[0]) for batch in loader) == {LANDSCAPE: 5, PORTRAIT: 5}
    assert assert_balanced(loader)["repeated"] == 20


def share_of(size, survey):
    counts = counts_of(survey).counts
    return counts.get((None, Shape(*size)), 0) / sum(counts.values())


def test_a_survey_has_no_bias_towards_large_files_or_short_shards(tmp_path, full_surveys):
    def image(height, width):
        return sorted_data.png_header(height, width) + bytes(12_000 if height > width else 0)

    parts = 5 if LONG else 3  # of 2,000 samples each, so that there are more than a survey takes
    write_tars(tmp_path / "within", [[LANDSCAPE] * 1500 + [PORTRAIT] * 500] * parts, image)
    across = [[LANDSCAPE] * 1500 * parts] + [[PORTRAIT] * 25] * 20 * parts
    write_tars(tmp_path / "across", across, image)
    if LONG:
        rng = random.Random(0)
        shuffled = [rng.choices([LANDSCAPE, PORTRAIT], [3, 1], k=2000) for _ in range(5)]
        write_tars(tmp_path / "shuffled", shuffled, image)
    for folder in tmp_path.iterdir():
        assert share_of(PORTRAIT, wp.survey(tars_in(folder))) == pytest.approx(0.25, abs=0.025)


def test_a_survey_sees_all_over_an_index_without_reading_all_its_lists(tmp_path):
    write_tars(tmp_path, [[LANDSCAPE] * 50, [PORTRAIT] * 50])
    for number in range(1000):
        (tmp_path / f"{number}.txt").write_text(f"000{int(number >= 700)}.tar")
    (tmp_path / "root.txt").write_text("{0..999}.txt")
    with Files(tmp_path) as server:
        source = wp.walk_index(f"{server.url}/root.txt")
        survey = wp.survey(wds.DataPipeline(source, wp.read_tars()), n=512)
    assert share_of(PORTRAIT, survey) == pytest.approx(0.3, abs=0.04)
    assert len({request.path for request in server.gets(".txt")}) < 200
