"""A user's code may draw from the global generators, and still resumes exactly."""

import json
import random
from collections import Counter
from itertools import chain

import numpy as np
import pytest
import torch
import webdataset as wds
from torch.utils.data import DataLoader

import pipeline as wp
from pipeline.interop.global_random import may_draw
from tests.support.breadth import LONG
from tests.support.data import TABLE, keys, plain, ranks, samples_of, take


def numbers():
    return random.random(), float(np.random.randn()), torch.rand(1).item()


def drawn(item, *_):
    if isinstance(item, list):
        return list(map(drawn, item))
    return item | {"draws": numbers()}


def coin(_):
    return random.random() < 0.5


def drawn_rarely(sample):
    return drawn(sample) if sample["__key__"] == "s1-9" else sample


class draws(wp.Stage):
    def run(self, items, context):
        yield from map(drawn, items)

    def restore_sample(self, sample):
        return drawn(sample)


class shuffles(wp.Stage):
    def run(self, items, context):
        held = context.buffer("held")
        for item in items:
            held.append(item)
            if len(held) > 3:
                yield drawn(held.pop(random.randrange(len(held))))
        while held:
            yield drawn(held.pop(random.randrange(len(held))))


class twice(wp.Stage):
    def run(self, items, context):
        held = context.buffer("held")
        while held:
            yield held.pop()
        for item in items:
            held.append(item)
            yield item
            yield held.pop()

    def restore_sample(self, sample):
        return sample


class unbatched(twice):
    def run(self, batches, context):
        held = context.buffer("held")
        for batch in chain([[]], batches):
            for sample in batch:
                held.append(sample)
            while held:
                yield held.pop(0)


def random_size(_):
    return random.choice([(16, 16), (12, 24)])


CHAINS = {
    "map_samples": [wp.map_samples(drawn), wp.shuffle(3)],
    "map": [wds.map(drawn)],
    "map before a buffer": [wds.map(drawn), wp.shuffle(3)],
    "rare draws": [wds.map(drawn_rarely), wp.shuffle(3)],
    "two maps": [wds.map(drawn), wp.shuffle(3), wds.select(coin), wds.map(drawn)],
    "filter": [wds.select(coin), wp.shuffle(3)],
    "map_dict": [wds.map_dict(txt=lambda _: numbers()), wp.shuffle(3)],
    "tuples": [wds.to_tuple("txt"), wds.map_tuple(lambda _: numbers())],
    "held batches": [wp.batch(2), wds.map(drawn), wp.shuffle(2)],
    "collated": [wp.batch(2), wp.collate(["txt"]), wds.map(drawn), wp.shuffle(2)],
    "stage": [draws(), wp.shuffle(3)],
    "stage on batches": [wp.batch(2), draws(), wp.shuffle(2)],
    "stage with a buffer": [wds.map(drawn), shuffles()],
    "by": [wp.bucket(TABLE, 2, by=coin)],
    "size and survey": [wp.bucket(TABLE, 2, True, 8, size=random_size)],
    "cost": [wp.batch(3, lambda _: 1 + random.random(), buffer=4)],
}


def resumed(data, state, **options):
    loader = wp.Loader(data, **options)
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


@pytest.mark.parametrize("name", CHAINS)
def test_a_resume_is_exact(folder, name):
    data = samples_of(folder, *CHAINS[name], passes=1)
    loader, expected, states = wp.Loader(data), [], []
    for item in loader:
        expected.append(plain(item))
        states.append(loader.state_dict())
    last = len(states) - 1
    for step in (0, 5, last - 3, last - 1) if LONG else (5, last - 1):
        assert plain(list(resumed(data, states[step]))) == expected[step + 1 :]


@pytest.mark.parametrize("name", ["two maps", "stage with a buffer"])
def test_a_resume_is_exact_in_workers_which_draw_as_the_trainer_would(folder, name):
    data = samples_of(folder, *CHAINS[name], passes=1)
    loader = wp.Loader(data, num_workers=2)
    take(stream := iter(loader), 7)
    assert plain(list(resumed(data, loader.state_dict(), num_workers=2))) == plain(list(stream))
    assert plain(list(wp.Loader(data, num_workers=1))) == plain(list(wp.Loader(data)))


@pytest.mark.parametrize("name", CHAINS)
def test_the_trainers_generators_are_left_alone(folder, name):
    def trained_on(items):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        return [numbers() for _ in items]

    assert trained_on(wp.Loader(samples_of(folder, *CHAINS[name]), steps=5)) == trained_on(range(5))


