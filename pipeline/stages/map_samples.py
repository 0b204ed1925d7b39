"""The `map_samples` stage."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.base.errors import ArgumentError
from pipeline.base.sample import Sample
from pipeline.chain.traits import CONVERTER_TRAITS
from pipeline.runtime.context import Context, Runner
from pipeline.stages.per_sample import Caller, FunctionStage


class map_samples(FunctionStage):
    """Applies a function to each sample, with random numbers that resume exactly.

    It also works on the samples inside batches. Reserved fields, such as `__key__`, are kept even
    if the function's result leaves them out.

    Args:
        fn: A function of `(sample, rng)` that returns the new sample. Outside a batch, it may
            return None to drop the sample. For bad data, it should raise `BrokenSample`.
        seed: Seeds `rng`, a numpy Generator, together with the sample's address, its pass and the
            epoch. If the pass is unknown, as after a stock source, the number of items so far is
            used instead.
        seed_globals: Has no effect. The global generators of `random`, numpy and torch (CPU) are
            always seeded in the same way for each call, and restored afterwards.

    Example:
        >>> samples = wds.DataPipeline(wp.shards("data/"), wp.split(), wp.read_tars())
        >>> def drop_caption(sample, rng):
        ...     return sample | {"txt": b""} if rng.random() < 0.1 else sample
        >>> wp.check_resume(samples.compose(wp.map_samples(drop_caption)), steps=3)
    """

    kind = "map_samples"
    traits = replace(CONVERTER_TRAITS, runs_users_code=True)

    def __init__(
        self,
        fn: Callable[[Sample, np.random.Generator], Sample | None],
        seed: int = 0,
        *,
        seed_globals: bool = False,
    ) -> None:
        super().__init__(fn, seed)

    def run(self, items: Any, context: Context) -> Runner:
        return _Mapper(self, context, context.name)


class _Mapper(Caller):
    def convert(self, sample: Sample) -> Sample | None:
        kept, result = self.call(sample)
        if not isinstance(result, dict | None):
            raise ArgumentError(
                f"The function in map_samples() must return a dict, not {type(result).__name__}. "
                "To make several samples from one, use expand()."
            )
        return None if result is None else kept | result
