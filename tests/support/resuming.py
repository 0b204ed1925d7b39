"""Runs a chain on a layout, to resume it on another."""

from tests.support.data import assert_balanced, ranks, take


def on_layout(data, world_size, steps, states=None, strict=True, workers=0):
    """Returns each rank's items and final state. `steps` may be a function of the rank."""
    loaders, items = ranks(data, world_size, num_workers=workers), []
    for rank, loader in enumerate(loaders):
        if states:
            loader.load_state_dict(states, strict)
        items.append(take(loader, steps(rank) if callable(steps) else steps))
        assert_balanced(loader)
    return items, [loader.state_dict() for loader in loaders]


def in_phases(*phases):
    """Runs each (chain, ranks, steps) from the states of the one before. Returns all samples."""
    samples, states = [], None
    for data, world_size, steps in phases:
        runs, states = on_layout(data, world_size, steps, states, strict=False)
        samples += [sample for run in runs for sample in run]
    return samples


def skewed(rank):
    return 3 + 9 * rank
