"""The base class of the built-in stages."""

from pipeline.chain.declarations import DeclaredStage
from pipeline.interop.stage import Stage


class BuiltinStage(DeclaredStage, Stage):
    """An instance holds only its arguments, so it can be pickled and used in several chains."""
