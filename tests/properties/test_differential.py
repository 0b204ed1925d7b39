"""Resumes random chains at random steps, and checks the order and the number of samples.

Each seed is a separate test. `make test-long` runs 1,000, and DIFFERENTIAL_SEEDS sets any number.
"""

import json
import os
import random
import re
from collections import Counter
from copy import copy
from itertools import islice
from typing import NamedTuple

import pytest
import webdataset as wds
from torch.utils.data import DataLoader

import pipeline as wp
from pipeline.checkpoint.stored import as_text, decode
from pipeline.stages.bucketing.survey.surveying import survey_chain
from tests.support.breadth import LONG
from tests.support.chains import write_everything
from tests.support.data import assert_balanced, fresh_keys, keys, plain, take
from tests.support.random_jobs import (
    COMES_AND_GOES,
    Builder,
    Job,
    Variant,
    a_shuffle,
    job_that_splits_batches,
    random_job,
    with_batch_stages,
    with_sample_stages,
    write_sorted,
    write_videos,
)

SEEDS = int(os.environ.get("DIFFERENTIAL_SEEDS", 1000 if LONG else 6))
ONCE_FAILED = {6, 36, 155, 306}
ONCE_FAILED_ON_CHANGES = {19, 73, 102, 103, 135, 141, 191, 308, 324, 326, 351, 391, 631}
ONCE_FAILED_ON_WRITING = {11}
ONCE_FAILED_WITH_PARTS = {161}
ONCE_FAILED_WITH_SCENES = {464, 643, 674, 785}
THREADS = random.Random()
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def pytest_generate_tests(metafunc):
    seeds = set(range(SEEDS)) | ONCE_FAILED | ONCE_FAILED_WITH_PARTS | ONCE_FAILED_WITH_SCENES
    if metafunc.function is test_changes_of_the_chain_lose_and_repeat_nothing:
        seeds |= ONCE_FAILED_ON_CHANGES
    if metafunc.function is test_write_stores_each_sample_of_any_chain_once:
        seeds |= ONCE_FAILED_ON_WRITING
    metafunc.parametrize("seed", sorted(seeds))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("everything")
    write_everything(folder)
    write_sorted(folder)
    write_videos(folder)
    return folder


@pytest.fixture(autouse=True)
def shorter_surveys(seed, monkeypatch):
    """`sync=True` surveys 4096 samples of an endless chain, which is this data many times over."""
    keeps_the_default = seed % 10 == 0 or seed in ONCE_FAILED | ONCE_FAILED_ON_CHANGES
    if not keeps_the_default:
        monkeypatch.setattr(survey_chain, "__defaults__", (512,))


@pytest.fixture(autouse=True)
def chains_that_once_failed(seed, monkeypatch):
    if seed in ONCE_FAILED | ONCE_FAILED_ON_CHANGES | ONCE_FAILED_ON_WRITING:
        monkeypatch.setattr("tests.support.random_jobs.HAS_PARTS", False)
    if (
        seed
        in ONCE_FAILED | ONCE_FAILED_ON_CHANGES | ONCE_FAILED_ON_WRITING | ONCE_FAILED_WITH_PARTS
    ):
        monkeypatch.setattr("tests.support.random_jobs.HAS_SCENES", False)


@pytest.fixture(autouse=True)
def changing_threads(seed):
    """Each Loader gets a number of its own, so a resume often differs from the unbroken run."""
    THREADS.seed(seed)


def with_threads(data, threads):
    stages = []
    for stage in data.pipeline:
        if isinstance(stage, wp.decode_images | wp.decode_videos):
            stage = copy(stage)
            stage.threads = threads
        stages.append(stage)
    return wds.DataPipeline(*stages)


class Layout(NamedTuple):
    ranks: int
    workers: int

    @staticmethod
    def random(rng):
        return Layout(rng.randint(1, 3), rng.choice([0, 0, 0, 0, 1, 2, 2, 3]))  # forking is slow

    def loader(self, job, rank, state=None, strict=True, **options):
        data = with_threads(job.data, THREADS.randint(1, 3))
        loader = wp.Loader(data, self.workers, rank=rank, world_size=self.ranks, **options)
        if state is not None:
            loader.load_state_dict(json.loads(json.dumps(state)), strict)
        return loader

    def loaders(self, job, states=None, strict=True):
        return [self.loader(job, rank, states, strict) for rank in range(self.ranks)]


FILTERED = "wds.select", "filtered"
TO_STAY_IN_STEP = "balance", "not in the survey"
END, STARVED = "the end of an iteration", "the error for an empty epoch"


