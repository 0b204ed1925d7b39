"""Plain batches, and batches that are packed up to a budget."""

import math
import random
from collections import Counter
from functools import reduce
from itertools import count
from operator import add, itemgetter

import numpy as np
import psutil
import pytest
import torch
import webdataset as wds
from hypothesis import given
from hypothesis import strategies as st

import pipeline as wp
from pipeline.stages.packing import Packer
from tests.support.breadth import LONG
from tests.support.data import (
    TABLE,
    assert_balanced,
    image_bytes,
    in_order,
    keys,
    plain,
    ranks,
    samples_of,
    take,
    write_index,
    write_shards,
)
from tests.support.jobs import source, tokens
from tests.support.servers import Files

COST = itemgetter("cost")


def packer(costs, budget, **options):
    return wp.Loader(source([{"cost": cost} for cost in costs], wp.batch(budget, COST, **options)))


def load(batch, cost=COST):
    return sum(map(cost, batch))


@pytest.mark.parametrize("drop_last", [False, True])
def test_plain_batches_keep_the_order(drop_last):
    loader = wp.Loader(source([{}] * 8, wp.batch(3, drop_last=drop_last)))
    assert ["".join(keys(batch)) for batch in loader] == ["012", "345", "67"][: 3 - drop_last]
    assert assert_balanced(loader)["dropped"] == ({"leftover": 2} if drop_last else {})


def test_the_fix_that_the_error_about_wds_batched_names_resumes(folder):
    loader = wp.Loader(samples_of(folder, wds.to_tuple("txt"), wds.batched(4)), steps=1)
    list(loader)
    with pytest.raises(wp.PipelineError, match=r"wds\.batched .*Use batch\(\) and collate\(\)"):
        loader.state_dict()
    collated = samples_of(folder, wp.shuffle(5), wp.batch(4), wp.collate())
    wp.check_resume(collated, 6 if LONG else 3, num_workers=2)
    wp.check_resume(tuples := samples_of(folder, wds.to_tuple("txt"), wp.batch(4)), 6)
    assert [type(sample) for sample in next(iter(tuples))] == [tuple] * 4


def test_before_the_late_split_the_size_is_that_of_the_global_batch(tmp_path):
    every = write_shards(tmp_path, [13])
    late = in_order(tmp_path).compose(wp.batch(6, drop_last=True), wp.split_batches())
    assert [keys(loader) for loader in ranks(late, 2)] == [
        every[:3] + every[6:9],
        every[3:6] + every[9:12],
    ]
    with pytest.raises(wp.PipelineError, match="drop_last=True"):
        list(ranks(in_order(tmp_path).compose(wp.batch(6), wp.split_batches()), 2)[0])


@pytest.mark.parametrize(
    ("budget", "draw"),
    [
        (4096, lambda rng: rng.randint(16, 1024)),
        (4096, lambda rng: rng.randint(64, 2048)),
        (4096, lambda rng: rng.randint(8, 48) * rng.randint(8, 48)),
        (2048, lambda rng: min(2048, math.ceil(rng.lognormvariate(6, 0.8)))),
        (8192, lambda rng: rng.choice([256, 576, 1024, 2304, 4096]) + rng.randint(5, 77)),
        (16384, lambda rng: rng.randint(900, 1100)),  # like the buckets of one resolution
        (10**7, lambda rng: rng.randint(10**5, 3 * 10**6)),
        (30.0, lambda rng: rng.uniform(0.5, 12)),
        (3000, lambda rng: rng.randint(0, 10)),  # a batch has more samples than the buffer
    ],
)
def test_batches_are_99_percent_full_and_never_over(budget, draw):
    rng = random.Random(0)
    loader = packer([draw(rng) for _ in range(5000 if LONG else 2000)], budget)
    loads = [load(batch) for batch in loader]
    assert max(loads) <= budget and sum(loads[:-1]) / len(loads[:-1]) >= 0.99 * budget
    assert assert_balanced(loader)["fill"] == pytest.approx(sum(loads) / len(loads) / budget)


def image_or_clip(rng):
    """Returns its tokens, and its time, which attention makes grow with their square."""
    tokens = rng.choice([1024, 4096]) if rng.random() < 0.8 else rng.choice([8190, 18720, 32760])
    return tokens, tokens + tokens**2 / 40_000


SEVERAL_COSTS = {
    "images and clips": (65536, image_or_clip),
    "unrelated": (4096, lambda rng: (rng.randint(16, 1024), rng.uniform(16, 1024))),
    "opposed": (8192, lambda rng: (tokens := rng.randint(16, 1024), 1040 - tokens)),
    "one or the other": (4096, lambda rng: rng.sample([0, rng.randint(16, 1024)], 2)),
    "three": (8192, lambda rng: [rng.randint(16, 1024) for _ in range(3)]),
}


