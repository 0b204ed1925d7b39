"""The package's exceptions, its warnings and its logger. All three keep their messages short."""

import logging
import warnings

_LONGEST_WORD, _LONGEST_LINE = 300, 1500
_LONGEST_MESSAGE = 15_000  # torch puts a worker's traceback into the message of its error


def shortened(message: str) -> str:
    """Cuts the middle out of what is too long, since a message may quote anything in the data."""
    words = [_cut(word, _LONGEST_WORD) for word in message.split(" ")]
    lines = [_cut(line, _LONGEST_LINE) for line in " ".join(words).split("\n")]
    return _cut("\n".join(lines), _LONGEST_MESSAGE)


def _cut(text: str, most: int) -> str:
    kept = most // 3
    return text if len(text) <= most else f"{text[:kept]}[...]{text[-kept:]}"


def warn(message: str) -> None:
    warnings.warn(shortened(message), stacklevel=2)


def _shorten_entry(entry: logging.LogRecord) -> bool:
    message = entry.getMessage()
    short = shortened(message)
    if short != message:
        entry.msg, entry.args = short, ()
    return True


log = logging.getLogger("pipeline")
log.addFilter(_shorten_entry)


class PipelineError(Exception):
    """The base class of all errors about data, storage, states or arguments.

    An error about an argument is also a `ValueError`.

    Example:
        >>> try:
        ...     wp.shuffle(0)
        ... except wp.PipelineError as error:
        ...     print(error)
        size must be at least 1, not 0
    """

    def __init__(self, *args: object) -> None:
        super().__init__(*(shortened(arg) if isinstance(arg, str) else arg for arg in args))


class ArgumentError(PipelineError, ValueError):
    """An argument, or an order of stages, that cannot work."""


class DataError(PipelineError):
    """The data was read completely, but its content is invalid."""


class BrokenSample(DataError):
    """Marks one sample as unusable, so that the run continues without it.

    Raise it in the function that you pass to `map_samples` or `expand`. The sample is logged,
    counted and dropped. A batch must keep its size, so there a copy of another sample stands in
    for it. If too many samples are broken, the stage raises an error.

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
    """The data could not be read. This is never a reason to skip it."""


class NotFound(StorageError):
    """The store replied that the object does not exist."""


class Replaced(StorageError):
    """The object changed while it was being read."""


class StateError(PipelineError):
    """A state cannot be saved, or cannot be loaded into this Loader."""
