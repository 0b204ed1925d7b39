"""The description of a chain that a state stores, and how two such descriptions differ."""

import json
from typing import Any

from pipeline.base.threads import concurrently
from pipeline.chain.links import Link, all_links

# Maps each stage's name to the arguments that decide the order. A mix's sources precede the mix.
Fingerprint = dict[str, dict[str, Any]]
# Stored arguments that change nothing. "size_rules" only explains another difference to a stage.
_IGNORED = ("size_rules", "seed_globals")


def fingerprint_of(links: list[Link]) -> Fingerprint:
    live = [link for link in all_links(links) if not link.is_dormant]
    # A source lists its files in config(). With hundreds of sources, that is too slow one by one.
    descriptions = concurrently(lambda link: link.stage.config(), live)
    named = {link.name: config for link, config in zip(live, descriptions, strict=True)}
    return json.loads(json.dumps(named))  # type: ignore[no-any-return]


def differences(saved: Fingerprint, current: Fingerprint) -> list[str]:
    found = [f"{name} is gone" for name in saved if name not in current]
    found += [f"{name} is new" for name in current if name not in saved]
    for name in filter(saved.__contains__, current):
        # Compare only the saved arguments, so that a later release can add new ones.
        for argument, then in saved[name].items():
            now = current[name].get(argument)
            if now != then and argument not in _IGNORED:
                found.append(f"{name}: {argument} was {then!r} and is {now!r}")
    if not found and list(saved) != list(current):
        found.append(f"the stages were in the order {list(saved)}")
    return found
