"""The parts of ustar, GNU and pax headers that the reading loop meets rarely."""

import struct
from dataclasses import dataclass

from pipeline.core.errors import DataError

BLOCK = 512

_LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
    b"/annex/objects/": "a git-annex pointer, not the data. Run `git annex get`",
    b"<!doctype html": "an HTML page. Check the URL, and whether it needs a login",
    b"<html": "an HTML page. Check the URL, and whether it needs a login",
    b"<?xml": "an XML document, perhaps a store's error message saved in its place",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip, bz2 or xz",
    b"pk\x03\x04": "a zip archive",
    b"par1": "a Parquet file",
    b"{": "JSON. An index is read by walk_index(), and a list by read_records()",
}


@dataclass
class Overrides:
    """What pax and GNU long-name headers say about the member after them."""

    name: bytes | None = None
    link: bytes | None = None
    size: int | None = None

    def add(self, kind: bytes, data: bytes) -> None:
        if kind == b"L":
            self.name = until_nul(data)
        elif kind == b"K":
            self.link = until_nul(data)
        elif kind != b"g":
            records = _pax_records(data)
            if any(key.startswith(b"GNU.sparse") for key in records):
                raise ValueError("a sparse member. Pack the shard again without --sparse")
            self.name = records.get(b"path", self.name)
            self.link = records.get(b"linkpath", self.link)
            if b"size" in records:
                self.size = _not_negative(int(records[b"size"]))


def _pax_records(data: bytes) -> dict[bytes, bytes]:
    records, at = {}, 0
    while at < len(data) and data[at]:
        space = data.index(b" ", at)
        stop = at + int(data[at:space])
        if not space < stop <= len(data) or data[stop - 1] != ord("\n"):
            raise ValueError("a pax record of the wrong length")
        key, _, value = data[space + 1 : stop - 1].partition(b"=")
        records[key], at = value, stop
    return records


def until_nul(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's base-256, for members of 8 GiB and more
        return int.from_bytes(field[1:], "big")
    return _not_negative(int(until_nul(field).strip() or b"0", 8))


def _not_negative(value: int) -> int:
    if value < 0:
        raise ValueError("a negative size")
    return value


def checks_out(header: bytes) -> bool:
    """Whether the checksum is right. Some old writers summed signed bytes."""
    try:
        stated = number(header[148:156])
    except ValueError:
        return False
    return any(stated == 256 + sum(struct.unpack(f"148{k}8x356{k}", header)) for k in "Bb")


def not_a_header(url: str, offset: int, data: bytes) -> DataError:
    if offset == 0:
        text = data[:BLOCK].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
        for start, what in _LOOKALIKES.items():
            if text.startswith(start):
                return DataError(f"{url} is not a tar: it is {what}.")
    if len(data) < BLOCK:
        where = "inside a header" if data else "before its end-of-archive marker"
        return cut_short(url, offset + len(data), where)
    if offset == 0:
        return DataError(f"{url} is not a tar: it begins with {data[:16]!r}.")
    return damaged(url, offset, "a header with the wrong checksum")


def cut_short(url: str, offset: int, where: str) -> DataError:
    return DataError(f"{url} is cut short: it ends at byte {offset}, {where}. Copy it again.")


def damaged(url: str, offset: int, what: object) -> DataError:
    return DataError(f"{url} cannot be read from byte {offset} on: {what}.")
