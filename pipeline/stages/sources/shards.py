"""The `shards` stage."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pipeline.formats.indexes.index import Entry, Index
from pipeline.stages.sources.tree import Listing
from pipeline.stages.sources.walk import WalkStage
from pipeline.storage.listing import Urls, expand, patterns_in
from pipeline.storage.options import Storage
from pipeline.storage.urls import redacted


class shards(WalkStage):
    """Yields each shard once per pass, in the same order on every reader.

    It is the first stage of a chain, and `split` usually follows it. Each shard is a dict with a
    `url`.

    For a folder, it yields the tars, or if there are none, the record lists. It raises rather than
    leave out something that looks like data. See docs/sources.md#tars.

    Args:
        urls: A path, URL, brace pattern, glob or folder. For several, pass a list or write `a::b`.
        shuffle: Whether to shuffle. Every pass of every epoch then has a different order.
        passes: The number of passes in an epoch. With None, the epoch never ends.
        seed: Seeds the shuffling.
        storage: Options for the store, such as `endpoint_url`. The later stages use them too. See
            docs/storage.md.

    Example:
        >>> first_two = wp.shards("data/{00000..00001}.tar", shuffle=False, passes=1)
        >>> [shard["url"] for shard in wds.DataPipeline(first_two)]
        ['data/00000.tar', 'data/00001.tar']
    """

    kind = "shards"

    def __init__(
        self,
        urls: Urls,
        shuffle: bool = True,
        passes: int | None = None,
        seed: int = 0,
        *,
        storage: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(shuffle, passes, seed)
        self.patterns = patterns_in(urls)
        self._storage = Storage.parse(storage)
        if any(pattern.startswith("pipe:") for pattern in self.patterns):
            why_not_resumable = (
                "has a pipe: URL, which cannot seek. Pass the file's own URL instead."
            )
            self.traits = replace(self.traits, why_not_resumable=why_not_resumable)

    def read_root(self) -> Listing:
        entries = [Entry(url, 0) for url in expand(self.patterns, self._storage)]
        return Listing(Index(entries), None, self._storage)

    def __repr__(self) -> str:
        more = f" and {len(self.patterns) - 1} more" if len(self.patterns) > 1 else ""
        return f"shards({redacted(self.patterns[0])!r}{more})"