@pytest.mark.parametrize("slack", [0.7, 1, 1.4])
@pytest.mark.parametrize("case", SEVERAL_COSTS)
def test_no_budget_is_passed_and_the_one_that_binds_is_97_percent_full(case, slack):
    """With a slack of 1, the budgets take turns to bind. Otherwise one of two always does."""
    first, draw = SEVERAL_COSTS[case]
    rng = random.Random(0)
    costs = [draw(rng) for _ in range(8000 if LONG else 4000)]
    totals = np.sum(costs, axis=0)
    budgets = (first, *(first * slack * totals[1:] / totals[0]))
    loader = packer(costs, budgets)
    batches = list(loader)
    assert sorted(map(int, keys(batches))) == list(range(len(costs)))
    shares = np.array([np.sum(list(map(COST, batch)), axis=0) for batch in batches]) / budgets
    assert shares.max() <= 1 and shares.max(axis=1).mean() >= 0.97
    assert assert_balanced(loader)["fill"] == pytest.approx(shares.max(axis=1).mean())
    if slack != 1 and len(budgets) == 2:
        assert shares.mean(axis=0).max() >= 0.97


@given(st.lists(st.tuples(st.integers(0, 12), st.floats(0, 1.2)), max_size=60), st.integers(1, 12))
def test_a_sample_over_either_budget_is_dropped_and_no_other(costs, buffer):
    loader = packer(costs, (10, 1.0), buffer=buffer)
    batches = list(loader)
    fitting = [at for at, (tokens, time) in enumerate(costs) if tokens <= 10 and time <= 1]
    assert sorted(map(int, keys(batches))) == fitting
    for batch in batches:
        tokens, time = (reduce(add, own) for own in zip(*map(COST, batch), strict=True))
        assert tokens <= 10 and time <= 1
    assert assert_balanced(loader)["dropped"].get("over budget", 0) == len(costs) - len(fitting)


@pytest.mark.parametrize("budgets", [(4096,), (4096, 3000)])
def test_the_work_for_a_batch_does_not_grow_with_the_buffer(budgets):
    """It counts comparisons of costs, which shows a scan that runs in C too."""

    class Counted(float):
        comparisons = 0

        def __lt__(self, other):
            Counted.comparisons += 1
            return float(self) < float(other)

        def __gt__(self, other):
            Counted.comparisons += 1
            return float(self) > float(other)

    def comparisons_with(buffer):
        rng, slots, chooser = random.Random(0), count(), Packer(budgets)

        def top_up():
            while len(chooser.waiting) < buffer:
                chooser.add(next(slots), tuple(Counted(rng.randint(16, 1024)) for _ in budgets))

        top_up()
        Counted.comparisons = 0
        for _ in range(100):
            for _ in chooser.next_batch():
                top_up()
        return Counted.comparisons

    assert 0 < comparisons_with(20_000) < 2 * comparisons_with(200)


def test_a_large_buffer_finds_what_is_not_among_the_oldest():
    batches = packer([(1, 0)] * 900 + [(0, 1)] * 900, (3, 3), buffer=2000)
    assert {len(batch) for batch in batches} == {6}


def test_a_dry_run_counts_the_steps_of_several_budgets(tmp_path):
    write_shards(tmp_path, [300, 300])
    data = samples_of(tmp_path, wp.batch((90, 7), lambda sample: (tokens(sample), 1)), passes=1)
    assert wp.dry_run(data)["steps_per_pass"] == pytest.approx(len(list(data)), rel=0.03)


@given(st.lists(st.integers(0, 120), max_size=80), st.integers(1, 12))
def test_every_sample_goes_out_once_and_soon_or_is_counted(costs, buffer):
    loader, waited = packer(costs, 100, buffer=buffer), {}
    fitting = [str(number) for number, cost in enumerate(costs) if cost <= 100]
    for batch in loader:
        waiting = [key for key in fitting if waited.get(key, 0) is not None]
        assert batch[0]["__key__"] == waiting[0] and load(batch) <= 100
        waited |= {key: waited.get(key, 0) + 1 for key in waiting[:buffer]}
        assert max(waited[key] for key in keys(batch) if key in waited) <= buffer
        waited |= dict.fromkeys(keys(batch))
    stats = assert_balanced(loader)
    assert sorted(waited) == sorted(fitting) and stats["delivered"] == len(fitting)
    assert stats["dropped"].get("over budget", 0) == len(costs) - len(fitting)