def test_they_are_put_back_after_an_error(folder):
    def fails(sample):
        raise ZeroDivisionError(numbers())

    before = random.getstate()
    with pytest.raises(ZeroDivisionError):
        take(wp.Loader(samples_of(folder, wds.map(fails))), 1)
    skipped = wds.map(fails, handler=wds.ignore_and_stop)
    with pytest.warns(UserWarning, match="yielded no sample"):
        assert not list(wp.Loader(samples_of(folder, skipped)))
    assert random.getstate() == before


@pytest.mark.parametrize("name", ["map_samples", "map", "map before a buffer", "stage"])
def test_no_number_comes_again_on_any_reader_or_after_any_resume(folder, name):
    data, found, states = samples_of(folder, *CHAINS[name]), [], None
    for world_size in (2, 3, 1):
        loaders = ranks(data, world_size, steps=40)
        for loader in loaders:
            if states:
                loader.load_state_dict(states)
            found += [number for sample in loader for number in sample["draws"]]
        states = [loader.state_dict() for loader in loaders]
    assert len(set(found)) == len(found) == 6 * 40 * 3
    epochs = wp.Loader(samples_of(folder, *CHAINS[name], passes=1), steps=100)
    assert len({sample["draws"] for sample in epochs}) == 100


def late(folder, *stages):
    batches = wp.bucket(wp.Buckets([(8, 8)]), global_batch_size=2, drop_last=True)
    filtered = wds.DataPipeline(wp.shards(folder, passes=1), wp.read_tars(), wds.select(coin))
    return filtered.compose(batches, wp.split_batches(), *stages)


def test_a_random_filter_before_the_split_is_the_same_on_all_readers(folder):
    alone = sorted(keys(wp.Loader(late(folder))))
    assert sorted(keys(map(list, ranks(late(folder), 2, num_workers=2)))) == alone
    workers = DataLoader(late(folder), batch_size=None, num_workers=2, collate_fn=list)
    assert sorted(keys(workers)) == alone and 10 < len(alone) < 38


def test_workers_that_share_a_state_draw_their_own_numbers_and_resume(folder):
    data = late(folder, wds.map(drawn))
    one, other = ranks(data, 2, num_workers=2)
    first = take(stream := iter(one), 3)
    again = resumed(data, one.state_dict(), rank=0, world_size=2, num_workers=2)
    rest = list(stream)
    assert plain(list(again)) == plain(rest)
    assert max(Counter(batch[0]["draws"] for batch in [*first, *rest, *other]).values()) == 1


def test_copies_of_a_sample_get_their_own_numbers(folder):
    def doubled(samples):
        for sample in samples:
            yield from (sample, sample)

    for stages in ([doubled, wds.map(drawn), wp.shuffle(3)], [twice(), wds.map(drawn)]):
        samples = take(wp.Loader(samples_of(folder, *stages)), 20)
        assert len({sample["draws"] for sample in samples}) == 20
    wp.check_resume(samples_of(folder, twice(), wds.map(drawn)), 5)


def test_held_copies_with_their_own_numbers_are_refused_by_name(folder):
    loader = wp.Loader(samples_of(folder, twice(), wds.map(drawn), wp.shuffle(3)), steps=20)
    assert len({sample["draws"] for sample in loader}) == 20
    with pytest.raises(wp.PipelineError, match=r"twice yields several samples.*expand\(\)"):
        loader.state_dict()


def test_a_stand_in_with_its_own_numbers_is_refused_by_name(folder):
    def break_the_second(sample, rng):
        if sample["__key__"].endswith("1"):
            raise wp.BrokenSample("it is the second")
        return sample

    stages = [wp.batch(2), wp.map_samples(break_the_second), unbatched()]
    loader = wp.Loader(samples_of(folder, *stages, wds.map(drawn), wp.shuffle(3)), steps=20)
    assert len({sample["draws"] for sample in loader}) == 20
    with pytest.raises(wp.PipelineError, match=r"wds\.map draws random numbers"):
        loader.state_dict()


def test_only_a_function_that_cannot_reach_a_generator_goes_unseeded():
    least, transforms = 5, [drawn]

    def imports(sample):
        from random import random

        return random()

    assert not may_draw(lambda s: min(s["height"], s.get("width")) > least and s["txt"].strip())
    assert may_draw(imports) and may_draw(coin) and may_draw(drawn_rarely)
    assert may_draw(lambda s: s["x"].normal_()) and may_draw(lambda s: transforms[0](s))
    assert may_draw(lambda s, f=coin: f(s)) and may_draw(lambda s: [coin(x) for x in s])
    assert may_draw(torch.nn.Dropout())
