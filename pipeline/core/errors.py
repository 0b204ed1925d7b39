"""Every error that the package raises, and the log that it writes to."""

import logging

log = logging.getLogger("pipeline")


class PipelineError(Exception):
    """Base of every error about data, storage, state or arguments."""


class ArgumentError(PipelineError, ValueError):
    """An argument, or an order of stages, that cannot work."""


class DataError(PipelineError):
    """Bytes that arrived whole but are not what they should be."""


class BrokenSample(DataError):
    """One sample is unusable; its neighbours are fine."""


class StorageError(PipelineError):
    """Bytes that could not be had. Never a reason to skip data."""


class NotFound(StorageError):
    """The store answered, and has no such object."""


class StateError(PipelineError):
    """A loader state that cannot be saved or does not fit."""
