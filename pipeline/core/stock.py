"""Stock webdataset stages, and users' own, inside a chain that we build."""

from collections.abc import Iterator, Sequence
from typing import Any

import webdataset as wds

from pipeline.core.arguments import function_name
from pipeline.core.errors import ArgumentError
from pipeline.core.guards import StarvationGuard, note_sample
from pipeline.core.sample import ADDRESS, Sample, ShardSlice, address_of, count_samples, is_shard
from pipeline.core.stage import Context, Stream

# These look at one item at a time and keep nothing, so they can simply be applied again.
_PER_ITEM = {
    f"wds.{name}"
    for name in (
        *("associate", "decode", "extract_keys", "map", "map_dict", "map_tuple", "rename"),
        *("rename_keys", "select", "to_tuple", "xdecode", "info", "log_keys"),
    )
}
SHUFFLES = {"wds.shuffle", "wds.detshuffle"}
SPLITS = {"wds.split_by_node", "wds.split_by_worker"}
_REPLACEMENTS = {
    **dict.fromkeys(SHUFFLES, "shuffle()"),
    **dict.fromkeys(SPLITS, "split()"),
    "wds.tarfile_samples": "read_tars()",
    "wds.batched": "bucket() and collate()",
}
SHARED_SHARDS = (
    "There are fewer shards than readers, so split() shares out the samples of each. Only "
    "read_tars() follows that: the stock tar reader would give every reader the whole shard. "
    "Use read_tars(), or more shards."
)


class StockStage:
    """Gives a stage that is not ours the methods of one."""

    def __init__(self, stage: Any, is_first: bool) -> None:
        self.stage = stage
        self.is_first = is_first
        inner = stage.f if isinstance(stage, wds.filters.FilterFunction) else stage
        is_stock = str(getattr(inner, "__module__", "")).startswith("webdataset.")
        self.kind = f"wds.{function_name(inner).lstrip('_')}" if is_stock else function_name(inner)
        self.per_item = self.kind in _PER_ITEM

    def describe(self) -> dict[str, Any]:
        functions = filter(callable, self.stage.args) if self.per_item else ()
        return {"functions": [function_name(function) for function in functions]}

    def branches(self) -> dict[str, tuple[Any, bool]]:
        return {}

    def obstacle(self) -> str | None:
        if self.per_item:
            return None
        if self.is_first:
            return "cannot say where it stands. Start with shards() or walk_index() instead."
        fix = _REPLACEMENTS.get(self.kind, "wds.map, wds.select or map_samples()")
        return f"may hold samples or state that we cannot see. Use {fix} instead."

    def open(self, upstream: Stream | None, context: Context) -> Stream:
        if upstream is not None and context.survey_width and self.kind in SHUFFLES | SPLITS:
            return upstream  # a survey must come out the same on every rank
        return (_PerItem if self.per_item else _Opaque)(self, upstream, context)

    def run(self, *items: Iterator[Any]) -> Iterator[Any]:
        output: Iterator[Any] = iter(wds.DataPipeline().invoke(self.stage, *items))
        return output


class _StockStream(Stream):
    def __init__(self, stage: StockStage, upstream: Stream | None, context: Context) -> None:
        super().__init__(upstream, context)
        self.stage = stage
        self.divided |= stage.kind in SPLITS
        self.has_payload |= not stage.per_item


class _PerItem(_StockStream):
    _unanswered = False
    _weight = 0
    _address: Any = None
    _item: Any = None  # what the user's function is working on

    def __iter__(self) -> Iterator[Any]:
        guard = StarvationGuard(f"{self.stage.kind} drops everything")
        has_yielded = bool(self.context.saved)  # before the resume
        for item in self._outputs(self._feed(guard)):
            self._unanswered, has_yielded = False, True
            yield _keeping_slice(item, self._address)
        if not has_yielded:
            guard.at_the_end()

    def _outputs(self, items: Iterator[Any]) -> Iterator[Any]:
        try:
            yield from self.stage.run(items)
        except Exception as error:
            note_sample(error, self.context.name, self._item)
            raise

    def _feed(self, guard: StarvationGuard) -> Iterator[Any]:
        upstream = self.upstream
        for item in upstream:
            self._weight, self._address = upstream.num_samples(item), address_of(item)
            self._unanswered, self._item = True, item
            yield item
            self._item = None
            if not self._unanswered:
                guard.misses = 0
                continue
            if self._weight:
                self.drop(self.stage.kind, self._weight)
            guard.miss(item)

    def num_samples(self, item: Any) -> int:
        return self._weight  # the item may be a tuple by now

    def revive(self, addresses: Sequence[Any]) -> list[Sample | None]:
        return [
            item and _keeping_slice(next(self.stage.run(iter([item])), None), address)
            for item, address in zip(self.upstream.revive(addresses), addresses, strict=True)
        ]


def _keeping_slice(item: Any, address: Any) -> Any:
    """A map that rewrites a shard's URL must not undo the split."""
    if type(address) is ShardSlice and is_shard(item):
        item.setdefault(ADDRESS, address)
    return item


class _Opaque(_StockStream):
    """What goes in and has not come out counts as held; what comes from nowhere, as read."""

    _held = 0

    def __iter__(self) -> Iterator[Any]:
        for item in self.stage.run() if self.stage.is_first else self.stage.run(self._feed()):
            self._held -= self.num_samples(item)
            if self._held < 0:
                self.counts["read"] -= self._held
                self._held = 0
            yield item

    def _feed(self) -> Iterator[Any]:
        opens_tars = self.stage.kind in ("wds.tarfile_samples", "wds.url_opener")
        for item in self.upstream:
            if opens_tars and getattr(address_of(item), "stride", 1) > 1:
                raise ArgumentError(SHARED_SHARDS)
            self._held += self.upstream.num_samples(item)
            yield item

    def num_samples(self, item: Any) -> int:
        if self.stage.kind == "wds.batched" and isinstance(item, tuple):
            return len(item[0])
        return count_samples(item)

    def cursor(self) -> dict[str, Any]:
        return {"held": self._held}
