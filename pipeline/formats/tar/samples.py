"""Parses a tar into samples.

`scan` is the hottest code in the package, so it is one flat loop. A function call for each header
would cost a fifth of its speed. The rare cases are in `header.py` and `names.py`.
"""

import struct
from collections import deque
from collections.abc import Callable, Iterator
from zlib import adler32

from pipeline.base.compression import check_padding
from pipeline.base.errors import DataError
from pipeline.base.limits import HEADER_BYTES, MEMBER_BYTES, SAMPLE_BYTES
from pipeline.base.sample import ADDRESS, Address, Sample, ShardPass
from pipeline.formats.tar import header, names
from pipeline.formats.tar.header import BLOCK, Overrides, until_nul
from pipeline.formats.tar.list_members import with_lists
from pipeline.formats.tar.names import decoded, is_metadata
from pipeline.media.kinds import START_BYTES, extension_for

# (offset, need) -> (buffer, the offset at which it starts). The buffer covers the bytes needed
# unless the data ends first. `scan` never goes backwards.
Window = Callable[[int, int], tuple[bytes, int]]
# (a hard link's target, the link's offset) -> the target's bytes.
LinkReader = Callable[[str, int], bytes]
# (a member's field, offset, size) -> a substitute for its bytes, or None to read them all.
Skim = Callable[[str, int, int], bytes | None]

# name, size, checksum, type, first byte of the ustar prefix
_FIELDS = struct.Struct("100s24x12s12x8sc188xB166x")
_FILES = (b"0", b"\0", b"7")
_EXTENDED = (b"x", b"g", b"X", b"L", b"K")
_WITHOUT_DATA = (b"1", b"2", b"3", b"4", b"5", b"6")
_ZEROS = bytes(BLOCK)
_NO_STEM = b"\0."
# A cache of `_expected_adler`. It stays small, because a header has few possible checksums.
_checksums: dict[bytes, int] = {}
# Recent pax headers that held only an mtime. All scans share them, because a slice's scan is short.
_mtime_headers: deque[bytes] = deque(maxlen=4)


