"""Runs a chain on a layout, to resume it on another."""

import json
from itertools import chain, repeat

import pytest

import pipeline as wp
from tests.support.data import assert_balanced, plain, ranks, take


def on_layout(data, world_size, steps, states=None, strict=True, workers=0):
    """Returns each rank's items and final state. `steps` may be a function of the rank."""
    loaders = ranks(data, world_size, num_workers=workers)
    items = []
    for rank, loader in enumerate(loaders):
        if states:
            loader.load_state_dict(states, strict)
        items.append(take(loader, steps(rank) if callable(steps) else steps))
        assert_balanced(loader)
    return items, [loader.state_dict() for loader in loaders]


def in_phases(*phases):
    """Runs each (chain, ranks, steps) from the states of the one before. Returns all samples."""
    samples = []
    states = None
    for data, world_size, steps in phases:
        runs, states = on_layout(data, world_size, steps, states, strict=False)
        samples += [sample for run in runs for sample in run]
    return samples


def skewed(rank):
    return 3 + 9 * rank


def epochs(loader):
    return chain.from_iterable(repeat(loader))


def assert_resumes(data, until, every=1, ahead=5, **options):
    """Resumes every `every` steps, and compares the next `ahead` items with the unbroken run.

    Most resumes load the previous resume's state. Every third step loads the unbroken run's.
    """
    unbroken = wp.Loader(data, **options)
    states = []
    expected = []
    counts = []
    stream = epochs(unbroken)
    for _ in range(until + ahead):
        states.append(unbroken.state_dict())
        expected.append(plain(next(stream)))
        counts.append(assert_balanced(unbroken))
    state = states[0]
    for step in range(0, until, every):
        relay = wp.Loader(data, **options)
        resumed = wp.Loader(data, **options)
        relay.load_state_dict(json.loads(json.dumps(state if step % 3 else states[step])))
        resumed.load_state_dict(relay.state_dict())
        stream = epochs(resumed)
        found = take(stream, every)
        state = resumed.state_dict()
        assert plain(found + take(stream, ahead - every)) == expected[step : step + ahead], step
        stats = resumed.stats()
        assert stats == counts[step + ahead - 1] | {
            "mean_crop": pytest.approx(stats["mean_crop"])
        }, step
