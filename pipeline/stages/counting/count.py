"""The `count` function."""

import os
import posixpath
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import chain
from typing import Any

from tqdm import tqdm

from pipeline.core.errors import ArgumentError, DataError
from pipeline.core.threads import concurrently
from pipeline.formats.index import looks_like_index, looks_like_tar
from pipeline.formats.lists.head import Given
from pipeline.formats.tar_header import has_magic
from pipeline.stages.counting.recorded import leaves, recorded_for_folder, recorded_for_shard
from pipeline.stages.reading.lists import ParquetList, open_list, without_arguments
from pipeline.stages.sources.files import files
from pipeline.stages.sources.shards import shards
from pipeline.stages.sources.tree import Tree
from pipeline.stages.sources.walk import WalkStage
from pipeline.stages.sources.walk_index import walk_index
from pipeline.storage.access import open_file
from pipeline.storage.content import Content, outlines_of
from pipeline.storage.folders import loose_files_in
from pipeline.storage.listing import Urls
from pipeline.storage.location import Location
from pipeline.storage.options import Storage
from pipeline.storage.urls import redacted, scheme_of

_AT_ONCE = 32


def count(
    urls: Urls | shards | walk_index | files, *, storage: Mapping[str, Any] | None = None
) -> int:
    """Returns the number of samples in one pass, before any filter.

    It first looks beside the shards for recorded lengths: an index or sidecars from `wds-pipeline`,
    a wids index, img2dataset's `_stats.json`, open_clip's `sizes.json` or timm's `_info.json`. For
    the remaining tars it reads the headers, concurrently and with a progress bar. See
    docs/tables.md#counting-samples.

    Args:
        urls: Anything that `shards` accepts, an index, or a folder of loose files. It may also be a
            `shards`, `walk_index` or `files` stage. To count kohya's repeats, pass the `files`
            stage.
        storage: Options for the store, such as `endpoint_url`. If `urls` is a stage, the stage's
            own options are used instead.

    Example:
        >>> wp.count("data/"), wp.count("data/{00000..00001}.tar")
        (640, 160)
    """
    source = urls if isinstance(urls, WalkStage | files) else _source_for(urls, storage)
    if isinstance(source, files):
        return len(source.root.hashes)
    found = list(leaves(Tree(source.root), source.root))
    unknown = [shard for shard, length in found if length is None]
    return sum(length or 0 for _, length in found) + _sum_of(unknown)


def _source_for(urls: Urls, storage: Mapping[str, Any] | None) -> WalkStage | files:
    if not isinstance(urls, str | os.PathLike):
        return shards(urls, storage=storage)
    url = os.fspath(urls)
    if looks_like_index(redacted(url)):
        return walk_index(url, storage=storage)
    loose = loose_files_in(url, Storage.parse(storage))
    if any(name.endswith(".parquet") and not name.endswith("metadata.parquet") for name in loose):
        raise ArgumentError(
            f"{redacted(url)} holds both Parquet files and loose images. Say which to count: "
            "count(shards(url)) or count(files(url))."
        )
    return files(url, storage=storage) if loose else shards(url, storage=storage)


def _sum_of(unknown: Sequence[Location]) -> int:
    by_folder: dict[str, list[Location]] = defaultdict(list)
    for shard in filter(_may_be_recorded, unknown):
        by_folder[posixpath.dirname(shard.name)].append(shard)
    total, rest = 0, [shard for shard in unknown if not _may_be_recorded(shard)]
    recorded = concurrently(recorded_for_folder, by_folder.values())
    for shard, length in zip(chain(*by_folder.values()), chain(*recorded), strict=True):
        total += length or 0
        rest += [shard] * (length is None)
    if not rest:
        return total
    with tqdm(total=len(rest), desc="Counting samples", unit="shard", leave=False) as progress:

        def length_of(shard: Location) -> int:
            length = recorded_for_shard(shard) if _may_be_recorded(shard) else None
            length = _read(shard) if length is None else length
            with progress.get_lock():
                progress.update()
            return length

        return total + sum(concurrently(length_of, rest, at_once=_AT_ONCE))


def _may_be_recorded(shard: Location) -> bool:
    return looks_like_tar(shard.url) and scheme_of(shard.url) != "pipe"


def _read(shard: Location) -> int:
    with closing(open_file(shard)) as file:
        is_tar = looks_like_tar(shard.url) or scheme_of(shard.url) == "pipe"
        if is_tar or has_magic(next(Content(file).chunks(), b"")):
            return sum(1 for _ in outlines_of(file))
        try:
            listed = open_list(file, Given())
            if isinstance(listed, ParquetList):
                return listed.parquet.num_rows
            with listed.naming_the_place():
                return sum(1 for _ in listed.records(0, partial(_warn, file.name)))
        except DataError as error:
            raise DataError(without_arguments(str(error))) from None


def _warn(name: str, doubt: str) -> None:
    warnings.warn(f"{name}: {without_arguments(doubt)}", stacklevel=1)
