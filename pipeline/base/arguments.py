"""Checks on users' arguments, which run when a stage is built rather than later in a worker."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

from pipeline.base.errors import ArgumentError


def check_int(name: str, value: Any, minimum: int | None = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ArgumentError(f"{name} must be a whole number, not {value!r}")
    if minimum is not None and int(value) < minimum:
        raise ArgumentError(f"{name} must be at least {minimum}, not {value!r}")
    return int(value)


def check_optional_int(name: str, value: Any, minimum: int = 1) -> int | None:
    return None if value is None else check_int(name, value, minimum)


def number(name: str, value: Any, low: float = 0, high: float | None = None) -> float:
    """Returns `value` as a float in [low, high]. Without `high`, it only has to be finite."""
    if isinstance(value, Real) and not isinstance(value, bool):
        result = float(value)
        if low <= result and (math.isfinite(result) if high is None else result <= high):
            return result
    if high is not None:
        wanted = f"from {low} to {high}"
    elif low > -math.inf:
        wanted = f"a finite number of at least {low}"
    else:
        wanted = "a finite number"
    raise ArgumentError(f"{name} must be {wanted}, not {value!r}")


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def known_names(name: str, given: Collection[str], known: Collection[str]) -> None:
    unknown = [entry for entry in given if entry not in known]
    if unknown:
        raise ArgumentError(f"{name} names {unknown}, but the only choices are {sorted(known)}")


def function_name(function: Any) -> str:
    """Returns the name that fingerprints and messages use for a user's callable."""
    return str(getattr(function, "__name__", type(function).__name__))
