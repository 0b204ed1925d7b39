"""The `shuffle` stage."""

from collections.abc import Iterator
from typing import Any

from pipeline.core.arguments import check_int
from pipeline.core.context import Context
from pipeline.core.declared import Change, DeclaredStage, State, Traits
from pipeline.core.sample import ADDRESS, address_of
from pipeline.core.seeds import derive, draws
from pipeline.core.stream import Stream


class shuffle(DeclaredStage):
    """Yields every item once, in a random order that a state can restore.

    It holds shards, samples or batches. A pass that fits in the buffer goes out whole before the
    next one comes in, so a small dataset is seen evenly.

    Args:
        size: The most items that it holds.
        seed: The seed of the order, which also depends on the epoch and the reader.
        max_bytes: The most bytes that it holds.

    Example:
        >>> data = wds.DataPipeline(wp.shards("data/", passes=1), wp.read_tars(), wp.shuffle(100))
        >>> len({sample["__key__"] for sample in data})
        640
    """

    kind = "shuffle"
    traits = Traits(reorders=True, holds=True, keeps_sizes=True, is_surveyed=False)

    def __init__(self, size: int, seed: int = 0, max_bytes: int = 2 << 30) -> None:
        super().__init__()
        self.size, self.max_bytes = check_int("size", size), check_int("max_bytes", max_bytes)
        self.seed = check_int("seed", seed, minimum=None)

    def config(self) -> State:
        return {"size": self.size, "seed": self.seed, "max_bytes": self.max_bytes}

    def on_change(self, then: State, now: State) -> Change:
        return Change.RESET

    def run(self, items: Stream, context: Context) -> Iterator[Any]:
        # `only_pass` is [source, pass] while the buffer has never filled. When the next pass
        # begins, the buffer is `draining`: all but that pass's first item go out.
        state = context.state
        state.update({"drawn": 0, "only_pass": [], "draining": False} | state)
        reader = (context.position.rank, context.position.worker) if context.flow.is_split else ()
        numbers = draws(derive(self.seed, context.name, context.epoch, reader), state["drawn"])
        buffer, size, max_bytes = context.buffer("held"), self.size, self.max_bytes
        held, is_bare = buffer.items, buffer.holds_bare_addresses
        buffer.refill(list(held.values()))  # so that no slot is empty, even if an item is gone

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
                    item, state["draining"] = buffer.put(0, item), True
                buffer.put(len(held), item)
                yield from overflow()
                continue
            state["drawn"] += 1
            slot = next(numbers) % size
            if is_bare:
                held[slot], buffer.delta[slot], item = item, item.get(ADDRESS, ()), held[slot]
                yield item
                continue
            yield buffer.put(slot, item)
            if buffer.nbytes > max_bytes:
                yield from overflow()
        while held:
            yield take(0)


def _begins_a_pass(item: Any, state: State) -> bool:
    """Whether the item ends the only pass that the buffer holds. It updates `only_pass`."""
    before, address = state["only_pass"], address_of(item)
    if before is None or not address or (before and before[0] != address[0].source):
        state["only_pass"] = None  # the passes of several sources do not end together
        return False
    state["only_pass"] = [address[0].source, address[0].pass_number]
    return bool(before) and before != state["only_pass"]
