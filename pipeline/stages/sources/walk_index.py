"""The `walk_index` stage."""

import os
from collections.abc import Mapping
from typing import Any

from pipeline.stages.sources.tree import Listing
from pipeline.stages.sources.walk import WalkStage
from pipeline.storage.location import Location


class walk_index(WalkStage):
    """Yields each leaf of an index once per pass, in the same order on every reader.

    It stands first, in place of `shards`. The leaves are tar shards or record lists, at any depth.
    A list is read only when the walk reaches it.

    Args:
        url: The root: one of scepter's, a plain list, wids JSON, or what `wds-pipeline index`
            writes.
        shuffle: Whether every pass of every epoch has its own order.
        passes: The passes in an epoch. None is endless.
        seed: The seed of the order.
        storage: Options for the store, such as `endpoint_url`. They reach the stages that read
            these shards.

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
        return Listing.read(self._location)

    def __repr__(self) -> str:
        return f"walk_index({self._location.name!r})"