def events(loader):
    """Yields what a training loop sees: the batches, and END after each iteration."""
    while True:
        for batch in loader:
            assert_sources_add_up(assert_balanced(loader))
            yield batch
        assert_balanced(loader)
        yield END


def assert_sources_add_up(stats):
    outermost = [own for name, own in stats["sources"].items() if "/" not in name]
    if outermost:
        assert sum(own["samples"] for own in outermost) == stats["delivered"]
        assert sum(own["dropped"] for own in outermost) == sum(stats["dropped"].values())


def steps_in(stream):
    """Yields the batches, and STARVED if this rank cannot go on.

    In a random job, the next epoch may be empty, or put the ranks out of step, and a buffer may be
    too small for any bucket to fill. A resume must then fail at the same step.
    """
    try:
        yield from (event for event in stream if event is not END)
    except wp.PipelineError as error:
        causes = "gives this rank nothing", "Make the source endless", "drop_last=True, no bucket"
        assert any(cause in str(error) for cause in causes)
        yield STARVED


def batches_among(found):
    return [event for event in found if event is not END]


def epoch_of(loader):
    return decode(loader.state_dict())[0].epoch


def rounded(stats):
    return stats | {"mean_crop": round(stats["mean_crop"], 9)}


def test_a_resume_equals_the_unbroken_run(root, seed):
    rng = random.Random(f"resume {seed}")
    job = random_job(root, rng, rng.random() < 0.3)
    layout = Layout.random(rng)
    steps = rng.choice([None, None, 4]) if layout.ranks == 1 or job.in_step else None
    print(job.story, layout, steps)
    stops = [rng.choice([0, 1, rng.randrange(12), rng.randrange(45)]) for _ in range(3)]
    # The unbroken run keeps its workers, and the resumed runs start new ones for each epoch.
    unbroken = [
        layout.loader(job, rank, steps=steps, persistent_workers=True)
        for rank in range(layout.ranks)
    ]
    streams = [events(loader) for loader in unbroken]
    states = None
    for stop in stops:
        # Each rank resumes from the previous resume's states: either all of them, or only its own.
        relays = [
            layout.loader(job, rank, states and rng.choice([states, states[rank]]), steps=steps)
            for rank in range(layout.ranks)
        ]
        for loader, stream, relay in zip(unbroken, streams, relays, strict=True):
            if steps:  # a state taken at the last step resumes with a whole new iteration
                expected = take(steps_in(stream), stop)
                found = take(steps_in(events(relay)), stop)
            else:
                expected = take(stream, stop)
                found = take(events(relay), stop)
            assert plain(found) == plain(expected)
            if expected and expected[-1] is STARVED:
                return
            assert rounded(relay.stats()) == rounded(loader.stats())
        states = [relay.state_dict() for relay in relays]


def test_a_skip_equals_as_many_steps(root, seed):
    rng = random.Random(f"skip {seed}")
    job = random_job(root, rng, rng.random() < 0.5)
    layout = Layout.random(rng)
    steps = rng.choice([None, 7]) if layout.ranks == 1 or job.in_step else None
    rank = rng.randrange(layout.ranks)
    print(job.story, layout, steps)
    unbroken, loader = (layout.loader(job, rank, steps=steps) for _ in range(2))
    expected, found = steps_in(events(unbroken)), steps_in(events(loader))
    if steps is None and not take(layout.loader(job, rank), 1):
        return  # a skip raises for an empty epoch
    for _ in range(3):
        skipped, taken = rng.choice([1, rng.randrange(12), rng.randrange(45)]), rng.randrange(4)
        batches = take(expected, skipped + taken)
        try:
            loader.skip(skipped)
        except wp.PipelineError as error:
            assert STARVED in batches[:skipped] or "gives this rank nothing" in str(error)
            return
        if rng.random() < 0.3:
            loader = layout.loader(job, rank, loader.state_dict(), steps=steps)
            found = steps_in(events(loader))
        assert plain(take(found, taken)) == plain(batches[skipped:])
        if STARVED in batches:
            return
        assert per_source(loader.stats()) == per_source(unbroken.stats())


