"""Record lists as shards.

A record's number is its row. In a slice of a text list whose rows were not counted, it is minus one
minus the record's offset instead.
"""

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, repeat

from pipeline.base.errors import warn
from pipeline.base.sample import (
    ADDRESS,
    IN_COUNTED_SLICES,
    IN_RANGES,
    Address,
    Sample,
    ShardPass,
    ShardSlice,
    is_reserved,
)
from pipeline.base.threads import lazy
from pipeline.chain.links import Link, routes
from pipeline.formats.records.detection import HEAD_LINES, Given
from pipeline.formats.records.partitions import partitions_of_text
from pipeline.formats.records.records import Record, RecordError
from pipeline.stages.reading.known import Known
from pipeline.stages.reading.lists import (
    JsonList,
    OpenList,
    ParquetList,
    TextList,
    open_list,
    path_in,
)
from pipeline.stages.reading.shard import LACKS_FILE, Shard, range_among
from pipeline.stages.sources.walk import WalkStage
from pipeline.storage.file import HEAD_BYTES
from pipeline.storage.location import Location
from pipeline.storage.reads.windows import HeldWindow

# Each slice decodes its row group from the start, so a group must have few rows or few bytes.
_GROUP_ROWS, _GROUP_BYTES = 128, 4 << 20
_READ_AT_ONCE = 32 << 20  # a list up to this size is counted from one request
# A table that was made from tars, as on the Hugging Face Hub, has columns with our fields' names.
_RENAMED = {"__key__": "original_key", "__url__": "original_url"}
_FOOTER_GROWTH = 8  # a parsed footer is about this many times as large as the stored one


class Surroundings:
    """What the other stages of a chain mean for its lists. Outside a run, `link` is None."""

    def __init__(self, link: Link | None) -> None:
        self._link = link

    @lazy
    def text_partitions(self) -> set[str]:
        """A partition must have one type in all shards, so this looks at the whole listing."""
        if self._link is None:
            return set()
        paths = []
        for route in routes(list(self._link.earlier)):
            source = route[0]
            if isinstance(source.stage, WalkStage) and not source.is_dormant:
                paths += [entry.path for entry in source.stage.root.entries]
        return partitions_of_text(map(path_in, paths))

    @lazy
    def needs_files(self) -> bool:
        """Whether a later stage decodes pictures, and no stage before it could supply one."""
        if self._link is None:
            return False
        for traits in self._link.later:
            if traits.decodes:
                return True
            is_filter = traits.is_stock and traits.yields is None  # wds.select
            may_change = (traits.runs_users_code or traits.is_stock) and not is_filter
            if may_change or traits.fetches or traits.may_add_payload:
                return False
        return False


