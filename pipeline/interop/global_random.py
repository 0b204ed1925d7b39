"""Seeds the global generators of `random`, numpy and torch while a user's code runs.

torchvision's transforms, for one, draw from them. Left alone, they would start again after a
resume, and would give each reader a different filter before the split.
"""

import random
from collections.abc import Callable
from threading import RLock
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import mtrand

from pipeline.base.batch_address import BatchAddress, Marked, nested_address_of, unmarked
from pipeline.base.sample import REPEAT, ShardSlice
from pipeline.base.seeds import derive
from pipeline.base.threads import lazy
from pipeline.chain.declarations import State
from pipeline.chain.links import all_links
from pipeline.chain.traits import UNKNOWN
from pipeline.runtime.context import Context

# Held while a user's function restores samples. A mix restores its sources concurrently, and users'
# functions need not be thread-safe.
ONE_AT_A_TIME = RLock()
_SAME_ADDRESS = (
    "draws random numbers for samples that share an address, which a resume cannot tell apart. "
    "Move it after the stage that holds them."
)
_TINY = np.random.SFC64(0)
_HARMLESS_BUILTINS = {"abs", "bool", "float", "int", "len", "max", "min", "round", "str", "tuple"}
_HARMLESS_NAMES = _HARMLESS_BUILTINS.union(dir(dict), dir(str), dir(bytes))
_PLAIN_DATA = (int, float, str, bytes, set, frozenset)


