"""Decompresses gzip, bz2 and xz. The format is detected from a file's first bytes."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from typing import Any

from pipeline.base.errors import DataError
from pipeline.base.limits import DECOMPRESSED_BYTES, DOCUMENT_BYTES, PADDING_BYTES, Limit
from pipeline.base.text import within_expansion

_MAGIC = re.compile(rb"\x1f\x8b\x08|BZh[1-9]1AY&SY|\xfd7zXZ\x00")
_OPENERS: dict[bytes, Any] = {b"\x1f": gzip.open, b"B": bz2.open, b"\xfd": lzma.open}
_CHUNK = 64 << 10


def is_compressed(head: bytes) -> bool:
    return _MAGIC.match(head) is not None


class ChunkFile(io.RawIOBase):
    """Presents an iterator of chunks as a file object, for the standard library's parsers."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(target), len(self._rest))
        target[:count] = self._rest[:count]
        self._rest = self._rest[count:]
        return count


def check_padding(zeros: int, url: str) -> None:
    PADDING_BYTES.check(zeros, f"The zeros in a row in {url}, which may be an unfinished download")


def _within_padding(chunks: Iterator[bytes], url: str) -> Iterator[bytes]:
    """Yields the same bytes, but raises if a run of zeros is over the limit.

    gzip skips zeros one at a time, which is slow. So a run is held back until its length is known.
    """
    zeros = 0
    for chunk in chunks:
        if chunk[:1] == b"\0" and chunk == bytes(len(chunk)):
            zeros += len(chunk)
            check_padding(zeros, url)
        else:
            yield bytes(zeros) + chunk
            zeros = 0
    yield bytes(zeros)


def decompressed(chunks: Iterator[bytes], head: bytes, url: str) -> Iterator[bytes]:
    """Yields the content of `chunks`, decompressed if necessary. `head` is their first bytes."""
    if not is_compressed(head):
        yield from chunks
        return
    opener = _OPENERS[head[:1]]
    total = 0
    try:
        # The buffer makes an error appear at the same byte, whatever the sizes of the chunks.
        with opener(io.BufferedReader(ChunkFile(_within_padding(chunks, url)))) as file:
            while chunk := file.read(_CHUNK):
                total += len(chunk)
                DECOMPRESSED_BYTES.check(total, f"The decompressed bytes of {url}")
                yield chunk
    except EOFError:
        raise DataError(f"{url} is cut short: its compressed data ends early.") from None
    except (OSError, zlib.error, lzma.LZMAError, MemoryError) as error:
        raise DataError(f"{url} has damaged compressed data: {error!r}") from None


def whole_content(
    chunks: Iterator[bytes], head: bytes, url: str, limit: Limit = DOCUMENT_BYTES
) -> bytes:
    """Returns all the decompressed content, for a file that is parsed in one piece."""
    content = _joined(chunks, url, limit)
    if not is_compressed(head):
        return content
    parts = decompressed(iter([content]), head, url)
    return _joined(within_expansion(parts, len(content), url), url, limit)


def _joined(chunks: Iterator[bytes], url: str, limit: Limit) -> bytes:
    parts, total = [], 0
    for part in chunks:
        parts.append(part)
        total += len(part)
        limit.check(total, f"The bytes of {url}")
    return b"".join(parts)
