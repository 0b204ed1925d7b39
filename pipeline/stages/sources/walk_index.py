"""The `walk_index` stage."""

import os
from collections.abc import Mapping
from typing import Any

from pipeline.stages.sources.tree import Listing
from pipeline.stages.sources.walk import WalkStage
from pipeline.storage.location import Location


class walk_index(WalkStage):
    """Like `shards`, from the leaves of an index of any depth: tar shards or record lists.

        wp.walk_index("oss://bucket/index/root.json")

    It reads scepter's roots, plain lists, wids JSON and what `wds-pipeline index` writes. Each
    leaf comes once per pass, and a list is read only when the walk reaches it.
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
