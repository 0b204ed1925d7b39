"""Runs stock webdataset stages, and users' plain generators, as links of a chain."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from inspect import signature
from typing import Any

import webdataset as wds

from pipeline.base.arguments import function_name
from pipeline.base.batch_address import nested_address_of
from pipeline.base.errors import ArgumentError, DataError, warn
from pipeline.base.sample import ADDRESS, SOURCE, Sample, address_of, count_samples, is_shard
from pipeline.base.seeds import digest
from pipeline.chain.declarations import DeclaredStage, State
from pipeline.chain.traits import MAP_TRAITS, NOTHING, SOURCE_TRAITS, UNKNOWN, Traits
from pipeline.interop.global_random import ONE_AT_A_TIME, StageRandom, may_draw, merged_calls
from pipeline.runtime.context import Context, Runner, Stream
from pipeline.runtime.guards import StarvationGuard, note_sample
from pipeline.runtime.skipping import is_drop_refused

SHARED_SHARDS = (
    "There are fewer shards than readers, so split() divides each shard's samples among them. "
    "But the stock tar reader would give every reader the whole shard. "
    "Use read_tars(), or more shards."
)


_STOCK_MAP = replace(MAP_TRAITS, yields=UNKNOWN, is_stock=True, runs_users_code=True, maps=True)


def _opaque(fix: str, **traits: Any) -> Traits:
    why = f"may hold samples or state that cannot be saved. Use {fix} instead."
    return replace(
        MAP_TRAITS, yields=UNKNOWN, has_payload=True, is_stock=True, why_not_resumable=why, **traits
    )


_SOURCE = replace(
    SOURCE_TRAITS,
    yields=UNKNOWN,
    has_payload=True,
    is_stock=True,
    why_not_resumable=(
        "cannot save its position. Start with shards(), walk_index() or files() instead."
    ),
)
_ANY_OTHER = _opaque("wds.map, wds.select, map_samples(), expand() or a wp.Stage")
_MAPS = (
    "associate decode extract_keys map_dict map_tuple rename rename_keys to_tuple xdecode info "
    "log_keys"
)
# Stock stages declare no traits, so they are listed here instead. One without `why_not_resumable`
# handles one item at a time and keeps nothing, so a resume can simply apply it again. A survey
# skips the stages that would make its result differ between ranks.
_STOCK = {
    **dict.fromkeys(_MAPS.split(), _STOCK_MAP),
    "map": replace(_STOCK_MAP, may_leave_out=True),
    "select": replace(_STOCK_MAP, yields=None, reorders=True, may_leave_out=True),
    **dict.fromkeys(
        ("shuffle", "detshuffle"), _opaque("shuffle()", reorders=True, is_surveyed=False)
    ),
    "split_by_node": _opaque("split()", splits=("ranks",), is_surveyed=False),
    "split_by_worker": _opaque("split()", splits=("workers",), is_surveyed=False),
    "tarfile_samples": _opaque("read_tars()", unpacks_tars=True),
    "tar_file_expander": replace(_ANY_OTHER, unpacks_tars=True),
    "batched": _opaque("batch() and collate()"),
}


def _has_handler(stage: Any) -> bool:
    """Whether a stock map may answer an error by skipping the item."""
    given = signature(stage.f).bind_partial(None, *stage.args, **stage.kw).arguments
    return given.get("handler", wds.reraise_exception) is not wds.reraise_exception


class StockStage(DeclaredStage):
    def __init__(self, stage: Any, is_first: bool) -> None:
        self.stage = stage
        inner = stage.f if isinstance(stage, wds.filters.FilterFunction) else stage
        is_stock = str(getattr(inner, "__module__", "")).startswith("webdataset.")
        self._stock_name = function_name(inner).lstrip("_") if is_stock else ""
        self.kind = f"wds.{self._stock_name}" if is_stock else function_name(inner)
        self.traits = _SOURCE if is_first else _STOCK.get(self._stock_name, _ANY_OTHER)
        if is_first and type(stage) is wds.SimpleShardList:
            self.traits = replace(self.traits, fixed_order=digest(stage.urls, stage.seed))
        if self._stock_name == "shuffle":
            is_unseeded = stage.kw.get("seed") is None and stage.kw.get("rng") is None
            has_buffer = stage.args[:1] != (0,)  # WebDataset(shardshuffle=False) adds one without
            self.traits = replace(self.traits, differs_by_reader=is_unseeded, reorders=has_buffer)
        if self.traits.maps and _has_handler(stage):
            self.traits = replace(self.traits, may_leave_out=True)

    @property
    def may_split(self) -> bool:
        """Whether it could keep a different share of the data on each reader, without saying so."""
        return self.traits.takes == NOTHING or self._stock_name in ("", "select")

    def config(self) -> State:
        arguments = () if self.traits.why_not_resumable else self.stage.args
        return {"functions": [function_name(value) for value in arguments if callable(value)]}

    def settings(self) -> dict[str, Any]:
        stage = self.stage
        if not isinstance(stage, wds.filters.FilterFunction):
            return {"stage": stage}
        return {"stage": partial(stage.f, None, *stage.args, **stage.kw)}  # None for the items

    def merge_states(self, states: list[State]) -> State:
        return merged_calls(states)

    def run(self, items: Any, context: Context) -> Iterable[Any]:
        if items is None and not context.environment.is_tracked:
            return self.invoke()
        if self.traits.why_not_resumable:
            return self._run_opaque(items, context)
        return _PerItem(self, context)

    def invoke(self, *items: Iterator[Any]) -> Iterator[Any]:
        output: Iterator[Any] = iter(wds.DataPipeline().invoke(self.stage, *items))
        return output

    def _run_opaque(self, items: Stream | None, context: Context) -> Iterator[Any]:
        """Runs a stage whose contents cannot be seen, and keeps `stats()` balanced.

        Samples that went in and have not come out count as held. Any extra output counts as read.
        """

        def feed(items: Stream) -> Iterator[Any]:
            opens_tars = self._stock_name in ("tarfile_samples", "url_opener")
            for item in items:
                if opens_tars and getattr(address_of(item), "stride", 1) > 1:
                    raise ArgumentError(SHARED_SHARDS)
                context.unbuffered += items.num_samples(item)
                if not self.traits.reorders:  # a shuffle keeps the labels
                    context.note_taken(item)
                yield item

        output = self.invoke(feed(items)) if items else self.invoke()
        for item in output:
            are_columns = self._stock_name == "batched" and isinstance(item, tuple)
            context.last_size = size = len(item[0]) if are_columns else count_samples(item)
            context.counts["read"] += max(0, size - context.unbuffered)
            context.unbuffered = max(0, context.unbuffered - size)
            if not self.traits.reorders:
                context.note_given(item)
            yield item


class _PerItem(Runner):
    """Runs a stage that handles one item at a time and keeps nothing."""

    def __init__(self, stage: StockStage, context: Context) -> None:
        super().__init__(context)
        self._stage = stage
        self._random = StageRandom(context)
        self._guard = StarvationGuard(f"{stage.kind} drops everything")
        keywords = [value for name, value in stage.stage.kw.items() if name != "handler"]
        self._may_draw = any(map(may_draw, [*stage.stage.args, *keywords]))

    def __iter__(self) -> Iterator[Any]:
        context, items, guard, random = self.context, self.upstream, self._guard, self._random
        has_yielded = False
        is_restored = context.link.may_be_held_later
        pending: list[Any] = []  # the item that went in and has produced no output yet
        shard = None  # the origin of that item, if it is a shard
        batch = None  # its address, if it is a batch that a resume may restore

        def feed() -> Iterator[Any]:
            nonlocal shard, batch
            for item in items:
                context.last_size = items.num_samples(item)  # the output may be a tuple
                shard = _origin_of(item)
                batch = nested_address_of(item) if is_restored and type(item) is list else None
                pending.append(item)
                context.note_taken(item)
                if self._may_draw:
                    random.seed_for(item)
                yield item
                if pending:
                    random.give_back()
                    self._drop(pending.pop())

        try:
            for item in self._stage.invoke(feed()):
                random.give_back()
                pending.clear()
                guard.misses = 0
                has_yielded = True
                if batch:
                    _check_batch(batch, item, context)
                context.note_given(item)
                self._count_left_out(item)
                yield _with_origin(item, shard)
        except Exception as error:
            note_sample(error, context.name, pending[0] if pending else None)
            raise
        finally:
            random.give_back()
        if pending:  # a handler has ended the stream
            self._drop(pending.pop())
        if not has_yielded and context.should_yield:
            guard.at_the_end()

    def _count_left_out(self, output: Any) -> None:
        """A function may return only some of a batch's samples."""
        context = self.context
        if type(output) is list and output and all(map(address_of, output)):
            left_out = (context.last_size or 0) - len(output)
            if left_out > 0:
                context.drop(self._stage.kind, samples=left_out)
                context.last_size = len(output)

    def pass_over(self) -> Iterator[Any]:
        for item in self.upstream:
            self.context.last_size = self.upstream.num_samples(item)
            if self._may_draw:
                self._random.seed_for(item)
                self._random.give_back()
            yield item

    def _drop(self, item: Any) -> None:
        context = self.context
        cause = context.flow.kept_in_step_by
        if cause:
            message = (
                f"{context.name} left out a batch after {cause}, which puts ranks out of step. "
                f"Filter before {cause}, or raise wp.BrokenSample in map_samples()."
            )
            if is_drop_refused(context.link, context.position):
                raise DataError(message)
            warn(message)
        if context.last_size:
            context.drop(self._stage.kind, samples=context.last_size)
        self._guard.miss(item)

    def restore_samples(self, addresses: Sequence[Any]) -> list[Any]:
        items = self.upstream.restore_samples(addresses)
        again = self._random.around(self._again) if self._may_draw else self._again
        with ONE_AT_A_TIME:
            return [again(item) if item else item for item in items]

    def _again(self, item: Any) -> Any:
        shard = _origin_of(item)
        return _with_origin(next(self._stage.invoke(iter([item])), None), shard)


def _origin_of(item: Any) -> Sample | None:
    if not is_shard(item):
        return None
    return {name: item[name] for name in (ADDRESS, SOURCE) if name in item}


def _with_origin(item: Any, origin: Sample | None) -> Any:
    """Puts back a shard's address and source, so that a map cannot undo the split or the mix."""
    if origin and is_shard(item):
        item.update(origin | item)
    return item


def _check_batch(address: Any, output: Any, context: Context) -> None:
    """Sets `why_not_restorable` if a resume could not give the function the same batch again."""
    if context.link.may_be_regrouped_later or nested_address_of(output) != address:
        context.why_not_restorable = (
            "works on whole batches, which a resume cannot rebuild. Use map_samples() instead."
        )