def scan(
    window: Window,
    url: str,
    shard_pass: ShardPass,
    read_link: LinkReader,
    offset: int = 0,
    number: int = 0,
    stop: int | None = None,
    skim: Skim | None = None,
    on_new_kind: names.OnNewKind | None = None,
) -> Iterator[Sample]:
    """Yields the samples from byte `offset` up to byte `stop` or the end.

    `number` is the number of the sample at `offset`. A sample is yielded only after the next header
    has been read, so it never lacks a member.
    """
    unpack = _FIELDS.unpack_from
    check_names = names.NameChecks(url, on_new_kind).check
    member_limit = MEMBER_BYTES.value
    sample_limit = SAMPLE_BYTES.value
    either_limit = min(member_limit, sample_limit)
    header_limit = HEADER_BYTES.value
    checksums = _checksums
    fields: dict[bytes, str] = {}
    has_lists = False
    buffer, base, at = b"", offset, 0  # `at` counts from the start of the buffer
    sample: Sample | None = None
    done: list[Sample] = []  # yielding from here leaves no local that keeps the sample in memory
    start = end = offset  # of the sample being gathered
    unread = 0  # its bytes that were skimmed over, which count towards no limit
    stem = _NO_STEM  # that sample's key as stored, with the dot after it
    bare_key = ""  # its key without a leading "./"
    overrides: Overrides | None = None
    mtime_headers = tuple(_mtime_headers.copy())

    def finished(sample: Sample) -> Sample:
        if has_lists:
            sample = with_lists(sample)
        sample[ADDRESS] = (shard_pass, start, end - start, number)
        check_names(bare_key, sample)
        return sample

    while True:
        # webdataset's writer puts such a header before every member, so skip it without parsing.
        if buffer.startswith(mtime_headers, at) and buffer.startswith(b" mtime=", at + 514):
            at += 2 * BLOCK
        block = buffer[at : at + BLOCK]
        if len(block) < BLOCK:
            here = base + at
            if here == stop:
                break
            buffer, base = window(here, BLOCK)
            at = here - base
            block = buffer[at : at + BLOCK]
            if len(block) < BLOCK:
                raise header.not_a_header(url, here, block)
        name, size_field, checksum, kind, has_prefix = unpack(block)

        # Adler-32 contains the sum of the bytes, and is much faster than sum().
        if adler32(block) & 0xFFFF != checksums.get(checksum):
            here = base + at
            if block == _ZEROS:
                if overrides is not None:
                    raise header.damaged(url, here, "an extended header without its member")
                following = _after_end_marker(window, url, here)
                if sample is not None:
                    yield finished(sample)
                    sample = None
                    number += 1
                if following is None:
                    return
                buffer, base, at = b"", following, 0
                stem = _NO_STEM
                start = end = following
                continue
            expected = _expected_adler(checksum)
            if adler32(block) & 0xFFFF == expected:
                checksums[checksum] = expected
            elif not header.has_valid_checksum(block):
                raise header.not_a_header(url, here, block)
        try:
            size = int(size_field[:11], 8) if size_field[11] <= 32 else -1
        except ValueError:
            size = -1
        at += BLOCK

        link = None
        if kind != b"0" or has_prefix or overrides or not 0 <= size <= member_limit:
            here = base + at
            try:
                size = header.number(size_field)
                if kind in _EXTENDED:
                    if size > header_limit:
                        HEADER_BYTES.check(size, f"The bytes of a header at {here} in {url}")
                    if at + size > len(buffer):
                        buffer, base, at = _covering(window, url, here, size, "inside a header")
                    data = buffer[at : at + size]
                    if size < 32 and data[2:9] == b" mtime=" and data.count(b"\n") == 1:
                        _mtime_headers.append(block)
                        mtime_headers = (*mtime_headers, block)[-4:]
                    elif kind != b"g":
                        overrides = overrides or Overrides()
                        overrides.add(kind, data)
                    at += size + -size % BLOCK
                    continue
            except ValueError as error:
                raise header.damaged(url, here - BLOCK, error) from None
            name, size, link = _name_size_and_link(block, size, overrides or Overrides())
            overrides = None
            if skim is None:
                MEMBER_BYTES.check(size, f"The bytes of {decoded(name)} in {url}")
            if kind == b"S":
                raise header.damaged(url, here, "a sparse member. Pack it again without --sparse")
            if kind == b"2":
                names.check_symlink(url, decoded(name), decoded(until_nul(block[157:257])))
            if kind not in _FILES and link is None:
                at += size + -size % BLOCK
                continue

        field = fields.get(name[len(stem) :]) if name.startswith(stem) else None
        if field is None:
            name_start = name.rfind(b"/") + 1
            dot = name.find(b".", name_start)
            if 0 in name[:dot]:  # some writers leave stale bytes after the name's NUL
                name = until_nul(name)
                name_start = name.rfind(b"/") + 1
                dot = name.find(b".", name_start)
            key = name[:dot].decode("utf-8", "surrogateescape")
            if dot <= name_start or (("__" in key or "Pax" in key) and is_metadata(key)):
                if dot < 0 and size and not is_metadata(key):
                    where = f"inside {decoded(until_nul(name))}"
                    head = min(size, START_BYTES)
                    buffer, base, at = _covering(window, url, base + at, head, where)
                    if extension_for(buffer[at : at + head]):
                        raise names.lacks_extension(url, decoded(until_nul(name)))
                at += size + -size % BLOCK
                continue
            field = fields.get(name[dot + 1 :])
            if field is None:
                if len(fields) > 1000:
                    fields.clear()
                field = fields[name[dot + 1 :]] = decoded(until_nul(name[dot + 1 :])).lower()
                has_lists = has_lists or "]" in field
            stem = name[: dot + 1]
            if sample is None or key.removeprefix("./") != bare_key:
                if sample is not None:
                    done.append(finished(sample))
                    sample = None
                    yield done.pop()
                    start = end
                    number += 1
                sample = {"__key__": key, "__url__": url}
                unread = 0
                bare_key = key.removeprefix("./")

        assert sample is not None
        if field in sample:
            raise DataError(f"{url} holds {sample['__key__']}.{field} twice. Rename or remove one.")
        if base + at + size - start <= either_limit and link is None and at + size <= len(buffer):
            sample[field] = buffer[at : at + size]
        else:
            skimmed = skim(field, base + at, size) if skim and link is None else None
            if skimmed is not None:
                unread += size - len(skimmed)
            elif size > member_limit:
                MEMBER_BYTES.check(size, f"The bytes of {sample['__key__']}.{field} in {url}")
            held = base + at + size - start - unread
            if held > sample_limit:
                SAMPLE_BYTES.check(held, f"The bytes of {bare_key!r} in {url}")
            if link is not None:
                sample[field] = read_link(link, base + at)
            elif skimmed is not None:
                sample[field] = skimmed
            else:
                where = f"inside {sample['__key__']}.{field}"
                buffer, base, at = _covering(window, url, base + at, size, where)
                sample[field] = buffer[at : at + size]
        at += size + -size % BLOCK
        end = base + at

    if sample is not None:
        yield finished(sample)