def test_a_sample_that_fits_with_no_other_does_not_wait():
    batches = list(packer([50] * 9 + [51] + [50] * 1000, 100))
    assert ["9"] in map(keys, batches[:7])


def test_drop_last_drops_only_a_last_batch_that_is_not_full():
    for costs, kept in (([7, 7, 3, 4], "021"), ([7, 7, 3, 3], "0213")):
        loader = packer(costs, 10, drop_last=True)
        assert "".join(keys(loader)) == kept
        assert assert_balanced(loader)["dropped"].get("leftover", 0) == 4 - len(kept)


def test_ranks_carry_the_same_load(folder):
    data = samples_of(folder, wp.shuffle(30), wp.batch(300, tokens))
    for loader in ranks(data, 3):
        assert all(297 <= load(batch, tokens) <= 300 for batch in take(loader, 20 if LONG else 6))


def test_an_endless_stream_in_which_nothing_fits_is_an_error(tmp_path):
    write_shards(tmp_path, [3])
    with pytest.raises(wp.PipelineError, match="batch drops everything"):
        take(samples_of(tmp_path, wp.batch(1, tokens)), 1)


def test_on_addresses_only_what_is_packed_is_fetched(tmp_path):
    write_shards(tmp_path, [400], padding=20_000)
    write_index(tmp_path)
    with Files(tmp_path) as server:
        addresses = wds.DataPipeline(wp.shards(f"{server.url}/000.tar"), wp.read_addresses())
        loader = wp.Loader(addresses.compose(wp.batch(14, tokens), wp.fetch(concurrency=1)))
        batches = take(loader, 5)
        assert loader.stats()["held"] == 200 and loader.stats()["dropped"]["over budget"] > 50
        assert server.bytes_sent < 20 * 25_000 + 200_000  # read-ahead, shard head and sidecar
    packed = take(in_order(tmp_path).compose(wp.batch(14, tokens)), 5)
    assert keys(batches) == keys(packed) and all("jpg" in s for batch in batches for s in batch)