class ListShard(Shard):
    _row_offsets: Sequence[int] | None = None

    def __init__(
        self, location: Location, head_bytes: int, known: Known, given: Given, chain: Surroundings
    ) -> None:
        # The first lines are needed to detect the format.
        super().__init__(location, max(head_bytes, HEAD_BYTES // 2), known)
        self._given = given
        self._chain = chain

    @lazy
    def _list(self) -> OpenList:
        opened = self.known.once("list", self._open_first).reopened(self.file)
        if isinstance(opened, ParquetList):
            self.has_payload = False  # Parquet plans its own reads, so a mix need not prefetch
        return opened

    def _open_first(self) -> OpenList:
        may_be_partition = "=" in path_in(self.file.name)  # a listing may be very long
        of_text = self._chain.text_partitions if may_be_partition else ()
        opened = open_list(self.file, self._given, text_partitions=of_text)
        if isinstance(opened, ParquetList):
            self.known.nbytes += _FOOTER_GROWTH * opened.parquet.footer_bytes
        elif isinstance(opened, TextList):
            with opened.naming_the_place():
                _ = opened.list_format  # detect it now, for all slices
        if isinstance(opened, JsonList):  # it is a TextList too, but held in memory
            self.known.nbytes += opened.file.info.size
        return opened

    def _warn(self, doubt: str) -> None:
        warn(f"{self.file.name}: {doubt}")

    def samples(self, shard_pass: ShardPass, offset: int, first: int) -> Iterator[Sample]:
        listed = self._list
        with listed.naming_the_place():
            rows = enumerate(listed.records(offset, self._warn), first)
            yield from self._marked(self._as_samples(shard_pass, rows, is_start=first == 0))

    def samples_in(self, shard_pass: ShardPass, start: int, stop: int) -> Iterator[Sample]:
        listed = self._list
        with listed.naming_the_place():
            rows: Iterable[tuple[int, tuple[int, int, Record]]]
            if isinstance(listed, ParquetList):
                rows = enumerate(listed.records_in(start, stop), start)
            elif self._row_offsets is not None:
                first = bisect_left(self._row_offsets, start)
                rows = enumerate(listed.records(start, self._warn), first)
            else:
                records = listed.records(start, self._warn)
                rows = ((-1 - at, (at, length, record)) for at, length, record in records)
            for sample in self._marked(self._as_samples(shard_pass, rows, is_start=start == 0)):
                if sample[ADDRESS][1] >= stop:  # only blank lines were left before it
                    return
                yield sample

    def _as_samples(
        self,
        shard_pass: ShardPass,
        rows: Iterable[tuple[int, tuple[int, int, Record]]],
        is_start: bool,
    ) -> Iterator[Sample]:
        prefix, url = "/".join(shard_pass.name), self.file.name
        self._note_columns(shard_pass)
        for number, (offset, length, record) in rows:
            is_start = False
            yield _as_sample(record, prefix, url, (shard_pass, offset, length, number))
        # An empty Parquet file is fine. Writers often produce them, and the footer proves that no
        # rows were lost. A text list is fine only if it has a receipt that says so.
        if is_start and isinstance(self._list, TextList) and self.file.info.size:
            raise RecordError(0, "the list has no records")

    def _note_columns(self, shard_pass: ShardPass) -> None:
        shard_pass.has_payload = self._list.has_bytes
        if isinstance(self._list, ParquetList):
            shard_pass.file_columns = self._list.parquet.file_fields()

    def _marked(self, samples: Iterator[Sample]) -> Iterator[Sample]:
        """Marks failed downloads, and the rows in which a later stage would find nothing to decode.

        In any other case, a row without a file may be one that the user wants.
        """
        if not isinstance(self._list, ParquetList):
            return samples
        download = self._list.parquet.download_field()
        fields = [download] if download else []
        if not download and self._chain.needs_files:
            fields = list(self._list.parquet.file_fields())
        return map(_marked_if_empty, samples, repeat(fields)) if fields else samples

    def samples_at(self, shard_pass: ShardPass, addresses: Sequence[Address]) -> Iterator[Sample]:
        prefix, url = "/".join(shard_pass.name), self.file.name
        listed = self._list
        self._note_columns(shard_pass)
        with listed.naming_the_place():
            records = listed.records_at([address[1:3] for address in addresses])
            for address, record in zip(addresses, records, strict=True):
                yield _as_sample(record, prefix, url, address)

    def identity_of(self, sample: Sample) -> str:
        """A record's key is only its number, so the first text in the file serves instead."""
        listed = self._list
        constants = listed.parquet.constants if isinstance(listed, ParquetList) else ()
        for name, value in sample.items():
            if type(value) is str and not is_reserved(name) and name not in constants:
                return value
        return ""

    def range_of(self, part: ShardSlice) -> tuple[int, int] | None:
        listed = self._list
        if isinstance(listed, ParquetList):
            return part.share_of(listed.parquet.num_rows)
        assert isinstance(listed, TextList)
        if part.cut == IN_RANGES or listed.is_recoded or self.why_not_seekable():
            return None
        size = listed.file.info.size
        list_format = listed.list_format
        if part.cut == IN_COUNTED_SLICES:
            self._row_offsets = self.known.once("rows", lambda: self._count_rows(listed))
            low, high = range_among(self._row_offsets, size, part)
        else:
            low, high = part.share_of(size)
        listed.held = HeldWindow(listed.file, low, high, margin=high - low + (4 << 10))
        if part.cut == IN_COUNTED_SLICES:
            return low, high
        return list_format.cut_after(low, listed.lines), list_format.cut_after(high, listed.lines)

    def _count_rows(self, listed: TextList) -> Sequence[int]:
        offsets = array("Q")
        size = listed.file.info.size
        if size <= _READ_AT_ONCE:
            listed.held = HeldWindow(listed.file, 0, size, margin=0)
        with suppress(RecordError):  # the last slice goes on to the damage, and reports it
            for offset, _, _ in listed.records(0):
                offsets.append(offset)
        self.known.nbytes += offsets.itemsize * len(offsets)
        return offsets

    @property
    def can_seek(self) -> bool:
        listed = self._list
        return listed.content.is_seekable if isinstance(listed, TextList) else super().can_seek

    def why_not_sliceable(self) -> str:
        listed = self._list
        if isinstance(listed, TextList) and listed.is_recoded:
            return "is in UTF-16 or UTF-32. Save it as UTF-8"
        why = self.why_not_seekable()
        if why:
            return why
        if isinstance(listed, ParquetList):
            for rows, nbytes in listed.parquet.row_groups():
                if rows > _GROUP_ROWS and nbytes > _GROUP_BYTES:
                    fitting = max(_GROUP_BYTES * rows // nbytes // 4, 100)
                    return (
                        f"has a row group of {rows:,} rows and {nbytes >> 20} MiB. Write it with "
                        f"row_group_size={fitting}"
                    )
        return ""

    def estimate_samples(self, places: Sequence[float]) -> float:
        listed = self._list
        if isinstance(listed, ParquetList):
            return listed.parquet.num_rows
        with listed.naming_the_place():
            first = list(islice(listed.records(0), HEAD_LINES))
        if len(first) < HEAD_LINES:
            return len(first)
        return listed.file.info.size * len(first) / sum(length for _, length, _ in first)

    def sweep(self, phases: range, stride: int, shard_pass: ShardPass, n: int) -> Iterator[Sample]:
        if not isinstance(self._list, ParquetList):
            return super().sweep(phases, stride, shard_pass, n)
        # Arrow passes over the other rows so quickly that the whole file is within reach.
        rows = self._list.parquet.num_rows
        wanted = sorted(row for phase in phases for row in range(phase, rows, stride))
        addresses = [(shard_pass, row, 1, row) for row in wanted]
        return self._marked(self.samples_at(shard_pass, addresses))

    def count_sweep(self, shard_pass: ShardPass, n: int) -> int:
        if isinstance(self._list, ParquetList):
            return self._list.parquet.num_rows
        return super().count_sweep(shard_pass, n)


def _marked_if_empty(sample: Sample, fields: list[str]) -> Sample:
    if not any(map(sample.get, fields)):
        sample[LACKS_FILE] = True
    return sample


def _as_sample(record: Record, prefix: str, url: str, address: Address) -> Sample:
    _, offset, _, number = address
    for column, field in _RENAMED.items():
        if column in record:
            if field in record:
                raise RecordError(offset, f"it has both {column} and {field}. Rename one")
            record[field] = record.pop(column)
    record["__key__"] = f"{prefix}:{number}" if number >= 0 else f"{prefix}@{-1 - number}"
    record["__url__"] = url
    record[ADDRESS] = address
    return record
