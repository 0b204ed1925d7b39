"""What a user's stage defines, and what it may use. `user.py` holds it to that."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any


class HeldItems(Sequence[Any]):
    """A stage's buffer: a sequence of samples or batches, which a resume brings back."""

    def append(self, item: Any) -> None:
        """Adds a sample or a batch at the end. It must be as the stage received it."""
        raise NotImplementedError

    def pop(self, index: int = -1) -> Any:
        """Removes an item and returns it. By default it is the last one."""
        raise NotImplementedError


class StageContext:
    """The type of the `context` that `Stage.run` receives. Use it in annotations.

    It holds all that a stage remembers on one worker, and a resume restores it.

    `context.state` is a dict of JSON data, which starts empty in each epoch. Keep it small, because
    it is copied with every batch.

    Example:
        >>> class short_captions(wp.Stage):
        ...     def run(self, items, context: wp.StageContext):
        ...         for sample in items:
        ...             context.observe("caption bytes", len(sample["txt"]))
        ...             if len(sample["txt"]) <= 100:
        ...                 yield sample
        ...             else:
        ...                 context.drop("long caption")
        >>> samples = wds.DataPipeline(wp.shards("data/"), wp.split(), wp.read_tars())
        >>> loader = wp.Loader(samples.compose(short_captions()), steps=5)
        >>> len(list(loader)), list(loader.stats()["observed"])
        (5, ['caption bytes'])
    """

    state: dict[str, Any]

    def buffer(self, name: str) -> HeldItems:
        """Returns a buffer for samples or batches, with `append`, `pop`, `len` and indexing.

        You can also iterate over it. A state saves the addresses of its items, and `stats()` counts
        them as held. You must limit its size yourself.

        Args:
            name: Tells the stage's buffers apart. The same name gives the same buffer.
        """
        raise NotImplementedError

    def drop(self, reason: str, *, samples: int = 1) -> None:
        """Counts samples that the stage has taken and will not yield.

        Args:
            reason: The key of the count in `stats()["dropped"]`.
            samples: The number of samples.
        """
        raise NotImplementedError

    def observe(self, name: str, value: float) -> None:
        """Adds a number to the mean in `stats()["observed"][name]`.

        Args:
            name: The name of the mean. `"fill"` goes to `stats()["fill"]` instead.
            value: A finite number.
        """
        raise NotImplementedError


class Contract:
    """The methods that a user writes. `Stage` adds the way in which webdataset calls them."""

    def run(self, items: Iterator[Any], context: StageContext) -> Iterable[Any]:
        """Yields this stage's output. At every yield, `context` must hold all of its state.

        `run` is called at the start of each epoch. It is also called after a resume, with the
        state and the buffers restored.

        Args:
            items: An iterator over the previous stage's output.
            context: A `StageContext`, with the stage's state and buffers on this worker.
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
