"""The counters behind `Loader.stats`, and how a sample is traced to its source."""

from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from pipeline.base.sample import SOURCE, address_of, is_shard

# A counter's name is a string, or a tuple such as ("dropped", reason). Counters are summed across
# reports, except that a pair that starts with LARGEST keeps its maximum. States store these names.
Counts = dict[Any, float]
LARGEST = "largest"
OBSERVED, OBSERVATIONS = "observed", "observations"  # a mean's sum and its count
STAND_INS = "stand-ins"
# Each of these is followed by the name of a source, and DROPPED_FROM then by the reason.
DRAWN_FROM, DELIVERED_FROM, DROPPED_FROM = "source", "delivered from", "dropped from"
# Fractions of counts that several readers make alike. See `shared_counts.py`.
SHARED, SHARED_DROPS = "shared", "shared drops"  # followed by a counter, or a source and a reason
# These three make up a source's completed passes. See `checkpoint/passes.py`.
EARLIER_PASSES, FIRST_PASS, LEFT_BUFFERS = "earlier passes", "first pass", "left the buffers"
PASSES_READ = "passes"  # only in the states of release 0.2 and earlier
BY_SOURCE = (
    *(DRAWN_FROM, DELIVERED_FROM, DROPPED_FROM, SHARED_DROPS),
    *(EARLIER_PASSES, FIRST_PASS, LEFT_BUFFERS, PASSES_READ),
)

INHERITED = "inherited"  # what a change of layout has added to `samples_passed`
SKIPPED = "skipped"
GONE_ON_RESUME = "gone on resume"
GONE = ("dropped", GONE_ON_RESUME)

_MOST_UNLABELLED = 1 << 20  # an opaque stage may drop samples, whose sources are then never claimed


def count_by_source(counts: Counts, counter: str, sources: Iterable[str]) -> None:
    """`sources` has an entry for each sample that came from a mix."""
    for source in sources:
        counts[counter, source] += 1


def count_dropped(counts: Counts, reason: str, samples: int, sources: Iterable[str]) -> None:
    counts["dropped", reason] += samples
    for source in sources:
        if source:
            counts[DROPPED_FROM, source, reason] += 1


def dropped_in(counts: Counts) -> dict[str, int]:
    return {key[1]: int(n) for key, n in counts.items() if key[0] == "dropped" and n}


def samples_passed(counts: Counts) -> float:
    """Returns a number that grows with every step, alike on all ranks that are in step."""
    passed = counts.get("delivered", 0) + counts.get(("dropped", SKIPPED), 0)
    return passed - counts.get(INHERITED, 0)


def sources_in(item: Any) -> list[str]:
    """Returns the source of each sample in an item, as far as the item shows it."""
    if isinstance(item, list):
        return [source for member in item for source in sources_in(member)]
    if not isinstance(item, dict) or is_shard(item):
        return []
    label = item.get(SOURCE)
    if isinstance(label, list):
        return [source for source in label if source]
    if label:
        return [label]
    address = address_of(item)
    return [address[0].source] if address else []


class Unlabelled:
    """The sources of one reader's samples that no longer show theirs, as after `wds.to_tuple`.

    A stage that may remove labels notes what it takes, and strikes off what its output shows. The
    rest is claimed when samples without a label are delivered or dropped.
    """

    def __init__(self) -> None:
        self._sources: deque[str] = deque(maxlen=_MOST_UNLABELLED)  # the newest first

    def note(self, sources: Iterable[str]) -> None:
        self._sources.extendleft(sources)

    def strike_off(self, sources: Iterable[str]) -> None:
        for source in sources:
            with suppress(ValueError):  # the stage has yielded a sample twice
                self._sources.remove(source)

    def claim(self, samples: int, newest: bool = False) -> list[str]:
        take = self._sources.popleft if newest else self._sources.pop
        return [take() for _ in range(min(samples, len(self._sources)))]
