"""`Survey`: the distribution of sizes in a chain, and its stored form."""

import json
import os
from collections import namedtuple
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from pipeline.base.arguments import check_int
from pipeline.base.errors import ArgumentError, DataError
from pipeline.base.seeds import digest
from pipeline.base.text import check_version, parse_json, whole_text
from pipeline.media.shape import Shape
from pipeline.stages.bucketing.measure import as_group
from pipeline.stages.bucketing.survey.clumping import Neighbours
from pipeline.storage.access import read_document, write_file
from pipeline.storage.location import Location

_MARKER, _VERSION = "wds_pipeline_survey", 1

Counts = Mapping[tuple[Hashable, Shape], int]  # by group and size
_Convert = Callable[[Any], Any]  # between a group and its stored form
_HashedClip = namedtuple("Clip", "frames fps height width")  # type: ignore[name-match]


class Source(NamedTuple):
    """What a survey found in one source of a mix."""

    draws: int  # how often the mix drew this source, before any later filter
    survey: "Survey"  # empty if the source is itself a mix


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

    def __init__(
        self,
        counts: Mapping[Any, int],
        is_grouped: bool,
        is_whole: bool,
        full_counts: Mapping[Any, int] | None = None,
        can_crop: bool = True,
        sources: Mapping[str, Source] | None = None,
        neighbours: Mapping[str, Neighbours] | None = None,
    ) -> None:
        self._counts: Counts = _in_order(counts)
        # These counts are for tables with frames, and `_counts` is for tables without.
        full_counts = counts if full_counts is None else full_counts
        self._full_counts: Counts = _in_order(full_counts)
        self._is_grouped = is_grouped
        self._is_whole = is_whole  # whether it counts every sample of the dataset once
        # The schedule depends on `can_crop` only if the survey covers the whole dataset.
        self._can_crop = can_crop or not is_whole
        # Empty unless the chain has a mix whose weights change.
        self._sources = dict(sorted((sources or {}).items()))
        # By the source that each reading stage is in. None if the survey has not looked at the
        # order of the data: it came from an index's totals, or was saved by an earlier release.
        self._neighbours = neighbours

    def _counts_for(self, has_frames: bool) -> Counts:
        return self._full_counts if has_frames else self._counts

    def _stored_counts(self, stored_group: _Convert) -> dict[str, Any]:
        stored = {"counts": _rows(self._counts, stored_group)}
        if self._full_counts != self._counts:
            stored["with_frames"] = _rows(self._full_counts, stored_group)
        return stored

    def _document(self, stored_group: _Convert = as_group) -> dict[str, Any]:
        document: dict[str, Any] = {
            _MARKER: _VERSION,
            "grouped": self._is_grouped,
            "whole": self._is_whole,
            **self._stored_counts(stored_group),
        }
        if not self._can_crop:
            document["can_crop"] = False
        if self._sources:
            document["sources"] = {
                path: {"draws": source.draws, **source.survey._stored_counts(stored_group)}
                for path, source in self._sources.items()
            }
        if self._neighbours is not None:
            document["neighbours"] = {
                path: {
                    "shard_samples": own.shard_samples,
                    "runs": [
                        [[stored_group(g), *size.stored()] for g, size in run] for run in own.runs
                    ],
                }
                for path, own in self._neighbours.items()
            }
        return document

    @staticmethod
    def _from_document(document: Any, group_in: _Convert = as_group) -> "Survey":
        is_grouped, sources, neighbours = bool(document["grouped"]), {}, None
        for path, own in document.get("sources", {}).items():
            counts, full_counts = _counts_in(own, group_in)
            survey = Survey(counts, is_grouped, False, full_counts)
            sources[path] = Source(check_int("draws", own["draws"]), survey)
        if "neighbours" in document:
            neighbours = {
                path: Neighbours(
                    check_int("shard_samples", own["shard_samples"], minimum=0),
                    [[(group_in(g), Shape.from_stored(s)) for g, *s in run] for run in own["runs"]],
                )
                for path, own in document["neighbours"].items()
            }
        counts, full_counts = _counts_in(document, group_in)
        is_whole, can_crop = bool(document["whole"]), bool(document.get("can_crop", True))
        return Survey(counts, is_grouped, is_whole, full_counts, can_crop, sources, neighbours)

    def save(
        self, url: str | os.PathLike[str], *, storage: Mapping[str, Any] | None = None
    ) -> None:
        """Writes the survey as JSON.

        Args:
            url: A path or URL.
            storage: Options for the store, such as `endpoint_url`.
        """
        try:
            text = json.dumps(self._document())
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
            return Survey._from_document(document)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise DataError(f"{found.name} is a damaged survey: {error!r}") from None

    def __eq__(self, other: object) -> bool:
        ignored = {"_neighbours": None}
        return isinstance(other, Survey) and vars(self) | ignored == vars(other) | ignored

    def __hash__(self) -> int:
        return hash(repr(self))

    def _identity(self, has_frames: bool) -> str:
        """Describes the counts that a table with or without frames uses.

        Saved states hold this text, so it must not change.
        """
        counts = self._counts_for(has_frames)
        parts = [
            (n, own.draws, own.survey._identity(has_frames)) for n, own in self._sources.items()
        ]
        identity = digest(dict(map(_as_hashed, counts.items())), self._is_whole, *parts)[:8]
        return f"Survey({sum(counts.values())} samples, {identity})"

    def __repr__(self) -> str:
        return self._identity(has_frames=not self._counts)


def _as_hashed(entry: tuple[tuple[Hashable, Shape], int]) -> tuple[Hashable, int]:
    """Returns an entry of the counts in the form whose text saved states have hashed."""
    (group, shape), count = entry
    shape = Shape(*shape)
    return (group, _HashedClip(*shape.stored()) if shape.is_clip else shape.size), count


def _in_order(counts: Counts) -> Counts:
    return dict(sorted(counts.items(), key=lambda entry: repr(_as_hashed(entry))))


def _rows(counts: Counts, stored_group: _Convert) -> list[list[Any]]:
    return [[stored_group(group), *size.stored(), count] for (group, size), count in counts.items()]


def _counts_in(stored: Any, group_in: _Convert) -> tuple[Counts, Counts | None]:
    """Returns the stored counts for tables without frames, and any others for tables with."""

    def parsed(rows: Any) -> Counts:
        return {
            (group_in(g), Shape.from_stored(size)): check_int("count", n) for g, *size, n in rows
        }

    full_counts = parsed(stored["with_frames"]) if "with_frames" in stored else None
    return parsed(stored["counts"]), full_counts
