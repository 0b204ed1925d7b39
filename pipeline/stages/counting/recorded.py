"""Finds the number of samples in shards from the files beside them."""

import os
import posixpath
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any, TypeVar

from pipeline.core.errors import DataError, NotFound
from pipeline.formats import counts
from pipeline.formats.sidecar import SUFFIX, Sidecar
from pipeline.formats.text import parse_json, whole_text
from pipeline.stages.reading.indexed import check_shard_size
from pipeline.stages.sources.tree import Listing, Tree
from pipeline.storage.access import open_file, read_document
from pipeline.storage.location import Location
from pipeline.storage.transport import Denied
from pipeline.storage.urls import beside, file_name, local_path, shard_name

T = TypeVar("T")

_INDEXES = ("index.json", "wids-meta.json", "shardindex.json")  # wds-pipeline's and wids's
_OF_A_FOLDER = {
    "sizes.json": counts.in_open_clip_sizes,
    "_info.json": counts.in_timm_info,
    "info.json": counts.in_timm_info,
}
# Without permission to list, a store answers 403 for a file that does not exist.
_ABSENT = (NotFound, Denied)


def leaves(
    tree: Tree, listing: Listing, names: tuple[str, ...] = ()
) -> Iterator[tuple[Location, int | None]]:
    """Yields each shard below a list, with its length if the list records it."""
    for number, entry in enumerate(listing.entries):
        if entry.depth:
            below = (*names, listing.names[number])
            yield from leaves(tree, tree.below(listing, number, below), below)
        else:
            yield tree.locate(listing, number), entry.samples


def recorded_for_folder(shards: Sequence[Location]) -> list[int | None]:
    """Returns the lengths of one folder's shards, from files that describe the whole folder."""
    first, known = shards[0], dict[str, int | None]()
    for name in _INDEXES:
        with suppress(*_ABSENT, DataError):  # other tools write an index.json too
            root = Listing.read(_sibling(first, name))
            known = {_plain(shard): length for shard, length in leaves(Tree(root), root)} | known
        if all(known.get(_plain(shard)) is not None for shard in shards):
            break
    found = [known.get(_plain(shard)) for shard in shards]
    # Use another tool's summary of the folder only if the first unknown shard has no record of its
    # own. A file written together with a shard is more likely to be right.
    if None in found and recorded_for_shard(shards[found.index(None)]) is None:
        for name, parse in _OF_A_FOLDER.items():
            if None in found and (by_name := _parsed(_sibling(first, name), parse)):
                listed = (by_name.get(file_name(shard.name)) for shard in shards)
                found = [b if a is None else a for a, b in zip(found, listed, strict=True)]
    return found


def recorded_for_shard(shard: Location) -> int | None:
    """Returns the shard's length from its sidecar or from img2dataset's stats, if it has either."""
    sidecar_at = shard.sidecar or shard.with_suffix(SUFFIX)
    try:
        sidecar = Sidecar.loads(read_document(sidecar_at)[0], sidecar_at.name)
        with closing(open_file(shard, head_bytes=0)) as file:
            check_shard_size(sidecar, file.name, file.info.size)
        return len(sidecar.keys)
    except _ABSENT:
        stats = _sibling(shard, f"{shard_name(shard.name)}_stats.json")
        return _parsed(stats, counts.in_img2dataset_stats)
    except DataError as error:
        warnings.warn(f"count() ignores a sidecar: {error}", stacklevel=1)
        return None


def _parsed(location: Location, parse: Callable[[Any], T]) -> T | None:
    try:
        return parse(parse_json(whole_text(read_document(location)[0], location.name), "it"))
    except _ABSENT:
        return None
    except (DataError, ValueError) as error:
        warnings.warn(f"count() ignores {location.name}: {error}", stacklevel=1)
        return None


def _sibling(shard: Location, name: str) -> Location:
    return replace(shard.resolve(f"./{name}"), listed_in=())


def _plain(shard: Location) -> str:
    """Returns a normalised path, so that different spellings compare equal."""
    path = local_path(shard.url)
    return os.path.abspath(path) if path else beside(shard.name, posixpath.basename(shard.name))
