"""Tars as shards, which are read in full or skimmed for sizes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice

from pipeline.base.errors import DataError
from pipeline.base.sample import (
    ADDRESS,
    IN_RANGES,
    Address,
    Sample,
    ShardPass,
    ShardSlice,
    field_extension,
)
from pipeline.formats.tar.byte_ranges import Cutter
from pipeline.formats.tar.header import BLOCK, damaged
from pipeline.formats.tar.samples import (
    LinkReader,
    Window,
    after_member,
    member_reader,
    sample_at,
    scan,
)
from pipeline.media.kinds import IMAGE_EXTENSIONS, skimmed
from pipeline.media.stated import is_json
from pipeline.stages.reading.half_samples import HalfSamples
from pipeline.stages.reading.known import Known
from pipeline.stages.reading.shard import SHORT_HEAD, Shard
from pipeline.storage.location import Location
from pipeline.storage.reads.content import Content
from pipeline.storage.reads.read_ahead import LEAST_BYTES, ReadAhead
from pipeline.storage.reads.windows import HeldWindow

LARGE_BYTES = 64 << 10  # a member of this size is worth skipping
_SHORT_RANGE = 256 << 10  # the ends of such a range are found with the smallest requests
_LONGEST_HELD = 32 << 20  # a longer slice is streamed
_SAMPLES_PER_PLACE = 4  # measured at each place, to estimate a shard's samples
_BYTES_PER_CUT = 120  # in a dict


class Tar(Shard):
    _held: HeldWindow | None = None

    def samples(self, shard_pass: ShardPass, offset: int, first: int) -> Iterator[Sample]:
        window = self._held or self.content.window(offset)
        return self.parse(window, self.content.hard_links(), shard_pass, offset, first)

    def parse(
        self, window: Window, links: LinkReader, shard_pass: ShardPass, offset: int, first: int
    ) -> Iterator[Sample]:
        check = HalfSamples(self.file, self.known, self.content.is_seekable).check
        skip = None
        if self.is_skimmed and self.content.is_seekable:
            skip = partial(self.skim, window)
        name = self.file.name
        return scan(window, name, shard_pass, links, offset, first, skim=skip, on_new_kind=check)

    def skim(self, window: Window, field: str, offset: int, size: int) -> bytes | None:
        """Returns a few bytes in place of a member, or None if the whole member must be read."""
        if size < LARGE_BYTES or offset + size > self.file.info.size or is_json(field):
            return None
        return skimmed(field, member_reader(window, offset, size), size)

    def samples_at(self, shard_pass: ShardPass, addresses: Sequence[Address]) -> Iterator[Sample]:
        url = self.file.name
        links = self.content.hard_links()
        spans = self.content.read_spans([address[1:3] for address in addresses])
        for address, data in zip(addresses, spans, strict=True):
            yield sample_at(data, url, address, links)

    def samples_in(self, shard_pass: ShardPass, start: int, stop: int) -> Iterator[Sample]:
        self.read_ahead.end_at(stop + 4 * BLOCK)  # includes the next header
        return map(_numbered_by_block, self.samples(shard_pass, start, 0))

    def range_of(self, part: ShardSlice) -> tuple[int, int] | None:
        if self.why_not_seekable():
            return None
        size = self.file.info.size
        low, high = part.share_of(size)
        if part.cut != IN_RANGES:
            # Each cut serves two slices, in every pass.
            found: dict[int, int] = self.known.once("cuts", dict)
            self.known.nbytes = max(self.known.nbytes, _BYTES_PER_CUT * len(found))
            return self._slice_cutter(low, high).searched_cuts(low, high, found)
        if part.stride == 1:
            return 0, size
        # Larger requests find the ends of the range sooner but waste more bytes, so their size
        # grows with the range. A short range gets the smallest, because the headers around its ends
        # already add a tenth to what it reads.
        least = min(max((size // part.stride - _SHORT_RANGE) // 64, 1 << 10), 1 << 20)
        self.read_ahead.add_at_most(2 * least)
        return self._cutter(least).cuts(low, high)

    def _slice_cutter(self, low: int, high: int) -> Cutter:
        """If possible, reads the slice and the samples around its end in one request."""
        length = high - low
        if length > _LONGEST_HELD or (self.is_skimmed and self._largest() >= LARGE_BYTES):
            return self._header_cutter()
        # A cut lies up to two samples after its offset.
        margin = max(length // 4, min(length, LARGE_BYTES), 8 * BLOCK)
        if self.file.is_local:  # a second read costs little
            margin //= 2
        self._held = HeldWindow(self.file, low, high, margin)
        self.is_in_memory = True
        return Cutter(self._held, self.file.name, self.file.info.size)

    def _header_cutter(self) -> Cutter:
        """Returns a cutter whose requests suit the size of the members."""
        largest = self._largest()
        if largest < LARGE_BYTES:
            return self._cutter(2 * LARGE_BYTES)
        return self._cutter(LEAST_BYTES, step=min(largest // 2, 4 << 20))

    def _cutter(self, least: int, step: int = BLOCK) -> Cutter:
        window = Content(self.file, read_ahead=ReadAhead(least, is_on=False)).window(0)
        return Cutter(window, self.file.name, self.file.info.size, step)

    def _largest(self) -> int:
        """Returns the bytes of the largest member whose header is in the head of the file."""
        head = self.file.info.head[:SHORT_HEAD]
        offset = 0
        largest = 0
        with suppress(ValueError):  # the head ends
            while True:
                end = after_member(lambda *_: (head, 0), offset)
                largest = max(largest, end - offset)
                offset = end
        return largest

    def why_not_sliceable(self) -> str:
        why = self.why_not_seekable()
        if why:
            return why
        cutter = self._header_cutter()
        if cutter.can_be_searched() or next(cutter.ends(0), None) is None:
            return ""
        return (
            "holds tars as members, or has no ustar headers, so its samples cannot be found from "
            "the middle. Write it again without those"
        )

    def estimate_samples(self, places: Sequence[float]) -> float:
        cutter = self._header_cutter()
        size = self.file.info.size
        estimates = []
        for place in places:
            start = cutter.search(int(place * size))
            if start >= size:
                continue
            ends = list(islice(cutter.ends(start), _SAMPLES_PER_PLACE))
            if start == 0 and len(ends) < _SAMPLES_PER_PLACE:
                return len(ends)
            if ends:
                estimates.append(size * len(ends) / (ends[-1] - start))
        return sum(estimates) / len(estimates) if estimates else 1

    def check_fetchable(self, purpose: str) -> None:
        if not self.content.is_seekable:
            raise DataError(
                f"{self.file.name} is compressed, or served without ranges, so it cannot "
                f"{purpose}: its samples cannot be fetched one by one. Use read_tars(), or plain "
                "tars."
            )


def _numbered_by_block(sample: Sample) -> Sample:
    shard_pass, offset, length, _ = sample[ADDRESS]
    sample[ADDRESS] = shard_pass, offset, length, offset // BLOCK
    return sample


class SkimmedTar(Tar):
    """A tar in which large members are skipped, except for the bytes that give an image's size."""

    is_skimmed = True

    def __init__(self, location: Location, head_bytes: int, known: Known) -> None:
        super().__init__(location, min(head_bytes, SHORT_HEAD), known)

    def samples_at(self, shard_pass: ShardPass, addresses: Sequence[Address]) -> Iterator[Sample]:
        are_small = sum(address[2] for address in addresses) < len(addresses) * LARGE_BYTES
        if are_small or not self.can_seek:
            return super().samples_at(shard_pass, addresses)
        return self._skim_at(shard_pass, addresses)

    def _skim_at(self, shard_pass: ShardPass, addresses: Sequence[Address]) -> Iterator[Sample]:
        window, links = self.content.window(0), self.content.hard_links()
        for address in addresses:
            sample = next(self.parse(window, links, shard_pass, address[1], address[3]), None)
            if sample is None or sample[ADDRESS] != address:
                raise damaged(self.file.name, address[1], "the saved sample is no longer there")
            yield sample


class HollowTar(SkimmedTar):
    """For `Loader.skip`. It skims only images, and a stage that needs one can still read it."""

    def skim(self, window: Window, field: str, offset: int, size: int) -> bytes | None:
        is_image = field_extension(field) in IMAGE_EXTENSIONS
        header = super().skim(window, field, offset, size) if is_image else None
        return None if header is None else self.content.hollow(header, offset, size)
