"""The base class of the built-in stages."""

from pipeline.chain.declarations import DeclaredStage
from pipeline.interop.stage import Stage
from pipeline.interop.without_loader import Standalone


class BuiltinStage(Standalone, DeclaredStage, Stage):
    """An instance holds only its arguments, so it can be pickled and used in several chains."""

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.config().items())
        return f"{self.kind}({arguments})"
