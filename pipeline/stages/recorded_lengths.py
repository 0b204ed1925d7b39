"""Looks up the lengths of shards in indexes, sidecars and other tools' files."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

from pipeline.base.errors import DataError, NotFound, warn
from pipeline.base.text import parse_json, whole_text
from pipeline.base.threads import concurrently
from pipeline.formats.indexes.index import Stamp, looks_like_tar
from pipeline.formats.indexes.sidecar import SUFFIX, Sidecar
from pipeline.stages.sources.order import spread
from pipeline.stages.sources.tree import Listing, Node, Tree
from pipeline.storage.access import open_file, read_document
from pipeline.storage.location import Location
from pipeline.storage.remote.transport import Denied
from pipeline.storage.stamps import why_changed
from pipeline.storage.urls import beside, file_name, is_web, local_path, scheme_of, shard_name

T = TypeVar("T")

_INDEXES = ("index.json", "wids-meta.json", "shardindex.json")  # wds-pipeline's and wids's
# Without permission to list, a store answers 403 for a file that does not exist.
_ABSENT = (NotFound, Denied)
# Every rank surveys, so the checks of an index's totals must not grow with the dataset.
_LISTS_CHECKED, _SHARDS_CHECKED = 8, 64


class Recorded(NamedTuple):
    """What is known about a shard without reading it."""

    shard: Location
    samples: int | None = None
    stamp: Stamp | None = None  # of the shard when it had that many samples


def recorded_in(root: Listing) -> Iterator[Recorded]:
    """Yields each shard below a list, with what the list says about it."""
    tree = Tree(root)
    for leaves in tree.leaves(lists_at_once=_LISTS_CHECKED):
        for leaf in leaves:
            yield _of_leaf(tree, leaf)


def _of_leaf(tree: Tree, leaf: Node) -> Recorded:
    entry = leaf.listing.entries[leaf.entry]
    return Recorded(tree.locate(leaf.listing, leaf.entry), entry.samples, entry.stamp)


def is_index_current(root: Listing) -> bool:
    """Whether shards from all over our own index are still as it describes them."""
    tree = Tree(root)
    leaves = next(tree.leaves(lists_at_once=_LISTS_CHECKED))
    listed = [_of_leaf(tree, leaves[at]) for at in islice(spread(len(leaves)), _SHARDS_CHECKED)]
    found = concurrently(checked, listed)
    return all(old.samples == new.samples for old, new in zip(listed, found, strict=True))


def with_folder_files(listed: Iterable[Recorded]) -> list[Recorded]:
    """Adds the lengths that the shards' folders record. The order of the shards is not kept."""
    found: list[Recorded] = []
    by_folder: dict[str, list[Location]] = defaultdict(list)
    for own in listed:
        if own.samples is None and _may_be_recorded(own.shard):
            by_folder[posixpath.dirname(own.shard.name)].append(own.shard)
        else:
            found.append(own)
    for in_folder in concurrently(_in_one_folder, by_folder.values()):
        found += in_folder
    return found


def _may_be_recorded(shard: Location) -> bool:
    return looks_like_tar(shard.url) and scheme_of(shard.url) != "pipe"


def _in_one_folder(shards: Sequence[Location]) -> list[Recorded]:
    """Looks up one folder's shards in the files that describe the whole folder."""
    first = shards[0]
    known: dict[str, Recorded] = {}
    for name in _INDEXES:
        with suppress(*_ABSENT, DataError):  # other tools write an index.json too
            listed = recorded_in(Listing.read(_sibling(first, name)))
            known = {plain_url(own.shard): own for own in listed if own.samples is not None} | known
        if all(plain_url(shard) in known for shard in shards):
            break
    found = []
    for shard in shards:
        own = known.get(plain_url(shard), Recorded(shard))
        found.append(own._replace(shard=replace(shard, sidecar=own.shard.sidecar)))
    unknown = [at for at, own in enumerate(found) if own.samples is None]
    # Use another tool's summary of the folder only if the first unknown shard has no record of its
    # own. A file written together with a shard is more likely to be right.
    if not unknown or _from_own_files(found[unknown[0]]).samples is not None:
        return found
    by_name = (
        _parsed(_sibling(first, "sizes.json"), _in_open_clip_sizes)
        or _parsed(_sibling(first, "_info.json"), _in_timm_info)
        or _parsed(_sibling(first, "info.json"), _in_timm_info)
        or {}
    )
    for at in unknown:
        found[at] = found[at]._replace(samples=by_name.get(file_name(shards[at].name)))
    return found


def checked(recorded: Recorded) -> Recorded:
    """Returns the shard's best record. If that has a stamp, the shard has been compared with it."""
    if recorded.samples is None and not _may_be_recorded(recorded.shard):
        return recorded
    # The index of an earlier release has no stamps, but its sidecars do.
    if recorded.samples is None or (recorded.stamp is None and recorded.shard.sidecar):
        recorded = _from_own_files(recorded)
    if recorded.stamp is None:
        return recorded
    with closing(open_file(recorded.shard, head_bytes=0)) as file:
        return Recorded(recorded.shard) if why_changed(file, recorded.stamp) else recorded


def _from_own_files(recorded: Recorded) -> Recorded:
    """Prefers the shard's sidecar to `recorded`, and that to img2dataset's stats."""
    shard = recorded.shard
    sidecar_at = shard.sidecar or shard.with_suffix(SUFFIX)
    try:
        sidecar = Sidecar.loads(read_document(sidecar_at)[0], sidecar_at.name)
        return Recorded(shard, len(sidecar.keys), sidecar.stamp)
    except _ABSENT:
        if recorded.samples is not None:
            return recorded
        stats = _sibling(shard, f"{shard_name(shard.name)}_stats.json")
        # Its `count` includes failed downloads.
        return Recorded(shard, _parsed(stats, lambda document: _as_count(document["successes"])))
    except DataError as error:
        warn(f"Ignored a sidecar: {error}")
        return Recorded(shard)


def _parsed(location: Location, parse: Callable[[Any], T]) -> T | None:
    try:
        return parse(parse_json(whole_text(read_document(location)[0], location.name), "it"))
    except _ABSENT:
        return None
    except (DataError, ValueError, KeyError, TypeError, AttributeError) as error:
        warn(f"count() ignores {location.name}: {error!r}")
        return None


def _in_open_clip_sizes(document: Any) -> dict[str, int]:
    return {name.removeprefix("./"): _as_count(count) for name, count in document.items()}


def _in_timm_info(document: Any) -> dict[str, int]:
    counts: dict[str, Any] = {}
    for split in document["splits"].values():
        counts.update(zip(split["filenames"], split["shard_lengths"], strict=True))
    return _in_open_clip_sizes(counts)


def _as_count(value: Any) -> int:
    """Like open_clip it accepts text, because shell scripts write these files."""
    text = str(value).strip().removesuffix(".0")
    if not text.isdecimal():
        raise ValueError(f"{text[:40]!r} is not a number of samples")
    return int(text)


def _sibling(shard: Location, name: str) -> Location:
    return replace(shard.resolve(f"./{name}"), listed_in=())


def plain_url(shard: Location) -> str:
    """Returns a normalised path, so that different spellings compare equal."""
    path = local_path(shard.url)
    if path:
        return os.path.abspath(path)
    url = beside(shard.name, posixpath.basename(shard.name))
    return unquote(url) if is_web(url) else url
