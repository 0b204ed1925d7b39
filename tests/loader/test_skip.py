"""`Loader.skip` must reach the batch that `next` would, and leave out all the work that it can."""

import json
import random

import numpy as np
import pytest
import torch
import webdataset as wds
from PIL import Image

import pipeline as wp
from pipeline.checkpoint.stored import as_gathered_state
from pipeline.checkpoint.tracking import RankState
from pipeline.stages.decoding.decoder import Decoder
from pipeline.stages.reading.fetch import _Fetcher
from pipeline.storage.local import LocalFile
from tests.support.breadth import LONG
from tests.support.data import (
    TABLE,
    assert_balanced,
    encoded,
    image_bytes,
    keys,
    plain,
    ranks,
    samples_of,
    take,
    tar_bytes,
    write_index,
    write_shards,
)
from tests.support.resuming import epochs
from tests.support.servers import Files

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("skip")
    write_shards(folder / "a", [19, 24, 0, 15, 22])
    write_shards(folder / "b", [7, 6], name="b")
    write_index(folder / "a")
    # Their headers are sound, so only decoding shows which of these are broken.
    whole = image_bytes(32, 32)
    broken = {2, 3, 7, 20, 21, 22, 23, 31}
    members = [(f"{n:02}.jpg", whole[:-150] if n in broken else whole) for n in range(60)]
    (folder / "broken").mkdir()
    (folder / "broken" / "0.tar").write_bytes(tar_bytes(members))
    return folder


def augment():
    return wp.decode_images(crop="random", flip=0.5, scale=(0.3, 1))


def roll(sample, rng):
    return sample | {"roll": rng.random()}


def jitter(batch):
    return batch | {"jitter": torch.rand(1), "other": random.random()}


def in_reversed_threes(batches):
    while three := take(batches, 3):
        yield from reversed(three)


def fail_if_high(rolls):
    assert rolls[0] < 0.6
    return rolls


def chain(root, name, passes=None):
    def a(*stages):
        return samples_of(root / "a", wp.shuffle(10), *stages, passes=passes)

    def broken(*stages):
        return samples_of(root / "broken", *stages, passes=passes)

    def addresses(*stages):
        return wds.DataPipeline(wp.shards(root / "a", passes=passes), *stages)

    def by_source():
        other = samples_of(root / "b", wp.bucket(TABLE, 2), augment(), wp.collate(), passes=passes)
        own = a(wp.bucket(TABLE, 3), augment(), wp.collate())
        return wds.DataPipeline(wp.mix({"a": own, "b": other}, on_end="continue"))

    rest = augment(), wp.map_samples(roll), wp.collate()
    synced = wp.bucket(TABLE, 3, sync=True)
    late = wp.bucket(TABLE, global_batch_size=4), wp.split_batches()
    return {
        "bucket": lambda: a(wp.bucket(TABLE, 3, drop_last=True), *rest),
        "sync": lambda: a(synced, *rest, wds.map(jitter)),
        "late": lambda: addresses(wp.read_addresses(), wp.shuffle(30), *late, wp.fetch(), *rest),
        "addresses": lambda: addresses(
            wp.split(), wp.read_addresses(), wp.bucket(TABLE, 3, drop_last=True), wp.fetch(), *rest
        ),
        "by source": by_source,
        "tuples": lambda: a(wp.bucket(TABLE, 2, drop_last=True), *rest, wds.to_tuple("image")),
        "broken pairs": lambda: broken(wp.bucket(TABLE, 2), *rest),
        "broken singles": lambda: broken(wp.bucket(TABLE, 1), *rest),
        "broken first": lambda: broken(wp.decode_images(size=8), wp.batch(2), wp.collate()),
        "broken packed": lambda: broken(wp.batch(2, cost=lambda _: 1), wp.decode_images()),
        "select": lambda: a(wp.bucket(TABLE, 3), *rest, wds.select(lambda b: b["roll"][0] < 0.6)),
        "map to None": lambda: a(
            wp.bucket(TABLE, 3), *rest, wds.map(lambda b: b if b["image"].sum() % 3 else None)
        ),
        "handler": lambda: a(
            wp.bucket(TABLE, 3), *rest, wds.map_dict(wds.ignore_and_continue, roll=fail_if_high)
        ),
        "held": lambda: a(wp.bucket(TABLE, 3), *rest, wp.shuffle(3)),
        "no resume": lambda: a(wp.bucket(TABLE, 3), in_reversed_threes, *rest),
    }[name]()


