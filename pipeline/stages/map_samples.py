"""The `map_samples` stage."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from pipeline.core.arguments import check_int, function_name
from pipeline.core.context import Context, Runner
from pipeline.core.declared import State
from pipeline.core.errors import ArgumentError
from pipeline.core.guards import note_sample
from pipeline.core.sample import Sample, is_reserved
from pipeline.core.seeds import derive
from pipeline.stages.converting import Converter, SeededStage


class map_samples(SeededStage):
    """Applies a function to each sample, with random numbers that resume exactly.

    It also works on the samples inside batches. Reserved fields, such as `__key__`, are kept even
    if the function's result leaves them out.

    Args:
        fn: A function of `(sample, rng)` that returns the new sample. Outside a batch, it may
            return None to drop the sample. For bad data, it should raise `BrokenSample`.
        seed: Seeds `rng`, a numpy Generator, together with the sample's address, its pass and the
            epoch. If the pass is unknown, as after a stock source, the number of items so far is
            used instead.
        seed_globals: Whether to also seed the global generators of `random`, numpy and torch (CPU)
            for each call, and restore them afterwards. torchvision's transforms need this.

    Example:
        >>> samples = wds.DataPipeline(wp.shards("data/"), wp.split(), wp.read_tars())
        >>> def drop_caption(sample, rng):
        ...     return sample | {"txt": b""} if rng.random() < 0.1 else sample
        >>> wp.check_resume(samples.compose(wp.map_samples(drop_caption)), steps=3)
    """

    kind = "map_samples"

    def __init__(
        self,
        fn: Callable[[Sample, np.random.Generator], Sample | None],
        seed: int = 0,
        *,
        seed_globals: bool = False,
    ) -> None:
        super().__init__()
        if not callable(fn):
            raise ArgumentError(f"map_samples() takes a function of (sample, rng), not {fn!r}")
        self.fn, self.seed = fn, check_int("seed", seed, minimum=None)
        self.seed_globals = bool(seed_globals)

    def config(self) -> State:
        return {"fn": function_name(self.fn), "seed": self.seed, "seed_globals": self.seed_globals}

    def run(self, items: Any, context: Context) -> Runner:
        return _Mapper(self, context)


class _Mapper(Converter):
    def __init__(self, stage: map_samples, context: Context) -> None:
        super().__init__(context)
        self._stage = stage

    def convert(self, sample: Sample) -> Sample | None:
        seed = self.seed_for(sample, self._stage.seed, self.context.name)
        kept = {name: value for name, value in sample.items() if is_reserved(name)}
        try:
            with _seeded_globals(seed) if self._stage.seed_globals else nullcontext():
                result = self._stage.fn(sample, np.random.Generator(np.random.PCG64(seed)))
        except Exception as error:
            note_sample(error, self.context.name, sample)
            raise
        if not isinstance(result, dict | None):
            raise ArgumentError(
                f"The function in map_samples() must return a dict, not {type(result).__name__}"
            )
        return None if result is None else kept | result


@contextmanager
def _seeded_globals(seed: int) -> Iterator[None]:
    """Seeds the global generators, then restores them. Without workers, they are the trainer's."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    # All three are Mersenne Twisters, so the same seed would give them related numbers.
    random.seed(derive(seed, "python"))
    np.random.seed(derive(seed, "numpy") % 2**32)
    torch.default_generator.manual_seed(derive(seed, "torch"))
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