def sample_at(data: bytes, url: str, address: Address, read_link: LinkReader) -> Sample:
    """Parses `data`, the bytes at `address`. Raises unless they hold exactly that one sample."""
    return sample_in(lambda *_: (data, address[1]), url, address, read_link)


def sample_in(
    window: Window, url: str, address: Address, read_link: LinkReader, skim: Skim | None = None
) -> Sample:
    """Like `sample_at`, through a window that ends where the sample does."""
    shard_pass, offset, length, number = address[:4]
    found = list(scan(window, url, shard_pass, read_link, offset, number, offset + length, skim))
    if len(found) != 1 or found[0][ADDRESS] != address[:4]:
        raise header.damaged(url, offset, "the sample that was there has moved")
    return found[0]


def after_member(window: Window, offset: int) -> int:
    """Returns the offset after the member whose header is at `offset`.

    That header may be an extended one. Raises ValueError if there is no valid header.
    """
    while True:
        block = bytes_at(window, offset, BLOCK)
        is_known = adler32(block) & 0xFFFF == _checksums.get(block[148:156])
        if len(block) < BLOCK or not (is_known or header.has_valid_checksum(block)):
            raise ValueError("not a header")
        kind = block[156:157]
        size = 0 if kind in _WITHOUT_DATA else header.number(block[124:136])
        offset += BLOCK + size + -size % BLOCK
        if kind not in _EXTENDED:
            return offset


def bytes_at(window: Window, offset: int, length: int) -> bytes:
    buffer, base = window(offset, length)
    return buffer[offset - base : offset - base + length]


def member_reader(window: Window, offset: int, size: int) -> Callable[[int, int], bytes]:
    """Returns a function that reads a range of the member whose data is at `offset`."""
    return lambda at, length: bytes_at(window, offset + at, max(0, min(length, size - at)))


def no_bytes(*_: object) -> bytes:
    """A `Skim` or a `LinkReader`, for a scan that needs only names and offsets."""
    return b""


def _expected_adler(checksum: bytes) -> int:
    """Returns the low half of the Adler-32 of any valid header with this checksum field.

    That half is 1 plus the sum of the bytes. Tar's checksum is the same sum, but with the checksum
    field counted as eight spaces.
    """
    try:
        return (header.number(checksum) - 8 * ord(" ") + sum(checksum) + 1) % 65521
    except ValueError:
        return -1


def _name_size_and_link(
    block: bytes, size: int, overrides: Overrides
) -> tuple[bytes, int, str | None]:
    """Returns a member's full name, the size of its data, and its target if it is a hard link."""
    name = until_nul(block[:100])
    prefix = until_nul(block[345:500])
    kind = block[156:157]
    if prefix and block[257:263] == b"ustar\0":  # GNU stores times in ustar's prefix field
        name = prefix + b"/" + name
    link = decoded(overrides.link or until_nul(block[157:257])) if kind == b"1" else None
    if overrides.size is not None:
        size = overrides.size
    if kind in _WITHOUT_DATA:
        size = 0
    return overrides.name or name, size, link


def _covering(
    window: Window, url: str, offset: int, size: int, where: str
) -> tuple[bytes, int, int]:
    """Returns (buffer, base, at) for a buffer that holds these bytes. Raises if the tar is cut."""
    buffer, base = window(offset, size)
    if base + len(buffer) < offset + size:
        raise header.cut_short(url, base + len(buffer), where)
    return buffer, base, offset - base


def _after_end_marker(window: Window, url: str, marker: int) -> int | None:
    """Returns where the next concatenated archive starts, or None at the end of the data."""
    offset = marker
    while True:
        buffer, base = window(offset, 1)
        rest = buffer[offset - base :]
        zeros = len(rest) - len(rest.lstrip(b"\0"))
        offset += zeros
        check_padding(offset - marker, url)
        if not rest or zeros < len(rest):
            break
    # The marker is two blocks. Like GNU tar, we accept one block at the very end of the data.
    whole_marker = offset - marker >= (2 if rest else 1) * BLOCK and offset % BLOCK == 0
    if whole_marker:
        return offset if rest else None
    if rest:
        raise header.damaged(url, marker, "zeros in place of a header")
    raise header.cut_short(url, offset, "inside its end-of-archive marker")
