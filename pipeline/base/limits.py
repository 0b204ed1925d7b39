"""Limits on how much memory and work the input data can cause.

They are environment variables, so that one setting reaches spawned workers and the command line.
"""

import os
from dataclasses import dataclass

from pipeline.base.errors import ArgumentError, DataError


@dataclass(frozen=True)
class Limit:
    name: str
    default: int

    @property
    def variable(self) -> str:
        return f"WDS_PIPELINE_MAX_{self.name}"

    @property
    def value(self) -> int:
        text = os.environ.get(self.variable)
        if text is None:
            return self.default
        if not text.isdecimal() or int(text) < 1:
            raise ArgumentError(f"{self.variable} must be a positive whole number, not {text!r}")
        return int(text)

    def check(self, amount: int, what: str, error: type[DataError] = DataError) -> None:
        if amount > self.value:
            raise error(
                f"{what}: {amount:,} is over the limit of {self.value:,}. "
                f"If that is expected, raise {self.variable}."
            )


MEMBER_BYTES = Limit("MEMBER_BYTES", 512 << 20)
SAMPLE_BYTES = Limit("SAMPLE_BYTES", 768 << 20)
HEADER_BYTES = Limit("HEADER_BYTES", 1 << 20)
DECOMPRESSED_BYTES = Limit("DECOMPRESSED_BYTES", 64 << 30)
PADDING_BYTES = Limit("PADDING_BYTES", 32 << 20)
DOCUMENT_BYTES = Limit("DOCUMENT_BYTES", 256 << 20)
PIXELS = Limit("PIXELS", 120_000_000)
FRAMES = Limit("FRAMES", 1_000_000)
CLIP_PIXELS = Limit("CLIP_PIXELS", 1_000_000_000)
DECODED_PIXELS = Limit("DECODED_PIXELS", 20_000_000_000)
LINE_BYTES = Limit("LINE_BYTES", 1 << 20)
ROW_GROUP_BYTES = Limit("ROW_GROUP_BYTES", 4 << 30)
TABLE_BYTES = Limit("TABLE_BYTES", 1 << 30)
TABLE_ROWS = Limit("TABLE_ROWS", 5_000_000)
INDEX_DEPTH = Limit("INDEX_DEPTH", 32)
INDEX_ENTRIES = Limit("INDEX_ENTRIES", 5_000_000)
FOLDER_SAMPLES = Limit("FOLDER_SAMPLES", 50_000_000)
PATTERN_URLS = Limit("PATTERN_URLS", 2_000_000)
FAILURE_PERCENT = Limit("FAILURE_PERCENT", 20)
FAILURES_IN_A_ROW = Limit("FAILURES_IN_A_ROW", 100)
READ_AHEAD_BYTES = Limit("READ_AHEAD_BYTES", 128 << 20)
DECODE_AHEAD_BYTES = Limit("DECODE_AHEAD_BYTES", 1 << 30)
EXPANSION = Limit("EXPANSION", 1000)

VALUE_BYTES = 64  # roughly the memory of a short string, a list or a number in Python
SMALL_MEMORY = 64 << 20  # a file of any size may take this much


def check_expansion(
    memory: int, stored: int, what: str, error: type[DataError] = DataError
) -> None:
    """Raises if a file of `stored` bytes would take too many times as much memory.

    The other limits must admit large files, so a tiny one could fill each of them.
    """
    if memory > SMALL_MEMORY and stored > 0:
        EXPANSION.check(memory // stored, f"{what}, as a multiple of its {stored:,} bytes", error)
