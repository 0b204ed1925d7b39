"""`Stage`: the contract that users' stages and ours stand on."""

from collections.abc import Iterable, Iterator
from typing import Any


class Stage:
    """A step of a `wds.DataPipeline` that resumes exactly."""

    def run(self, items: Any, context: Any) -> Iterable[Any]:
        """Yield this stage's output. Whenever it yields, `context` holds all its state."""
        raise NotImplementedError(f"{type(self).__name__} must define run(self, items, context)")

    def restore_sample(self, sample: dict[str, Any]) -> dict[str, Any] | None:
        """Remake this stage's output from its input, for a buffer further on."""
        raise NotImplementedError

    def merge_states(self, states: list[dict[str, Any]]) -> dict[str, Any]:
        """Each new worker's state on another layout, from those of all old workers."""
        raise NotImplementedError

    def __call__(self, items: Iterator[Any] | None = None) -> Iterator[Any]:
        """How webdataset runs a stage. `Loader` opens the chain itself instead."""
        from pipeline.interop.standalone import run_alone  # which builds on this module

        return run_alone(self, items)
