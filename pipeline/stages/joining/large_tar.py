"""A tar of further members that is too large to hold, such as one of cached latents."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakSet

from pipeline.core.errors import DataError
from pipeline.core.limits import READ_AHEAD_BYTES, TABLE_ROWS
from pipeline.core.sample import ADDRESS, Address, Sample, ShardPass, field_names
from pipeline.formats.lists.records import columns_for
from pipeline.formats.tar import sample_at
from pipeline.stages.joining.table import Table, sample_place
from pipeline.storage.content import Content, outlines_of
from pipeline.storage.file import File

_STRETCH_BYTES = 4 << 20  # that are read in one go
_streaming: WeakSet["LargeTar"] = WeakSet()  # these share one budget for the rows that wait


class LargeTar(Table):
    """On disk, it notes where the rows are from their headers, and reads each when it is needed.

    On a store that would take two requests a row, so there it streams, and keeps the rows that it
    passes. That is quick for rows in about the shard's order. A row for which there was no room is
    read again.
    """

    has_bytes = True

    def __init__(self, file: File, fields: Mapping[str, str] | None) -> None:
        self.name, self._content = file.name, Content(file)
        self._links = self._content.hard_links()
        self._addresses: dict[str, Address] = {}
        self._waiting: dict[str, Sample] = {}  # the oldest first
        self._waiting_bytes = 0
        self._members: dict[str, str] = {}  # the names seen so far, each under itself
        if file.is_local:
            self._rest = outlines_of(file)
        else:
            self._rest = self._content.samples(ShardPass("", (), 0))
            _streaming.add(self)
        self._read_on()
        self.fields = self._columns = (
            self._members if fields is None else columns_for(self.name, [*self._members], fields)
        )

    def _read_on(self) -> bool:
        """False if nothing was left."""
        read = 0
        for sample in self._rest:
            key, address = sample["__key__"].removeprefix("./"), sample[ADDRESS]
            if (first := self._addresses.setdefault(key, address)) is not address:
                here, there = sample_place(address[3]), sample_place(first[3])
                raise DataError(f"{self.name}, {here}: the key {key!r} is also in {there}")
            self._members.update({name: name for name in field_names(sample)})
            read += address[2]
            if self in _streaming:
                self._keep(key, sample)
                if read >= _STRETCH_BYTES:
                    break
        TABLE_ROWS.check(len(self._addresses), f"The rows of {self.name}")
        return bool(read)

    def _keep(self, key: str, sample: Sample) -> None:
        self._waiting[key] = sample
        self._waiting_bytes += sample[ADDRESS][2]
        room = max(2 * READ_AHEAD_BYTES.value // len(_streaming), 2 * _STRETCH_BYTES)
        while self._waiting_bytes > room and len(self._waiting) > 1:
            self._take(next(iter(self._waiting)))

    def _take(self, key: str) -> Sample | None:
        if sample := self._waiting.pop(key, None):
            self._waiting_bytes -= sample[ADDRESS][2]
        return sample

    def fill(self, sample: Sample, key: Any) -> bool:
        key = str(key).removeprefix("./")
        while key not in self._addresses:
            if not self._read_on():
                return False
        address = self._addresses[key]
        row = self._take(key) or sample_at(
            self._content.read(*address[1:3]), self.name, address, self._links
        )
        if not self._waiting:
            self._read_on()  # so that a key which comes again at the very end is noticed too
        sample.update({field: row.get(member) for field, member in self._columns.items()})
        return True

    def some_key(self) -> str | None:
        return next(iter(self._addresses), None)