def test_native_resolutions_come_out_in_lists():
    def patches(sample):
        height, width = wp.size_of(sample)
        return math.prod(TABLE.nearest(height=height, width=width)) // 16

    sizes = [(32, 32), (24, 48), (48, 24)] * 4
    samples = source([{"jpg": image_bytes(*size)} for size in sizes], wp.batch(52, patches))
    decoded = samples.compose(wp.decode_images(size=TABLE))
    batches = list(decoded.compose(wp.collate(stack=False)))
    assert [sum(image[0].numel() // 16 for image in b["image"]) for b in batches] == [52] * 4
    with pytest.raises(wp.PipelineError, match=r"collate\(stack=False\)"):
        list(decoded.compose(wp.collate()))


def test_a_list_of_tensors_from_a_worker_does_not_take_an_open_file_for_each():
    tensors = [
        torch.arange(number * 6).view(number, 2, 3).permute(2, 0, 1) for number in range(200)
    ]
    data = source([{"image": tensor} for tensor in tensors], wp.batch(200), wp.collate(stack=False))
    before = psutil.Process().num_fds()
    (batch,) = wp.Loader(data, 1)
    assert plain(batch["image"]) == plain(tensors) and psutil.Process().num_fds() < before + 50


def test_no_stand_in_takes_a_packed_batch_over_its_budget():
    sound = image_bytes(32, 32)
    images = [(sound, 9), (sound[:-300], 1), (sound[:-300], 10), (b"junk", 1), (sound, 10)]
    samples = [{"jpg": image, "cost": cost} for image, cost in images]
    pack = wp.batch(10, lambda sample: wp.size_of(sample) and sample["cost"])
    loader = wp.Loader(source(samples, pack, wp.decode_images(), wp.collate(stack=False)))
    assert [batch["cost"] for batch in loader] == [[9], [10]]
    assert assert_balanced(loader)["dropped"] == {"broken": 3}


def test_tensors_of_different_types_keep_their_values_in_a_worker():
    samples = [{"mask": torch.tensor([1], dtype=torch.uint8)}, {"mask": torch.tensor([300])}]
    (batch,) = wp.Loader(source(samples, wp.batch(2), wp.collate()), 1)
    assert batch["mask"].tolist() == [[1], [300]]


class squeezed(wp.Stage):
    """Makes two tensors of every four samples. The first counts for all four."""

    def run(self, samples, context):
        for _ in zip(samples, samples, samples, samples, strict=False):
            yield torch.ones(1)
            yield torch.ones(1)


class doubled(wp.Stage):
    def run(self, samples, context):
        for _ in samples:
            yield torch.ones(1)
            yield torch.ones(1)


@pytest.mark.parametrize("stage", [squeezed(), doubled()], ids=["squeezed", "doubled"])
@pytest.mark.parametrize("cost", [None, float])
@pytest.mark.parametrize("drop_last", [False, True])
def test_stats_balance_where_an_item_is_not_one_sample(folder, stage, cost, drop_last):
    loader = wp.Loader(samples_of(folder, stage, wp.batch(5, cost, 6, drop_last), passes=1))
    for _ in loader:
        assert assert_balanced(loader)["delivered"] >= 0
    assert assert_balanced(loader)["held"] == 0


def test_an_error_in_cost_names_the_sample(folder):
    with pytest.raises(KeyError) as caught:
        take(samples_of(folder, wp.batch(9, COST)), 1)
    told = [*caught.value.args, *getattr(caught.value, "__notes__", ())]
    assert "in batch, on sample 's" in str(told)


def test_packing_may_not_drop_after_a_synchronised_bucket(folder):
    class first_of_each(wp.Stage):
        def run(self, batches, context):
            return (sample for (sample,) in batches)

    data = samples_of(folder, wp.bucket(TABLE, 1, True), first_of_each(), wp.batch(1, tokens))
    with pytest.raises(wp.PipelineError, match="batch drops samples after a synchronised"):
        take(wp.Loader(data), 1)


def test_a_users_stage_can_observe(folder):
    class lengths(wp.Stage):
        def run(self, samples, context):
            for sample in samples:
                context.observe("letters", len(sample["txt"]))
                yield sample

    loader = wp.Loader(samples_of(folder, lengths(), passes=1), 2)
    letters = [len(sample["txt"]) for sample in loader]
    assert loader.stats()["observed"] == {"letters": sum(letters) / len(letters)}


def test_another_budget_needs_strict_false_and_loses_nothing(tmp_path):
    every = write_shards(tmp_path, [20, 20])
    old, new = (wp.Loader(samples_of(tmp_path, wp.batch(n, tokens, 9), passes=1)) for n in (40, 25))
    before = take(old, 3)
    with pytest.raises(wp.PipelineError, match="batch: size was 40"):
        new.load_state_dict(old.state_dict())
    new.load_state_dict(old.state_dict(), strict=False)
    after = list(new)
    assert Counter(keys(before + after)) == Counter(every)
    assert max(load(batch, tokens) for batch in after) <= 25


def test_a_survey_leaves_it_out(folder):
    assert wp.survey(samples_of(folder, wp.batch(4)), 30) == wp.survey(samples_of(folder), 30)


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (lambda: [wp.batch(2.5)], "size must be a whole number"),
        (lambda: [wp.batch(0, tokens)], "more than 0"),
        (lambda: [wp.batch(9, "tokens")], "cost must be a function"),
        (lambda: [wp.batch(9, wp.size_of)], r"must return a number .* returned \(\d+, \d+\)"),
        (lambda: [wp.batch(9, lambda _: math.nan)], "returned nan"),
        (lambda: [wp.batch(9, lambda _: -1)], "at least 0"),
        (lambda: [wp.batch((9, 9))], "Several budgets need cost="),
        (lambda: [wp.batch((), tokens)], "more than 0"),
        (lambda: [wp.batch((9, 0), tokens)], "more than 0"),
        (lambda: [wp.batch((9, 9), tokens)], r"must return 2 numbers .* returned \d+"),
        (lambda: [wp.batch((9, 9), lambda _: (1, 1, 1))], "must return 2 numbers"),
        (lambda: [wp.batch((9, 9), lambda _: {1: 5, 2: 5})], "must return 2 numbers"),
        (lambda: [wp.batch((9, 9), lambda _: (1, -1))], "at least 0"),
        (lambda: [wp.batch(2), wp.batch(2)], "takes samples, and got batches"),
        (lambda: [wp.batch(2), wp.collate(), wp.batch(2)], "takes samples, and got a batch"),
        (lambda: [wp.batch(2), wp.bucket(TABLE, 2)], "takes samples, and got batches"),
        (lambda: [wp.batch(40, tokens), wp.split_batches()], r"Use split\(\) instead"),
    ],
)
def test_wrong_uses(folder, stages, message):
    with pytest.raises(wp.PipelineError, match=message):
        take(wp.Loader(in_order(folder).compose(*stages())), 1)