def test_threads_change_no_item_count_or_state(root, seed):
    def history(threads):
        rng = random.Random(f"threads {seed}")
        build = Builder(root, rng, rng.random() < 0.5)

        def decoded(make):
            stage = wp.decode_images("random", size=8, flip=0.5, threads=threads)
            return with_sample_stages(make().then(stage), rng)

        def batches():
            return build.batches().then(wp.decode_images("random", threads=threads))

        job = rng.choice(
            [
                lambda: decoded(build.samples),
                lambda: decoded(build.samples).then(wp.batch(3)),
                lambda: build.mixed(lambda: decoded(build.samples)),
                lambda: with_batch_stages(batches(), rng),
                lambda: build.mixed(batches),
            ]
        )()
        layout = Layout.random(rng)
        print(job.story, layout)
        loader = wp.Loader(job.data, layout.workers, rank=0, world_size=layout.ranks)
        seen = []
        # The ends of epochs are limited too, since this rank may get nothing in any of them.
        for batch in islice(steps_in(islice(events(loader), 60)), 30):
            (state,) = decode(loader.state_dict())
            # Before a split, readers count fractions. The order of a sum decides its last bit.
            counts = {name: round(count, 9) for name, count in state.counts.items()}
            seen.append((plain(batch), loader.stats(), counts, as_text(state._replace(counts={}))))
        return seen

    assert history(1) == history(2 + seed % 3)


def per_source(stats):
    """Returns the counts that a skip leaves as they would be."""
    sources = stats["sources"].items()
    return {name: (own["samples"] + own["dropped"], own["passes"]) for name, own in sources}


def after_an_epoch(job, layout):
    """Returns each rank's stats."""
    loaders = layout.loaders(job)
    for loader in loaders:
        list(loader)
    return [assert_balanced(loader) for loader in loaders]


def test_the_ranks_counts_add_up_to_those_of_a_single_reader(root, seed):
    rng = random.Random(f"sums {seed}")
    while (job := random_job(root, rng, is_endless=False)).epoch is None:
        pass
    layout = Layout.random(rng)._replace(ranks=rng.randint(2, 3))
    print(job.story, layout)
    (alone,), each = after_an_epoch(job, Layout(1, 0)), after_an_epoch(job, layout)
    assert sum(own["read"] for own in each) == alone["read"]
    for reason in FILTERED:
        filtered = [own["dropped"].get(reason, 0) for own in (alone, *each)]
        assert filtered[0] == sum(filtered[1:])


def test_a_dry_run_accepts_a_job_that_runs_and_counts_its_samples(root, seed, monkeypatch):
    monkeypatch.setattr("pipeline.planning.dry_run._JOINT_SAMPLES", 512)  # it changes no count
    rng = random.Random(f"dry {seed}")
    job = random_job(root, rng, rng.random() < 0.3)
    layout = Layout.random(rng)
    print(job.story, layout)
    found = wp.dry_run(job.data, world_size=layout.ranks, num_workers=layout.workers)
    samples = sum(own["samples"] for name, own in found["sources"].items() if "/" not in name)
    assert samples > 0
    if job.epoch and not re.search(r" x ([23]|None)", job.story):  # each source has one pass
        assert samples == job.epoch.total()


def by_bucket(loader):
    """Returns how many samples `bucket` or `batch` has dropped."""
    dropped = loader.stats()["dropped"]
    return sum(dropped.get(reason, 0) for reason in ("leftover", *TO_STAY_IN_STEP))


def test_changes_of_layout_lose_and_repeat_nothing(root, seed):
    rng = random.Random(f"elastic {seed}")
    while (job := random_job(root, rng, is_endless=False)).epoch is None:
        pass
    print(job.story)
    seen = Counter()
    lost = 0
    states = None

    def run(loader, events_of):
        nonlocal lost
        before = by_bucket(loader)
        seen.update(fresh_keys(batches_among(events_of(loader))))
        allowed = {*FILTERED, "leftover", *(TO_STAY_IN_STEP if job.is_synced else ())}
        assert set(loader.stats()["dropped"]) <= allowed
        lost += by_bucket(loader) - before

    def some(count):
        def events_of(loader):
            found = []
            stream = events(loader)
            while len(found) < count and sum(event is END for event in found) < 2:
                found.append(next(stream))
            return found

        return events_of

    for _ in range(rng.randint(1, 3)):
        layout = Layout.random(rng)
        stop = rng.choice([0, 2, rng.randrange(30)])
        is_skewed = not job.is_late and rng.random() < 0.5
        loaders = layout.loaders(job, states)
        for loader in loaders:
            run(loader, some(rng.randrange(stop + 1) if is_skewed else stop))
        states = [loader.state_dict() for loader in loaders]
        print(layout, stop, is_skewed, list(map(epoch_of, loaders)))

    layout = Layout.random(rng)
    loaders = layout.loaders(job, states)
    epochs = max(map(epoch_of, loaders)) + 1
    for loader in loaders:
        while epoch_of(loader) < epochs:
            run(loader, list)
        assert assert_balanced(loader)["held"] == 0
    expected = Counter({key: count * epochs for key, count in job.epoch.items()})
    assert not seen - expected
    assert (expected - seen).total() == lost


