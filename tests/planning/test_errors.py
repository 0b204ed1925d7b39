"""`dry_run` raises what the run would raise, and nothing else."""

import multiprocessing
import os
import random
from pickle import PicklingError

import numpy as np
import pytest
import torch
import webdataset as wds

import pipeline as wp
from tests.support.breadth import LONG
from tests.support.data import (
    SHAPES,
    TABLE,
    image_bytes,
    samples_of,
    take,
    tar_bytes,
    write_index,
    write_shards,
)

LATE = [(400, 0), (401, 1)]
BATCHING = (wp.shuffle(20), wp.bucket(TABLE, 4), wp.decode_images(), wp.collate())


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("errors")
    write_shards(root / "web", [30, 31], name="w")
    write_index(root / "web")
    write_shards(root / "wide", [60], [(24, 48)] * 14 + [(32, 32)], name="v")
    write_shards(root / "tall", [60], [(48, 24)] * 14 + [(32, 32)], name="t")
    write_shards(root / "skewed", [60], [(32, 32)] * 8 + [(24, 48), (48, 24)], name="s")
    members = [(f"{number}.jpg", image_bytes(32, 32)[:-400]) for number in range(20)]
    (root / "cut.tar").write_bytes(tar_bytes(members))
    return root


def with_caption(sample):
    return {"caption" if name == "txt" else name: value for name, value in sample.items()}


def mixed(sources, weights=None, *stages, **options):
    return wds.DataPipeline(wp.mix(sources, weights, **options), *stages)


def with_late_source(root, late, *stages):
    return mixed({"web": samples_of(root / "web"), "art": late}, {"web": 1, "art": LATE}, *stages)


def test_a_late_source_whose_fields_differ_fails_beside_the_others(root):
    art = samples_of(root / "web", wds.map(with_caption))
    wp.dry_run(art.compose(*BATCHING))
    data = with_late_source(root, art, *BATCHING)
    assert len(take(wp.Loader(data), 50)) == 50
    with pytest.raises(wp.PipelineError, match=r"collate\(fields=\)") as real:
        take(wp.Loader(data), 200)
    with pytest.raises(real.type, match=r"sources 'art' and 'web': .*caption.*collate\(fields=\)"):
        wp.dry_run(data, world_size=8, num_workers=2)


def test_sources_are_tried_together_even_if_they_share_only_a_rare_shape(root):
    tall = samples_of(root / "tall", wds.map(with_caption))
    with pytest.raises(wp.PipelineError, match="sources 'tall' and 'wide'"):
        wp.dry_run(mixed({"wide": samples_of(root / "wide"), "tall": tall}, None, *BATCHING))


def test_one_odd_source_among_many_is_found_under_the_late_split(root):
    def addresses(*stages):
        return wds.DataPipeline(wp.shards(root / "web"), wp.read_addresses(), *stages)

    sources = {str(n): addresses() for n in range(12)}
    sources["odd"] = addresses(wds.map(lambda sample: sample | {"score": 1}))
    stages = wp.batch(64), wp.split_batches(), wp.fetch(), wp.collate()
    data = mixed(sources, dict.fromkeys(sources, 1) | {"odd": LATE}, *stages)
    with pytest.raises(wp.PipelineError, match=r"'odd'.*score"):
        wp.dry_run(data, world_size=32)


@pytest.mark.parametrize("way", ["by source", "batches", "pinned"])
def test_sources_that_never_share_a_batch_may_differ(root, way):
    sources = {"a": samples_of(root / "web"), "b": samples_of(root / "web", wds.map(with_caption))}
    data = {
        "by source": mixed(sources, None, wp.bucket(TABLE, 4, by="__source__"), wp.collate()),
        "batches": mixed(
            {n: s.compose(wp.batch(4)) for n, s in sources.items()}, None, wp.collate()
        ),
        "pinned": mixed(sources, None, wp.batch(4), wp.collate(), strategy="pinned"),
    }[way]
    assert wp.dry_run(data, world_size=2)["steps_per_pass"] in (15, 16)


