"""What a state records of the chain that saved it: its stages' arguments and its sources' lists."""

import base64
import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from pipeline.base.threads import concurrently
from pipeline.chain.declarations import Hashes
from pipeline.chain.links import Link, all_links, routes
from pipeline.chain.position import Position
from pipeline.chain.roles import ListingStage
from pipeline.checkpoint.stored import Checkpoint, Fingerprint

# Stored arguments that change nothing. "size_rules" only explains another difference to a stage.
_IGNORED = ("size_rules", "seed_globals")
# Arguments for which None means "detect it". A run may go on with the value spelt out.
_DETECTED = ("delimiter",)


def fingerprint_of(links: list[Link]) -> Fingerprint:
    live = [link for link in all_links(links) if not link.is_dormant]
    # A source lists its files in config(). With hundreds of sources, that is too slow one by one.
    descriptions = concurrently(lambda link: link.stage.config(), live)
    named = {link.name: config for link, config in zip(live, descriptions, strict=True)}
    return json.loads(json.dumps(named))  # type: ignore[no-any-return]


def differences(saved: Fingerprint, current: Fingerprint) -> list[str]:
    found = [f"{name} is gone" for name in saved if name not in current]
    found += [f"{name} is new" for name in current if name not in saved]
    for name in current:
        # Compare only the saved arguments, so that a later release can add new ones.
        for argument, then in saved.get(name, {}).items():
            now = current[name].get(argument)
            was_detected = then is None and argument in _DETECTED
            if now != then and argument not in _IGNORED and not was_detected:
                found.append(f"{name}: {argument} was {then!r} and is {now!r}")
    if not found and list(saved) != list(current):
        found.append(f"the stages were in the order {list(saved)}")
    return found


def share_of_lists(links: list[Link], position: Position) -> dict[str, Any]:
    """Returns this rank's part of the sources' lists, as `{name: [n, hashes]}`.

    Readers save at different places in a list. If the list then changes, only the old one shows
    which of the entries between those places were still to come, and for whom. So each of n ranks
    stores every n-th entry's hash. Under the late split, one rank's state must have them all.
    """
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