def shape(batch):
    if isinstance(batch, dict):
        return tuple(batch.get("image", batch.get("video")).shape)
    return len(batch), *{sample["__bucket__"] for sample in batch}


def test_ranks_agree_on_shapes_before_and_after_a_change_of_layout(root, seed):
    rng = random.Random(f"shapes {seed}")
    while not (job := random_job(root, rng, is_endless=True)).in_step:
        pass
    print(job.story)
    states = None
    for _ in range(2):
        layout = Layout.random(rng)._replace(ranks=rng.randint(2, 3))
        steps = rng.randrange(1, 15)
        print(layout, steps)
        loaders = layout.loaders(job, states)
        assert len({tuple(map(shape, take(events(loader), steps))) for loader in loaders}) == 1
        states = [loader.state_dict() for loader in loaders]


def some_steps(job, layout, states, steps, strict=True):
    """Returns each rank's items, and the loaders. It takes none if a rank's epoch would end."""
    loaders = layout.loaders(job, states, strict)
    items = [take(loader, count) for loader, count in zip(loaders, steps, strict=False)]
    if any(map(epoch_of, loaders)):
        return [], layout.loaders(job, states, strict)
    return items, loaders


def test_quick_changes_of_layout_keep_batches_whole_and_ranks_in_step(root, seed):
    rng = random.Random(f"quick {seed}")
    job = job_that_splits_batches(root, rng, is_endless=False)
    print(job.story)
    runs = []
    states = None
    for _ in range(rng.randint(3, 5)):
        layout = Layout(rng.randint(1, 3), rng.choice([0, 0, 0, 0, 2]))
        steps = rng.randrange(3)
        print(layout, steps)
        items, loaders = some_steps(job, layout, states, [steps] * 3)
        runs.append(items)
        states = [loader.state_dict() for loader in loaders]
    runs.append([list(loader) for loader in Layout(rng.randint(1, 3), 0).loaders(job, states)])
    unbroken = list(wp.Loader(job.data))
    assert Counter(fresh_keys(runs)) == Counter(fresh_keys(unbroken))
    for by_rank in runs:
        assert {type(item) for items in by_rank for item in items} <= {type(unbroken[0])}
        if job.is_late:
            assert len({tuple(map(shape, items)) for items in by_rank}) <= 1


# What a resume may refuse, because no state can tell how to go on exactly.
REFUSALS = "is read in slices", "items between those places cannot be found"


def test_changes_of_the_chain_lose_and_repeat_nothing(root, seed):
    rng = random.Random(f"changes {seed}")
    while random_job(root, Variant(chain := rng.random(), 0), is_endless=False).epoch is None:
        pass
    seen = Counter()
    states = None
    layout = Layout.random(rng)
    phases = rng.randint(2, 4)
    for phase in range(phases):
        is_last = phase == phases - 1
        variant = Variant(chain, rng.randrange(100), may_omit=0 < phase < phases - 1)
        job = random_job(root, variant, is_endless=False)
        layout = rng.choice([layout, Layout.random(rng)])
        steps = [rng.randrange(8) for _ in range(3)]
        steps = [steps[0]] * 3 if job.is_late else steps
        print(job.story, layout, steps)
        try:
            items, loaders = some_steps(job, layout, states, [] if is_last else steps, strict=False)
        except wp.PipelineError as error:
            assert any(refusal in str(error) for refusal in REFUSALS)
            return
        seen.update(fresh_keys(list(map(list, loaders)) if is_last else items))
        counted = sum((Counter(assert_balanced(own)["dropped"]) for own in loaders), Counter())
        states = [loader.state_dict() for loader in loaders]
    assert not seen - job.epoch
    missing = [key for key in (job.epoch - seen).elements() if not key.startswith(COMES_AND_GOES)]
    reasons = ["leftover", *TO_STAY_IN_STEP]
    assert len(missing) <= sum(counted[reason] for reason in reasons), (missing, counted)