def test_a_users_error_keeps_its_type_and_names_the_nested_source(root):
    inner = {
        "old": samples_of(root / "web"),
        "new": samples_of(root / "web", wds.map(with_caption)),
    }
    needs_txt = wp.map_samples(lambda sample, rng: sample | {"length": len(sample["txt"])})
    art = mixed(inner, {"old": 1, "new": LATE})
    with pytest.raises(KeyError, match="txt") as error:
        wp.dry_run(with_late_source(root, art, wp.batch(4), needs_txt))
    assert "In source 'art/new'" in str([error.value, getattr(error.value, "__notes__", "")])


@pytest.mark.filterwarnings("ignore:This reader")
def test_a_late_source_without_sound_data_is_named(root):
    for art, message in [
        (samples_of(root / "cut.tar"), "a broken image"),
        (samples_of(root / "nowhere.tar"), "nowhere.tar"),
        (samples_of(root / "web", wds.select(lambda sample: False)), "is empty"),
    ]:
        with pytest.raises(wp.PipelineError, match=f"In source 'art': .*{message}"):
            wp.dry_run(with_late_source(root, art, *BATCHING))


def test_a_source_that_never_has_a_weight_is_not_opened(root):
    sources = {"web": samples_of(root / "web"), "gone": samples_of(root / "nowhere.tar")}
    found = wp.dry_run(mixed(sources, {"web": 1, "gone": 0}), steps=122)
    assert found["sources"] == {
        "web": {"samples": 61, "passes": 2},
        "gone": {"samples": 0, "passes": 0},
    }


def test_later_stages_see_only_full_batches(root):
    def needs_eight(batch):
        assert batch["image"].shape[0] == 8
        return batch

    stages = wp.bucket(TABLE, 8, drop_last=True), wp.decode_images(), wp.collate()
    wp.dry_run(samples_of(root / "wide", *stages, wds.map(needs_eight), passes=1))


class keeps_a_tuple(wp.Stage):
    def run(self, items, context):
        for item in items:
            context.state["last"] = (1, 2)
            yield item


def failing_chains(root):
    def addresses(*stages, passes=None):
        return wds.DataPipeline(
            wp.shards(root / "web", passes=passes), wp.read_addresses(), *stages
        )

    def web(*stages, **options):
        return samples_of(root / "web", *stages, **options)

    sizes = {(16, 16): 4, (12, 24): 4, (24, 12): 6}
    synced = wp.bucket(TABLE, 2, sync=True)
    rare_drop = wds.select(lambda batch: all(sample["__key__"] != "w1-7" for sample in batch))
    return {
        "has no split": addresses(),
        "of 6 does not divide": addresses(
            wp.bucket(TABLE, global_batch_size=sizes), wp.split_batches()
        ),
        "of 5 does not divide": addresses(wp.batch(8), wp.split_batches(), passes=1),
        "owns no shard": web(by="local_rank"),
        "rank nothing": web(wp.batch(16, drop_last=True), passes=1),
        "data has ended": mixed({"a": web(passes=1), "b": web(passes=1)}, None, synced),
        "would never read": mixed(dict.fromkeys("abcde", web()), strategy="pinned"),
        "out of step": web(synced, rare_drop),
        "cannot resume exactly: wds.shuffle": web(wds.shuffle(5)),
        "JSON would change": web(keeps_a_tuple()),
    }


@pytest.mark.parametrize("number", range(10))
def test_it_raises_the_error_of_the_real_run(root, number):
    message, data = list(failing_chains(root).items())[number]
    with pytest.raises(wp.PipelineError, match=message) as real:
        for rank in (3, 2, 1, 0):
            loader = wp.Loader(data, steps=100, rank=rank, world_size=4, ranks_per_node=4)
            list(loader)
            loader.state_dict()
    with pytest.raises(real.type, match=message):
        wp.dry_run(data, world_size=4, steps=100)


