"""`wds-pipeline index`: checks shards, and writes their sidecars and an index."""

import os
import sys
from argparse import Namespace
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile

from pipeline.base.errors import ArgumentError, DataError, NotFound
from pipeline.cli.index_writing import INDEX_NAME, IndexWriter, Summary, index_shard
from pipeline.cli.parallel import in_parallel
from pipeline.formats.indexes.index import is_our_index
from pipeline.formats.indexes.sidecar import SUFFIX
from pipeline.media.kinds import fields_named, is_array
from pipeline.media.shape import AmbiguousSize
from pipeline.stages.count import plain_url, recorded_in
from pipeline.stages.sources.tree import Listing
from pipeline.storage.access import open_file, read_document
from pipeline.storage.listing import expand, patterns_in
from pipeline.storage.location import Location
from pipeline.storage.options import Storage
from pipeline.storage.urls import local_path, redacted


def run(arguments: Namespace) -> None:
    storage = Storage.parse(arguments.storage)
    urls = [_absolute(url) for url in expand(patterns_in(arguments.url), storage)]
    # Other people read the index, so it must not hold passwords or signatures.
    shown = [redacted(url) for url in urls]
    folder = "/".join(_common_prefix([url.split("/")[:-1] for url in shown]))
    if not folder and not arguments.output:
        raise ArgumentError(
            "The shards share no folder. Pass --output with a folder for the index."
        )
    writer = IndexWriter(arguments.output or folder, storage)
    _check_may_replace(writer.at(INDEX_NAME), [Location(url) for url in urls])

    names = [url[len(folder) :].lstrip("/").replace("://", "/") for url in shown]
    tasks = []
    for url, name in zip(urls, names, strict=True):
        tasks.append((Location(url, storage), writer.at(name + SUFFIX)))
    work = partial(_try_shard, arguments.fields, arguments.size)
    results = in_parallel(work, tasks, arguments.jobs)
    damaged = []
    for result, url, name in zip(results, shown, names, strict=True):
        if isinstance(result, DataError):
            damaged.append(result)
        else:
            writer.add(url if arguments.output else name, name + SUFFIX, result)
    for error in damaged[1:]:
        print(error, file=sys.stderr)
    if damaged:
        raise DataError(
            f"Wrote no index, because {len(damaged)} shard(s) are damaged. {damaged[0]}"
        )
    found = writer.found
    empty = [name for name in arguments.fields if name not in found.filled_fields]
    if empty:
        raise ArgumentError(f"No sample has {empty} in its JSON. Check --fields.")
    differing = found.differing_images
    if arguments.size and not fields_named(arguments.size, differing | found.sized_fields):
        if is_array(arguments.size):
            raise ArgumentError(f"No sample has a {arguments.size}. Check --size.")
        if differing:
            raise ArgumentError(f"--size must name one of the image fields: {sorted(differing)}")
    print(writer.write())
    if found.unseekable:
        print(
            f"{found.unseekable} shard(s) cannot be used with the late split, because they are "
            "compressed or their server does not support ranges"
        )


def _check_may_replace(index: Location, shards: list[Location]) -> None:
    """Raises unless the new index keeps every shard of the old one that still exists."""
    try:
        is_ours = is_our_index(read_document(index)[0])
    except NotFound:
        return
    if not is_ours:
        raise ArgumentError(
            f"{index.name} exists, and was not written by wds-pipeline. Pass --output to write "
            "the index somewhere else."
        )
    kept = set(map(plain_url, shards))
    with suppress(NotFound, DataError):  # a damaged index is of no use to any run
        for old in recorded_in(Listing.read(index)):
            if plain_url(old.shard) not in kept and _exists(old.shard):
                raise ArgumentError(
                    f"{index.name} is the index of other shards, such as {old.shard.name}. Pass "
                    "--output with a folder for the new index, or delete the old one."
                )


def _exists(shard: Location) -> bool:
    with suppress(NotFound), closing(open_file(replace(shard, fallbacks=()), 0)) as file:
        return file.info is not None
    return False


def _common_prefix(paths: list[list[str]]) -> list[str]:
    levels = takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    return [names[0] for names in levels]


def _absolute(url: str) -> str:
    if url.startswith("pipe:"):
        raise ArgumentError("A pipe: command cannot be indexed. Pass the URL of the shards.")
    path = local_path(url)
    return url if path is None else os.path.abspath(path)


def _try_shard(
    fields: list[str], main: str | None, task: tuple[Location, Location]
) -> Summary | DataError:
    """Indexes one shard. A `DataError` is returned, so that one run finds all damaged shards."""
    try:
        return index_shard(*task, fields, main)
    except AmbiguousSize:  # the shard is not damaged; --size is wrong or missing
        raise
    except DataError as error:
        return error
