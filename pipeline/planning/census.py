"""Finds out what one pass over a source makes each stage yield, without reading all of it."""

import math
from contextlib import closing
from dataclasses import dataclass, field
from itertools import accumulate, islice
from typing import Any, NamedTuple

from pipeline.base.errors import DataError
from pipeline.base.sample import ADDRESS
from pipeline.base.threads import concurrently
from pipeline.chain.links import Link
from pipeline.chain.traits import BATCHES
from pipeline.formats.records.detection import Given
from pipeline.formats.records.parquet import is_parquet
from pipeline.planning.rehearsal import Job, Rehearsal, Tally, Weights
from pipeline.stages.bucketing.survey.surveying import SAMPLES
from pipeline.stages.count import count, count_by_reading, looked_up
from pipeline.stages.reading.reading_stage import ReadingStage
from pipeline.stages.recorded_lengths import Recorded, recorded_in
from pipeline.stages.sources.files import files
from pipeline.stages.sources.order import spread
from pipeline.stages.sources.walk import WalkStage
from pipeline.storage.access import open_file
from pipeline.storage.location import Location
from pipeline.storage.reads.content import Content

_ERROR = 0.006  # the standard error to aim for, so that an estimate is rarely 2% off
# These budgets keep a dry run's time from growing with the dataset.
_MOST_SAMPLES, _MOST_BYTES = 32_768, 2 << 30  # in a rehearsal
_SHARDS_LOOKED_UP = 2048  # for their recorded lengths
_BYTES_COUNTED = 64 << 20  # of shards that have no such record, and must be read
# Shards to read for the samples per byte: even beyond the budget, and so many that they suffice.
_FEWEST_COUNTED, _ENOUGH_COUNTED = 4, 64
_CLAIMS_TOLERANCE = 0.03  # other tools' counts are taken if the bytes agree this well


@dataclass
class Pass:
    """What one pass over one source gives all readers together. The dicts are by stage name."""

    samples: float = 0  # that pass all filters
    items: dict[str, float] = field(default_factory=dict)
    loads: dict[str, dict[Any, float]] = field(default_factory=dict)  # as in a Tally
    fills: dict[str, dict[Any, float]] = field(default_factory=dict)
    guesses: list[str] = field(default_factory=list)  # why its figures are estimates


class _StoredShard(NamedTuple):
    size: int
    form: str  # "parquet", "plain" if it can seek, or "stream"


