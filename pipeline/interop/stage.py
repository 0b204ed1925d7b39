"""`Stage`, the base class of users' stages."""

from collections.abc import Iterator
from typing import Any

from pipeline.interop.contract import Contract
from pipeline.interop.without_loader import run_alone


class Stage(Contract):
    """The base class for your own stages, which resume exactly like the built-in ones.

    A subclass defines `run`, and keeps everything that changes in `context`. If a stage is seen to
    break that rule, `state_dict()` raises an error that names it. A subclass may have any
    `__init__`, and need not call `super().__init__()`. It can go anywhere in a chain except first.
    See docs/stages.md.

    Example:
        >>> class every_other(wp.Stage):
        ...     def run(self, items, context):
        ...         for sample in items:
        ...             context.state["seen"] = context.state.get("seen", 0) + 1
        ...             if context.state["seen"] % 2:
        ...                 yield sample
        ...             else:
        ...                 context.drop("every other")
        >>> samples = wds.DataPipeline(wp.shards("data/"), wp.split(), wp.read_tars())
        >>> wp.check_resume(samples.compose(every_other()), steps=5)
    """

    def __call__(self, items: Iterator[Any] | None = None) -> Iterator[Any]:
        """Runs the stage when webdataset calls it. `Loader` does not use this method."""
        return run_alone(self, items)
