"""`Stage`: the contract that users' stages and ours stand on."""

from collections.abc import Iterable, Iterator
from typing import Any


class Stage:
    """The base of a stage that resumes exactly, or is refused by name.

    A subclass defines `run`, and keeps all that changes in its `context`. It may have any
    `__init__`, and need not call ours. It can stand anywhere but first.

    Example:
        >>> class every_other(wp.Stage):
        ...     def run(self, samples, context):
        ...         for sample in samples:
        ...             context.state["seen"] = context.state.get("seen", 0) + 1
        ...             if context.state["seen"] % 2:
        ...                 yield sample
        ...             else:
        ...                 context.drop("every other")
        >>> samples = wds.DataPipeline(wp.shards("data/"), wp.split(), wp.read_tars())
        >>> wp.check_resume(samples.compose(every_other()), steps=5)
    """

    def run(self, items: Any, context: Any) -> Iterable[Any]:
        """Yields this stage's output. Whenever it yields, `context` holds all its state.

        It is called anew in each epoch, and on a resume with the state and buffers filled.

        Args:
            items: An iterator over the output of the stage before.
            context: `context.state` is a small dict of JSON data, one for each worker.
                `context.buffer(name)` holds samples or batches, with `append`, `pop`, `len`,
                indexing and iteration. `context.drop(reason, samples=1)` counts what is left out.
                `context.observe(name, value)` adds to a mean that `stats()` reports.
        """
        raise NotImplementedError(f"{type(self).__name__} must define run(self, items, context)")

    def restore_sample(self, sample: dict[str, Any]) -> dict[str, Any] | None:
        """Remakes this stage's output from its input, for a buffer further on.

        A filter returns the sample. Without this method, such a chain cannot be saved.

        Args:
            sample: The sample as it came in. Of a batch, each sample comes on its own.
        """
        raise NotImplementedError

    def merge_states(self, states: list[dict[str, Any]]) -> dict[str, Any]:
        """Returns the state that each worker starts with on another layout.

        Without this method, a stage that has a state refuses such a resume.

        Args:
            states: The `context.state` of every old worker on every rank.
        """
        raise NotImplementedError

    def __call__(self, items: Iterator[Any] | None = None) -> Iterator[Any]:
        """How webdataset runs a stage. `Loader` opens the chain itself instead."""
        from pipeline.interop.standalone import run_alone  # which builds on this module

        return run_alone(self, items)
