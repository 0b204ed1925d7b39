"""The `shuffle` stage."""

from collections.abc import Callable, Iterator
from typing import Any

from pipeline.base.arguments import check_int
from pipeline.base.sample import ADDRESS, address_of
from pipeline.base.seeds import derive, draws
from pipeline.chain.declarations import Change, Hashes, State
from pipeline.chain.traits import HOLDER_TRAITS
from pipeline.runtime.context import Context, Stream
from pipeline.stages.builtin_stage import BuiltinStage


class shuffle(BuiltinStage):
    """Shuffles shards, samples or batches through a buffer, and resumes exactly.

    Every item is yielded once. If a whole pass fits in the buffer, all of it is yielded before any
    item of the next pass, so the samples of a small dataset are seen equally often.

    Args:
        size: The maximum number of items in the buffer.
        seed: Seeds the order, together with the epoch and, after a split, the reader.
        max_bytes: The maximum number of bytes in the buffer.

    Example:
        >>> data = wds.DataPipeline(wp.shards("data/", passes=1), wp.read_tars(), wp.shuffle(100))
        >>> len({sample["__key__"] for sample in data})
        640
    """

    kind = "shuffle"
    traits = HOLDER_TRAITS

    def __init__(self, size: int, seed: int = 0, max_bytes: int = 2 << 30) -> None:
        super().__init__()
        self.size = check_int("size", size)
        self.max_bytes = check_int("max_bytes", max_bytes)
        self.seed = check_int("seed", seed, minimum=None)

    def config(self) -> State:
        return {"size": self.size, "seed": self.seed, "max_bytes": self.max_bytes}

    def on_change(self, then: State, now: State) -> Change:
        return Change.RESET

    def renamed(self, state: State, new_name: Callable[[str], str]) -> State:
        if not state.get("only_pass"):
            return state
        source, pass_number = state["only_pass"]
        return state | {"only_pass": [new_name(source), pass_number]}

    def as_saved(self, then: State, listed: Hashes | None) -> "shuffle":
        return shuffle(**then)

    def run(self, items: Stream, context: Context) -> Iterator[Any]:
        # Until the buffer first fills, `only_pass` is the [source, pass] of the items in it. When
        # the next pass begins, its first item goes into slot 0. The buffer is then `draining`, and
        # yields all the other items.
        state = context.state
        state.update({"drawn": 0, "only_pass": [], "draining": False} | state)
        reader = (context.position.rank, context.position.worker) if context.flow.is_split else ()
        numbers = draws(derive(self.seed, context.origin, context.epoch, reader), state["drawn"])
        size, max_bytes = self.size, self.max_bytes
        buffer = context.buffer("held")
        held = buffer.items
        is_bare = buffer.holds_bare_addresses
        buffer.refill(list(held.values()))  # close gaps left by items that were not restored

        def take(lowest: int) -> Any:
            state["drawn"] += 1
            slot = lowest + next(numbers) % (len(held) - lowest)
            (last,) = buffer.take([len(held) - 1])
            return buffer.put(slot, last) if slot < len(held) else last

        def overflow() -> Iterator[Any]:
            while state["draining"] and len(held) > 1:
                yield take(1)
            state["draining"] = False
            while len(held) > size or buffer.nbytes > max_bytes:
                state["only_pass"] = None
                yield take(0)

        yield from overflow()
        for item in items:
            if len(held) < size or state["only_pass"] is not None:
                if _begins_a_pass(item, state) and held:
                    item = buffer.put(0, item)
                    state["draining"] = True
                buffer.put(len(held), item)
                yield from overflow()
                continue
            state["drawn"] += 1
            slot = next(numbers) % size
            if is_bare:  # `buffer.put`, inlined for speed
                buffer.delta[slot] = item.get(ADDRESS, ())
                held[slot], item = item, held[slot]
                yield item
                continue
            yield buffer.put(slot, item)
            if buffer.nbytes > max_bytes:
                yield from overflow()
        while held:
            yield take(0)


def _begins_a_pass(item: Any, state: State) -> bool:
    """Updates `only_pass`, and returns whether the item follows a pass that fit in the buffer."""
    before = state["only_pass"]
    address = address_of(item)
    if before is None or not address or (before and before[0] != address[0].source):
        state["only_pass"] = None  # the passes of several sources do not end together
        return False
    state["only_pass"] = [address[0].source, address[0].pass_number]
    return bool(before) and before != state["only_pass"]
