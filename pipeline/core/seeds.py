"""Seeds and random draws that are the same in every process and every numpy version."""

from collections.abc import Iterator
from hashlib import blake2b
from itertools import chain, repeat

import numpy as np


def derive(*parts: object) -> int:
    """A 64-bit seed from strings, numbers and tuples of them.

    Hashing keeps (seed 5, rank 1) apart from (seed 6, rank 0), which adding would not.
    """
    return int.from_bytes(blake2b(ascii(parts).encode(), digest_size=8).digest(), "little")


def digest(*parts: object) -> str:
    """A short stand-in for a large value in a fingerprint."""
    return f"{derive(*parts):016x}"


def draws(seed: int, skip: int = 0) -> Iterator[int]:
    """Endless 64-bit numbers. The count of those used is the whole state."""
    # numpy freezes the output of its bit generators, but not of Generator's methods.
    bits = np.random.PCG64(seed)
    bits.advance(skip)
    return chain.from_iterable(bits.random_raw(size).tolist() for size in repeat(512))
