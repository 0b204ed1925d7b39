"""The `count` function. It uses the numbers recorded beside the shards, unless they are stale."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, TypeVar

from tqdm import tqdm

from pipeline.base.errors import ArgumentError, warn
from pipeline.formats.indexes.index import looks_like_index, looks_like_tar
from pipeline.formats.records.detection import Given
from pipeline.formats.tar.header import has_magic
from pipeline.stages.reading.lists import ParquetList, open_list
from pipeline.stages.recorded_lengths import Recorded, checked, recorded_in, with_folder_files
from pipeline.stages.sources.files import files
from pipeline.stages.sources.order import spread
from pipeline.stages.sources.shards import shards
from pipeline.stages.sources.walk import WalkStage
from pipeline.stages.sources.walk_index import walk_index
from pipeline.storage.access import open_file
from pipeline.storage.folder_shards import loose_files_in
from pipeline.storage.listing import Urls
from pipeline.storage.location import Location
from pipeline.storage.options import Storage
from pipeline.storage.reads.content import Content, outlines_of
from pipeline.storage.urls import local_path, redacted, scheme_of

T = TypeVar("T")

_AT_ONCE = 32  # shards, since most of the time goes on waiting for the store
_CLAIMS_TESTED = 3  # shards; reading more would use up the time that their counts save


def count(
    urls: Urls | shards | walk_index | files, *, storage: Mapping[str, Any] | None = None
) -> int:
    """Returns the number of samples in one pass, before any filter.

    It first looks beside the shards for recorded lengths: an index or sidecars from `wds-pipeline`,
    a wids index, img2dataset's `_stats.json`, open_clip's `sizes.json` or timm's `_info.json`. For
    the remaining tars, and those that it finds to have changed, it reads the headers. See
    docs/sources.md#counting-samples.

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
    found = looked_up(recorded_in(source.root))
    stamped = [own.samples or 0 for own in found if own.stamp]
    claimed = [own for own in found if own.samples is not None and not own.stamp]
    unknown = [own.shard for own in found if own.samples is None]
    return sum(stamped) + _sum_of_claims(claimed) + sum(_read_all(unknown))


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


def looked_up(listed: Iterable[Recorded]) -> list[Recorded]:
    """Returns the best record of each shard, without reading any."""
    return _with_progress(checked, with_folder_files(listed), "Checking shards", delay=2)


def _sum_of_claims(claimed: Sequence[Recorded]) -> int:
    """Other tools' counts do not say which bytes they describe, so a few are put to the test."""
    if not claimed:
        return 0
    # The newest shards are the likeliest to have been rewritten.
    ordered = sorted((claimed[at] for at in spread(len(claimed))), key=_modified, reverse=True)
    tested, rest = ordered[:_CLAIMS_TESTED], ordered[_CLAIMS_TESTED:]
    lengths = _read_all([own.shard for own in tested])
    if lengths == [own.samples for own in tested]:
        return sum(own.samples or 0 for own in claimed)
    return sum(lengths) + sum(_read_all([own.shard for own in rest]))


def _modified(recorded: Recorded) -> int:
    path = local_path(recorded.shard.url)
    return os.stat(path).st_mtime_ns if path and os.path.exists(path) else 0


def _read_all(shards: Sequence[Location]) -> list[int]:
    return _with_progress(count_by_reading, shards, "Counting samples") if shards else []


def _with_progress(
    work: Callable[[Any], T], shards: Sequence[Any], title: str, delay: float = 0
) -> list[T]:
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        results = pool.map(work, shards)
        return list(tqdm(results, title, len(shards), unit="shard", leave=False, delay=delay))


def count_by_reading(shard: Location, given: Given | None = None) -> int:
    with closing(open_file(shard)) as file:
        is_tar = looks_like_tar(shard.url) or scheme_of(shard.url) == "pipe"
        if is_tar or has_magic(next(Content(file).chunks(), b"")):
            return sum(1 for _ in outlines_of(file))
        listed = open_list(file, given or Given())
        with listed.naming_the_place():
            if isinstance(listed, ParquetList):
                return listed.parquet.count_downloads()
            return sum(1 for _ in listed.records(0, lambda doubt: warn(f"{file.name}: {doubt}")))