def test_all_that_has_left_a_mix_is_delivered_though_its_sources_end(root, seed):
    rng = random.Random(f"ending {seed}")
    left_the_mix = set()
    chain = rng.random()
    on_end = rng.choice(["continue", "stop"])
    fading = rng.choice([1, [(0, 1), (rng.randint(2, 30), 0)]])
    is_batched = rng.random() < 0.3

    def note(item):
        left_the_mix.update(keys([item]))
        return item

    def job_of(variant):
        sources = {}
        for name in "ab":
            samples = wds.DataPipeline(wp.shards(root / name, passes=1), wp.split(), wp.read_tars())
            source = with_sample_stages(Job(samples, None, name), variant)
            sources[name] = (source.then(wp.batch(2)) if is_batched else source).data
        mix = wp.mix(sources, {"a": fading, "b": 1}, on_end=on_end)
        return Job(wds.DataPipeline(mix, wds.map(note)), None, "").then(a_shuffle(variant))

    seen = []
    states = None
    layout = Layout(rng.randint(1, 3), 0)
    for _ in range(rng.randint(1, 3)):
        job = job_of(Variant(chain, rng.randrange(100)))
        noted = set(left_the_mix)
        items, loaders = some_steps(job, layout, states, [rng.randrange(1, 6)] * 3, strict=False)
        if not items:
            left_the_mix &= noted
        seen += keys(items)
        states = [loader.state_dict() for loader in loaders]
        layout = rng.choice([layout, Layout(rng.randint(1, 3), 0)])
    seen += keys(map(list, layout.loaders(job_of(Variant(chain, 1)), states, strict=False)))
    assert sorted(seen) == sorted(left_the_mix)


def as_it_is(item):
    return item


def outcome(loader):
    """Returns the first items, then "starved" if drop_last left too little data for a batch."""
    items = []
    try:
        items.extend(islice(loader, 40))
    except wp.PipelineError as error:
        assert "with drop_last=True" in str(error)
        items.append("starved")
    return plain(items)


def test_a_plain_dataloader_gives_what_loader_gives(root, seed, monkeypatch):
    rng = random.Random(f"plain {seed}")
    job = random_job(root, rng, rng.random() < 0.5)
    layout = Layout.random(rng)
    print(job.story, layout)
    rank = rng.randrange(layout.ranks)
    monkeypatch.setenv("RANK", str(rank))
    monkeypatch.setenv("WORLD_SIZE", str(layout.ranks))
    data = with_threads(job.data, THREADS.randint(1, 3))
    found = DataLoader(data, batch_size=None, num_workers=layout.workers, collate_fn=as_it_is)
    assert outcome(found) == outcome(layout.loader(job, rank))


def test_write_stores_each_sample_of_any_chain_once(root, tmp_path, seed):
    rng = random.Random(seed)
    job = random_job(root, rng, is_endless=rng.random() < 0.3)
    if not isinstance(next(iter(wp.Loader(job.data)), {}), list):
        is_collated = "collate" in job.story
        job = job if is_collated else job.then(wp.batch(3))

    def labelled(batch):
        if isinstance(batch, dict):
            assert not (batch["__filler__"].any() or batch["__repeat__"].any())
            batch = [{"__key__": key} for key in batch["__key__"]]
        assert not any("__filler__" in own or "__repeat__" in own for own in batch)
        return {"own": keys(batch)}

    def written_by(layout, name, ranks):
        url = tmp_path / name / "{shard}.jsonl"
        options = {"num_workers": layout.workers, "world_size": layout.ranks}
        data = with_threads(job.data, THREADS.randint(1, 3))
        return sum(wp.write(data, url, labelled, rank=r, **options)["written"] for r in ranks)

    def rows_in(name):
        paths = sorted((tmp_path / name).rglob("*.jsonl"))
        return [sorted(path.read_text().splitlines()) for path in paths]

    shards = written_by(Layout(1, 0), "alone", [0])
    first, second = Layout.random(rng), Layout.random(rng)
    some = rng.sample(range(first.ranks), rng.randint(1, first.ranks))
    in_two_runs = written_by(first, "shared", some) + written_by(
        second, "shared", range(second.ranks)
    )
    assert in_two_runs == shards and rows_in("shared") == rows_in("alone"), job.story
    rows = [json.loads(line) for lines in rows_in("shared") for line in lines]
    assert all(row["key"] == row["own"] for row in rows)
    assert all(len(set(lines)) == len(lines) for lines in rows_in("shared")), job.story
    assert wp.count(tmp_path / "shared/index.json") == len(rows)
    if job.epoch is not None:
        dropped = json.loads((tmp_path / "shared/index.json").read_text()).get("dropped", {})
        missing = job.epoch.keys() - {row["key"] for row in rows}
        assert {row["key"] for row in rows} <= job.epoch.keys(), job.story
        unforeseen = [n for why, n in dropped.items() if why not in FILTERED]
        assert len(missing) <= sum(unforeseen), job.story
