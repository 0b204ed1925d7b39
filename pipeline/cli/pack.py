"""`wds-pipeline pack`: writes loose files or a record list as shuffled, indexed shards."""

import asyncio
import io
import json
import math
import os
import re
import tarfile
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple
from zlib import crc32

from pipeline.base.errors import ArgumentError, DataError, NotFound, shortened
from pipeline.base.seeds import derive, digest
from pipeline.base.text import whole_text
from pipeline.cli.index_writing import IndexWriter, Summary, index_shard
from pipeline.cli.parallel import in_parallel
from pipeline.formats.indexes.index import looks_like_tar
from pipeline.formats.indexes.sidecar import SUFFIX
from pipeline.formats.records.detection import Given
from pipeline.stages.sources.folder.folder import Folder
from pipeline.stages.sources.folder.leftovers import note_on_missing_captions
from pipeline.stages.sources.folder.members import (
    UNKNOWN_EXTENSION,
    ListOptions,
    Members,
    RecordMembers,
    is_text,
    load_members,
    records_in,
)
from pipeline.storage.access import delete_file, read_document, write_file
from pipeline.storage.folders import is_folder, names_under
from pipeline.storage.location import Location
from pipeline.storage.options import Storage
from pipeline.storage.remote.transport import wait_for
from pipeline.storage.spellings import spellings_of
from pipeline.storage.unfinished import MARKER, mark_finished, mark_unfinished
from pipeline.storage.urls import local_path

# Holds a digest of the input, so that a rerun can recognise the shards of an interrupted run.
_RECEIPT = "pack.json"
_OUTPUT_NAMES = re.compile(r"\d{5,}\.tar(\.index\.json)?|index(-\d+)?\.json|pack\.json")
_SHARD_BYTES = 256 << 20
_ITEMS_AT_ONCE = 32


class Item(NamedTuple):
    key: str
    members: Members


def run(arguments: Namespace) -> None:
    source = Location.of_file(arguments.source, arguments.storage)
    storage = source.storage.given_with(arguments.dest)  # the user named both
    items, notes = _items_in(source, arguments)
    items.sort(key=lambda item: derive(arguments.seed, item.key))
    size = arguments.shard_samples or _samples_per_shard(items, source.storage)

    writer = IndexWriter(arguments.dest, storage)
    inputs = [(_with_checksums(item), _modification_times(item)) for item in items]
    receipt = json.dumps({"input": digest(size, inputs)})
    done = _prepare_dest(arguments.dest, writer, receipt.encode(), arguments.overwrite)
    names = [f"{number:05}.tar" for number in range(math.ceil(len(items) / size))]
    is_unfinished = MARKER in done or not done.issuperset(names)
    if is_unfinished:
        mark_unfinished(arguments.dest, storage)
    tasks = [
        (writer.at(name), [] if name in done else items[at * size : (at + 1) * size])
        for at, name in enumerate(names)
    ]
    summaries = in_parallel(partial(_pack_shard, source.storage), tasks, arguments.jobs)
    for summary, name in zip(summaries, names, strict=True):
        writer.add(name, name + SUFFIX, summary)
    urls = (url for item in items for url in item.members.values() if isinstance(url, str))
    if done.intersection(names) and any(local_path(url) is None for url in urls):
        notes.append("Kept an earlier run's shards. If remote files have changed, pass --overwrite")
    written = writer.write()
    if is_unfinished:
        mark_finished(arguments.dest, storage)
    print(written, *map(shortened, notes), sep="\n")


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


def _prepare_dest(dest: str, writer: IndexWriter, receipt: bytes, overwrite: bool) -> set[str]:
    """Returns the files that an earlier run with the same input left in DEST.

    If there was no such run, it writes a new receipt. Old output is deleted with `overwrite`, and
    is an error without it. Other tars are always an error.
    """
    storage = writer.at("").storage
    present = set(names_under(dest, storage))
    with suppress(NotFound):
        if not overwrite and read_document(writer.at(_RECEIPT))[0] == receipt:
            return present
    in_the_way = sorted(filter(_OUTPUT_NAMES.fullmatch, present))
    foreign = sorted(filter(looks_like_tar, present.difference(in_the_way)))
    if foreign:
        raise ArgumentError(
            f"{writer.at(foreign[0]).name} belongs to a different dataset. Choose a new DEST."
        )
    if in_the_way and not overwrite:
        raise ArgumentError(
            f"{writer.at(in_the_way[0]).name} exists, and was not packed from this input. "
            "Choose a new DEST, or pass --overwrite."
        )
    if in_the_way:
        mark_unfinished(dest, storage)
    for name in reversed(in_the_way):  # this order deletes the receipt and the index first
        delete_file(writer.at(name))
    write_file(writer.at(_RECEIPT), receipt)
    return set()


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


def _pack_shard(source: Storage, task: tuple[Location, list[Item]]) -> Summary:
    """Writes and indexes one shard. A task without items means that the shard already exists."""
    shard, items = task
    data = _tar_of(items, source) if items else None
    if data is not None:
        write_file(shard, data)
    return index_shard(shard, shard.with_suffix(SUFFIX), data=data)


def _tar_of(items: Sequence[Item], storage: Storage) -> bytes:
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode="w", encoding="utf-8") as archive:
        for start in range(0, len(items), _ITEMS_AT_ONCE):
            group = items[start : start + _ITEMS_AT_ONCE]
            for item, members in zip(group, _load(group, storage), strict=True):
                for field, data in members.items():
                    header = tarfile.TarInfo(f"{item.key}.{field}")
                    header.size = len(data)
                    archive.addfile(header, io.BytesIO(data))
    return output.getvalue()
