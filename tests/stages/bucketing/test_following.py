"""The schedule of buckets follows a mix's weights as they change."""

import json
import math
from functools import partial
from itertools import product, repeat

import pytest
import webdataset as wds

import pipeline as wp
from tests.support.breadth import LONG
from tests.support.data import SHAPES, TABLE, assert_balanced, ranks, sized, take, write_shards

_, WIDE, TALL = SHAPES
RAMP = {"tall": 1, "wide": [(0, 0), (5000, 0), (6000, 1)]}
SWAP = {"tall": [(600, 1), (700, 0)], "wide": [(600, 0), (700, 1)]}


def mixed(weights, sources=None):
    sources = sources or {
        "tall": sized(partial(repeat, TALL)),
        "wide": sized(partial(repeat, WIDE)),
    }
    return wds.DataPipeline(wp.mix(sources, weights))


def own_share(batches):
    """Returns the share of samples that are in their own bucket and are not repeats."""
    samples = [sample for batch in batches for sample in batch]
    is_wide = [(s["__source__"].endswith("wide"), s["__bucket__"] == (12, 24)) for s in samples]
    repeats = sum("__repeat__" in sample for sample in samples)
    return (sum(source == bucket for source, bucket in is_wide) - repeats) / len(samples)


def wide_share(batches):
    return sum(batch[0]["__bucket__"] == (12, 24) for batch in batches) / len(batches)


@pytest.mark.filterwarnings("error")
def test_a_shape_that_comes_in_later_gets_its_own_bucket():
    samples = mixed(RAMP)
    batches = take(samples.compose(wp.shuffle(200), wp.bucket(TABLE, 8, wp.survey(samples))), 1200)
    assert wide_share(batches[:625]) == 0 and wide_share(batches[750:]) == pytest.approx(0.5, 0.01)
    assert own_share(batches) == 1


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    write_shards(folder / "tall", [40] * 4, shapes=[TALL], name="t")
    write_shards(folder / "wide", [40] * 4, shapes=[WIDE], name="w")
    return folder


def sources(root, *split):
    return {name: wds.DataPipeline(wp.shards(root / name), *split, wp.read_tars()) for name in SWAP}


def is_even(sample):
    return sample["__key__"][0] == "w" or sample["__key__"][-1] in "02468"


def early(root):
    return mixed(SWAP, sources(root, wp.split()))


# Each chain, with the number of samples that one of two ranks has delivered at clock 650.
CHAINS = {
    "split in the sources": (early, 650),
    "split after the mix": (lambda root: mixed(SWAP, sources(root)).compose(wp.split()), 325),
    "filter after the mix": (lambda root: early(root).compose(wds.select(is_even)), 330),
    "in a mix": (lambda root: mixed(None, {"inner": early(root)}), 650),
    "beside another source": (
        lambda root: mixed(None, {"inner": early(root), "tall": sources(root, wp.split())["tall"]}),
        1300,
    ),
}


def job(samples, **options):
    return samples.compose(wp.bucket(TABLE, 4, wp.survey(samples, 400), 20, **options))


SOME_JOBS = [("split after the mix", 2), ("filter after the mix", 0), ("beside another source", 0)]


@pytest.mark.parametrize(("name", "workers"), list(product(CHAINS, [0, 2])) if LONG else SOME_JOBS)
def test_ranks_agree_and_keep_pace_with_the_mix(root, name, workers):
    make, turn = CHAINS[name]
    runs = [take(own, turn // 2) for own in ranks(job(make(root)), 2, num_workers=workers)]
    assert len({tuple(batch[0]["__bucket__"] for batch in run) for run in runs}) == 1
    for run in runs:
        assert wide_share(run[: turn // 5]) == 0 and wide_share(run[turn // 3 :]) > 0.45
        assert own_share(run) > 0.95


def test_each_source_of_a_mix_of_batches_follows_its_own_weights(root):
    batches = take(wp.Loader(mixed(None, {"only": job(early(root))})), 300)
    assert own_share(batches) > 0.99 and wide_share(batches[200:]) == 1


def test_balanced_buckets_follow_too(root):
    weights = {"tall": 1, "wide": [(600, 0), (700, 0.5), (2000, 0.5), (2100, 0)]}
    data = job(mixed(weights, sources(root, wp.split())), temperature=math.inf)
    first, second = ranks(data, 2)
    run = take(first, 600)
    others = [batch[0]["__bucket__"] for batch in take(second, 600 if LONG else 200)]
    assert others == [batch[0]["__bucket__"] for batch in run[: len(others)]]
    shares = [wide_share(run[start:stop]) for start, stop in ((0, 150), (180, 340), (420, 600))]
    assert shares == pytest.approx([0, 0.5, 0], abs=0.01)


@pytest.mark.parametrize("change", ["layout", "batch size", "weights"])
def test_the_clock_continues_after_a_change(root, change):
    samples = early(root)
    workers = 2 if LONG or change == "batch size" else 0
    first = job(mixed({"tall": 1, "wide": 0.01}, sources(root, wp.split())))
    before = ranks(first if change == "weights" else job(samples), 2, num_workers=workers)
    states = []
    for loader in before:
        take(loader, 140)
        states.append(loader.state_dict())
    stage = wp.bucket(TABLE, 5 if change == "batch size" else 4, wp.survey(samples, 400), 20)
    loaders = ranks(samples.compose(stage), 3 if change == "layout" else 2, num_workers=workers)
    for rank, loader in enumerate(loaders):
        loader.load_state_dict(states if change == "layout" else states[rank], strict=False)
    runs = [take(loader, 100) for loader in loaders]
    assert len({tuple(batch[0]["__bucket__"] for batch in run) for run in runs}) == 1
    assert wide_share(runs[0][:6]) < 0.2 and wide_share(runs[0][45:]) == 1
    assert own_share(runs[0]) > 0.9 and assert_balanced(loaders[0])


def test_a_survey_keeps_sources_apart_only_if_weights_change(tmp_path):
    for weights, names in ((RAMP, ["tall", "wide"]), ({"tall": 1, "wide": 3}, [])):
        (survey := wp.survey(mixed(weights), 100)).save(path := tmp_path / "survey.json")
        assert wp.Survey.load(path) == survey
        assert list(json.loads(path.read_text()).get("sources", ())) == names


def test_a_survey_of_other_sources_is_an_error(root):
    stage = wp.bucket(TABLE, 4, wp.survey(mixed(RAMP), 100))
    other = mixed({"new": [(0, 1), (9, 2)]}, {"new": sized([TALL])})
    with pytest.raises(ValueError, match="has not seen the source 'new'"):
        list(other.compose(stage))


def without_source(sample):
    return {name: value for name, value in sample.items() if name != "__source__"}


@pytest.mark.parametrize("why", ["an old survey", "a lost label", "a mix of shards"])
def test_weights_that_cannot_be_followed_are_refused(root, why):
    samples = mixed(SWAP).compose(wds.map(without_source))
    if why == "a mix of shards":
        samples = mixed(SWAP, {name: wp.shards(root / name) for name in SWAP})
        samples = samples.compose(wp.read_tars())
    survey = wp.survey(sized([TALL]) if why == "an old survey" else samples, 100)
    with pytest.raises(wp.PipelineError, match="saw only the start of the weight schedule"):
        take(samples.compose(wp.bucket(TABLE, 8, survey)), 1)
    assert take(samples.compose(wp.bucket([(8, 8)], 8, survey)), 1)  # one size serves any weights
