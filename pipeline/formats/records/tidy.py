"""A fast path that parses a whole, regular list at once.

It is several times as fast as `ListFormat.records` and returns the same values. If anything in the
list is unusual or wrong, the caller falls back to `ListFormat.records`.
"""

import csv
import json
from collections.abc import Sequence
from itertools import chain
from typing import Any

from pipeline.base.limits import TABLE_BYTES, check_expansion
from pipeline.formats.records.cells import is_usual_name, plain_name
from pipeline.formats.records.records import Record
from pipeline.formats.records.rows import Dialect

Columns = dict[str, Sequence[Any]]


def as_columns(records: Sequence[Record], table: str, file_bytes: int) -> Columns:
    """Turns records into columns. A missing key becomes None, since some writers omit nulls."""
    names = dict.fromkeys(chain.from_iterable(records))
    # If each row has keys of its own, the cells grow with the square of the rows.
    memory, what = 8 * len(names) * len(records), f"The memory of {len(names):,} columns in {table}"
    TABLE_BYTES.check(memory, what)
    check_expansion(memory, file_bytes, what)
    return {name: [record.get(name) for record in records] for name in names}


def tidy_columns(lines: Sequence[bytes], dialect: Dialect | None, table: str) -> Columns | None:
    """Returns the columns in `lines`, or None if the list is not regular.

    `lines` must not include the header. Unlike `ListFormat.records`, this does not convert `width`
    and `height` to numbers.
    """
    try:
        return _of_json(lines, table) if dialect is None else _of_csv(lines, dialect)
    except (ValueError, RecursionError, csv.Error):
        return None


def _of_json(lines: Sequence[bytes], table: str) -> Columns | None:
    records = json.loads(f"[{b','.join(lines).decode()}]")
    is_tidy = len(records) == len(lines) and set(map(type, records)) == {dict}
    return as_columns(records, table, sum(map(len, lines))) if is_tidy else None


def _of_csv(lines: Sequence[bytes], dialect: Dialect) -> Columns | None:
    texts, names = list(map(bytes.decode, lines)), dialect.columns
    whole = "".join(texts)
    has_odd_quotes = '"' in whole and not dialect.seems_quoted
    if len(dialect.delimiter) > 1 or "\ufeff" in whole or has_odd_quotes:
        return None
    rows = list(csv.reader(texts, delimiter=dialect.delimiter, skipinitialspace=True, strict=True))
    if len(rows) != len(lines) or set(map(len, rows)) != {len(names)}:
        return None
    columns = [list(map(str.strip, column)) for column in zip(*rows, strict=True)]
    if not all(columns[0]):
        return None  # there may be a blank row
    if any(map(is_usual_name, filter(str.isidentifier, set(columns[-1])))):
        return None  # there may be a second header, with other names
    for column in columns:
        if not dialect.names.isdisjoint(plain_name("\n".join(column)).split("\n")):
            return None  # there may be a second header
    return {name: column for name, column in zip(names, columns, strict=True) if name}
