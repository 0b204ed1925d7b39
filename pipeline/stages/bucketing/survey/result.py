"""`Survey`: the distribution of sizes in a chain, and its stored form."""

import json
import os
from collections import namedtuple
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pipeline.base.arguments import check_int
from pipeline.base.errors import ArgumentError, DataError
from pipeline.base.seeds import digest
from pipeline.base.text import check_version, parse_json, whole_text
from pipeline.media.shape import Shape
from pipeline.stages.bucketing.measure import as_group
from pipeline.stages.bucketing.survey.clumping import Neighbours, Seen
from pipeline.storage.access import read_document, write_file
from pipeline.storage.location import Location

_MARKER, _VERSION = "wds_pipeline_survey", 1

Counts = Mapping[Seen, int]
_Convert = Callable[[Any], Any]  # between a group and its stored form
_HashedClip = namedtuple("Clip", "frames fps height width")  # type: ignore[name-match]


@dataclass
class SizeCounts:
    """What is behind a `Survey`."""

    counts: Counts  # for tables without frames
    full_counts: Counts  # for tables with frames
    is_grouped: bool = False
    is_whole: bool = False  # whether it counts every sample of the dataset once
    can_crop: bool = True
    # Empty unless the chain has a mix whose weights change. A nested mix has no counts of its own.
    sources: Mapping[str, "SizeCounts"] = field(default_factory=dict)
    draws: int = 0  # of one of those sources: how often the mix drew it, before any later filter
    # By the source that each reading stage is in. None if the survey has not looked at the order
    # of the data: it came from an index's totals, or was saved by an earlier release.
    neighbours: Mapping[str, Neighbours] | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        self.counts = _in_order(self.counts)
        self.full_counts = _in_order(self.full_counts)
        self.sources = dict(sorted(self.sources.items()))
        # The schedule depends on `can_crop` only if the survey covers the whole dataset.
        self.can_crop = self.can_crop or not self.is_whole

    def counts_for(self, has_frames: bool) -> Counts:
        return self.full_counts if has_frames else self.counts

    def identity(self, has_frames: bool) -> str:
        """Describes the counts that a table with or without frames uses.

        Saved states hold this text, so it must not change.
        """
        counts = self.counts_for(has_frames)
        parts = [(path, own.draws, own.identity(has_frames)) for path, own in self.sources.items()]
        identity = digest(dict(map(_as_hashed, counts.items())), self.is_whole, *parts)[:8]
        return f"Survey({sum(counts.values())} samples, {identity})"

    def document(self, stored_group: _Convert) -> dict[str, Any]:
        stored: dict[str, Any] = {_MARKER: _VERSION, "grouped": self.is_grouped}
        stored |= {"whole": self.is_whole, **_stored_counts(self, stored_group)}
        if not self.can_crop:
            stored["can_crop"] = False
        if self.sources:
            stored["sources"] = {
                path: {"draws": source.draws, **_stored_counts(source, stored_group)}
                for path, source in self.sources.items()
            }
        if self.neighbours is not None:
            stored["neighbours"] = {}
            for path, own in self.neighbours.items():
                runs = [[_row(seen, stored_group) for seen in run] for run in own.runs]
                stored["neighbours"][path] = {"shard_samples": own.shard_samples, "runs": runs}
        return stored

    @staticmethod
    def from_document(document: Any, group_in: _Convert) -> "SizeCounts":
        is_grouped = bool(document["grouped"])
        sources = {}
        for path, own in document.get("sources", {}).items():
            draws = check_int("draws", own["draws"])
            sources[path] = SizeCounts(*_counts_in(own, group_in), is_grouped, draws=draws)
        is_whole = bool(document["whole"])
        can_crop = bool(document.get("can_crop", True))
        found = SizeCounts(*_counts_in(document, group_in), is_grouped, is_whole, can_crop, sources)
        if "neighbours" in document:
            found.neighbours = neighbours = {}
            for path, own in document["neighbours"].items():
                runs = [[_seen_in(row, group_in) for row in run] for run in own["runs"]]
                shard_samples = check_int("shard_samples", own["shard_samples"], minimum=0)
                neighbours[path] = Neighbours(shard_samples, runs)
        return found


class Survey:
    """The distribution of sizes that `survey` returns. Pass it to `bucket`.

    Surveys with the same counts are equal. A saved survey loads as an equal one, in any later
    release too. The constructor is private.

    Example:
        >>> samples = wds.DataPipeline(wp.shards("data/"), wp.split(), wp.read_tars())
        >>> wp.survey(samples, n=100).save("survey.json")
        >>> wp.Survey.load("survey.json") == wp.survey(samples, n=100)
        True
    """

    def __init__(self, found: SizeCounts) -> None:
        self._found = found

    def save(
        self, url: str | os.PathLike[str], *, storage: Mapping[str, Any] | None = None
    ) -> None:
        """Writes the survey as JSON.

        Args:
            url: A path or URL.
            storage: Options for the store, such as `endpoint_url`.
        """
        try:
            text = json.dumps(self._found.document(as_group))
        except TypeError as error:
            raise ArgumentError(f"A saved survey needs JSON values from by=: {error}") from None
        write_file(Location.of_file(url, storage), text.encode())

    @staticmethod
    def load(url: str | os.PathLike[str], *, storage: Mapping[str, Any] | None = None) -> "Survey":
        """Reads a survey that `save` has written.

        Args:
            url: A path or URL.
            storage: Options for the store, such as `endpoint_url`.
        """
        data, found = read_document(Location.of_file(url, storage))
        document = parse_json(whole_text(data, found.name), found.name)
        check_version(document, _MARKER, _VERSION, found.name)
        try:
            return Survey(SizeCounts.from_document(document, as_group))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise DataError(f"{found.name} is a damaged survey: {error!r}") from None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Survey) and self._found == other._found

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        return self._found.identity(has_frames=not self._found.counts)


def counts_of(survey: Survey) -> SizeCounts:
    return survey._found


def _as_hashed(entry: tuple[Seen, int]) -> tuple[Hashable, int]:
    """Returns an entry of the counts in the form whose text saved states have hashed."""
    (group, shape), count = entry
    return (group, _HashedClip(*shape.stored()) if shape.is_clip else shape.size), count


def _in_order(counts: Counts) -> Counts:
    return dict(sorted(counts.items(), key=lambda entry: repr(_as_hashed(entry))))


def _row(seen: Seen, stored_group: _Convert) -> list[Any]:
    group, shape = seen
    return [stored_group(group), *shape.stored()]


def _seen_in(row: Any, group_in: _Convert) -> Seen:
    group, *shape = row
    return group_in(group), Shape.from_stored(shape)


def _stored_counts(found: SizeCounts, stored_group: _Convert) -> dict[str, Any]:
    def rows(counts: Counts) -> list[list[Any]]:
        return [[*_row(seen, stored_group), count] for seen, count in counts.items()]

    if found.full_counts == found.counts:
        return {"counts": rows(found.counts)}
    return {"counts": rows(found.counts), "with_frames": rows(found.full_counts)}


def _counts_in(stored: Any, group_in: _Convert) -> tuple[Counts, Counts]:
    """Returns the stored counts for tables without frames, and those for tables with."""

    def parsed(rows: Any) -> Counts:
        return {_seen_in(row, group_in): check_int("count", count) for *row, count in rows}

    return parsed(stored["counts"]), parsed(stored.get("with_frames", stored["counts"]))
