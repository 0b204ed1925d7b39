"""The rarely needed parts of ustar, GNU and pax headers, and the errors for a bad tar."""

import struct
from dataclasses import dataclass

from pipeline.base.errors import DataError
from pipeline.media.file_types import other_kind

BLOCK = 512
MAGIC_AT = 257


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
        else:
            records = _pax_records(data)
            if any(key.startswith(b"GNU.sparse") for key in records):
                raise ValueError("a sparse member. Pack the shard again without --sparse")
            self.name = records.get(b"path", self.name)
            self.link = records.get(b"linkpath", self.link)
            if b"size" in records:
                self.size = _not_negative(int(records[b"size"]))


def _pax_records(data: bytes) -> dict[bytes, bytes]:
    records = {}
    at = 0
    while at < len(data) and data[at]:
        space = data.index(b" ", at)
        stop = at + int(data[at:space])
        if not space < stop <= len(data) or data[stop - 1] != ord("\n"):
            raise ValueError("a pax record of the wrong length")
        key, _, value = data[space + 1 : stop - 1].partition(b"=")
        records[key] = value
        at = stop
    return records


def has_magic(data: bytes, at: int = 0) -> bool:
    """Whether the block at `at` has the ustar magic. Headers of all but the oldest tars do."""
    return data.startswith(b"ustar", at + MAGIC_AT)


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


def has_valid_checksum(header: bytes) -> bool:
    """Accepts a sum of signed bytes too, which some old writers used."""
    try:
        stated = number(header[148:156])
    except ValueError:
        return False
    own_field = 8 * ord(" ")  # the checksum's own field counts as spaces
    unsigned = sum(struct.unpack("148B8x356B", header))
    signed = sum(struct.unpack("148b8x356b", header))
    return stated - own_field in (unsigned, signed)


def not_a_header(url: str, offset: int, data: bytes) -> DataError:
    """Returns the error that best explains why `data`, read at `offset`, is not a header."""
    if offset == 0:
        what = other_kind(data)
        if what:
            return DataError(f"{url} is not a tar: it is {what}.")
        # A short file may be a tar that is cut inside its first header, which has no line break.
        if len(data) >= BLOCK or b"\n" in data:
            return DataError(
                f"{url} is not a tar: it begins with {data[:16]!r}. Read a list of shards with "
                "walk_index(), a list of records with read_records(), and loose files with files()."
            )
    if offset and not data:
        return DataError(
            f"{url} is cut short, or its writer left out the end-of-archive marker: it ends at "
            f"byte {offset}, right after a member. Copy it again. If you know that it is complete, "
            "append 1,024 zero bytes to the uncompressed tar, as `truncate -s +1024 FILE` does."
        )
    if len(data) < BLOCK:
        return cut_short(url, offset + len(data), "inside a header" if data else "so it is empty")
    return damaged(url, offset, "a header with the wrong checksum")


def cut_short(url: str, offset: int, where: str) -> DataError:
    return DataError(f"{url} is cut short: it ends at byte {offset}, {where}. Copy it again.")


def damaged(url: str, offset: int, what: object) -> DataError:
    return DataError(f"{url} cannot be read from byte {offset} on: {what}.")
