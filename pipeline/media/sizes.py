"""Parses a stored size."""

from collections.abc import Sequence
from typing import Any

from pipeline.media.shape import Shape


def size_from_row(row: Sequence[Any]) -> tuple[Any, ...]:
    return Shape.from_stored(row).stored()
