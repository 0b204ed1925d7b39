"""Turns a list that is one JSON value into JSON Lines: an array, or an object by file name."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pipeline.base.errors import DataError
from pipeline.base.limits import DOCUMENT_BYTES
from pipeline.base.text import whole_text
from pipeline.formats.records.records import Record, is_data, is_usual_name, kind_of, names_text

# JSON Lines may have a title, so an object by file name must be found below one too.
_TITLE = r'[^\s"{\[][^"{\[\r\n]*[\r\n]'
JSON_START = re.compile(rf'\ufeff?\s*(({_TITLE}\s*)?\{{\s*["}}]|\[\s*[{{\]]|\[ *[\r\n])')
# The first line ends an object and another line follows, or the second line begins an object.
_JSON_LINES = re.compile(rb"[^{\[]*\{[^\r\n]*(\}[ \t]*[\r\n]\s*\S|[\r\n]\s*\{)")
_NAMED_JSON_LINES = re.compile(r"\.(jsonl|ndjson)(\.\w+)?$", re.I)
_MANY_COLUMNS = 32  # an object with more keys is unlikely to be one record


def as_json_lines(chunks: Iterator[bytes], name: str, fields: Sequence[str]) -> bytes | None:
    """Takes UTF-8 text that matches `JSON_START`. Returns None if it is JSON Lines already."""
    data = bytearray()
    for chunk in chunks:
        data += chunk
        if re.search(rb"[\r\n]", chunk) and _JSON_LINES.match(data):
            return None
        DOCUMENT_BYTES.check(len(data), f"The bytes of {name}, which is not JSON Lines")
    if _JSON_LINES.match(data):
        return None
    text = re.sub(rf"^(\s*){_TITLE}", r"\1\n", whole_text(bytes(data), name))
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{name}, line {getattr(error, 'lineno', 1)}: {error}") from None

    if isinstance(document, list):
        records: Iterable[Any] = document
    elif not re.search(r"[\r\n]", text.strip()) and _is_one_record(document, name, fields):
        return None
    elif _is_by_file_name(document):
        records = map(_as_record, document, document.values())
    else:
        raise DataError(
            f"{name} is one JSON object with the keys {list(document)[:5]}, which we cannot read "
            "as captions by file name. Save its records as JSON Lines, with a file_name in each. "
            "If it is a single record, put it on one line of a .jsonl file."
        )
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def _is_one_record(document: Record, name: str, fields: Sequence[str]) -> bool:
    if _mostly(map(is_data, document)) and _is_by_file_name(document):
        return False
    if _NAMED_JSON_LINES.search(name):
        return True
    # Spark names its JSON Lines `.json`, so other files must show by a cell that they are records.
    cells = {key: cell for key, cell in document.items() if not isinstance(cell, dict | list)}
    if any(key in fields or (_is_file(cell) and not _is_id(key)) for key, cell in cells.items()):
        return True
    if len(document) > _MANY_COLUMNS or _mostly(map(_is_id, document)):
        return False
    has_column = any(is_usual_name(key) or not isinstance(cell, str) for key, cell in cells.items())
    return has_column and not any(map(_has_objects, document.values()))


def _is_by_file_name(document: Record) -> bool:
    values = document.values()
    if all(isinstance(value, dict) for value in values):
        # kohya leaves out the folder and the extension by default, so its keys may be any words.
        has_captions = _mostly(any(map(names_text, value)) for value in values)
        return not document or has_captions or _mostly(map(_is_id, document))
    are_captions = all(isinstance(v, str | list | None) and not _has_objects(v) for v in values)
    return are_captions and _mostly(map(_is_id, document)) and not _mostly(map(_is_file, values))


def _as_record(key: str, value: Any) -> Record:
    if not isinstance(value, dict):
        return {"file_name": key, "caption": value}
    return {"key" if "file_name" in value else "file_name": key, **value}


def _is_file(cell: Any) -> bool:
    return isinstance(cell, str) and kind_of(cell) == "file"


def _is_id(key: str) -> bool:
    return _is_file(key) or bool(re.search(r"[\d/\\]", key))


def _has_objects(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(entry, dict) for entry in value)


def _mostly(answers: Iterable[bool]) -> bool:
    found = list(answers)
    return 2 * sum(found) > len(found)
