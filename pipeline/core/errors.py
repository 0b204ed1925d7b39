"""Every error that the package raises, and the log that it writes to."""

import logging

log = logging.getLogger("pipeline")


class PipelineError(Exception):
    """The base of every error about data, storage, state or arguments.

    Its message names the cause. One about an argument is also a `ValueError`.

    Example:
        >>> try:
        ...     wp.shuffle(0)
        ... except wp.PipelineError as error:
        ...     print(error)
        size must be at least 1, not 0
    """


class ArgumentError(PipelineError, ValueError):
    """An argument, or an order of stages, that cannot work."""


class DataError(PipelineError):
    """Bytes that arrived whole but are not what they should be."""


class BrokenSample(DataError):
    """Says that one sample is unusable, and that its neighbours are fine.

    Raise it in the function of `map_samples`. The sample is logged, counted and dropped. In a
    batch, which may not shrink, a batch-mate stands in for it.

    Example:
        >>> samples = wds.DataPipeline(wp.shards("data/"), wp.split(), wp.read_tars())
        >>> def needs_a_circle(sample, rng):
        ...     if b"circle" not in sample["txt"]:
        ...         raise wp.BrokenSample("it shows no circle")
        ...     return sample
        >>> loader = wp.Loader(samples.compose(wp.map_samples(needs_a_circle)), steps=20)
        >>> len(list(loader)), list(loader.stats()["dropped"])
        (20, ['broken'])
    """


class StorageError(PipelineError):
    """Bytes that could not be had. Never a reason to skip data."""


class NotFound(StorageError):
    """The store answered, and has no such object."""


class StateError(PipelineError):
    """A loader state that cannot be saved or does not fit."""
