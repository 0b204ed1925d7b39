"""`wds-pipeline pack`: writes loose files or a record list as shuffled, indexed shards."""

import asyncio
import json
import math
import os
import re
from argparse import Namespace
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple
from zlib import crc32

from pipeline.base.errors import ArgumentError, DataError, shortened
from pipeline.base.sample import Sample
from pipeline.base.seeds import derive, digest
from pipeline.base.text import whole_text
from pipeline.chain.position import share_of_command
from pipeline.cli.parallel import in_parallel
from pipeline.formats.records.detection import Given
from pipeline.stages.sources.folder.folder import Folder
from pipeline.stages.sources.folder.leftovers import note_on_missing_captions
from pipeline.stages.sources.folder.members import UNKNOWN_EXTENSION, Members, is_text, load_members
from pipeline.stages.sources.folder.record_members import ListOptions, RecordMembers, records_in
from pipeline.storage.access import delete_file, document_at
from pipeline.storage.folders import is_folder
from pipeline.storage.location import Location
from pipeline.storage.options import Storage
from pipeline.storage.remote.transport import wait_for
from pipeline.storage.spellings import spellings_of
from pipeline.storage.urls import local_path
from pipeline.writing.indexing import Summary
from pipeline.writing.origin import INPUT, Origin
from pipeline.writing.output import Output, Provenance
from pipeline.writing.output_folder import OutputFolder

_OLD_RECEIPT = "pack.json"
_SHARD_NAME = re.compile(r"\d{5,}\.tar")
_SHARD_BYTES = 256 << 20
_ITEMS_AT_ONCE = 32


class Item(NamedTuple):
    """One sample to pack. Receipts store a digest of its `repr`, so these names must not change."""

    key: str
    members: Members


def run(arguments: Namespace) -> None:
    source = Location.of_file(arguments.source, arguments.storage)
    storage = source.storage.given_with(arguments.dest)  # the user named both
    items, notes = _items_in(source, arguments)
    items.sort(key=lambda item: derive(arguments.seed, item.key))
    size = arguments.shard_samples or _samples_per_shard(items, source.storage)

    inputs = [(_with_checksums(item), _modification_times(item)) for item in items]
    origin = Origin({INPUT: digest(size, inputs)})
    names = [f"{number:05}.tar" for number in range(math.ceil(len(items) / size))]
    folder = OutputFolder(arguments.dest, storage, names, lambda number: origin, share_of_command())
    numbers = _clear(folder, names) if arguments.overwrite else _missing(folder, names, origin)

    tasks = [(folder.output_of(at), items[at * size : (at + 1) * size]) for at in numbers]
    work = partial(_pack_shard, source.storage, Provenance(origin.stored(), {}))
    for summary, number in zip(in_parallel(work, tasks, arguments.jobs), numbers, strict=True):
        folder.index.add(number, summary)
    folder.finish()
    urls = (url for item in items for url in item.members.values() if isinstance(url, str))
    if len(numbers) < len(folder.own) and any(local_path(url) is None for url in urls):
        notes.append("Kept an earlier run's shards. If remote files have changed, pass --overwrite")
    print(folder.index.report(), *map(shortened, notes), sep="\n")


def _items_in(source: Location, arguments: Namespace) -> tuple[list[Item], list[str]]:
    given = Given.of(arguments.fields, arguments.delimiter, arguments.quoting, arguments.header)
    options = ListOptions(
        given,
        arguments.path_field,
        arguments.caption_field,
        arguments.skip_unmatched,
        arguments.all_images,
    )
    if is_folder(source.url, source.storage):
        items, notes = _from_folder(Folder(source, options))
    else:
        items, notes = _from_records(source, options)
    if not any("txt" in item.members for item in items):
        return items, ["The samples have no captions", *notes]
    empty = sum(item.members.get("txt") == b"" for item in items)
    if empty:
        notes.insert(0, note_on_missing_captions(empty))
    return items, notes


def _from_folder(folder: Folder) -> tuple[list[Item], list[str]]:
    folder.check()
    items = [Item(folder.key(number), folder.members(number)) for number in range(len(folder))]
    return items, list(folder.leftovers.notes())


def _from_records(source: Location, options: ListOptions) -> tuple[list[Item], list[str]]:
    doubts: list[str] = []
    records = list(records_in(source, options.given, doubts))
    if not records:
        raise DataError(f"Nothing to pack. {doubts[0]}")
    listed = RecordMembers(source, records, options)
    embedded = [column for column in listed.paths if column in listed.columns.of_bytes]
    items = []
    for number, record in enumerate(records):
        if embedded and record[embedded[0]] in (None, b""):
            continue
        members = listed.files_of(record, number) | listed.text_members(record)
        items.append(Item(f"{number:09}", members))
    if len(items) < len(records):
        doubts.append(f"Left out {len(records) - len(items):,} row(s) with no {embedded[0]}")
    listed.check_caption_column_is_known()
    return items, [*doubts, *listed.notes()]


