"""Runs a user's `Stage` in a chain: provides its context, and checks that it can resume."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pipeline.base.arguments import number
from pipeline.base.batch_address import BATCH_ADDRESS, for_each_sample, restore_members
from pipeline.base.errors import StateError
from pipeline.base.sample import ADDRESS, FILLER, REPEAT, Sample, count_samples
from pipeline.chain.declarations import DeclaredStage, State
from pipeline.chain.traits import BATCHES, MAP_TRAITS, UNKNOWN
from pipeline.interop.contract import Contract, HeldItems, StageContext
from pipeline.interop.global_random import ONE_AT_A_TIME, StageRandom, merged_calls
from pipeline.runtime.buffer import Buffer
from pipeline.runtime.context import Context, Runner
from pipeline.runtime.guards import StarvationGuard, check_may_drop, note_sample

_NO_RESTORE = (
    "cannot restore its output. Define restore_sample(self, sample). In a filter, it just returns "
    "the sample."
)
_UNACCOUNTED = (
    "has taken {} sample(s) that it has not yielded, put in a buffer or counted with "
    "context.drop(). If the stage merges samples into one, remove __address__ from the result."
)
_CHANGED = (
    "changes samples before it puts them in a buffer, and a resume would lose those changes. "
    "Change the samples when they leave the buffer."
)
_IN_LOCALS = (
    "keeps a sample in a variable while it yields. Put the sample in a buffer before the yield. "
    "To make several samples from one, use expand() instead."
)
_SEVERAL = "yields several samples for one, which a resume cannot tell apart. Use expand() instead."
_NOT_JSON = (
    "has a state that JSON would change or refuse. Use only dicts with string keys, lists, "
    "strings, numbers, booleans and None."
)


class UserStage(DeclaredStage):
    def __init__(self, stage: Contract) -> None:
        self.stage = stage
        self.kind = type(stage).__name__
        why = "" if _defines(stage, "restore_sample") else _NO_RESTORE
        self.traits = replace(
            MAP_TRAITS,
            yields=UNKNOWN,
            may_regroup=True,
            runs_users_code=True,
            why_not_restorable=why,
        )

    def settings(self) -> dict[str, Any]:
        return {"stage": self.stage}

    def run(self, items: Any, context: Context) -> Runner:
        return _UserRunner(self.stage, context)

    def merge_states(self, states: list[State]) -> State:
        user_states = [json.loads(state.get("json", "{}")) for state in states]
        if not any(user_states):
            return merged_calls(states)
        if not _defines(self.stage, "merge_states"):
            raise StateError(
                f"{self.kind} has a state, but cannot carry it over to a different layout. "
                "Define merge_states(self, states)."
            )
        text = _as_json(self.stage.merge_states(user_states))
        if text is None:
            raise StateError(f"After merge_states(), {self.kind} {_NOT_JSON}")
        return {"json": text} | merged_calls(states)


def _defines(stage: Contract, method: str) -> bool:
    return getattr(getattr(stage, method), "__func__", None) is not getattr(Contract, method)


def _as_json(state: Any) -> str | None:
    """Returns the state as JSON, or None if JSON would change it, as with tuples or int keys."""
    try:
        text = json.dumps(state)
    except (TypeError, ValueError):
        return None
    return text if isinstance(state, dict) and json.loads(text) == state else None


class _CheckedContext(StageContext):
    """Notices when the stage does what a resume could not repeat."""

    def __init__(self, context: Context) -> None:
        self.state = json.loads(context.state.get("json", "{}"))
        self._context = context
        self._buffers: dict[str, HeldItems] = {}
        self._arrived: dict[int, list[Sample]] = {}  # copies of the last input's samples
        self._is_idle = False  # no input was taken and no buffer popped since the last yield
        self._has_ended = False  # the input has ended

    def buffer(self, name: str) -> HeldItems:
        if name not in self._buffers:
            # The prefix avoids a clash with BACKLOG and RESERVOIR, which are treated specially.
            self._buffers[name] = _CheckedBuffer(self._context.buffer(f"user:{name}"), self)
        return self._buffers[name]

    def drop(self, reason: str, *, samples: int = 1) -> None:
        if samples and not self._has_ended:  # at the end, ranks are out of step anyway
            check_may_drop(self._context.link)
        self._context.drop(str(reason), samples=samples)

    def observe(self, name: str, value: float) -> None:
        value = number(f"The observed {name}", value, -math.inf)
        self._context.observe(str(name), value)

    def _remember(self, sample: Any) -> None:
        origin = _origin_of(sample)
        if origin:
            self._arrived.setdefault(origin, []).append(dict(sample))

    def _check(self, sample: Any) -> None:
        """Sets `why_not_resumable` if a sample that enters a buffer cannot be restored as it is."""
        if self._is_idle:
            self._context.why_not_resumable = _IN_LOCALS
        # Repeats share an address, so the sample may match any input with that address.
        twins = self._arrived.get(_origin_of(sample), ())
        if twins and not any(_is_unchanged(sample, twin) for twin in twins):
            self._context.why_not_resumable = _CHANGED


def _is_unchanged(sample: Sample, arrived: Sample) -> bool:
    if len(sample) != len(arrived):
        return False
    return all(sample.get(name) is value for name, value in arrived.items())


def _origin_of(item: Any) -> int:
    if not isinstance(item, dict):
        return 0
    address = item.get(ADDRESS, item.get(BATCH_ADDRESS))
    return id(address) if address else 0


class _CheckedBuffer(HeldItems):
    def __init__(self, buffer: Buffer, owner: _CheckedContext) -> None:
        self._buffer = buffer
        self._slots = list(buffer.items)
        self._owner = owner

    def append(self, item: Any) -> None:
        for_each_sample(item, self._owner._check)
        self._owner._context.note_given(item)
        self._slots.append(self._buffer.append(item))

    def pop(self, index: int = -1) -> Any:
        self._owner._is_idle = False
        (item,) = self._buffer.take([self._slots.pop(index)])
        self._owner._context.note_taken(item)
        return item

    def __getitem__(self, index: Any) -> Any:
        found = self._slots[index]
        items = self._buffer.items
        return [items[slot] for slot in found] if isinstance(index, slice) else items[found]

    def __iter__(self) -> Iterator[Any]:
        return iter(list(self._buffer.items.values()))

    def __len__(self) -> int:
        return len(self._slots)


class _UserRunner(Runner):
    """Counts the samples that go in and out, to detect any that a saved state would miss."""

    def __init__(self, stage: Contract, context: Context) -> None:
        super().__init__(context)
        self._stage = stage
        self._user_context = _CheckedContext(context)
        self._inside = context.held  # samples taken and not yielded, including dropped ones
        self._item: Any = None
        self._guard = StarvationGuard(f"{context.name} drops everything")
        self._random = StageRandom(context)

    def __iter__(self) -> Iterator[Any]:
        context = self.context
        for name in list(context.buffers):
            context.buffer(name)  # restoring runs earlier stages, which seed the generators too
        try:
            self._random.seed_for(None)
            for item in self._stage.run(self._feed(), self._user_context):
                self._random.give_back()
                self._guard.misses = 0
                if context.environment.is_tracked:
                    self._count_out(item)
                yield item
                self._random.seed_for(None)  # as at the top of `run`, where a resume would continue
        except Exception as error:
            note_sample(error, context.name, self._item)
            raise
        finally:
            self._random.give_back()
        context.unbuffered = 0
        if context.environment.is_tracked and self._unaccounted() > 0:
            context.drop(context.link.stage.kind, samples=self._unaccounted())

    def _feed(self) -> Iterator[Any]:
        user_context = self._user_context
        self._random.give_back()
        for item in self.upstream:
            self._inside += self.upstream.num_samples(item)
            self.context.note_taken(item)
            dropped = self.context.dropped
            user_context._arrived.clear()
            for_each_sample(item, user_context._remember)
            self._item = item
            user_context._is_idle = False
            self._random.seed_for(item)
            yield item
            self._random.give_back()
            if self.context.dropped > dropped:
                self._guard.miss(item)
            self._item = None
        user_context._has_ended = True
        user_context._is_idle = False
        self._random.seed_again()  # no new seed, as a resumed run may get here once more

    def _unaccounted(self) -> int:
        return self._inside - self.context.dropped - self.context.held

    def _count_out(self, item: Any) -> None:
        context, user_context = self.context, self._user_context
        unaccounted = self._unaccounted()
        if user_context._is_idle and not (user_context.state or context.held):
            context.why_not_resumable = _IN_LOCALS  # this output can only have come from a variable
        user_context._is_idle = True
        size = count_samples(item) if _is_countable(item) else max(0, unaccounted)
        repeated = max(0, size - unaccounted)
        # Copies that only fill up the last batch do not multiply on another layout.
        if (repeated and not user_context._has_ended) or _has_differing_copies(item):
            context.why_not_restorable = _SEVERAL
        context.last_size = size
        context.note_given(item)
        context.counts["repeated"] += repeated
        context.unbuffered = unaccounted + repeated - size
        self._inside += repeated - size

    def state_dict(self) -> State:
        context = self.context
        text = _as_json(self._user_context.state)
        is_permanent = context.why_not_resumable in (_CHANGED, _IN_LOCALS)
        if not is_permanent:
            unaccounted = _UNACCOUNTED.format(context.unbuffered) if context.unbuffered else ""
            context.why_not_resumable = _NOT_JSON if text is None else unaccounted
        return context.state | {"json": text}

    def restore_samples(self, addresses: Sequence[Any]) -> list[Any]:
        why = self.context.link.traits.why_not_restorable
        if why:
            raise StateError(f"{self.context.name} {why}")
        items = restore_members(addresses, self.upstream.restore_samples, mark=False)
        restore: Callable[[Any], Any] = partial(for_each_sample, change=self._stage.restore_sample)
        if self.context.flow.items == BATCHES:
            restore = self._random.around(restore)  # `run` got one seed for the whole batch
        else:
            seeded = self._random.around(self._stage.restore_sample)
            restore = partial(for_each_sample, change=seeded)
        with ONE_AT_A_TIME:
            return [restore(item) if item else item for item in items]


def _has_differing_copies(item: Any) -> bool:
    """Whether a batch has two samples that a resume would both restore as the same."""
    first: dict[tuple[int, Any], Sample] = {}
    for sample in item if isinstance(item, list) else ():
        if _origin_of(sample) and not sample.get(FILLER):
            twin = first.setdefault((_origin_of(sample), sample.get(REPEAT)), sample)
            if twin is not sample and not _is_unchanged(sample, twin):
                return True
    return False


def _is_countable(item: Any) -> bool:
    """Whether the item shows how many samples it holds.

    Any other item, such as a tensor, counts as all the samples that went into it.
    """
    if isinstance(item, list):
        return all(map(_is_countable, item))
    return isinstance(item, dict) and (ADDRESS in item or isinstance(item.get("__key__"), list))
