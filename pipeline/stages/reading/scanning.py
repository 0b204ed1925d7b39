"""Scans a tar that has no sidecar for addresses, sizes and JSON fields."""

import sys
from collections.abc import Iterator, Sequence

from pipeline.base.sample import ADDRESS, Address, Sample, ShardPass, is_reserved
from pipeline.formats.tar.header import damaged
from pipeline.formats.tar.skim import LARGE_BYTES
from pipeline.media.description import describe
from pipeline.stages.reading.indexed import Indexed
from pipeline.stages.reading.known import Known
from pipeline.stages.reading.tar_shard import SkimmedTar
from pipeline.storage.location import Location


class ScannedTar(SkimmedTar):
    def __init__(
        self, location: Location, head_bytes: int, known: Known, fields: Sequence[str] | None
    ) -> None:
        super().__init__(location, head_bytes, known)
        self._fields, self.finish = fields, self._without_bytes

    def _begin(self, shard_pass: ShardPass) -> None:
        self.check_fetchable("be scanned")
        shard_pass.indexed = Indexed(self.file)

    def samples(self, shard_pass: ShardPass, offset: int, first: int) -> Iterator[Sample]:
        self._begin(shard_pass)
        return super().samples(shard_pass, offset, first)

    def samples_at(self, shard_pass: ShardPass, addresses: Sequence[Address]) -> Iterator[Sample]:
        self._begin(shard_pass)
        are_small = sum(address[2] for address in addresses) < len(addresses) * LARGE_BYTES
        read = super().samples_at if are_small else self._skim_at
        return map(self._without_bytes, read(shard_pass, addresses))

    def _skim_at(self, shard_pass: ShardPass, addresses: Sequence[Address]) -> Iterator[Sample]:
        window, links = self.content.window(0), self.content.hard_links()
        for address in addresses:
            sample = next(self._scan(window, links, shard_pass, address[1], address[3]), None)
            if sample is None or sample[ADDRESS] != address:
                raise damaged(self.file.name, address[1], "the saved sample is no longer there")
            yield sample

    def _without_bytes(self, sample: Sample) -> Sample:
        shard_pass, offset = sample[ADDRESS][:2]
        indexed: Indexed = shard_pass.indexed
        found = describe(sample, None, self._fields != [])
        (height, width), differing, metadata, clip, by_field, is_croppable = found
        for name, size in by_field.items():
            indexed.note_size(offset, name, size)
        if clip:
            indexed.clips[offset] = clip
        if not is_croppable:
            indexed.no_picture.add(offset)
        if differing:
            indexed.differing_sizes[offset] = differing
        if self._fields is None:
            # Intern the names, or each sample would keep its own copies of them.
            fields = {sys.intern(n): value for n, value in metadata.items() if not is_reserved(n)}
            indexed.optional_fields.update(fields)
        else:
            fields = {name: metadata.get(name) for name in self._fields}
        for name in fields.keys() & sample.keys():
            indexed.note_entry(offset, name, fields[name])
        own = {name: sample[name] for name in ("__key__", "__url__", ADDRESS)}
        return fields | own | {"height": height, "width": width}
