"""The `read_records` stage."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import accumulate, islice, takewhile
from typing import Any

from pipeline.core.declared import State
from pipeline.core.errors import ArgumentError, DataError
from pipeline.core.sample import ADDRESS, Address, Sample, ShardPass
from pipeline.core.threads import lazy
from pipeline.formats.kinds import other_kind
from pipeline.formats.lists.head import HEAD_LINES, Given, Head
from pipeline.formats.lists.layout import find_layout
from pipeline.formats.lists.records import Layout, RecordError
from pipeline.formats.tar_header import has_magic
from pipeline.formats.text import as_utf8, split_lines, wide_encoding
from pipeline.stages.reading.continued import ContinuedContent
from pipeline.stages.reading.interleave import Handler, Reader
from pipeline.stages.reading.shard import Shard
from pipeline.storage.file import HEAD_BYTES
from pipeline.storage.location import Location


class read_records(Reader):
    """Yields a sample without bytes for each record of a list: CSV, TSV, JSON Lines or the like.

    It takes the place of `read_tars`, and `fetch(field)` loads the files that records name. `width`
    and `height` become numbers, and other cells stay text. Where two readings of a list fit, a
    warning or an error says so.

    Args:
        fields: Without a header, the names of the columns; the last keeps its delimiters. With a
            header, or in JSON Lines, the columns to keep.
        delimiter: What separates the cells. By default it is found from the first lines.
        quoting: Whether quotes are CSV's. By default that is found too.
        header: Whether the first line names the columns. By default that is found too.
        interleave: How many shards are open at once. They give a sample each in turn.
        handler: Called with a damaged shard's error, as in webdataset. True skips the rest of that
            shard, and False ends the stream. Without it, the error is raised.
        storage: Options for the store, such as `endpoint_url`. They are needed only after a stock
            source.

    Example:
        >>> _ = Path("list.txt").write_text("cat.jpg#;#64#;#48#;#a cat")
        >>> records = wp.read_records(["path", "width", "height", "prompt"], "#;#")
        >>> record = next(iter(wds.DataPipeline(wp.shards("list.txt"), records)))
        >>> record["width"], record["prompt"]
        (64, 'a cat')
    """

    kind = "read_records"
    traits = replace(Reader.traits, keeps_sizes=False)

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
        if fields is not None and not _are_names(fields):
            raise ArgumentError(f"fields must be a list of distinct names, not {fields!r}")
        if delimiter is not None and (not isinstance(delimiter, str) or delimiter in ("", "\n")):
            raise ArgumentError(f"delimiter must be text within a line, not {delimiter!r}")
        for name, value in (("quoting", quoting), ("header", header)):
            if not isinstance(value, bool | None):
                raise ArgumentError(f"{name} must be True, False or None, not {value!r}")
        self._given = Given(tuple(fields) if fields else None, delimiter, quoting, header)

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


def _are_names(fields: Any) -> bool:
    is_list = isinstance(fields, (list, tuple)) and all(isinstance(f, str) and f for f in fields)
    return is_list and 0 < len(fields) == len(set(fields))


class _RecordList(Shard):
    def __init__(self, location: Location, given: Given) -> None:
        super().__init__(location, HEAD_BYTES)  # its layout is found from its first lines
        self._given = given
        self._has_doubted = False

    @lazy
    def content(self) -> ContinuedContent:
        content = ContinuedContent(self.file)
        head = next(content.chunks(), b"")
        if has_magic(head):
            raise DataError(f"{self.file.name} is a tar, not a list. Read it with read_tars().")
        if what := other_kind(head, self.file.name):
            raise DataError(f"{self.file.name} is not a list of records: it is {what}.")
        if wide_encoding(head):
            return ContinuedContent(self.file, partial(as_utf8, url=self.file.name))
        return content

    def _lines(self, offset: int = 0) -> Iterator[bytes]:
        return split_lines(self.content.chunks(offset), self.file.name)

    @lazy
    def _layout(self) -> Layout:
        return find_layout(Head(list(islice(self._lines(), HEAD_LINES)), self._given))

    def _warn(self, doubt: str) -> None:
        warnings.warn(f"{self.file.name}: {doubt}", stacklevel=1)

    def _warn_once(self, doubt: str) -> None:
        if not self._has_doubted:
            self._has_doubted = True
            self._warn(doubt)

    def samples(self, shard_pass: ShardPass, offset: int, first: int) -> Iterator[Sample]:
        with self._naming_the_line():
            layout = self._layout
            for doubt in () if offset else layout.doubts:
                self._warn(doubt)
            start, index = max(offset, layout.start), first - 1
            prefix, url = "/".join(shard_pass.name), self.file.name
            for index, (at, length, record) in enumerate(
                layout.records(self._lines(start), start, self._warn_once), first
            ):
                if not index and (taken := [n for n in ("__key__", "__url__") if n in record]):
                    self._warn(f"its column {taken[0]} is replaced by ours. Rename it to keep it")
                record.update({"__key__": f"{prefix}:{index}", "__url__": url})
                record[ADDRESS] = (shard_pass, at, length, index)
                yield record
            if index < 0:
                raise RecordError(0, "the list has no records")

    def samples_at(self, shard_pass: ShardPass, addresses: Sequence[Address]) -> Iterator[Sample]:
        prefix, url = "/".join(shard_pass.name), self.file.name
        with self._naming_the_line():
            layout = self._layout
            spans = self.content.read_spans([address[1:3] for address in addresses])
            for address, data in zip(addresses, spans, strict=True):
                lines = data.splitlines(keepends=True)
                found = list(layout.records(lines, address[1], lambda _: None, are_one_record=True))
                if len(found) != 1:
                    raise RecordError(address[1], "the record that was there has moved")
                key = f"{prefix}:{address[3]}"
                yield {**found[0][2], "__key__": key, "__url__": url, ADDRESS: address}

    @contextmanager
    def _naming_the_line(self) -> Iterator[None]:
        try:
            yield
        except RecordError as error:
            # Counted only now, because a reader that resumed knows offsets but not lines.
            ends = accumulate(map(len, self._lines()))
            line = 1 + sum(1 for _ in takewhile(error.offset.__ge__, ends))
            where = f"{self.file.name}, line {line}"
            raise DataError(f"{where}: {error}{self.file.location.trail}") from None