def may_draw(function: Any) -> bool:
    """False for a function that names nothing but plain data, as in `s["score"] > LEAST`.

    Seeding costs more than all the rest of the late split, where such filters are common.
    """
    if type(function) is not FunctionType:
        return callable(function)
    code = function.__code__
    known = function.__globals__
    if any(isinstance(constant, CodeType) for constant in code.co_consts):
        return True
    if any(name not in known and name not in _HARMLESS_NAMES for name in code.co_names):
        return True
    values = [known[name] for name in code.co_names if name in known]
    try:
        values += [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # a variable that is not set yet
        return True
    values.extend(function.__defaults__ or ())
    values.extend((function.__kwdefaults__ or {}).values())
    return not all(isinstance(value, _PLAIN_DATA) for value in values)


class _Saved(NamedTuple):
    python: Any
    torch: torch.Tensor
    numpy: np.random.BitGenerator
    spare_normal: State  # numpy draws normal numbers in pairs, and keeps the second


class _Place(NamedTuple):
    shard: int
    pass_number: int
    number: int | None  # None for a shard, whose slices all get the same numbers
    repeat: int | None


class Generators:
    """Borrows the global generators. Without workers they are the trainer's, and must go back."""

    # Saving them costs more than seeding. A worker turns it off if nothing else there draws.
    are_shared = True

    def __init__(self) -> None:
        self._saved: _Saved | None = None

    @lazy
    def _numpy(self) -> np.random.BitGenerator:
        return np.random.MT19937(0)

    def seed(self, seed: int) -> None:
        if self.are_shared and self._saved is None:
            self._saved = _Saved(
                random.getstate(),
                torch.default_generator.get_state(),
                mtrand.get_bit_generator(),
                _spare_normal(),
            )
            mtrand.set_bit_generator(self._numpy)
        # All three are Mersenne Twisters, so the same seed would give them related numbers.
        random.seed(derive(seed, "python"))
        np.random.seed(derive(seed, "numpy") % 2**32)
        torch.default_generator.manual_seed(derive(seed, "torch"))

    def give_back(self) -> None:
        saved, self._saved = self._saved, None
        if saved is None:
            return
        random.setstate(saved.python)
        torch.default_generator.set_state(saved.torch)
        mtrand.set_bit_generator(saved.numpy)
        if saved.spare_normal:
            np.random.set_state({**np.random.get_state(legacy=False), **saved.spare_normal})

    def call(self, seed: int, function: Callable[..., Any], *arguments: Any) -> Any:
        self.seed(seed)
        try:
            return function(*arguments)
        finally:
            self.give_back()


def _spare_normal() -> State:
    """Reads the spare without the Mersenne Twister's state, which takes 40 times as long."""
    legacy: Any = mtrand._rand
    real = legacy._bit_generator
    legacy._bit_generator = _TINY
    try:
        state = legacy.get_state(legacy=False)
    finally:
        legacy._bit_generator = real
    return {"has_gauss": 1, "gauss": state["gauss"]} if state["has_gauss"] else {}


def _next_numbers() -> tuple[float, ...]:
    return random.random(), np.random.random(), torch.rand(1).item()


class StageRandom:
    """Chooses the seeds for one stage on one reader.

    An item that a resume may restore is seeded by its address. Any other is seeded by the number of
    calls so far, which the stage's state keeps.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._generators = Generators()
        link, position = context.link, context.position
        split_later = {among for traits in link.later for among in traits.splits}
        self._can_resume = not any(own.traits.why_not_resumable for own in all_links(link.earlier))
        self._is_needed = self._can_resume or bool(split_later)
        # A user's stage does not declare whether it holds items.
        self._is_restored = link.traits.holds or any(
            traits.holds or (traits.may_regroup and traits.yields == UNKNOWN)
            for traits in link.later
        )
        # Before a split, all readers must draw the same numbers.
        rank = None if "ranks" in split_later else position.rank
        worker = None if "workers" in split_later or link.shares_state else position.worker
        self._own_seed = derive(link.name, context.epoch, rank, worker)
        # After a split, a resume may move an item to another reader.
        shared_seed = derive(link.name, context.epoch)
        self._place_seed = shared_seed if link.flow.is_split else self._own_seed
        self._calls = context.numbers_after(context.state.get("calls", 0))
        self._last_place: _Place | None = None
        self._last_seed: int | None = None
        self._is_twin = False

    def seed_for(self, item: Any) -> None:
        """Seeds the generators for a new input, or with None for work that belongs to no input."""
        if not self._is_needed:
            return
        place = self._place_of(item)
        if place is not None and place.number is not None:
            # A user's stage may yield a sample twice, and each copy needs its own numbers.
            self._is_twin = place == self._last_place
            self._last_place = place
        self._last_seed = self._seed(None if self._is_twin else place)
        self.seed_again()

    def seed_again(self) -> None:
        if self._last_seed is not None:
            self._generators.seed(self._last_seed)

    def give_back(self) -> None:
        if self._is_twin:
            self._is_twin = False
            numbers = _next_numbers()
            self.seed_again()
            if numbers != _next_numbers():
                self._context.why_not_restorable = _SAME_ADDRESS
        self._generators.give_back()

    def around(self, function: Callable[[Any], Any], name: str = "") -> Callable[[Any], Any]:
        """Returns the function with the same numbers whenever it is given the same item."""
        if not (self._is_needed and may_draw(function)):
            return function

        def seeded(item: Any) -> Any:
            return self._generators.call(self._seed(self._place_of(item), name), function, item)

        return seeded

    def _place_of(self, item: Any) -> _Place | None:
        address = nested_address_of(item) if self._is_restored and self._can_resume else ()
        while type(address) is BatchAddress:
            address = address.members[0]
        repeat = address.marks.get(REPEAT) if type(address) is Marked else None
        address = unmarked(address)
        if not address:
            return None
        number = None if type(address) is ShardSlice else address[3]
        return _Place(address[0].uid, address[0].pass_number, number, repeat)

    def _seed(self, place: _Place | None, name: str = "") -> int:
        if place is not None:
            return derive(self._place_seed, name, *place)
        self._context.state["calls"] = calls = next(self._calls)
        return derive(self._own_seed, name, calls)


def merged_calls(states: list[State]) -> State:
    """Returns a count beyond that of every old reader, so that no seed is used again."""
    calls = max(state.get("calls", 0) for state in states)
    return {"calls": calls} if calls else {}
