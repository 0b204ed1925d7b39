"""`Survey`: the distribution of sizes in a chain, and its stored form."""

import json
import os
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from pipeline.core.arguments import check_int
from pipeline.core.errors import ArgumentError, DataError
from pipeline.core.sample import Size
from pipeline.core.seeds import digest
from pipeline.formats.sizes import size_from_row
from pipeline.formats.text import check_version, parse_json, whole_text
from pipeline.formats.video.clip import Clip
from pipeline.stages.bucketing.measure import as_group
from pipeline.storage.access import read_document, write_file
from pipeline.storage.location import Location

_MARKER, _VERSION = "wds_pipeline_survey", 1

Counts = Mapping[tuple[Hashable, Size | Clip], int]  # by group and size


class Source(NamedTuple):
    """What a survey found in one source of a mix."""

    draws: int  # how often the mix drew this source, before any later filter
    survey: "Survey"  # empty if the source is itself a mix


class Survey:
    """The distribution of sizes that `survey` returns. Pass it to `bucket`.

    Surveys compare with `==`. A saved survey loads as an equal one, in any later release too. The
    constructor is private.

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
    ) -> None:
        self._counts: Counts = dict(sorted(counts.items(), key=repr))
        # These counts are for tables with frames, and `_counts` is for tables without.
        full_counts = counts if full_counts is None else full_counts
        self._full_counts: Counts = dict(sorted(full_counts.items(), key=repr))
        self._is_grouped = is_grouped
        self._is_whole = is_whole  # whether it counts every sample of the dataset once
        # The schedule depends on `can_crop` only if the survey covers the whole dataset.
        self._can_crop = can_crop or not is_whole
        # Empty unless the chain has a mix whose weights change.
        self._sources = dict(sorted((sources or {}).items()))

    def _counts_for(self, has_frames: bool) -> Counts:
        return self._full_counts if has_frames else self._counts

    def _stored_counts(self) -> dict[str, Any]:
        stored = {"counts": _rows(self._counts)}
        is_same = self._full_counts == self._counts
        return stored if is_same else stored | {"with_frames": _rows(self._full_counts)}

    def save(
        self, url: str | os.PathLike[str], *, storage: Mapping[str, Any] | None = None
    ) -> None:
        """Writes the survey as JSON.

        Args:
            url: A path or URL.
            storage: Options for the store, such as `endpoint_url`.
        """
        document: dict[str, Any] = {
            _MARKER: _VERSION,
            "grouped": self._is_grouped,
            "whole": self._is_whole,
        }
        document |= self._stored_counts() | ({} if self._can_crop else {"can_crop": False})
        if self._sources:
            document["sources"] = {
                path: {"draws": source.draws, **source.survey._stored_counts()}
                for path, source in self._sources.items()
            }
        try:
            text = json.dumps(document)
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
            is_grouped = bool(document["grouped"])
            sources = {
                path: Source(check_int("draws", own["draws"]), _loaded(own, is_grouped, False))
                for path, own in document.get("sources", {}).items()
            }
            return _loaded(document, is_grouped, bool(document["whole"]), sources)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise DataError(f"{found.name} is a damaged survey: {error!r}") from None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Survey) and vars(self) == vars(other)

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
        identity = digest(counts, self._is_whole, *parts)[:8]
        return f"Survey({sum(counts.values())} samples, {identity})"

    def __repr__(self) -> str:
        return self._identity(has_frames=not self._counts)


def _rows(counts: Counts) -> list[list[Any]]:
    return [[group, *size, count] for (group, size), count in counts.items()]


def _loaded(
    stored: Any, is_grouped: bool, is_whole: bool, sources: Mapping[str, Source] | None = None
) -> Survey:
    def counts_in(rows: Any) -> Counts:
        return {(as_group(g), size_from_row(size)): check_int("count", n) for g, *size, n in rows}

    counts = counts_in(stored["counts"])
    full_counts = counts_in(stored["with_frames"]) if "with_frames" in stored else None
    can_crop = bool(stored.get("can_crop", True))
    return Survey(counts, is_grouped, is_whole, full_counts, can_crop, sources)
