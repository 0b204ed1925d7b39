"""`mix`: weights, strategies, nesting, and what happens when a source ends."""

import math
from collections import Counter
from itertools import repeat

import numpy as np
import pytest
import webdataset as wds
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline as wp
from tests.support.breadth import LONG
from tests.support.data import (
    TABLE,
    assert_balanced,
    keys,
    ranks,
    samples_of,
    sized,
    take,
    write_shards,
)
from tests.support.readers import readers
from tests.support.servers import Crowd, Files

ENDLESS = sized(lambda: repeat((8, 8)))


def origins(items):
    return [(item[0] if isinstance(item, list) else item)["__source__"] for item in items]


def mixed(sources, *arguments, **options):
    return wds.DataPipeline(wp.mix(sources, *arguments, **options))


@pytest.fixture
def sources(tmp_path):
    """Builds sources a, b and c, of 12, 24 and 6 samples."""
    for name, counts in (("a", [4] * 3), ("b", [3] * 8), ("c", [6])):
        write_shards(tmp_path / name, counts, name=name)
    return lambda *stages, **options: {
        n: samples_of(tmp_path / n, *stages, **options) for n in "abc"
    }


@settings(max_examples=40 if LONG else 15)
@given(
    st.lists(
        st.sampled_from([0, 1e-4, 0.01, 0.3, 1, 1, 7, 50, 1000]), min_size=1, max_size=60
    ).filter(any)
    | st.lists(st.integers(1, 30), min_size=8, max_size=150),
    st.integers(0, 99),
)
def test_any_thousand_draws_are_within_three_of_the_shares(weights, seed):
    names = [str(number) for number in range(len(weights))]
    data = mixed(dict.fromkeys(names, ENDLESS), dict(zip(names, weights, strict=True)), seed=seed)
    draws = np.eye(len(names))[[*map(int, origins(take(data, 2000)))]].cumsum(axis=0)
    assert np.abs(draws[1000:] - draws[:-1000] - 1000 * np.array(weights) / sum(weights)).max() <= 3


def test_random_draws_are_seeded_coin_flips():
    def drawn(seed):
        data = mixed(dict.fromkeys("abc", ENDLESS), {"a": 3, "b": 0, "c": 1}, "random", seed)
        return "".join(origins(take(data, 4000)))

    assert drawn(0) == drawn(0) != drawn(1)
    assert (
        drawn(0).count("a") == pytest.approx(3000, abs=100)
        and "ccc" in drawn(0)
        and "b" not in drawn(0)
    )


def test_mixing_samples_or_batches(sources):
    together = take(mixed(sources()).compose(wp.bucket(TABLE, 3)), 20)
    assert any(len(set(origins(batch))) > 1 for batch in together)
    one_size = wp.Buckets([(8, 8)])
    own = {
        n: s.compose(wp.bucket(one_size, size), wp.collate())
        for (n, s), size in zip(sources().items(), (2, 3, 1), strict=True)
    }
    apart = Counter("".join(batch["__source__"]) for batch in take(mixed(own), 30))
    assert apart == {"aa": 10, "bbb": 10, "c": 10}


def test_mixes_nest_and_report(sources):
    ours = sources()
    inner = mixed({"b": ours["b"], "stock": ENDLESS}, {"b": 3, "stock": 1})
    loader = wp.Loader(mixed({"a": ours["a"], "inner": inner}), steps=80)
    assert Counter(origins(loader)) == {"a": 40, "inner/b": 30, "inner/stock": 10}
    reported = assert_balanced(loader)["sources"]
    assert list(reported["a"]) == ["wanted", "delivered", "samples", "dropped", "passes"]
    assert list(reported["a"].values()) == [0.5, 0.5, 40, 0, 3]
    assert list(reported["inner/b"].values()) == [0.75, 0.75, 30, 0, 1]
    assert list(reported["inner"].values()) == [0.5, 0.5, 40, 0, 1]


def test_weights_from_sizes():
    sizes = {"a": 900, "b": 100, "c": 0}
    assert wp.weights_by_size(sizes, multipliers={"b": 9}) == pytest.approx(
        {"a": 0.5, "b": 0.5, "c": 0}
    )
    assert wp.weights_by_size(sizes, temperature=2) == pytest.approx({"a": 0.75, "b": 0.25, "c": 0})
    assert wp.weights_by_size(sizes, temperature=math.inf) == {"a": 0.5, "b": 0.5, "c": 0}


@pytest.mark.parametrize("workers", [0, 3])
def test_a_schedule_follows_what_the_rank_has_yielded(sources, workers):
    weights = {"a": [(60, 1), (180, 0)], "b": [(60, 0), (180, 1)], "c": 0}
    loader = wp.Loader(mixed(sources(), weights), workers, steps=240)
    drawn = origins(loader)
    assert set(drawn[:60]) == {"a"} and set(drawn[180:]) == {"b"}
    assert drawn[60:120].count("b") == pytest.approx(15, abs=3)
    assert loader.stats()["sources"]["b"]["wanted"] == 1


