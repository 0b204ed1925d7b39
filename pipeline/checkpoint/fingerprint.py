"""What a state remembers of its pipeline, and how two pipelines differ."""

import json
from typing import Any

from pipeline.core.chain import Link, all_links
from pipeline.core.threads import concurrently

# Each stage's name and the arguments that decide the order, sources before what follows them.
Fingerprint = dict[str, dict[str, Any]]


def fingerprint_of(links: list[Link]) -> Fingerprint:
    live = [link for link in all_links(links) if not link.dormant]
    # Describing a source lists its files, and hundreds of them should not take turns.
    descriptions = concurrently(lambda link: link.stage.describe(), live)
    named = {link.name: said for link, said in zip(live, descriptions, strict=True)}
    return json.loads(json.dumps(named))  # type: ignore[no-any-return]


def differences(saved: Fingerprint, current: Fingerprint) -> list[str]:
    found = [f"{name} is gone" for name in saved if name not in current]
    found += [f"{name} is new" for name in current if name not in saved]
    for name in filter(saved.__contains__, current):
        # Only the arguments that the state knows, so that a later release may add some.
        for argument, then in saved[name].items():
            if (now := current[name].get(argument)) != then:
                found.append(f"{name}: {argument} was {then!r} and is {now!r}")
    if not found and list(saved) != list(current):
        found.append(f"the stages were in the order {list(saved)}")
    return found


def with_new_surveys(saved: Fingerprint, current: Fingerprint) -> Fingerprint:
    """`saved`, with today's survey wherever its own was made under older rules for sizes.

    The user has changed nothing there, and cannot make the old survey again.
    """
    return {
        name: then | {"survey": now["survey"]}
        if then.get("survey")
        and (now := current.get(name, {})).get("survey")
        and then.get("size_rules") != now.get("size_rules")
        else then
        for name, then in saved.items()
    }
