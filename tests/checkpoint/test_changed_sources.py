"""Resuming after a change to the sources, or to the stages before the split."""

import shutil
from collections import Counter

import pytest
import webdataset as wds

import pipeline as wp
from tests.support.chains import is_not_third
from tests.support.data import (
    assert_balanced,
    image_bytes,
    keys,
    ranks,
    samples_of,
    take,
    write_shards,
)
from tests.support.resuming import in_phases, on_layout, skewed

SIZES = {"a": [7] * 17, "b": [5] * 9, "c": [6] * 8}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The shards of all three folders have the same names."""
    root = tmp_path_factory.mktemp("sources")
    for name, counts in SIZES.items():
        write_shards(root / name, counts, name=name)
    return root


def every(*names):
    counts = [(name, *entry) for name in names for entry in enumerate(SIZES[name])]
    return sorted(f"{name}{shard}-{n}" for name, shard, count in counts for n in range(count))


def mix_of_samples(root, sources, weights=None):
    chains = {
        name: samples_of(root / folder, wp.shuffle(5), passes=1) for name, folder in sources.items()
    }
    return wds.DataPipeline(wp.mix(chains, weights))


def mix_of_shards(root, sources, weights=None):
    chains = {name: wp.shards(root / folder, passes=1) for name, folder in sources.items()}
    return wds.DataPipeline(wp.mix(chains, weights), wp.split(), wp.read_tars(interleave=1))


MIXES = pytest.mark.parametrize("mixed", [mix_of_samples, mix_of_shards])
LAYOUTS = pytest.mark.parametrize(("then", "now"), [(1, 1), (2, 2), (2, 3)])


@MIXES
@LAYOUTS
def test_the_only_source_joins_a_mix(root, mixed, then, now):
    alone = samples_of(root / "a", wp.shuffle(5), passes=1)
    samples = in_phases((alone, then, skewed), (mixed(root, {"img": "a", "new": "b"}), now, None))
    assert sorted(keys(samples)) == every("a", "b")


@LAYOUTS
def test_a_source_of_a_mix_goes_on_alone(root, then, now):
    mixed = mix_of_samples(root, {"x": "b", "y": "a"}).compose(wp.shuffle(5))
    alone = samples_of(root / "a", wp.shuffle(5), passes=1)
    samples = in_phases((mixed, then, skewed), (alone, now, None))
    assert sorted(key for key in keys(samples) if key[0] == "a") == every("a")


@MIXES
@LAYOUTS
@pytest.mark.parametrize("names", [{"z": "a", "y": "b"}, {"y": "a", "x": "b"}], ids=["new", "swap"])
def test_a_renamed_source_keeps_its_place(root, mixed, then, now, names):
    old, new = mixed(root, {"x": "a", "y": "b"}), mixed(root, names)
    before, states = on_layout(old, then, skewed)
    between, states = on_layout(new, now, skewed, states, strict=False)
    after, _ = on_layout(new, 2, None, states)
    assert sorted(keys([before, between, after])) == every("a", "b")
    assert all(names[s["__source__"]] == s["__key__"][0] for run in between + after for s in run)


def test_each_rank_recognises_a_renamed_source_from_its_own_state(root):
    before, states = on_layout(mix_of_samples(root, {"x": "a", "y": "b"}), 2, skewed)
    loaders = ranks(mix_of_samples(root, {"y": "a", "z": "b"}), 2)
    for loader, state in zip(loaders, states, strict=True):
        loader.load_state_dict(state, strict=False)
    assert sorted(keys([before, *map(list, loaders)])) == every("a", "b")


def test_a_source_is_recognised_by_its_shards_if_it_is_renamed_moved_and_grown(root, tmp_path):
    shutil.copytree(root / "a", tmp_path / "moved")
    shutil.copy(root / "b/000.tar", tmp_path / "moved/more.tar")
    old, new = mix_of_samples(root, {"x": "a"}), mix_of_samples(tmp_path, {"y": "moved"})
    samples = in_phases((old, 2, skewed), (new, 2, None))
    assert sorted(key for key in keys(samples) if key[0] == "a") == every("a")


@LAYOUTS
def test_other_data_under_an_old_name_starts_from_its_beginning(root, then, now):
    old, new = ({"x": "a", "y": folder} for folder in "bc")
    samples = in_phases(
        (mix_of_samples(root, old), then, skewed), (mix_of_samples(root, new), now, None)
    )
    assert sorted(key for key in keys(samples) if key[0] != "b") == every("a", "c")


@pytest.mark.parametrize(
    "layouts", [(1, 1, 1, 1), (2, 2, 2, 2), (2, 3, 1, 2), (3, 1, 2, 4)], ids=str
)
@pytest.mark.parametrize("name", ["y", "another name"])
def test_a_source_that_is_removed_and_put_back_keeps_its_place(root, layouts, name):
    chains = [{"x": "a", "y": "b"}, {"x": "a"}, {"x": "a"}, {"x": "a", name: "b"}]
    mixes = [mix_of_samples(root, sources) for sources in chains]
    samples = in_phases(*zip(mixes, layouts, (skewed, 2, 3, None), strict=True))
    assert sorted(keys(samples)) == every("a", "b")


@MIXES
def test_a_source_keeps_its_place_through_a_weight_of_0_and_its_removal(root, mixed):
    both = {"x": "a", "y": "b"}
    samples = in_phases(
        (mixed(root, both), 2, skewed),
        (mixed(root, both, {"x": 1, "y": 0}), 3, 14),
        (mixed(root, {"x": "a"}), 2, skewed),
        (mixed(root, both), 2, None),
    )
    assert sorted(keys(samples)) == every("a", "b")


@pytest.mark.parametrize("now", [1, 3])
@pytest.mark.parametrize("splits_samples", [False, True])
def test_the_open_shards_of_a_removed_source_come_back_with_it(root, now, splits_samples):
    def job(**folders):
        mix = wp.mix({name: wp.shards(root / own, passes=1) for name, own in folders.items()})
        stages = [wp.split(), wp.read_tars()]
        return wds.DataPipeline(mix, *(stages[::-1] if splits_samples else stages))

    samples = in_phases(
        (job(x="a", y="b"), 1, 6), (job(x="a"), 2, 3), (job(x="a", z="b"), now, None)
    )
    assert sorted(keys(samples)) == every("a", "b")


def mix_before_a_split(root, sources):
    chains = {
        name: wds.DataPipeline(wp.shards(root / folder, passes=1), wp.read_tars())
        for name, folder in sources.items()
    }
    return wds.DataPipeline(wp.mix(chains), wp.shuffle(6), wp.split())


def mix_of_split_samples(root, sources):
    chains = {
        name: wds.DataPipeline(wp.shards(root / folder, passes=1), wp.read_tars(), wp.split())
        for name, folder in sources.items()
    }
    return wds.DataPipeline(wp.mix(chains))


@pytest.mark.parametrize("layouts", [(1, 1, 1), (2, 2, 2), (2, 3, 1)], ids=str)
def test_whole_batches_come_back_with_a_source_that_splits_them(root, layouts):
    def mixed(folders):
        chains = {
            folder: wds.DataPipeline(
                wp.shards(root / folder, passes=1), wp.read_tars(), wp.batch(3), wp.split()
            )
            for folder in folders
        }
        return wds.DataPipeline(wp.mix(chains), wp.shuffle(6))

    phases = zip(map(mixed, ["ab", "a", "ab"]), layouts, [2, 1, None], strict=True)
    batches = in_phases(*phases)
    assert sorted(keys(batches)) == every("a", "b")
    assert sum(len(batch) != 3 for batch in batches) == 1  # the last of "a"


@pytest.mark.parametrize(
    "mixed", [mix_of_samples, mix_of_shards, mix_before_a_split, mix_of_split_samples]
)
@pytest.mark.parametrize("layouts", [(1, 1, 1), (2, 2, 2), (2, 3, 1)], ids=str)
@pytest.mark.parametrize(("steps_without", "is_batched"), [(0, False), (0, True), (2, True)])
def test_what_had_left_the_mix_comes_back_with_its_source(
    root, mixed, layouts, steps_without, is_batched
):
    later = [wp.shuffle(12), *([wp.batch(2), wp.shuffle(3)] if is_batched else [])]
    both = mixed(root, {"x": "a", "y": "b"}).compose(*later)
    one = mixed(root, {"x": "a"}).compose(*later)
    phases = [(both, layouts[0], 2), (one, layouts[1], steps_without), (both, layouts[2], None)]
    if mixed is mix_of_shards:  # its readers must be brought to one place, as the manual says
        phases.insert(1, (both, 4, 0))
    assert sorted(keys(in_phases(*phases))) == every("a", "b")


def test_open_shards_come_once_if_their_source_is_back_before_any_step(root):
    both, one = mix_of_shards(root, {"x": "a", "y": "b"}), mix_of_shards(root, {"x": "a"})
    for steps in (3, 10):  # in a shard of each source
        samples = in_phases((both, 1, steps), (one, 1, 0), (both, 1, None))
        assert sorted(keys(samples)) == every("a", "b")


def test_a_nested_mix_is_removed_and_put_back(root):
    inner, other = mix_of_shards(root, {"x": "a", "y": "b"}), samples_of(root / "c", passes=1)
    mixes = [{"one": inner, "two": other}, {"two": other}, {"two": other, "three": inner}]
    chains = [wds.DataPipeline(wp.mix(sources)) for sources in mixes]
    samples = in_phases(*zip(chains, (2, 3, 1), (skewed, 2, None), strict=True))
    assert sorted(keys(samples)) == every("a", "b", "c")


@MIXES
@pytest.mark.parametrize("layouts", [(1, 1, 1, 1), (2, 2, 2, 2), (2, 3, 1, 2)], ids=str)
def test_a_nested_mix_that_left_piece_by_piece_is_put_back_whole(root, mixed, layouts):
    whole, part = mixed(root, {"x": "a", "y": "b"}), mixed(root, {"y": "b"})
    other = {"two": samples_of(root / "c", passes=1)}
    mixes = [other | {"one": whole}, other | {"one": part}, other, other | {"one": whole}]
    chains = [wds.DataPipeline(wp.mix(sources)) for sources in mixes]
    samples = in_phases(*zip(chains, layouts, (17, 4, 2, None), strict=True))
    assert sorted(keys(samples)) == every("a", "b", "c")


@LAYOUTS
def test_removed_sources_come_back_together_in_a_nested_mix(root, then, now):
    other = samples_of(root / "c", passes=1)
    nested = wp.mix({"z": other, "both": mix_of_samples(root, {"x": "a", "y": "b"})})
    samples = in_phases(
        (mix_of_samples(root, {"x": "a", "y": "b", "z": "c"}), then, 12),
        (mix_of_samples(root, {"z": "c"}), then, 2),
        (wds.DataPipeline(nested), now, None),
    )
    assert sorted(keys(samples)) == every("a", "b", "c")


@pytest.mark.parametrize("held_later", [0, 20])
def test_the_samples_of_a_removed_source_count_as_dropped_until_it_is_back(root, held_later):
    later = [wp.shuffle(held_later)] if held_later else []
    both = mix_of_samples(root, {"x": "a", "y": "b"}).compose(*later)
    one = mix_of_samples(root, {"x": "a"}).compose(*later)
    delivered = keys(take(first := wp.Loader(both), 6))
    left_the_mix = keys(take(wp.Loader(mix_of_samples(root, {"x": "a", "y": "b"})), 6 + held_later))
    waiting = [key for key in left_the_mix if key.startswith("b") and key not in delivered]
    assert bool(waiting) == bool(held_later)
    (second := wp.Loader(one)).load_state_dict(first.state_dict(), strict=False)
    in_its_own_shuffle = 5
    dropped = assert_balanced(second)["dropped"]
    assert dropped == {"gone on resume": in_its_own_shuffle + len(waiting)}
    (third := wp.Loader(both)).load_state_dict(second.state_dict(), strict=False)
    assert third.stats() == first.stats()


def test_a_source_that_comes_back_leaves_other_losses_counted(root):
    def mixed(*folders):
        chains = {
            "a": samples_of(root / "a", passes=1),
            "b": wds.DataPipeline(wp.shards(root / "b", passes=1), wp.read_tars(), wp.split()),
            "c": samples_of(root / "c", wp.shuffle(5), passes=1),
        }
        return wds.DataPipeline(wp.mix({folder: chains[folder] for folder in folders}))

    _, states = on_layout(mixed(*"abc"), 2, skewed)
    (without := wp.Loader(mixed("a"))).load_state_dict(states, strict=False)
    (back := wp.Loader(mixed(*"ab"))).load_state_dict(without.state_dict(), strict=False)
    assert assert_balanced(back)["dropped"] == {"gone on resume": 2 * 5}  # the shuffles of "c"


def resumed(data, world_size, states):
    loaders = ranks(data, world_size)
    for loader in loaders:
        loader.load_state_dict(states, strict=False)
    return loaders


def gone_in(loaders):
    """Returns the sum over the ranks, whose counters must each be sound."""
    total = 0
    for stats in map(assert_balanced, loaders):
        assert min(stats["read"], stats["held"], *stats["dropped"].values()) >= 0
        total += stats["dropped"].get("gone on resume", 0)
    return total


# The number of ranks with a source, at its removal, while it is away, and at its return.
ABSENCES = pytest.mark.parametrize(
    "layouts",
    [
        (2, 2, 2, 2),
        (2, 2, 2, 3),
        (2, 2, 2, 4),
        (2, 3, 3, 3),
        (3, 3, 2, 2),
        (3, 2, 4, 1),
        (1, 4, 3, 2),
    ],
    ids=str,
)


def away(whole, without, layouts):
    """Returns the keys that are delivered until a source returns, and the states at that point."""
    first, states = on_layout(whole, layouts[0], skewed)
    second, states = on_layout(without, layouts[1], 1, states, strict=False)
    third, states = on_layout(without, layouts[2], 1, states)
    return keys([first, second, third]), states


@ABSENCES
@pytest.mark.parametrize("mixed", [mix_of_samples, mix_of_split_samples])
def test_nothing_is_gone_once_a_source_is_back_on_any_layout(root, mixed, layouts):
    both = mixed(root, {"x": "a", "y": "b"}).compose(wp.shuffle(7))
    seen, states = away(both, mixed(root, {"x": "a"}).compose(wp.shuffle(7)), layouts)
    loaders = resumed(both, layouts[3], states)
    assert gone_in(loaders) == 0
    assert sorted(seen + keys(map(list, loaders))) == every("a", "b")
    assert gone_in(loaders) == 0
    assert not any(loader.stats()["sources"]["y"]["dropped"] for loader in loaders)


@ABSENCES
def test_the_late_split_counts_a_removed_source_once_on_any_layout(root, layouts):
    def job(*names):
        chains = {
            name: wds.DataPipeline(wp.shards(root / name), wp.read_tars(), wp.shuffle(5))
            for name in names
        }
        return wds.DataPipeline(wp.mix(chains), wp.shuffle(7), wp.batch(12), wp.split_batches())

    def gone_while_away_and_after(layouts):
        _, states = on_layout(job("a", "b"), layouts[0], 2)
        _, states = on_layout(job("a"), layouts[1], 1, states, strict=False)
        loaders = resumed(job("a"), layouts[2], states)
        states = [loader.state_dict() for loader in loaders]
        return gone_in(loaders), gone_in(resumed(job("a", "b"), layouts[3], states))

    on_one_rank, _ = gone_while_away_and_after((1, 1, 1, 1))
    assert on_one_rank > 5
    assert gone_while_away_and_after(layouts) == (on_one_rank, 0)


@ABSENCES
def test_what_stays_away_of_a_nested_mix_stays_gone(root, layouts):
    def job(*inner):
        sources = {"a": samples_of(root / "a", passes=1)}
        if inner:
            chains = {name: samples_of(root / name, wp.shuffle(50), passes=1) for name in inner}
            sources["inner"] = wds.DataPipeline(wp.mix(chains))
        return wds.DataPipeline(wp.mix(sources), wp.shuffle(20))

    # Those shuffles hold all of their sources, so no sample is left unread.
    seen, states = away(job("b", "c"), job(), layouts)
    loaders = resumed(job("b"), layouts[3], states)
    states = [loader.state_dict() for loader in loaders]
    missing = set(every("a", "b", "c")) - {*seen, *keys(map(list, loaders))}
    assert {key[0] for key in missing} == {"c"}
    assert gone_in(loaders) == len(missing)

    loaders = resumed(job("b", "c"), 2, states)
    missing = set(every("a", "b", "c")) - {*seen, *keys(map(list, loaders))}
    assert gone_in(loaders) == len(missing)


@ABSENCES
@pytest.mark.parametrize("finished", [1, 4], ids=["on one rank", "on all"])
def test_a_source_that_returns_after_its_epoch_stays_gone(root, layouts, finished):
    def job(*names):
        chains = {name: samples_of(root / name, wp.shuffle(50), passes=1) for name in names}
        return wds.DataPipeline(wp.mix(chains), wp.shuffle(7))

    seen, states = away(job("a", "b"), job("a"), layouts)
    loaders = resumed(job("a"), layouts[3], states)
    for loader in loaders[:finished]:
        list(loader)
    loaders = resumed(job("a", "b"), layouts[3], [loader.state_dict() for loader in loaders])
    missing = set(every("b")) - {*seen, *keys(map(list, loaders[finished:]))}
    assert gone_in(loaders) == len(missing) > 0


@pytest.mark.parametrize("other", ["the same names", "other names", "files"])
@pytest.mark.parametrize("in_a_mix", [False, True])
def test_a_wrong_path_is_refused(root, tmp_path, other, in_a_mix):
    def job(source, *stages):
        chain = wds.DataPipeline(source, wp.split(), *stages)
        return wds.DataPipeline(wp.mix({"x": chain})) if in_a_mix else chain

    _, states = on_layout(job(wp.shards(root / "a"), wp.read_tars()), 2, 3)
    shutil.copy(root / "b/000.tar", tmp_path / "other.tar")
    (tmp_path / "1.jpg").write_bytes(image_bytes(8, 8))
    wrong = job(wp.shards(root / "b" if other == "the same names" else tmp_path), wp.read_tars())
    with pytest.raises(wp.PipelineError, match="saved on other data"):
        on_layout(job(wp.files(tmp_path)) if other == "files" else wrong, 2, 1, states, False)


@pytest.mark.parametrize("change", [{"seed": 1}, {"shuffle": False}])
def test_another_order_of_a_source_is_refused(root, change):
    _, states = on_layout(samples_of(root / "a"), 1, 3)
    with pytest.raises(wp.PipelineError, match="shards cannot resume with different arguments"):
        on_layout(samples_of(root / "a", **change), 1, 1, states, strict=False)


BEFORE_THE_SPLIT = {
    "a smaller buffer": ([wp.shuffle(9)], [wp.shuffle(4)]),
    "a new buffer": ([], [wp.shuffle(4)]),
    "a new filter": ([wp.shuffle(9)], [wds.select(is_not_third), wp.shuffle(9)]),
    "a map is removed": ([wds.map(dict)], []),
}


@pytest.mark.parametrize("change", BEFORE_THE_SPLIT)
def test_a_change_before_the_split(root, change):
    old, new = (
        wds.DataPipeline(wp.shards(root / "a", passes=1), wp.read_tars(), *stages, wp.split())
        for stages in BEFORE_THE_SPLIT[change]
    )
    before, states = on_layout(old, 2, skewed)
    after, _ = on_layout(new, 2, None, states, strict=False)
    assert sorted(keys(after)) == sorted({*keys(ranks(new, 1)[0])} - {*keys(before)})


def test_a_removed_filter_before_the_split_is_refused_if_the_readers_are_apart(root):
    old, new = (
        wds.DataPipeline(wp.shards(root / "a", passes=1), wp.read_tars(), *stages, wp.split())
        for stages in ([wds.select(is_not_third)], [])
    )
    with pytest.raises(wp.PipelineError, match=r"since wds\.select changed"):
        on_layout(new, 2, None, on_layout(old, 2, skewed)[1], strict=False)


@LAYOUTS
def test_new_weights_for_a_mix_of_shards(root, then, now):
    both = {"x": "a", "y": "b"}
    old, new = mix_of_shards(root, both), mix_of_shards(root, both, {"x": 5, "y": 1})
    samples = in_phases((old, then, lambda rank: 3 + 30 * rank), (new, now, None))
    assert sorted(keys(samples)) == every("a", "b")


CURRICULUM = {"x": [(0, 1), (200, 1), (201, 0)], "y": 1}


def test_a_weight_schedule_goes_on_through_the_epochs_of_a_run_with_steps(root):
    data = mix_of_samples(root, {"x": "b", "y": "c"}, CURRICULUM)
    expected = keys(wp.Loader(data, steps=400))
    assert "b" in {key[0] for key in expected[150:190]}
    assert {key[0] for key in expected[210:]} == {"c"}
    found, state = [], None
    for steps in (93, 30, 277):  # the first ends with the last sample of an epoch
        loader = wp.Loader(data, steps=steps)
        if state:
            loader.load_state_dict(state)
        found += keys(loader)
        state = loader.state_dict()
    assert found == expected


def test_ranks_in_different_epochs_of_a_schedule_before_the_split_resume_on_a_new_layout(root):
    weights = {"x": [(0, 9), (60, 1)], "y": 1}
    sources = {name: wp.shards(root / own, passes=1) for name, own in ("xb", "yc")}
    data = wds.DataPipeline(wp.mix(sources, weights), wp.split(), wp.read_tars(interleave=1))
    old = [wp.Loader(data, steps=steps, rank=r, world_size=2) for r, steps in enumerate((20, 160))]
    seen = Counter(keys(map(list, old)))
    new = wp.Loader(data)
    new.load_state_dict([loader.state_dict() for loader in old])
    seen.update(keys(new))
    assert set(seen.values()) == {4}


def test_a_filter_before_the_split_that_changes_under_the_same_name_is_noticed(root):
    def job(removed):
        keep = wds.select(lambda sample: sample["__key__"][-1] not in removed)
        return wds.DataPipeline(wp.shards(root / "a", passes=1), wp.read_tars(), keep, wp.split())

    before, states = on_layout(job(""), 2, skewed)
    with pytest.raises(wp.PipelineError, match=r"wds\.select changed"):
        on_layout(job("3"), 2, None, states, strict=False)
    after, _ = on_layout(job(""), 2, None, states, strict=False)
    assert sorted(keys([before, after])) == every("a")