@pytest.mark.parametrize("place", ["alone", "in a late source", "after a mix"])
def test_a_survey_of_other_data_fails_as_it_would_late_in_the_run(root, place):
    web, skewed = samples_of(root / "web"), samples_of(root / "skewed")
    stale = wp.bucket(TABLE, 8, wp.survey(web), 50)
    data = {
        "alone": skewed.compose(stale),
        "in a late source": mixed(
            {"web": web.compose(stale), "art": skewed.compose(stale)}, {"web": 1, "art": LATE}
        ),
        "after a mix": mixed({"skewed": skewed, "web": web}, {"skewed": 9, "web": 1}, stale),
    }[place]
    message = r"has dropped [\d,]+ of the last .* sync=True"
    assert len(list(wp.Loader(data, steps=60, rank=1, world_size=2))) == 60
    wp.dry_run(data, world_size=2, steps=60)
    with pytest.raises(wp.PipelineError, match=message):
        list(wp.Loader(data, steps=2000, rank=1, world_size=2))
    for steps in 2000, None:
        with pytest.raises(wp.PipelineError, match=message):
            wp.dry_run(data, world_size=2, steps=steps)


def test_a_survey_of_other_data_passes_if_borrowing_makes_up_for_it(root):
    stale = wp.bucket(TABLE, 8, wp.survey(samples_of(root / "web")), 50, max_crop=1)
    data = samples_of(root / "skewed", stale)
    assert len(list(wp.Loader(data, steps=1000))) == 1000
    assert wp.dry_run(data, steps=1000)["sources"][""]["samples"] == 60


def test_workers_need_a_split_too(root):
    data = wds.DataPipeline(wp.shards(root / "web"), wp.read_tars())
    assert wp.dry_run(data)["steps_per_pass"] == 61
    with pytest.raises(wp.PipelineError, match="all 2 workers"):
        wp.dry_run(data, num_workers=2)


@pytest.mark.parametrize("name", ["world_size", "num_workers", "steps"])
def test_its_arguments_are_checked(root, name):
    with pytest.raises(ValueError, match=name):
        wp.dry_run(samples_of(root / "web"), **{name: -1})


def test_it_ignores_the_launcher_and_leaves_nothing_behind(root, monkeypatch):
    def draws():
        return random.random(), np.random.rand(), torch.rand(1).item()

    def seed():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    packing = wp.batch(9, cost=lambda sample: 1 + 0 * sum(draws()))
    data = samples_of(root / "web", wp.shuffle(30), packing, by="node")
    before = take(wp.Loader(data), 20)
    monkeypatch.setenv("WORLD_SIZE", "64")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "many")
    variables, children = dict(os.environ), set(multiprocessing.active_children())
    seed()
    expected = draws()
    seed()
    assert wp.dry_run(data, num_workers=2)["steps_per_pass"] == 7
    assert draws() == expected
    assert (dict(os.environ), set(multiprocessing.active_children()) - children) == (
        variables,
        set(),
    )
    monkeypatch.undo()
    assert take(wp.Loader(data), 20) == before


@pytest.mark.parametrize("size", [1, 4])
def test_a_few_broken_samples_do_not_fail_it(tmp_path, size):
    for first in range(0, 10, 1 if LONG else 3):
        images = [image_bytes(*SHAPES[number % 3]) for number in range(60)]
        images[first::10] = [image[:-400] for image in images[first::10]]
        (tmp_path / "0.tar").write_bytes(tar_bytes((f"{n}.jpg", d) for n, d in enumerate(images)))
        stages = wp.bucket(TABLE, size), wp.decode_images(), wp.collate()
        assert wp.dry_run(samples_of(tmp_path, *stages))["steps_per_pass"] == 60 / size


@pytest.mark.filterwarnings("ignore:Got pickle error")
def test_the_measured_worker_starts_as_the_runs_workers_do(root):
    """Under spawn the chain must pickle, but only if the run has workers."""
    data = samples_of(root / "web", wp.shuffle(10), wds.map(lambda sample: sample))
    method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    try:
        assert wp.dry_run(data)["steps_per_pass"] == 61
        with pytest.raises((AttributeError, PicklingError), match="lambda"):
            wp.dry_run(data, num_workers=1)
    finally:
        multiprocessing.set_start_method(method, force=True)


def test_the_start_method_can_still_be_chosen_afterwards(root):
    method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(None, force=True)
    try:
        wp.dry_run(samples_of(root / "web"), num_workers=1)
        assert multiprocessing.get_start_method(allow_none=True) is None
    finally:
        multiprocessing.set_start_method(method, force=True)
