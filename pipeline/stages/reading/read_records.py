"""The `read_records` stage."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pipeline.core.declared import State
from pipeline.core.sample import ADDRESS, Address, Sample, ShardPass
from pipeline.core.threads import lazy
from pipeline.formats.lists.head import Given
from pipeline.formats.lists.records import RecordError
from pipeline.stages.reading.interleave import Handler, ReadingStage
from pipeline.stages.reading.lists import OpenList, ParquetList, TextList, open_list
from pipeline.stages.reading.shard import Shard
from pipeline.storage.file import HEAD_BYTES
from pipeline.storage.location import Location


class read_records(ReadingStage):
    """Yields one sample for each row of a record list, such as Parquet, JSON Lines, CSV or TSV.

    Use it in place of `read_tars`. If the records hold paths, `fetch(field)` then loads those
    files. An image that is embedded in Parquet arrives as bytes. `width` and `height` are converted
    to numbers. Other cells keep their type, which in CSV is always text.

    If a list could be parsed in more than one way, the stage warns or raises. See
    docs/indexes.md#record-lists.

    Args:
        fields: For a list with a header, and for JSON Lines and Parquet, the columns to keep. For a
            list without a header, the names of all its columns. The last column then takes the rest
            of the line, including any delimiters.
        delimiter: The text between cells. By default it is detected from the first lines.
        quoting: Whether cells are quoted as in CSV. By default this is detected.
        header: Whether the first line names the columns. By default this is detected.
        interleave: How many shards are open at once. The stage takes one sample from each in turn.
        handler: Called with the error from a damaged shard, as in webdataset. It returns True to
            skip the rest of that shard, or False to end the stream. Without a handler, the error is
            raised.
        storage: Options for the store, such as `endpoint_url`. You need them here only after a
            stock source. See docs/storage.md.

    Example:
        >>> _ = Path("list.txt").write_text("cat.jpg#;#64#;#48#;#a cat")
        >>> records = wp.read_records(["path", "width", "height", "prompt"], "#;#")
        >>> record = next(iter(wds.DataPipeline(wp.shards("list.txt"), records)))
        >>> record["width"], record["prompt"]
        (64, 'a cat')
    """

    kind = "read_records"
    traits = replace(ReadingStage.traits, keeps_sizes=False, may_add_payload=True)

    def __init__(
        self,
        fields: Sequence[str] | None = None,
        delimiter: str | None = None,
        *,
        quoting: bool | None = None,
        header: bool | None = None,
        interleave: int = 4,
        handler: Handler | None = None,
        storage: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(interleave, handler, storage)
        self._given = Given.of(fields, delimiter, quoting, header)

    def config(self) -> State:
        given = self._given
        return super().config() | {
            "fields": given.fields and list(given.fields),
            "delimiter": given.delimiter,
            "quoting": given.quoting,
            "header": given.header,
        }

    def open_shard(self, location: Location, head_bytes: int = HEAD_BYTES) -> Shard:
        return _RecordList(location, self._given)


class _RecordList(Shard):
    block = 1  # a Parquet file can be cut between any two rows

    def __init__(self, location: Location, given: Given) -> None:
        super().__init__(location, HEAD_BYTES)  # the first lines are needed to detect the format
        self._given = given

    @lazy
    def _list(self) -> OpenList:
        opened = open_list(self.file, self._given)
        if isinstance(opened, TextList):
            self.content = opened.content
        else:
            self.has_payload = False  # Parquet plans its own reads, so a mix need not prefetch
        return opened

    def _warn(self, doubt: str) -> None:
        warnings.warn(f"{self.file.name}: {doubt}", stacklevel=1)

    def samples(self, shard_pass: ShardPass, offset: int, first: int) -> Iterator[Sample]:
        prefix, url, listed = "/".join(shard_pass.name), self.file.name, self._list
        shard_pass.has_payload = listed.has_bytes
        # A Parquet offset is a row number, so it gives the sample number even in a byte range.
        first = offset if isinstance(listed, ParquetList) else first
        index = first - 1
        with listed.naming_the_place():
            for index, (at, length, record) in enumerate(listed.records(offset, self._warn), first):
                if not index and (taken := [n for n in ("__key__", "__url__") if n in record]):
                    self._warn(f"its column {taken[0]} is overwritten. Rename it to keep it")
                record.update({"__key__": f"{prefix}:{index}", "__url__": url})
                record[ADDRESS] = (shard_pass, at, length, index)
                yield record
            # An empty Parquet file is fine. Writers often produce them, and the footer proves that
            # no rows were lost.
            if index < 0 and isinstance(listed, TextList):
                raise RecordError(0, "the list has no records")

    def samples_at(self, shard_pass: ShardPass, addresses: Sequence[Address]) -> Iterator[Sample]:
        prefix, url, listed = "/".join(shard_pass.name), self.file.name, self._list
        shard_pass.has_payload = listed.has_bytes
        with listed.naming_the_place():
            records = listed.records_at([address[1:3] for address in addresses])
            for address, record in zip(addresses, records, strict=True):
                key = f"{prefix}:{address[3]}"
                yield {**record, "__key__": key, "__url__": url, ADDRESS: address}

    def byte_range(self, number: int, ranges: int) -> tuple[int, int] | None:
        if not isinstance(self._list, ParquetList):
            return None
        rows = self._list.parquet.num_rows
        return rows * number // ranges, rows * (number + 1) // ranges
