"""The `walk_index` stage."""

import os
from collections.abc import Mapping
from typing import Any

from pipeline.stages.sources.tree import Listing
from pipeline.stages.sources.walk import WalkStage
from pipeline.storage.location import Location
from pipeline.storage.unfinished import INDEX, check_unmarked
from pipeline.storage.urls import file_name


class walk_index(WalkStage):
    """Yields each shard of an index once per pass, in the same order on every reader.

    Use it in place of `shards`, as the first stage of a chain. The index is a tree of lists of any
    depth, whose leaves are tars or record lists. See docs/sources.md#indexes.

    Args:
        url: The root of the index. It may be the output of `wds-pipeline index`, a text file of
            paths, a wids JSON file or a scepter root.
        shuffle: Whether to shuffle. Every pass of every epoch then has a different order.
        passes: The number of passes in an epoch. With None, the epoch never ends.
        seed: Seeds the shuffling.
        storage: Options for the store, such as `endpoint_url`. The later stages use them too. See
            docs/storage.md.

    Example:
        >>> len(list(wds.DataPipeline(wp.walk_index("data/index.json", passes=1))))
        8
    """

    kind = "walk_index"

    def __init__(
        self,
        url: str | os.PathLike[str],
        shuffle: bool = True,
        passes: int | None = None,
        seed: int = 0,
        *,
        storage: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(shuffle, passes, seed)
        self._location = Location.of_file(url, storage)

    def read_root(self) -> Listing:
        if file_name(self._location.name) == INDEX:
            check_unmarked(self._location)
        return Listing.read(self._location)

    def __repr__(self) -> str:
        return f"walk_index({self._location.name!r})"
