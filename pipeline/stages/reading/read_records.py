"""The `read_records` stage."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

from pipeline.chain.declarations import State
from pipeline.formats.records.detection import Given
from pipeline.runtime.context import Context, Runner
from pipeline.stages.reading.known import Known
from pipeline.stages.reading.list_shard import ListShard, Surroundings
from pipeline.stages.reading.reading_stage import Handler, ReadingStage
from pipeline.stages.reading.shard import Shard
from pipeline.storage.location import Location


class read_records(ReadingStage):
    """Yields one sample for each row of a record list, such as Parquet, JSON Lines, CSV or TSV.

    Use it in place of `read_tars`. If the records hold paths, `fetch(field)` then loads those
    files. An image that is embedded in Parquet arrives as bytes. `width` and `height` are converted
    to numbers. Other cells keep their type, which in CSV is always text. Columns named
    `__key__` and `__url__` become `original_key` and `original_url`.

    A failed download in img2dataset's Parquet is dropped, and counted as `no file`. So is any other
    Parquet row without a file, if a later stage would have to decode it. See
    docs/sources.md#parquet.

    If a list could be parsed in more than one way, the error names the argument that settles it.
    See docs/sources.md#record-lists.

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
        self._chain = Surroundings(None)

    def config(self) -> State:
        given = self._given
        return super().config() | {
            "fields": list(given.fields) if given.fields else None,
            "delimiter": given.delimiter,
            "quoting": given.quoting,
            "header": given.header,
        }

    def open_shard(self, location: Location, head_bytes: int, known: Known) -> Shard:
        return ListShard(location, head_bytes, known, self._given, self._chain)

    def run(self, items: Any, context: Context) -> Runner:
        placed = copy(self)  # one stage may be part of several chains
        placed._chain = Surroundings(context.link)
        return ReadingStage.run(placed, items, context)