WITHOUT_DECODING = "bucket", "sync", "late", "addresses", "tuples"
RUN_FOR_REAL = (
    *("broken singles", "broken first", "broken packed"),
    *("select", "map to None", "handler", "held"),
)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", [*WITHOUT_DECODING, "by source", "broken pairs", *RUN_FOR_REAL])
def test_it_reaches_the_batch_that_next_would_and_resumes_from_there(root, name, workers):
    data = chain(root, name)
    options = {"num_workers": workers, "steps": 30, "rank": 1, "world_size": 2}
    if name.startswith("broken"):
        options |= {"rank": 0, "world_size": 1}
    expected = plain(list(wp.Loader(data, **options)))

    loader = wp.Loader(data, **options)
    loader.skip(5)
    batches = iter(loader)
    assert plain(take(batches, 2)) == expected[5:7]
    loader.skip(14)
    resumed = wp.Loader(data, **options)
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert plain(list(batches)) == plain(list(resumed)) == expected[21:]
    assert_balanced(loader)


@pytest.mark.parametrize("name", WITHOUT_DECODING)
def test_it_neither_decodes_nor_fetches(root, name, monkeypatch):
    loader = wp.Loader(chain(root, name), steps=30, rank=1, world_size=2)
    batches = iter(loader)
    next(batches)
    with monkeypatch.context() as patch:
        patch.delattr(Decoder, "convert")
        patch.delattr(_Fetcher, "convert")
        patch.delattr("pipeline.stages.loading_ahead.in_background")
        loader.skip(20)
    assert len(list(batches)) == 9


