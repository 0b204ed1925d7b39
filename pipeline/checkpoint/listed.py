"""The sources' lists, as states keep them.

Readers save at different places in a list. If the list then changes, only the old one shows which
of the entries between those places were still to come, and for whom. So each rank stores every n-th
entry's hash, and the states of all n ranks have the whole list.
"""

import base64
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from pipeline.chain.declarations import Hashes, ListingStage
from pipeline.chain.links import Link, routes
from pipeline.chain.position import Position
from pipeline.checkpoint.stored import Checkpoint


def share_of_lists(links: list[Link], position: Position) -> dict[str, Any]:
    """Returns `{name: [n, hashes]}`. Under the late split, one rank's state must have them all."""
    rank, ranks = (0, 1) if links[-1].shares_state else (position.rank, position.world_size)
    shares = {}
    for link, *_ in routes(links):
        if isinstance(link.stage, ListingStage) and not link.is_dormant:
            hashes = link.stage.listed()[rank::ranks].astype("<u8")
            shares[link.name] = [ranks, base64.b64encode(hashes.tobytes()).decode()]
    return shares


def whole_lists(checkpoints: Iterable[Checkpoint]) -> dict[str, Hashes]:
    """Returns the lists of which these states have every share."""
    shares: dict[tuple[str, int], dict[int, Hashes]] = defaultdict(dict)
    for checkpoint in checkpoints:
        for name, (ranks, text) in checkpoint.lists.items():
            hashes = np.frombuffer(base64.b64decode(text), "<u8")
            shares[name, ranks][checkpoint.rank % ranks] = hashes
    lists = {}
    for (name, ranks), by_rank in shares.items():
        if len(by_rank) == ranks:
            lists[name] = np.empty(sum(map(len, by_rank.values())), np.uint64)
            for rank, hashes in by_rank.items():
                lists[name][rank::ranks] = hashes
    return lists
