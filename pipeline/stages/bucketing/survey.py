"""`survey`: the distribution of sizes in a pipeline."""

import json
import os
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any

from pipeline.core.arguments import check_int
from pipeline.core.chain import Link, for_survey
from pipeline.core.context import Environment
from pipeline.core.errors import ArgumentError, DataError
from pipeline.core.sample import Size
from pipeline.core.seeds import digest
from pipeline.core.stream import open_chain
from pipeline.formats.text import check_version, parse_json, whole_text
from pipeline.interop.linking import link_up, stages_of
from pipeline.stages.bucketing.measure import (
    Finding,
    Grouping,
    Measure,
    SizeSource,
    as_group,
)
from pipeline.stages.bucketing.shared_survey import shared
from pipeline.stages.sources.walk import WalkStage
from pipeline.storage.access import read_document, write_file
from pipeline.storage.location import Location

_MARKER, _VERSION = "wds_pipeline_survey", 1
_SAMPLES_PER_SHARD = 32


class Survey:
    """What `survey` found. A saved one loads as an equal one, in any later release.

    The constructor is private.

    Example:
        >>> samples = wds.DataPipeline(wp.shards("data/"), wp.split(), wp.read_tars())
        >>> wp.survey(samples, n=100).save("survey.json")
        >>> wp.Survey.load("survey.json") == wp.survey(samples, n=100)
        True
    """

    def __init__(
        self, counts: Mapping[tuple[Hashable, Size], int], is_grouped: bool, is_whole: bool
    ) -> None:
        self._counts = dict(sorted(counts.items(), key=repr))
        self._is_grouped = is_grouped
        self._is_whole = is_whole  # it counts every sample of the dataset once

    def save(
        self, url: str | os.PathLike[str], *, storage: Mapping[str, Any] | None = None
    ) -> None:
        """Writes the survey as JSON.

        Args:
            url: A path or URL.
            storage: Options for the store, such as `endpoint_url`.
        """
        rows = [[group, *size, count] for (group, size), count in self._counts.items()]
        kind = {"grouped": self._is_grouped, "whole": self._is_whole}
        try:
            text = json.dumps({_MARKER: _VERSION, **kind, "counts": rows})
        except TypeError as error:
            raise ArgumentError(f"To save a survey, by= must give plain data: {error}") from None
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
            counts = {
                (
                    as_group(group),
                    (check_int("height", height), check_int("width", width)),
                ): check_int("count", n)
                for group, height, width, n in document["counts"]
            }
            return Survey(counts, bool(document["grouped"]), bool(document["whole"]))
        except (KeyError, TypeError, ValueError) as error:
            raise DataError(f"{found.name} is a damaged survey: {error!r}") from None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Survey) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def _identity(self) -> str:
        """Stored states hold this text."""
        identity = digest(self._counts, self._is_whole)[:8]
        return f"Survey({sum(self._counts.values())} samples, {identity})"

    __repr__ = _identity


def survey(
    samples: Any, n: int = 4096, *, size: SizeSource = None, by: Grouping = None, group: Any = None
) -> Survey:
    """Counts the sizes of samples from many shards, with the same result on every rank.

    It reads as if it were the only reader, and uses up no epoch. The pipeline's filters and weights
    apply. Our own index answers at once if nothing is filtered. Where no function of yours sees the
    samples, it reads only the headers of large images.

    Args:
        samples: The pipeline, up to where `bucket` will stand.
        n: How many samples to look at.
        size: As given to `bucket`.
        by: As given to `bucket`.
        group: A process group whose ranks share the reading. All of them must make this call.

    Example:
        >>> samples = wds.DataPipeline(wp.shards("data/"), wp.split(), wp.read_tars())
        >>> wp.survey(samples, n=100) == wp.survey(samples, n=100)
        True
    """
    links, measure = link_up(stages_of(samples)), Measure(size, by)
    if measure == Measure() and (sizes := _sizes_in_index(links)):
        return Survey({(None, size): count for size, count in sizes.items()}, False, is_whole=True)
    shards = min(256, max(4, check_int("n", n) // _SAMPLES_PER_SHARD))
    links = for_survey(links, shards, measure.needs_only_headers)
    count = partial(_count, n, by is not None)
    return count(links, measure.look_at) if group is None else shared(count, links, measure, group)


def _count(
    n: int, is_grouped: bool, links: list[Link], look_at: Callable[[Any], Finding]
) -> Survey:
    counts: Counter[tuple[Hashable, Size]] = Counter()
    found: Any = DataError("survey() found no samples. Check the filters.")
    has_address = False
    with closing(iter(open_chain(links, Environment()))) as items:  # type: ignore[type-var]
        for found, has_address in map(look_at, islice(items, n)):  # noqa: B007 - the last is used
            if not isinstance(found, DataError):
                counts[found] += 1
        is_whole = has_address and next(items, None) is None
    if not counts:
        raise found
    return Survey(counts, is_grouped, is_whole)


def _sizes_in_index(links: list[Link]) -> Counter[Size] | None:
    source = links[0].stage
    if isinstance(source, WalkStage) and all(link.traits.keeps_sizes for link in links[1:]):
        return source.root.sizes
    return None