@pytest.mark.parametrize("workers", [0, 2])
def test_after_read_addresses_it_requests_no_sample(tmp_path, workers):
    def fetched():
        """Opening a shard reads its start, to compare it with the sidecar."""
        return [get for get in server.gets(".tar") if "=0-" not in get.headers["range"]]

    write_shards(tmp_path, [20, 20], padding=70_000)
    write_index(tmp_path)
    with Files(tmp_path) as server:
        data = wds.DataPipeline(
            wp.walk_index(f"{server.url}/index.json"),
            wp.read_addresses(),
            wp.shuffle(30),
            wp.bucket(TABLE, global_batch_size=4),
            wp.split_batches(),
            wp.fetch(),
            wp.decode_images(),
        )
        loader = wp.Loader(data, workers, steps=61)
        loader.skip(60)
        assert not fetched()
        assert len(list(loader)) == 1 and fetched()


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Files that are worth skimming, in every format and state that a folder of photos may have."""
    rng = np.random.default_rng(0)

    def noise(height, width):
        return Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8))

    turned = Image.Exif()
    turned[0x0112] = 6
    frames = {"save_all": True, "append_images": [noise(200, 400)]}
    jpeg, webp = encoded(noise(400, 400), quality=95), encoded(noise(200, 400), "WEBP", lossless=1)
    files = [
        ("jpg", jpeg),
        ("jpg", jpeg[:-9000]),
        ("jpg", encoded(noise(300, 600), quality=95, exif=turned)),
        ("jpg", encoded(noise(400, 200), "PNG")),
        ("jpg", rng.bytes(100_000)),
        ("png", encoded(noise(200, 400), "PNG", exif=turned)),
        ("png", encoded(noise(200, 400), "PNG")[:-9000]),
        ("png", encoded(noise(200, 400), "PNG", **frames)),
        ("webp", webp),
        ("webp", webp[:-9000]),
        ("webp", encoded(noise(200, 400), "WEBP", lossless=1, **frames)),
        *[("jpg", encoded(noise(300, 300 + 20 * more), quality=95)) for more in range(12)],
    ]
    folder = tmp_path_factory.mktemp("large")
    members = [(f"{n}.{extension}", data) for n, (extension, data) in enumerate(files)]
    (folder / "0.tar").write_bytes(tar_bytes(members))
    return folder


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("has_frames", [False, True])
def test_headers_fill_the_same_buckets_and_caps_as_whole_images(
    large, size, has_frames, monkeypatch
):
    if has_frames:
        pytest.importorskip("av")
    table = TABLE.with_frames([1, 2]) if has_frames else TABLE
    batching = wp.shuffle(100, max_bytes=900_000), wp.bucket(table, size, max_bytes=1_000_000)
    data = samples_of(large, *batching, wp.decode_videos() if has_frames else augment())
    # These files are so small that several would fit in one read.
    monkeypatch.setattr("pipeline.storage.reads.windows._LOCAL_WINDOW", 16 << 10)
    loader = wp.Loader(data, steps=30)
    loader.skip(12)
    loader.skip(14)
    assert plain(list(loader)) == plain(list(wp.Loader(data, steps=30))[26:])


def test_on_a_disk_it_reads_only_the_headers_of_large_images(tmp_path, monkeypatch):
    write_shards(tmp_path, [40], shapes=[(900, 900)])
    loader = wp.Loader(samples_of(tmp_path, wp.shuffle(8), wp.bucket(TABLE, 4), augment()))
    lengths = []
    read = LocalFile.read
    monkeypatch.setattr(LocalFile, "read", lambda *given: lengths.append(given[2]) or read(*given))
    loader.skip(3)
    loader.skip(3)
    whole = len(image_bytes(900, 900))
    assert whole not in lengths
    next(iter(loader))
    assert whole in lengths


def test_a_function_before_the_batching_gets_whole_images(large):
    is_odd = wds.select(lambda sample: sum(sample.get("jpg", b"1")[-50:]) % 2)
    by_last_byte = wp.bucket(TABLE, 2, by=lambda sample: sample.get("jpg", b"111")[-3] % 2)
    for stages in (is_odd, wp.bucket(TABLE, 2)), (by_last_byte,):
        data = samples_of(large, *stages, wp.map_samples(roll))
        loader = wp.Loader(data, steps=12)
        loader.skip(9)
        assert plain(list(loader)) == plain(list(wp.Loader(data, steps=12))[9:])


def test_a_state_is_exact_after_the_workers_were_closed_and_started_again(root):
    data = chain(root, "bucket")
    expected = plain(list(wp.Loader(data, steps=30)))
    loader, resumed = wp.Loader(data, steps=10), wp.Loader(data, steps=10)
    list(loader)
    loader.close()
    list(loader)
    resumed.load_state_dict(loader.state_dict())
    assert plain(list(resumed)) == expected[20:]


def test_skipped_samples_are_counted_as_dropped(root):
    loader = wp.Loader(chain(root, "by source"), num_workers=2, steps=10)
    loader.skip(4)
    assert len(list(loader)) == 6
    stats = assert_balanced(loader)
    assert (stats["delivered"], stats["dropped"]) == (15, {"skipped": 10})
    counted = {name: (own["samples"], own["dropped"]) for name, own in stats["sources"].items()}
    assert counted == {"a": (9, 6), "b": (6, 4)}


@pytest.mark.parametrize("workers", [0, 3])
def test_it_goes_on_into_later_epochs(root, workers):
    data = chain(root, "bucket", passes=1)
    unbroken = wp.Loader(data, workers, persistent_workers=True)
    first, second = plain(list(unbroken)), plain(list(unbroken))
    loader = wp.Loader(data, workers, persistent_workers=True)
    seen = []
    for batch in loader:
        seen.append(plain(batch))
        loader.skip(len(first) + 1)
    assert seen == first[:1] and loader.epoch == 1
    assert plain(list(loader)) == second[2:] and loader.epoch == 2


def test_a_skip_past_the_last_step_ends_the_loop_and_shortens_the_next(root):
    data = chain(root, "bucket")
    expected = plain(take(epochs(wp.Loader(data, steps=5)), 15))
    loader = wp.Loader(data, steps=5)
    seen = []
    for batch in loader:
        seen.append(plain(batch))
        if len(seen) == 2:
            loader.skip(6)
    assert seen == expected[:2]
    assert [plain(list(loader)), plain(list(loader))] == [expected[8:10], expected[10:]]


def test_it_skips_in_the_epoch_that_was_chosen(root):
    data = chain(root, "bucket", passes=1)
    unbroken, loader = wp.Loader(data), wp.Loader(data)
    unbroken.set_epoch(4)
    take(loader, 2)
    loader.set_epoch(4)
    loader.skip(3)
    assert keys(loader) == keys(list(unbroken)[3:])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_chain_that_cannot_resume_skips_too(root, workers):
    data = chain(root, "no resume")
    expected = plain(list(wp.Loader(data, workers, steps=12)))
    loader = wp.Loader(data, workers, steps=12)
    loader.skip(3)
    batches = iter(loader)
    assert plain(next(batches)) == expected[3]
    loader.skip(4)
    assert plain(list(batches)) == expected[8:]


def test_a_chain_that_cannot_resume_skips_past_the_end_of_a_loop(root):
    data = chain(root, "no resume", passes=1)
    unbroken = wp.Loader(data)
    first, second = keys(unbroken), list(unbroken)
    loader = wp.Loader(data)
    for _ in loader:
        loader.skip(len(list(wp.Loader(data))) + 1)
    assert keys(loader) == keys(second[2:]) != first
    for _ in loader:
        loader.skip(1)
        break
    assert sorted(keys(loader)) == sorted(first) and loader.epoch == 4


class Swaps(wp.Stage):
    """Keeps a sample in a variable, which shows only once it runs."""

    def run(self, items, context):
        for one in items:
            yield next(items)
            yield one


def test_a_stage_that_turns_out_not_to_resume_gets_the_real_batches(root):
    data = samples_of(root / "a", Swaps(), wp.batch(3), wp.decode_images(size=8), wp.collate())
    loader = wp.Loader(data, steps=9)
    loader.skip(3)
    assert plain(list(loader)) == plain(list(wp.Loader(data, steps=9))[3:])
    assert assert_balanced(loader)["dropped"] == {"skipped": 9}


def test_it_passes_over_batches_that_a_changed_chain_has_sent_back(root):
    data = chain(root, "by source")
    old = wp.Loader(data.compose(wp.shuffle(4)), steps=10)
    take(old, 2)
    unbroken, loader = wp.Loader(data, steps=10), wp.Loader(data, steps=10)
    for each in unbroken, loader:
        each.load_state_dict(old.state_dict(), strict=False)
    loader.skip(1)
    assert plain(list(loader)) == plain(list(unbroken)[1:])


def test_an_interrupted_skip_stays_in_its_epoch(root, monkeypatch):
    data = chain(root, "bucket", passes=1)
    loader = wp.Loader(data)
    record = RankState.record

    def interrupted(state, reports, *rest):
        record(state, reports, *rest)
        if reports:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RankState, "record", interrupted)
        loader.skip(5)
    assert plain(list(loader)) == plain(list(wp.Loader(data))[1:])


@pytest.mark.parametrize("n", [-1, 1.5, None])
def test_a_wrong_number_is_refused(root, n):
    with pytest.raises(wp.PipelineError, match="n must be"):
        wp.Loader(chain(root, "bucket")).skip(n)


def test_an_empty_chain_cannot_be_skipped_for_ever(root):
    data = samples_of(root / "b", wds.select(lambda _: False), wp.batch(2), passes=1)
    with pytest.raises(wp.PipelineError, match=r"nothing, so skip\(\)"):
        wp.Loader(data).skip(1)


@pytest.mark.parametrize("workers", [0, 2])
def test_epoch_is_that_of_the_next_batch(root, workers):
    data = samples_of(root / "b", wp.batch(4), passes=1)
    each = len(list(wp.Loader(data, workers)))
    expected = plain(list(wp.Loader(data, workers, steps=3 * each)))
    loader = wp.Loader(data, workers, steps=3 * each)
    batches = iter(loader)
    for step in range(3 * each):
        state = loader.state_dict()
        assert loader.epoch == step // each
        assert loader.state_dict() == state
        if step in (each - 1, each):
            resumed = wp.Loader(data, workers, steps=3 * each)
            resumed.load_state_dict(state)
            assert resumed.epoch == step // each
        assert plain(next(batches)) == expected[step]


def test_without_steps_epoch_is_that_of_the_running_loop_or_the_next(root):
    loader = wp.Loader(samples_of(root / "b", passes=1))
    assert {loader.epoch for _ in loader} == {0} and loader.epoch == 1
    take(loader, 2)
    assert loader.epoch == 2
    loader.set_epoch(7)
    assert loader.epoch == 7
    for _ in loader:
        loader.set_epoch(3)
        assert loader.epoch == 7
    assert loader.epoch == 3 and {loader.epoch for _ in loader} == {3}


def test_one_rank_of_many_is_rebuilt_from_the_gathered_state(root):
    world_size = 256 if LONG else 40
    data = samples_of(root / "a", wp.shuffle(3), wp.bucket(TABLE, 2), augment(), wp.collate())
    job = ranks(data, world_size, steps=20)
    for loader in job:
        take(loader, 1)
    gathered = as_gathered_state([loader.state_dict()[f"rank_{n}"] for n, loader in enumerate(job)])
    laptop = wp.Loader(data, steps=20, rank=37, world_size=world_size)
    laptop.load_state_dict(gathered)
    laptop.skip(16)
    assert plain(next(iter(laptop))) == plain(take(job[37], 17)[-1])
