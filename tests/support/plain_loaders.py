"""Runs chains without Loader, and compares their items."""

from torch.utils.data import DataLoader


def same(item):
    return item


def as_rank(monkeypatch, rank, world_size=2):
    monkeypatch.setenv("RANK", str(rank))
    monkeypatch.setenv("WORLD_SIZE", str(world_size))


def plainly(data, workers=0):
    return DataLoader(data, batch_size=None, num_workers=workers, collate_fn=same)
