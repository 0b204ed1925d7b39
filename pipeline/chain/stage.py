"""`Stage`, the base class of users' stages and of the built-in ones."""

from collections.abc import Iterable, Iterator
from typing import Any


class Stage:
    """The base class for your own stages, which resume exactly like the built-in ones.

    A subclass defines `run`, and keeps everything that changes in `context`. If a stage is seen to
    break that rule, `state_dict()` raises an error that names it. A subclass may have any
    `__init__`, and need not call `super().__init__()`. It can go anywhere in a chain except first.
    See docs/stages.md.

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
        """Yields this stage's output. At every yield, `context` must hold all of its state.

        `run` is called at the start of each epoch. It is also called after a resume, with the
        state and the buffers restored.

        Args:
            items: An iterator over the previous stage's output.
            context: The stage's state on this worker. `context.state` is a small dict of JSON data.
                `context.buffer(name)` holds samples or batches, with `append`, `pop`, `len`,
                indexing and iteration. `context.drop(reason, samples=1)` counts dropped samples.
                `context.observe(name, value)` adds to a mean that `stats()` reports.
        """
        raise NotImplementedError(f"{type(self).__name__} must define run(self, items, context)")

    def restore_sample(self, sample: dict[str, Any]) -> dict[str, Any] | None:
        """Returns this stage's output for one input sample, to refill a later stage's buffer.

        Define it if a later stage holds items, or else `state_dict()` raises. A stage that does
        not change samples, such as a filter, just returns `sample`.

        Args:
            sample: The sample as this stage received it. A batch is restored sample by sample.
        """
        raise NotImplementedError

    def merge_states(self, states: list[dict[str, Any]]) -> dict[str, Any]:
        """Returns the state that each worker starts with after a resume on a different layout.

        Define it if the stage uses `context.state`, or else such a resume raises.

        Args:
            states: The `context.state` of every old worker on every rank.
        """
        raise NotImplementedError

    def __call__(self, items: Iterator[Any] | None = None) -> Iterator[Any]:
        """Runs the stage when webdataset calls it. `Loader` does not use this method."""
        from pipeline.interop.without_loader import run_alone  # here, to avoid an import cycle

        return run_alone(self, items)
