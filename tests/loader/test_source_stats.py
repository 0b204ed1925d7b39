"""`stats()["sources"]` must say what the trainer has received, on any chain and layout."""

import random
from collections import Counter

import pytest
import webdataset as wds

import pipeline as wp
from tests.support.data import (
    TABLE,
    assert_balanced,
    keys,
    ranks,
    samples_of,
    take,
    write_index,
    write_records,
    write_shards,
)

SIZES = {"a": 120, "b": 24}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    for name, size in SIZES.items():
        write_shards(folder / name, [size // 12] * 12, name=name)
        write_index(folder / name)
    return folder


def mixed(root, *stages, inside=(), passes=None, **options):
    sources = {name: samples_of(root / name, *inside, passes=passes) for name in SIZES}
    return wds.DataPipeline(wp.mix(sources, **options), *stages)


def late(root, *stages):
    sources = {
        name: wds.DataPipeline(wp.shards(root / name), wp.read_addresses()) for name in SIZES
    }
    batching = wp.bucket(TABLE, global_batch_size=6), wp.split_batches()
    return wds.DataPipeline(wp.mix(sources), wp.shuffle(100), *batching, *stages)


def column(loader, name):
    return {source: own[name] for source, own in assert_balanced(loader)["sources"].items()}


def total(loaders, name):
    return sum((Counter(column(loader, name)) for loader in loaders), Counter())


def by_source(found):
    return Counter(key[0] for key in found)


def is_kept(sample):
    return not sample["__key__"].endswith("-1")


def test_no_pass_is_complete_just_because_a_buffer_holds_it(root):
    loader = wp.Loader(mixed(root, wp.shuffle(2000)), steps=40)
    assert column(loader, "passes") == column(loader, "samples") == {"a": 0, "b": 0}
    received = by_source(keys(loader))
    assert column(loader, "samples") == received
    assert column(loader, "passes") == {"a": 0, "b": 0}


@pytest.mark.parametrize(
    ("make", "options", "kept"),
    [
        (lambda root: mixed(root), {}, 1),
        (lambda root: mixed(root, wp.shuffle(500)), {}, 1),
        (lambda root: mixed(root, wp.shuffle(200), wp.bucket(TABLE, 4)), {"num_workers": 2}, 1),
        (lambda root: mixed(root, inside=[wp.shuffle(90), wp.batch(3)]), {"world_size": 3}, 1),
        (lambda root: mixed(root, wds.select(is_kept), wp.shuffle(300)), {}, None),
        (late, {"world_size": 2, "num_workers": 2}, 1),
    ],
    ids=["plain", "shuffle", "workers", "ranks", "filter", "late"],
)
def test_passes_follow_the_samples_received(root, make, options, kept):
    world_size = options.pop("world_size", 1)
    sizes = SIZES if kept else {name: size - 12 for name, size in SIZES.items()}
    loaders = ranks(make(root), world_size, steps=60, **options)
    received = Counter()
    for _ in range(8):
        for loader in loaders:
            received += by_source(keys(loader))
        assert total(loaders, "samples") == received
        for name, size in sizes.items():
            passes = total(loaders, "passes")[name] / world_size
            assert received[name] / size - 2 < passes <= received[name] / size
    assert column(loaders[0], "passes")["b"] >= 8


def test_passes_add_up_over_epochs(root, tmp_path):
    write_records(tmp_path / "list.txt", 9)
    (tmp_path / "list.txt").unlink()
    sources = {
        "a": samples_of(root / "a", passes=2),
        "files": wds.DataPipeline(wp.files(tmp_path, passes=1), wp.split()),
        "stock": wds.DataPipeline(lambda: iter([{"__key__": "x"}]), wp.split()),
    }
    loader = wp.Loader(wds.DataPipeline(wp.mix(sources, on_end="continue"), wp.shuffle(50)), 2)
    for epoch in (1, 2, 3):
        list(loader)
        assert column(loader, "passes") == {"a": 2 * epoch, "files": epoch, "stock": epoch}


class InPairs(wp.Stage):
    """Yields pairs of keys, which show no source, and drops what `is_kept` refuses."""

    def run(self, items, context):
        waiting = context.buffer("waiting")
        for sample in items:
            if not is_kept(sample):
                context.drop("unwanted")
                continue
            waiting.append(sample)
            if len(waiting) == 5:
                yield waiting.pop(0)["__key__"], waiting.pop(2)["__key__"]


def only_key(sample):
    return {"__key__": sample["__key__"]}


def broken_unless_kept(sample, rng):
    if not is_kept(sample):
        raise wp.BrokenSample("it is unwanted")
    return sample


@pytest.mark.parametrize(
    ("inside", "after", "keys_in"),
    [
        ([wds.select(is_kept)], [wp.shuffle(30)], keys),
        ([], [wp.shuffle(30), wp.map_samples(broken_unless_kept), wp.batch(3)], keys),
        ([], [wds.select(is_kept), wp.shuffle(30), wp.batch(3), wp.collate()], keys),
        ([], [wds.map(only_key), wds.select(is_kept), wp.batch(3), wp.collate()], keys),
        ([], [InPairs()], lambda pairs: [key for pair in pairs for key in pair]),
        (
            [wds.select(is_kept)],
            [wp.shuffle(30), wp.batch(3), wp.collate(), wds.to_tuple("__key__")],
            lambda batches: [key for (own,) in batches for key in own],
        ),
        (
            [wds.select(is_kept), wds.to_tuple("__key__")],
            [wds.batched(3)],
            lambda batches: [key for (own,) in batches for key in own],
        ),
        (
            [],
            [
                wds.shuffle(20, rng=random.Random(1)),
                wds.select(is_kept),
                wds.to_tuple("__key__"),
                wds.batched(3),
            ],
            lambda batches: [key for (own,) in batches for key in own],
        ),
    ],
    ids=["inside", "broken", "collated", "no label", "own stage", "tuples", "batched", "stock"],
)
def test_samples_are_traced_to_their_source(root, inside, after, keys_in):
    loader = wp.Loader(mixed(root, *after, inside=inside, passes=1, on_end="continue"))
    batches = iter(loader)
    received = by_source(keys_in(take(batches, 7)))
    assert column(loader, "samples") == received
    received += by_source(keys_in(list(batches)))
    assert column(loader, "samples") == received
    assert column(loader, "dropped") == {name: SIZES[name] - received[name] for name in SIZES}


def test_drops_by_bucket_and_at_the_end_of_an_epoch_have_a_source(root):
    batching = wp.shuffle(20), wp.bucket(TABLE, 7, drop_last=True)
    loader = wp.Loader(mixed(root, *batching, passes=1, on_end="continue"))
    received = by_source(keys(loader))
    assert column(loader, "dropped") == {name: SIZES[name] - received[name] for name in SIZES}
    take(loader, 2)
    loader.set_epoch(5)
    take(loader, 1)
    dropped = loader.stats()["dropped"]
    assert set(dropped) == {"leftover", "epoch ended"}
    assert sum(column(loader, "dropped").values()) == sum(dropped.values())


@pytest.mark.parametrize("is_late", [False, True], ids=["early", "late"])
def test_the_counts_go_on_after_a_change_of_layout(root, is_late):
    data = mixed(root, wp.shuffle(40), wp.bucket(TABLE, 3))
    data = (late(root) if is_late else data).compose(wp.map_samples(broken_unless_kept))
    received = Counter()
    states = before = None
    for world_size, workers in (2, 2), (3, 0), (3, 2), (1, 0):
        loaders = ranks(data, world_size, num_workers=workers, steps=8)
        for loader in loaders if states else ():
            loader.load_state_dict(states)
        if before:
            assert [total(loaders, "samples"), total(loaders, "dropped")] == before
        for loader in loaders:
            received += by_source(keys(loader))
            stats = loader.stats()
            assert sum(column(loader, "samples").values()) == stats["delivered"]
            assert sum(column(loader, "dropped").values()) == stats["dropped"]["broken"]
        assert total(loaders, "samples") == received
        assert abs(total(loaders, "passes")["b"] / world_size - received["b"] / SIZES["b"]) < 2
        before = [received.copy(), total(loaders, "dropped")]
        states = [loader.state_dict() for loader in loaders]
    assert column(loaders[0], "passes")["b"] >= 2


def test_a_renamed_source_keeps_its_counts(root):
    old = wp.Loader(mixed(root, inside=[wds.select(is_kept)]), steps=100)
    list(old)
    sources = {name * 2: samples_of(root / name, wds.select(is_kept)) for name in SIZES}
    new = wp.Loader(wds.DataPipeline(wp.mix(sources)), steps=100)
    new.load_state_dict(old.state_dict(), strict=False)
    assert new.stats()["sources"]["bb"] == old.stats()["sources"]["b"]
    assert column(new, "passes")["bb"] == 4


def test_a_chain_that_is_put_into_a_mix_keeps_its_passes(root):
    alone = samples_of(root / "b", wp.shuffle(10))
    old = wp.Loader(alone, steps=100)
    list(old)
    data = wds.DataPipeline(wp.mix({"a": samples_of(root / "a"), "b": alone}))
    new = wp.Loader(data, steps=120)
    new.load_state_dict(old.state_dict(), strict=False)
    assert column(new, "passes") == {"a": 0, "b": 100 // 24}
    list(new)
    assert column(new, "passes") == {"a": 0, "b": 160 // 24}


def test_under_the_late_split_all_ranks_have_the_same_passes(root):
    (alone,), many = ranks(late(root), 1, steps=60), ranks(late(root), 6, steps=60)
    for loader in alone, *many:
        list(loader)
    assert column(alone, "passes")["b"] >= 5
    assert [column(loader, "passes") for loader in many] == [column(alone, "passes")] * 6


def test_passes_do_not_fall_behind_a_filter_that_follows_the_buffer(root):
    loader = wp.Loader(mixed(root, wp.shuffle(300), wds.select(is_kept)), steps=600)
    passes = [column(loader, "passes")["b"] for _ in loader]
    gone = column(loader, "samples")["b"] + column(loader, "dropped")["b"]
    assert passes == sorted(passes) and 0 <= gone // SIZES["b"] - passes[-1] <= 1


def test_the_counts_do_not_depend_on_how_often_they_are_asked_for(root):
    data = mixed(root, wp.shuffle(200), wp.bucket(TABLE, 4), wp.shuffle(3))
    often, seldom = wp.Loader(data, steps=30), wp.Loader(data, steps=30)
    for _ in range(5):
        asked = [often.stats() for _ in often]
        list(seldom)
        assert seldom.stats() == asked[-1]
    assert column(often, "passes")["b"] > 10


def test_a_map_that_shortens_its_batches_drops_samples(root):
    shorten = wds.map(lambda batch: batch[:1])
    loader = wp.Loader(mixed(root, wp.batch(3), shorten, wp.collate()), steps=4)
    assert by_source(keys(loader)) == column(loader, "samples")
    assert loader.stats()["dropped"] == {"wds.map": 8} and total([loader], "dropped").total() == 8


def filtered_before_the_split(root, *stages, passes=1):
    sources = {
        name: wds.DataPipeline(
            wp.shards(root / name, passes=passes), wp.read_addresses(), wds.select(is_kept)
        )
        for name in SIZES
    }
    return wds.DataPipeline(wp.mix(sources, on_end="continue"), *stages)


class PassOn(wp.Stage):
    def run(self, items, context):
        yield from items


@pytest.mark.parametrize(
    ("stages", "workers"),
    [
        ([wp.batch(10), wp.split_batches()], 0),
        ([wp.batch(10), wp.split_batches()], 2),
        ([wp.batch(10), wp.split_batches(), PassOn()], 2),
        ([wp.split(), wp.batch(2)], 2),
    ],
    ids=["late", "late with workers", "late with a state for each worker", "early"],
)
def test_a_sample_that_all_readers_drop_counts_once(root, stages, workers):
    loaders = ranks(filtered_before_the_split(root, *stages), 5, num_workers=workers)
    received = by_source(key for loader in loaders for key in keys(loader))
    assert total(loaders, "samples") == received
    assert total(loaders, "dropped") == {"a": 12, "b": 12}
    assert summed(loaders, "read") == sum(SIZES.values())
    for loader in loaders:
        assert loader.stats()["dropped"] == {"wds.select": total([loader], "dropped").total()}


def summed(loaders, name):
    return sum(assert_balanced(loader)[name] for loader in loaders)


def test_the_repeats_of_a_global_batch_count_once(tmp_path):
    balanced = wp.bucket(TABLE, global_batch_size=6, temperature=9, buffer=30), wp.split_batches()
    write_shards(tmp_path, [40], [(32, 32)] * 8 + [(24, 48), (48, 24)])
    write_index(tmp_path)
    data = wds.DataPipeline(wp.shards(tmp_path), wp.read_addresses(), *balanced)
    alone, many = wp.Loader(data, steps=60), ranks(data, 6, steps=60)
    for loader in alone, *many:
        list(loader)
    stats = alone.stats()
    assert summed(many, "repeated") == stats["repeated"] > 20
    assert summed(many, "read") - summed(many, "held") == stats["read"] - stats["held"]


def test_a_pinned_source_is_dropped_only_by_its_own_ranks(root):
    stages = wp.read_addresses(), wds.select(is_kept), wp.split()
    sources = {name: wds.DataPipeline(wp.shards(root / name, passes=1), *stages) for name in SIZES}
    loaders = ranks(wds.DataPipeline(wp.mix(sources, strategy="pinned")), 4, ranks_per_node=4)
    for loader in loaders:
        list(loader)
    assert total(loaders, "dropped") == {"a": 12, "b": 12}


@pytest.mark.parametrize("saved", ["all states", "one state"])
def test_the_late_split_drops_as_many_as_one_rank_would_on_any_layout(root, saved):
    stages = wp.shuffle(30), wp.batch(30, drop_last=True), wp.split_batches()
    data = filtered_before_the_split(root, *stages, passes=5)
    alone, states = wp.Loader(data, steps=3), None
    for world_size in 3, 5, 2:
        loaders = ranks(data, world_size, steps=3)
        for loader in loaders if states else ():
            loader.load_state_dict(states if saved == "all states" else states[0])
        for loader in alone, *loaders:
            list(loader)
        assert total(loaders, "dropped") == column(alone, "dropped")
        states = [loader.state_dict() for loader in loaders]


def test_what_the_late_split_holds_when_an_epoch_is_given_up_counts_once(root):
    (alone,), many = ranks(late(root), 1), ranks(late(root), 3)
    for loader in alone, *many:
        take(loader, 2)
        take(loader, 1)
    assert total(many, "dropped") == column(alone, "dropped")
    assert total(many, "dropped").total() > 90


def test_a_stock_source_has_its_passes_under_the_late_split_with_a_state_for_each_worker():
    stock = wds.DataPipeline(lambda: iter([{"__key__": str(number)} for number in range(8)]))
    stages = wp.batch(2), wp.split_batches(), PassOn()
    loader = wp.Loader(wds.DataPipeline(wp.mix({"stock": stock}), *stages), 2)
    assert len(list(loader)) == 4
    assert column(loader, "passes") == {"stock": 1}
