"""Decodes text and JSON files within the limits on memory.

Text may be UTF-8, UTF-16 or UTF-32, with any byte-order mark and any line ending.
"""

import json
from collections.abc import Iterator
from typing import Any

from pipeline.base.errors import BrokenSample, DataError
from pipeline.base.limits import LINE_BYTES, MEMBER_BYTES, VALUE_BYTES, check_expansion


def encoding_of(head: bytes) -> str:
    """Returns the codec of a text file that begins with `head`. It honours a byte-order mark."""
    return json.detect_encoding(head)


def split_lines(chunks: Iterator[bytes], url: str) -> Iterator[bytes]:
    """Yields lines with their endings, so that their lengths add up to byte offsets."""
    rest = b""
    for chunk in chunks:
        lines = (rest + chunk).splitlines(keepends=True)
        LINE_BYTES.check(max(map(len, lines), default=0), f"The bytes in a line of {url}")
        # A \r at the end of the chunk may be the first half of \r\n.
        rest = lines.pop() if lines and not lines[-1].endswith(b"\n") else b""
        yield from lines
    if rest:
        yield rest


def why_undecodable(error: UnicodeDecodeError) -> str:
    return (
        f"{error.object[error.start : error.end]!r} at byte {error.start} is not "
        f"{error.encoding.upper()}. Save it as UTF-8"
    )


def whole_text(data: bytes, url: str) -> str:
    try:
        return data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DataError(f"{url}, line {line}: {why_undecodable(error)}.") from None


def parsed_bytes(text: bytes) -> int:
    """Estimates the memory of JSON or of a list once it is parsed, from its separators."""
    values = len(text) - len(text.translate(None, b",[{\t\r\n;|"))
    return len(text) + VALUE_BYTES * values


def within_expansion(chunks: Iterator[bytes], stored: int, url: str) -> Iterator[bytes]:
    """Yields the decompressed text of a file of `stored` bytes, unless it is far too much."""
    memory = 0
    for chunk in chunks:
        memory += parsed_bytes(chunk)
        check_expansion(memory, stored, f"The memory that {url} would take")
        yield chunk


def check_json_member(text: bytes) -> None:
    """Raises BrokenSample if a sample's JSON has too many values, as in a compressed shard."""
    if len(text) * VALUE_BYTES > MEMBER_BYTES.value:
        MEMBER_BYTES.check(parsed_bytes(text), "the memory of its values", BrokenSample)


def parse_json(text: str, url: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{url} is not valid JSON: {error}") from None
    except MemoryError:
        raise DataError(f"{url} holds more JSON values than fit in memory") from None


def check_version(document: Any, marker: str, supported: int, url: str) -> None:
    """Raises unless this release can read the document.

    Each kind of file that we write stores its version under its own key, `marker`.
    """
    version = document.get(marker) if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise DataError(f"{url} is not a {marker.replace('wds_pipeline_', 'wds-pipeline ')} file")
    if version > supported:
        raise DataError(
            f"{url} has format {version}, and this release reads up to {supported}. "
            "Upgrade wds-pipeline."
        )
