"""Release 0.1's files must still load, its orders must repeat, and its calls must still work."""

from collections import Counter

import pytest
import webdataset as wds

import pipeline as wp
from tests.support import golden
from tests.support.chains import chains
from tests.support.data import TABLE, assert_balanced, in_order, keys, samples_of
from tests.support.golden import HERE, layout, trace
from tests.support.stored_runs import (
    GOLDEN,
    assert_continued,
    assert_delivers,
    assert_reproduced,
    resumed,
    stored,
)


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("golden")
    golden.unpack(GOLDEN, folder)
    return folder


@pytest.fixture(autouse=True)
def in_the_data_folder(unpacked, monkeypatch):
    monkeypatch.chdir(unpacked)


# Its order is corrected: releases 0.1 and 0.2 moved images to buckets that cropped half of them.
CROPPED_TOO_MUCH = "sync"


@pytest.mark.parametrize("name", stored("runs.json"))
def test_stored_orders_and_states(name):
    data = chains(HERE)[name]
    run = stored("runs.json")[name]
    if name == CROPPED_TOO_MUCH:
        assert_continued(data, run)
    else:
        assert_reproduced(data, run, trace)


def test_max_crop_of_1_gives_the_order_from_before_moves_were_limited():
    samples = samples_of(HERE / "a")
    data = samples.compose(wp.shuffle(6), wp.bucket(TABLE, 3, wp.survey(samples), 8, max_crop=1))
    orders = [list(map(trace, loader)) for loader in layout(data)]
    assert orders == stored("runs.json")[CROPPED_TOO_MUCH]["orders"]


def test_a_stored_scepter_mix():
    assert_reproduced(golden.scepter_job(), stored("scepter_mix.json"), golden.scepter_trace)


@pytest.mark.parametrize("name", stored("finite.json"))
def test_a_stored_state_yields_exactly_the_remaining_samples_on_any_layout(name):
    run = stored("finite.json")[name]
    data = chains(HERE, passes=2)[name]
    for world_size, workers in ((1, 2), (3, 0)):
        assert_delivers(resumed(data, run["states"], world_size, num_workers=workers), run["owed"])


def test_a_checkpoint_from_the_first_examples_loads_with_gather_state():
    """Their own subclass of Loader merged the states of all ranks into one dict."""
    name, run = next(iter(stored("finite.json").items()))
    merged = run["states"][0] | run["states"][1]
    for world_size in (2, 3):
        loaders = resumed(chains(HERE, passes=2)[name], merged, world_size, gather_state=True)
        assert sorted(keys(map(list, loaders))) == run["owed"].split()


def test_a_state_from_before_drop_last_waited_for_whole_batches():
    """Release 0.1 yielded short batches here, so the order is allowed to differ."""
    run = stored("fixed_later.json")["drop_last"]
    loaders = resumed(golden.drop_last_job(), run["states"], 2)
    batches = [batch for loader in loaders for batch in loader]
    seen = Counter(run["seen"]) + Counter(keys(batches))
    leftovers = sum(assert_balanced(loader)["dropped"].get("leftover", 0) for loader in loaders)
    assert {len(batch) for batch in batches} == {5}
    assert max(seen.values()) == 6 and seen.total() + leftovers == 6 * 40


def test_a_state_from_before_xmp_turned_images_upright(caplog):
    """Release 0.1 found the wrong size for these images, so the order is allowed to differ."""
    run = stored("fixed_later.json")["turned"]
    loaders = resumed(golden.turned_job(), run["states"], 2, num_workers=2)
    assert_delivers(loaders, run["owed"])
    assert "survey was" in caplog.text
    again = resumed(golden.turned_job(), run["states"], 2, num_workers=2)
    assert (24, 12) in {batch[0]["__bucket__"] for loader in again for batch in loader}


@pytest.mark.parametrize("name", stored("synced.json"))
def test_a_state_from_before_sync_kept_to_max_crop_and_followed_weights(name):
    """Release 0.1 put samples into the wrong buckets here, so the order is allowed to differ."""
    run = stored("synced.json")[name]
    loaders = resumed(golden.synced_jobs()[name], run["states"], 2, num_workers=2)
    assert_delivers(loaders, run["owed"])
    assert all(set(loader.stats()["dropped"]) <= {"balance"} for loader in loaders)


def test_stored_states_of_ranks_in_different_epochs():
    """Release 0.1 wrote these states, but could not load them on a different layout."""
    run = stored("fixed_later.json")["uneven epochs"]
    rest = keys(map(list, resumed(golden.uneven_epochs_job(), run["states"], 3)))
    assert Counter(run["seen"]) + Counter(rest) == Counter(keys(in_order("a")) * 2)


@pytest.mark.parametrize("folder", sorted(GOLDEN.parent.iterdir()), ids=lambda folder: folder.name)
def test_released_signatures_still_take_every_call(folder):
    current = golden.public_signatures()
    for name, released in stored("interface.json", folder)["signatures"].items():
        assert name in current
        if released is None:
            continue
        by_keyword = ("KEYWORD_ONLY", "VAR_KEYWORD")
        now = current[name]
        positional = [parameter for parameter in released if parameter[1] not in by_keyword]
        assert now[: len(positional)] == positional, name
        assert all(parameter in now for parameter in released), name
        assert all(len(p) == 3 for p in now if p not in released), f"{name} needs a new argument"


@pytest.mark.parametrize("folder", sorted(GOLDEN.parent.iterdir()), ids=lambda folder: folder.name)
def test_released_commands_still_take_every_flag(folder):
    current = golden.command_flags()
    for command, released in stored("interface.json", folder)["flags"].items():
        assert {flag: current[command].get(flag) for flag in released} == released, command


def test_a_stored_index_and_survey(unpacked):
    data = wds.DataPipeline(wp.walk_index(unpacked / "a/index.json", passes=1), wp.read_addresses())
    assert sorted(keys(data.compose(wp.fetch()))) == sorted(keys(in_order(unpacked / "a")))
    assert (
        wp.Survey.load(unpacked / "survey.json")
        == wp.survey(data)
        == wp.survey(in_order(unpacked / "a"))
    )


def test_a_stored_state_keeps_its_count_of_passes():
    """Its two workers have each read two passes of b. It has no counts of samples by source."""
    loader = layout(chains(HERE)["mix of samples"])[0]
    loader.load_state_dict(stored("runs.json")["mix of samples"]["states"][0])
    assert [own["passes"] for own in loader.stats()["sources"].values()] == [0, 2]
    received = Counter(
        sample["__source__"] for _ in range(4) for batch in loader for sample in batch
    )
    sources = loader.stats()["sources"]
    assert {name: own["samples"] for name, own in sources.items()} == received
    assert sources["b"]["passes"] > 2