class Census:
    """Measures the source of `route`. It may use this `share` of the budgets."""

    def __init__(self, job: Job, route: list[Link], share: float) -> None:
        self._job = job
        self._route = route
        self._share = share
        self._weights: Weights = {link.source: 1 for link in route}
        self._reader_at = next(at for at, link in enumerate(route) if link.traits.reads)
        self._found = Pass()

    def one_pass(self) -> Pass:
        found, route = self._found, self._route[self._reader_at :]
        shards = self._shards() if self._reader_at else []
        rehearsal = self._rehearsed()
        tallies = rehearsal.tallies
        read = tallies[route[0].name].items
        total = read if rehearsal.is_whole else self._count(shards)
        # How many in a pass each item and each sample of the rehearsal stands for.
        item_worth = sample_worth = total / max(1, read)
        before = Tally(samples_sent=read)
        for link in route:
            tally = tallies.get(link.name)
            if tally:  # an omitted stage changes no count
                items, found.samples = tally.items * item_worth, tally.samples * sample_worth
                if tally.samples != before.samples_sent and not rehearsal.is_whole:
                    found.guesses.append(f"what {link.name} keeps is judged by {read:,} samples")
                before = tally
            if tally and tally.loads:
                found.loads[link.name] = {key: n * item_worth for key, n in tally.loads.items()}
                found.fills[link.name] = tally.mean_fills()
                items = sum(found.loads[link.name].values())
                item_worth = items / tally.items_sent
                sample_worth = found.samples / tally.samples_sent
                if (link.traits.packs or len(tally.loads) > 1) and not rehearsal.is_whole:
                    found.guesses.append(f"{link.name}'s batches are judged by {read:,} samples")
            found.items[link.name] = items
        return found

    def _rehearsed(self) -> Rehearsal:
        """Starts again with more samples, if they turn out to differ too much."""
        omitted = after_the_counting(self._route)
        kept = [link for link in self._route[self._reader_at :] if link.name not in omitted]
        samples = SAMPLES if any(link.name in self._job.buckets for link in kept) else SAMPLES // 4
        only_sizes = all(map(self._needs_only_sizes, kept))
        max_bytes = int(_MOST_BYTES * self._share)
        for _ in range(2):
            samples = math.ceil(min(samples, _MOST_SAMPLES) * self._share)
            rehearsal = Rehearsal(
                self._job, self._weights, samples, max_bytes, omitted=omitted, only_sizes=only_sizes
            )
            rehearsal.run_to_the_end()
            tallies = [rehearsal.tallies[link.name] for link in kept]
            read = tallies[0].items
            # The relative variance of what a sample adds to the samples, and to the steps.
            variance = read / max(1, min(own.samples for own in tallies)) - 1
            for own in tallies:
                if own.squares:
                    variance = max(variance, read * own.squares / sum(own.loads.values()) ** 2 - 1)
            if rehearsal.is_whole or read < samples or variance / _ERROR**2 * self._share <= read:
                break
            samples = math.ceil(variance / _ERROR**2)
        return rehearsal

    def _needs_only_sizes(self, link: Link) -> bool:
        if link.name in self._job.buckets:
            return self._job.buckets[link.name].rules.measure.needs_only_headers
        is_plain_batch = link.traits.yields == BATCHES and not link.traits.packs
        return link.traits.keeps_sizes or is_plain_batch or bool(link.branches)

    def _up_to(self, stop: int) -> Rehearsal:
        omitted = {link.name for link in self._route[stop:]}
        return Rehearsal(
            self._job, self._weights, _MOST_SAMPLES, _MOST_BYTES, omitted=omitted, only_sizes=True
        )

    def _shards(self) -> list[Any]:
        """Returns the shards that come to the reading stage. Others may have been filtered out."""
        listing = self._up_to(self._reader_at)
        shards = list(listing.run())
        for link in self._route[: self._reader_at]:
            self._found.items[link.name] = listing.tallies[link.name].items
        return shards

    def _count(self, shards: list[Any]) -> float:
        """Like `count`, but within a budget. Of very many shards, an even spread stands for all."""
        source, reader = self._route[0].stage, self._route[self._reader_at].stage
        if isinstance(source, files):
            return count(source)
        assert isinstance(source, WalkStage) and isinstance(reader, ReadingStage)
        by_url = {own.shard.url: own for own in recorded_in(source.root)}
        places = map(reader.location_of, shards)
        listed = [by_url.get(own.url, Recorded(own))._replace(shard=own) for own in places]
        most = math.ceil(_SHARDS_LOOKED_UP * self._share)
        chosen = [listed[at] for at in islice(spread(len(listed)), most)]
        found = looked_up(chosen)
        total = sum(own.samples or 0 for own in found if own.stamp)
        unsure = [own for own in found if not own.stamp]
        is_indexed = all(own.samples is not None for own in listed)
        if is_indexed and total == sum(own.samples or 0 for own in chosen):
            return sum(own.samples or 0 for own in listed)
        if len(chosen) < len(listed):
            self._found.guesses.append(f"{len(chosen):,} of {len(listed):,} shards were looked at")
        return (total + self._count_unsure(reader, unsure)) * len(listed) / len(chosen)

    def _count_unsure(self, reader: ReadingStage, unsure: list[Recorded]) -> float:
        """Counts as many shards as the budget allows, and judges the others by their bytes."""
        shards = [own.shard for own in unsure]
        stored = concurrently(_as_stored, shards, at_once=32)
        sizes = [max(1, own.size) for own in stored]
        if all(own.form == "parquet" for own in stored):  # a footer is quickly read
            return self._read(reader, shards)
        counted = sum(total <= _BYTES_COUNTED * self._share for total in accumulate(sizes))
        # A few whole shards say less than samples from all over, where those have a stored length.
        if counted < min(len(shards), _ENOUGH_COUNTED) and stored[0].form == "plain":
            estimate = sum(sizes) / self._mean_length()
        else:
            counted = max(counted, _FEWEST_COUNTED)
            estimate = self._read(reader, shards[:counted]) * sum(sizes) / sum(sizes[:counted])
            if counted >= len(shards):
                return estimate
        claimed = sum(math.inf if own.samples is None else own.samples for own in unsure)
        if math.isclose(claimed, estimate, rel_tol=_CLAIMS_TOLERANCE):
            return claimed
        self._found.guesses.append("its shards have no index, so they are judged by their bytes")
        return estimate

    def _read(self, reader: ReadingStage, shards: list[Location]) -> int:
        options = [reader.config().get(n) for n in ("fields", "delimiter", "quoting", "header")]

        def read(shard: Location) -> int:
            try:
                return count_by_reading(shard, Given.of(*options))
            except DataError:
                if reader.handler is None:
                    raise
                self._found.guesses.append(f"{shard.name} is damaged, and counts as empty")
                return 0

        return sum(concurrently(read, shards, at_once=32))

    def _mean_length(self) -> float:
        """Returns the bytes that a sample takes in its shard."""
        total = squares = 0.0
        with closing(self._up_to(self._reader_at + 1).run()) as samples:
            for taken, sample in enumerate(samples, 1):
                total += sample[ADDRESS][2]
                squares += sample[ADDRESS][2] ** 2
                is_close = squares / total**2 - 1 / taken < _ERROR**2 / self._share
                if is_close and taken >= SAMPLES // 4 * self._share:
                    break
        return total / taken


def _as_stored(shard: Location) -> _StoredShard:
    with closing(open_file(shard, head_bytes=1024)) as file:
        if is_parquet(file.info.head):
            return _StoredShard(file.info.size, "parquet")
        return _StoredShard(file.info.size, "plain" if Content(file).is_seekable else "stream")


def after_the_counting(route: list[Link]) -> set[str]:
    """Returns the stages that get batches, if from there on none can change their number."""
    omitted: set[str] = set()
    if any(link.traits.yields == BATCHES for link in route):
        for link in reversed(route):
            is_filter = link.traits.reorders and link.traits.runs_users_code
            if link.traits.yields == BATCHES or link.traits.may_regroup or is_filter:
                break
            if not link.branches:
                omitted.add(link.name)
    return omitted
