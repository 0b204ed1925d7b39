"""The `expand` stage."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from pipeline.base.batch_address import real_samples, restore_members, unmarked
from pipeline.base.errors import ArgumentError
from pipeline.base.sample import (
    ADDRESS,
    PART,
    PLACE_BITS,
    Address,
    Sample,
    label,
    parent_of,
    part_of,
)
from pipeline.chain.declarations import State
from pipeline.chain.links import routes
from pipeline.chain.roles import ReadmittingStage
from pipeline.chain.traits import MAP_TRAITS, SAMPLES
from pipeline.chain.validation import wrong_items
from pipeline.media.arrays.fields import Tensors
from pipeline.runtime.buffer import BACKLOG
from pipeline.runtime.context import Context, Runner
from pipeline.stages.per_sample import Caller, FunctionStage


class expand(FunctionStage, ReadmittingStage):
    """Makes several samples from each one, or none, with random numbers that resume exactly.

    Each new sample has its own address and seeds, so copies get different crops, and `bucket` does
    not take them for duplicates. They keep the reserved fields, such as `__key__`, unless the
    function sets them. They come one after another, so put `shuffle` after this stage. Before
    `fetch`, a sample that is left out costs no bytes. See docs/stages.md#several-samples-from-one.

    Args:
        fn: A function of `(sample, rng)` that returns a list of samples, which may be empty. A
            resume calls it again, and needs the same list. For bad data, it should raise
            `BrokenSample`.
        seed: Seeds `rng` and the global generators, as in `map_samples`.

    Example:
        >>> samples = wds.DataPipeline(wp.shards("data/", passes=1), wp.split(), wp.read_tars())
        >>> def views(sample, rng):
        ...     return [sample | {"view": view} for view in ("wide", "close")]
        >>> len(list(samples.compose(wp.expand(views), wp.shuffle(100))))
        1280
    """

    kind = "expand"
    traits = replace(
        MAP_TRAITS, takes=SAMPLES, reorders=True, holds=True, expands=True, runs_users_code=True
    )

    def __init__(
        self, fn: Callable[[Sample, np.random.Generator], Sequence[Sample]], seed: int = 0
    ) -> None:
        super().__init__(fn, seed)

    def readmit(self, address: Any, states: list[State]) -> tuple[str, list[Any]]:
        return BACKLOG, list(map(unmarked, real_samples(address)))

    def run(self, items: Any, context: Context) -> Runner:
        if context.flow.batch_size:
            raise ArgumentError("expand() cannot follow bucket(). Move it before that stage.")
        return _Expander(self, context)


class _Expander(Caller):
    """Yields a sample's first part at once. The others wait in the backlog."""

    def __init__(self, stage: expand, context: Context) -> None:
        super().__init__(stage, context, context.origin)
        # By source: how many bits of an address hold a part's place, and how many lie below them.
        self._bits: dict[str, int] = {}
        self._shifts: dict[str, int] = defaultdict(int)
        later = sum(traits.expands for traits in context.link.later)
        for route in routes(list(context.link.earlier)):
            earlier = sum(link.traits.expands for link in route)
            bits = self._bits[route[0].source] = PLACE_BITS // (earlier + 1 + later)
            self._shifts[route[0].source] = earlier * bits

    def __iter__(self) -> Iterator[Sample]:
        backlog = self.context.buffer(BACKLOG, restore=False)
        yield from self._waiting()
        for first, *others in super().__iter__():
            for part in others:
                backlog.append(part)
            yield _detached(first) if others else first
            yield from self._waiting()

    def _waiting(self) -> Iterator[Sample]:
        for part in self.context.drain_backlog(self.restore_samples):
            self.context.counts["read"] += 1
            yield _detached(part)

    def convert_item(self, item: Any, convert: Callable[[Sample], Any]) -> Any:
        is_collated = isinstance(item, dict) and isinstance(item.get("__key__"), list)
        if is_collated or isinstance(item, list):
            raise wrong_items("expand", SAMPLES, "a batch")
        return super().convert_item(item, convert)

    def convert(self, sample: Sample) -> Any:
        """Returns the sample's parts, or None if it has none."""
        kept, made = self.call(sample)
        if not isinstance(made, list | tuple) or not all(isinstance(own, dict) for own in made):
            raise ArgumentError(
                f"The function in expand() must return a list of dicts, not {made!r:.80}"
            )
        address = kept.get(ADDRESS)
        most = 1 << self._bits.get(address[0].source if address else "", PLACE_BITS)
        if len(made) > most:
            raise ArgumentError(
                f"{self.context.name} has made {len(made):,} samples from {label(sample)}, and "
                f"can make at most {most:,}. A chain with only one expand() allows the most."
            )
        parts = []
        for place, fields in enumerate(made):
            part = kept | fields
            if address:
                part[ADDRESS] = part_of(address, place, self._shifts[address[0].source])
            else:
                part[PART] = (*kept.get(PART, ()), place)
            parts.append(part)
        return parts or None

    def restore_samples(self, addresses: Sequence[Any]) -> list[Any]:
        return restore_members(addresses, self._restore_parts)

    def _restore_parts(self, addresses: Sequence[Address]) -> list[Sample | None]:
        origins = [parent_of(address, self._shifts[address[0].source]) for address in addresses]
        parents = list(dict.fromkeys(parent for parent, _ in origins))
        parts_of = dict(zip(parents, super().restore_samples(parents), strict=True))
        restored = []
        for parent, place in origins:
            parts = parts_of[parent] or ()
            restored.append(_detached(parts[place]) if place < len(parts) else None)
        return restored


def _detached(value: Any) -> Any:
    """Copies what a part may share with others, since later stages may change it in place.

    `deepcopy` would give each slice of a tensor a copy of the whole.
    """
    if type(value) in (dict, Tensors):
        return type(value)({name: _detached(entry) for name, entry in value.items()})
    if type(value) is list:
        return list(map(_detached, value))
    if isinstance(value, torch.Tensor):
        return value.clone()
    return value.copy() if isinstance(value, np.ndarray | Image | dict | set) else value
