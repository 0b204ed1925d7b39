"""Seeds and random draws that are the same in every process and every numpy version."""

from collections.abc import Iterator
from hashlib import blake2b
from itertools import chain, repeat

import numpy as np


def derive(*parts: object) -> int:
    """Returns a 64-bit seed made from strings, numbers and tuples of them.

    The parts are hashed, because adding them would give (seed 5, rank 1) and (seed 6, rank 0) the
    same seed.
    """
    return int.from_bytes(blake2b(ascii(parts).encode(), digest_size=8).digest(), "little")


def digest(*parts: object) -> str:
    """Returns a short hash that represents a large value in a fingerprint."""
    return f"{derive(*parts):016x}"


def draws(seed: int, skip: int = 0) -> Iterator[int]:
    """Yields endless random 64-bit numbers. To resume, pass the number already used as `skip`."""
    # numpy keeps its bit generators' output stable across versions, but not that of Generator.
    bits = np.random.PCG64(seed)
    bits.advance(skip)
    return chain.from_iterable(bits.random_raw(size).tolist() for size in repeat(512))