def _with_checksums(item: Item) -> Item:
    """Returns the item with each embedded file replaced by its checksum."""
    embedded = {
        field: b"%d" % crc32(data)
        for field, data in item.members.items()
        if isinstance(data, bytes) and field.endswith(UNKNOWN_EXTENSION)
    }
    return item._replace(members=item.members | embedded)


def _modification_times(item: Item) -> list[int]:
    urls = [url for url in item.members.values() if isinstance(url, str)]
    paths = [local_path(spelling) for url in urls for spelling in spellings_of(url)]
    return [os.stat(path).st_mtime_ns for path in paths if path and os.path.exists(path)]


def _clear(folder: OutputFolder, names: list[str]) -> list[int]:
    """Deletes this rank's shards of an earlier pack, and those that no rank will replace."""
    surplus = list(filter(_SHARD_NAME.fullmatch, folder.other_shards()))
    folder.check_has_no_other_shards(surplus)
    own = [names[at] for at in folder.own if names[at] in folder.present]
    folder.begin([*surplus, *own])
    if _OLD_RECEIPT in folder.present:
        delete_file(folder.index.at(_OLD_RECEIPT))
    return list(folder.own)


def _missing(folder: OutputFolder, names: list[str], origin: Origin) -> list[int]:
    """Returns this rank's shards that an earlier run with the same input has not written."""
    packed = sorted(filter(_SHARD_NAME.fullmatch, folder.present))
    folder.check_has_no_other_shards(packed)
    if _OLD_RECEIPT in folder.present:
        _upgrade(folder, packed, origin)
    # The first shard may be another rank's, but no rank may add to a pack of other input.
    for name in dict.fromkeys((*packed[:1], *folder.other_shards())):
        receipt = folder.output(name).read_receipt()
        if receipt is None or origin.what_changed(receipt.provenance.origin):
            raise _from_other_input(folder, name)
    folder.check_may_replace()
    unfinished = folder.unfinished()
    for number, changed in unfinished.items():
        if changed:
            raise _from_other_input(folder, names[number])
    if unfinished:
        folder.begin()
    return list(unfinished)


def _upgrade(folder: OutputFolder, packed: list[str], origin: Origin) -> None:
    """Release 0.2 wrote one receipt for all shards. This gives each its own."""
    receipt = json.dumps({"input": origin.settings[INPUT]}).encode()
    if document_at(folder.index.at(_OLD_RECEIPT)) == receipt:
        for name in packed:
            folder.output(name).adopt(Provenance(origin.stored(), {}))
        delete_file(folder.index.at(_OLD_RECEIPT))


def _from_other_input(folder: OutputFolder, name: str) -> ArgumentError:
    return ArgumentError(
        f"{folder.index.at(name).name} exists, and was not packed from this input. Choose a new "
        "DEST, or pass --overwrite."
    )


def _samples_per_shard(items: Sequence[Item], storage: Storage) -> int:
    group = _load(items[:_ITEMS_AT_ONCE], storage)
    mean = sum(len(data) for members in group for data in members.values()) // len(group)
    return max(1, min(10_000, _SHARD_BYTES // max(mean, 1)))


def _load(items: Sequence[Item], storage: Storage) -> list[dict[str, bytes]]:
    async def samples() -> list[dict[str, bytes]]:
        return await asyncio.gather(*(load_members(item.members, storage) for item in items))

    loaded = wait_for(samples())
    for item, members in zip(items, loaded, strict=True):
        for field, url in item.members.items():
            if isinstance(url, str) and is_text(field):
                whole_text(members[field], Location(url, storage).name)  # raises for invalid text
    return loaded


def _pack_shard(
    storage: Storage, provenance: Provenance, task: tuple[Output, list[Item]]
) -> Summary:
    output, items = task
    return output.publish(_rows_of(items, storage), lambda: provenance)


def _rows_of(items: Sequence[Item], storage: Storage) -> Iterator[Sample]:
    for start in range(0, len(items), _ITEMS_AT_ONCE):
        group = items[start : start + _ITEMS_AT_ONCE]
        for item, members in zip(group, _load(group, storage), strict=True):
            yield {"__key__": item.key, **members}