@pytest.mark.parametrize(
    ("options", "groups"),
    [
        ({}, [0, 0, 0, 0]),
        ({"strategy": "random"}, [0, 0, 0, 0]),
        ({"strategy": "turn"}, [0, 0, 0, 0]),
        ({"strategy": "staggered"}, [0, 1, 2, 0]),
        ({"strategy": "pinned"}, [0, 1, 2, 0]),
        ({"agree": 2}, [0, 0, 1, 1]),
        ({"strategy": "random", "agree": 1}, [0, 1, 2, 3]),
    ],
)
def test_who_agrees_and_every_source_is_read_whole(sources, options, groups):
    weights = {"a": 2, "b": 5, "c": 1.3}
    runs = [
        origins(take(r, 40)) for r in readers(mixed(sources(), weights, **options), 1, 4, 2)[::2]
    ]
    distinct = list(dict.fromkeys(map(tuple, runs)))
    assert [distinct.index(tuple(run)) for run in runs] == groups
    finite = mixed(sources(passes=1), weights, **options)
    for layout in ((1, 4, 1), (2, 4, 3) if LONG else (2, 4, 2)):
        found = [key for reader in readers(finite, *layout) for key in keys(reader)]
        assert len(found) == len(set(found)) == 42


def test_rotations_count_each_workers_own_draws(sources):
    def drawn(strategy):
        return "".join(
            origins(wp.Loader(mixed(sources(), strategy=strategy), 2, 8, rank=1, world_size=2))
        )

    assert (drawn("turn"), drawn("staggered")) == ("aabbccaa", "bbccaabb")


@pytest.mark.parametrize("strategy", ["weighted", "random", "turn", "staggered", "pinned"])
def test_a_source_without_weight_is_never_opened(folder, strategy):
    data = mixed(
        {"gone": samples_of("/no/such/*.tar"), "a": samples_of(folder)},
        {"gone": 0, "a": 1},
        strategy,
    )
    loader = wp.Loader(data, steps=20)
    assert set(origins(loader)) == {"a"} and loader.state_dict()


def test_when_a_source_ends(sources):
    def drawn(on_end, n=999):
        return take(mixed(sources(passes=1), strategy="turn", on_end=on_end), n)

    assert Counter(origins(drawn("continue"))) == {"a": 12, "b": 24, "c": 6}
    assert Counter(origins(drawn("stop"))) == {"a": 7, "b": 7, "c": 6}
    again = keys(drawn("restart", 144)[1::3])
    assert sorted(again[:24]) == sorted(again[24:]) and again[:24] != again[24:]
    stock = mixed({"s": sized([(8, 8)] * 2)}, on_end="restart")
    assert keys(take(stock, 5)) == ["s0", "s1", "s0", "s1", "s0"]


@pytest.mark.parametrize("passes", [1, None])
def test_an_empty_source_is_named(tmp_path, passes):
    write_shards(tmp_path, [0])
    with pytest.raises(wp.PipelineError, match="'hollow'"):
        take(mixed({"a": ENDLESS, "hollow": samples_of(tmp_path, passes=passes)}), 9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": {"a": 1, "b": 1, "typo": 1}}, "typo"),
        ({"weights": {"a": 1}}, "'b'"),
        ({"weights": {"a": 1, "b": -1}}, "'b'"),
        ({"weights": {"a": math.nan, "b": 1}}, "'a'"),
        ({"weights": {"a": 0, "b": 0}}, "all zero"),
        ({"weights": {"a": [(5, 1), (1, 1)], "b": 1}}, "'a' must increase"),
        ({"strategy": "uniform"}, "uniform"),
        ({"on_end": "loop"}, "loop"),
        ({"strategy": "pinned"}, "never read"),
    ],
)
def test_bad_mixes_are_named(options, message):
    with pytest.raises(wp.PipelineError, match=message):
        take(mixed({"a": ENDLESS, "b": ENDLESS}, **options), 1)


def test_one_split_may_follow_a_mix_of_shards(tmp_path, sources):
    shards = {name: wds.DataPipeline(wp.shards(tmp_path / name, passes=1)) for name in "abc"}
    found = keys(
        b
        for loader in ranks(mixed(shards).compose(wp.split(), wp.read_tars()), 2, num_workers=2)
        for b in loader
    )
    assert len(found) == len(set(found)) == 42


def test_200_sources_start_together_and_share_one_read_ahead_budget(tmp_path, monkeypatch):
    monkeypatch.setenv("WDS_PIPELINE_MAX_READ_AHEAD_BYTES", str(4 << 20))
    write_shards(tmp_path, [40], padding=10_000)
    with Files(tmp_path, latency=0.02) as server:
        server.crowd = Crowd(11, after=2)  # one shard is opened ahead of the rest
        data = mixed({str(number): samples_of(f"{server.url}/000.tar") for number in range(200)})
        stream = iter(data)
        take(stream, 1)
        assert server.crowd.has_formed
        take(stream, 1600)
        # On top of the budget, each open shard reads only its head and one minimal request.
        assert server.bytes_sent < (4 << 20) + 200 * 5 * 65536


def test_sources_are_listed_together(tmp_path):
    write_shards(tmp_path, [2])
    paths = [f"/{n}.txt" for n in range(8)]
    for path in paths:
        (tmp_path / path[1:]).write_text("000.tar")
    for run in (wp.Loader, iter):
        with Files(tmp_path) as server:
            server.crowd = Crowd(8)
            walks = [wp.walk_index(server.url + path) for path in paths]
            take(
                run(mixed({str(n): wds.DataPipeline(walks[n], wp.read_tars()) for n in range(8)})),
                1,
            )
        assert server.crowd.has_formed
        assert sorted(request.path for request in server.requests[:8]) == paths


def test_passes_are_counted_across_epochs(sources):
    loader = wp.Loader(mixed(sources(passes=2)), num_workers=2)
    list(loader), list(loader)
    assert [source["passes"] for source in loader.stats()["sources"].values()] == [4, 4, 4]
