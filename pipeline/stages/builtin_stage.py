"""The base class of the built-in stages."""

from typing import Protocol

from pipeline.chain.declarations import DeclaredStage
from pipeline.interop.without_loader import Standalone


class _WithoutMembers(type(Protocol)):  # type: ignore[misc]
    """Keeps a stage's methods out of `help()`, since none of them is public.

    A stage may inherit from a role, which is a protocol. So this must extend their metaclass.
    """

    # A stage is no protocol itself.
    __instancecheck__ = type.__instancecheck__
    __subclasscheck__ = type.__subclasscheck__

    def __dir__(cls) -> list[str]:
        return []


class BuiltinStage(Standalone, DeclaredStage, metaclass=_WithoutMembers):
    """An instance holds only its arguments, so it can be pickled and used in several chains."""

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.config().items())
        return f"{self.kind}({arguments})"
