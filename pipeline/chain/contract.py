"""The three methods of every stage."""

from collections.abc import Iterable
from typing import Any


class Contract:
    """What a chain needs of a stage. `Stage` adds the way in which webdataset calls one."""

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
