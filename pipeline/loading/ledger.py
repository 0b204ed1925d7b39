"""The trainer's copy of its readers' states, as of the last batch that it received."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from pipeline.core.stage import Counts, Report, Saved

# One reader's state: each stream's, by name.
ReaderState = dict[str, Saved]


class Mirror:
    """One reader's state, kept up to date from its reports."""

    def __init__(self, saved: Mapping[str, Saved]) -> None:
        self.cursors = {name: state.cursor for name, state in saved.items()}
        self._shelves: dict[str, dict[str, dict[int, Any]]] = defaultdict(dict)
        for name, state in saved.items():
            self._shelves[name] = {s: dict(enumerate(held)) for s, held in state.shelves.items()}

    def apply(self, report: Report) -> None:
        if report.cursor:
            self.cursors[report.name] = report.cursor
        for shelf, changes in report.shelves.items():
            shelves = self._shelves[report.name]
            if isinstance(changes, list):
                shelves[shelf] = dict(enumerate(changes))
                continue
            slots = shelves.setdefault(shelf, {})
            for slot, address in changes.items():
                if address is None:
                    slots.pop(slot, None)
                else:
                    slots[slot] = address

    def saved(self) -> ReaderState:
        return {
            name: Saved(
                cursor,
                {
                    s: [slots[at] for at in sorted(slots)]
                    for s, slots in self._shelves[name].items()
                },
            )
            for name, cursor in self.cursors.items()
        }


class Ledger:
    """All readers of one rank. Under the late split they share one state."""

    def __init__(self, readers: Iterable[ReaderState], counts: Counts, turn: int = 0) -> None:
        self.mirrors = [Mirror(saved) for saved in readers]
        self.counts: Counts = defaultdict(int, counts)
        self.turn = turn  # the reader whose batch comes next

    def apply(self, worker: int, reports: Iterable[Report]) -> None:
        mirror, counts = self.mirrors[worker % len(self.mirrors)], self.counts
        for report in reports:
            mirror.apply(report)
            for name, count in report.counts.items():
                counts[name] += count
        self.turn = (worker + 1) % len(self.mirrors)

    @property
    def held(self) -> int:
        return sum(c.get("held", 0) for mirror in self.mirrors for c in mirror.cursors.values())

    def saved(self) -> list[ReaderState]:
        return [mirror.saved() for mirror in self.mirrors]

    def next_epoch(self) -> "Ledger":
        """Fresh readers and the same counts. What the old ones still held is dropped."""
        ledger = Ledger([{}] * len(self.mirrors), self.counts)
        if self.held:
            ledger.counts["dropped", "epoch ended"] += self.held
        return ledger
