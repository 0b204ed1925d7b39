"""What a reader learns from the receipt that `write` leaves beside each output."""

from contextlib import closing
from typing import Any

from pipeline.base.errors import StorageError
from pipeline.base.text import parse_json, whole_text
from pipeline.formats.indexes.index import Stamp
from pipeline.storage.access import open_file, read_document
from pipeline.storage.location import Location
from pipeline.storage.stamps import checksum_of_ends, why_changed
from pipeline.storage.unfinished import RECEIPT_SUFFIX, has_receipt

LIST = "the list"  # in a receipt's settings, if the input was one


def was_written_empty(file: Location) -> bool:
    """Otherwise an empty file is likely to be a copy that has failed."""
    return _receipt_of(file).get("bytes") == 0


def check_is_for_list(table: Location, listed: Location) -> None:
    """Raises if the table was written for another version of the list.

    A record's key is its row, so after an edit it would get the output of another record.
    """
    stored = _receipt_of(table).get("origin", {}).get("settings", {}).get(LIST)
    if stored is None:
        return
    size, _, ends = stored.partition(" ")
    with closing(open_file(listed)) as file:
        why = why_changed(file, Stamp(int(size), "", ends))
    if why and file.info.size >= 0:
        raise StorageError(
            f"{listed.name} has changed since {table.name} was written ({why}), so their rows may "
            "no longer match. Run write() again."
        )


def stamp_of_list(listed: Location) -> str:
    with closing(open_file(listed)) as file:
        return f"{file.info.size} {checksum_of_ends(file)}"


def _receipt_of(file: Location) -> dict[str, Any]:
    if not has_receipt(file):
        return {}
    data, found = read_document(file.with_suffix(RECEIPT_SUFFIX))
    return dict(parse_json(whole_text(data, found.name), found.name))
