"""A tree of lists with shards at its leaves. Each list is read when it is needed."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from threading import Lock
from typing import NamedTuple

from cachetools import LRUCache

from pipeline.base.errors import DataError
from pipeline.base.limits import INDEX_DEPTH
from pipeline.base.sample import ADDRESS, Sample, ShardPass, ShardSlice
from pipeline.base.seeds import digest
from pipeline.base.threads import concurrently, lazy
from pipeline.formats.indexes.index import BY_NAME, Entry, Index, parse_index
from pipeline.stages.sources.order import Keys, name_hashes, short_names, spread
from pipeline.storage.access import read_document
from pipeline.storage.location import Location
from pipeline.storage.options import Storage
from pipeline.storage.reach import OutOfReach
from pipeline.storage.urls import is_web, redacted, scheme_of

_ENTRIES_CACHED = 100_000  # of all cached lists together
_LISTS_AT_ONCE = 32  # that are read concurrently


class Listing:
    """One list of the tree. `location` is its file, or None if the user passed the entries."""

    def __init__(self, index: Index, location: Location | None, storage: Storage) -> None:
        self.location = location
        self.storage = storage
        self.totals = index.totals
        self.inline = None if index.records is None else "\n".join(index.records).encode()
        self.entries = index.entries or [Entry("inline", 0)]
        shown = [redacted(entry.path) for entry in self.entries]
        self.names = short_names(shown)
        self.hashes: Keys = name_hashes(self.names)
        self.digest = digest(self.names, self.inline)[:8]
        self.place = digest(shown)[:8]

    @staticmethod
    def read(location: Location, depth: int = BY_NAME) -> "Listing":
        data, found = read_document(location)
        if found.name in found.listed_in:
            raise DataError(f"{found.name} lists itself, in a cycle{found.trail}")
        INDEX_DEPTH.check(len(found.listed_in), f"The levels above {found.name}{found.trail}")
        try:
            return Listing(parse_index(data, found.name, depth), found, found.storage)
        except DataError as error:
            raise DataError(f"{error}{found.trail}") from None

    @lazy
    def numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.names)}


class Node(NamedTuple):
    """One entry of a list in the tree: a shard, or a further list."""

    names: tuple[str, ...]  # the path from the root
    listing: Listing
    entry: int  # its place in `listing`
    number: int  # the sum of the places along the path

    @property
    def is_list(self) -> bool:
        return self.listing.entries[self.entry].depth != 0


def _nodes_in(listing: Listing, names: tuple[str, ...], number: int) -> list[Node]:
    return [Node((*names, name), listing, at, number + at) for at, name in enumerate(listing.names)]


def _cost_of(listing: Listing) -> int:
    """A list that is larger than the cache takes all of it, so that it is still read only once."""
    return min(len(listing.entries), _ENTRIES_CACHED)


class Tree:
    """Finds lists and leaves by name, and caches the lists that were used last."""

    def __init__(self, root: Listing) -> None:
        self.root = root
        self._cached: LRUCache[tuple[str, ...], Listing] = LRUCache(_ENTRIES_CACHED, _cost_of)
        self._lock = Lock()  # even a look-up changes the cache

    def below(self, parent: Listing, number: int, names: tuple[str, ...]) -> Listing:
        """Returns the list that is entry `number` of `parent`. `names` is its path in the tree."""
        with self._lock:
            listing = self._cached.get(names)
        if listing is None:
            listing = Listing.read(self.locate(parent, number), parent.entries[number].depth)
            with self._lock:
                self._cached[names] = listing
        return listing

    def find(self, names: tuple[str, ...]) -> Location | None:
        """Returns the location of the leaf with this path, or None if it is no longer listed."""
        listing = self.root
        for level, name in enumerate(names, 1):
            number = listing.numbers.get(name)
            if number is None or (listing.entries[number].depth == 0) != (level == len(names)):
                return None
            if level == len(names):
                return self.locate(listing, number)
            listing = self.below(listing, number, names[:level])
        return None

    def leaves(self, lists_at_once: int | None = None) -> Iterator[list[Node]]:
        """Yields all the shards, in groups that keep the order of the lists.

        Each group takes at most `lists_at_once` lists from each level, spread evenly over it. With
        None, there is only one group.
        """
        return self._leaves_under(_nodes_in(self.root, (), 0), lists_at_once)

    def _leaves_under(self, nodes: list[Node], at_once: int | None) -> Iterator[list[Node]]:
        if not any(node.is_list for node in nodes):
            yield nodes
            return
        order = spread(len(nodes))
        while chosen := sorted(islice(order, at_once)):
            below = concurrently(self._opened, [nodes[at] for at in chosen], at_once=_LISTS_AT_ONCE)
            yield from self._leaves_under([node for own in below for node in own], at_once)

    def _opened(self, node: Node) -> list[Node]:
        if not node.is_list:
            return [node]
        depth = node.listing.entries[node.entry].depth
        listing = Listing.read(self.locate(node.listing, node.entry), depth)
        return _nodes_in(listing, node.names, node.number)

    def shard(self, leaf: Node, source: str, pass_number: int) -> Sample:
        """Returns the item that a source yields for a whole shard."""
        location = self.locate(leaf.listing, leaf.entry)
        shard_pass = ShardPass(
            source, leaf.names, pass_number, location=location, number=leaf.number
        )
        return {"url": location.url, ADDRESS: ShardSlice(shard_pass)}

    def restore(self, parts: Sequence[ShardSlice], source: str) -> list[Sample | None]:
        """Returns the item for each saved slice, or None if its shard is no longer listed."""
        shards: list[Sample | None] = []
        for part in parts:
            location = self.find(part.shard_pass.name) if part.shard_pass.source == source else None
            part = part._replace(shard_pass=part.shard_pass.replace(location=location))
            shards.append({"url": location.url, ADDRESS: part} if location else None)
        return shards

    def locate(self, listing: Listing, number: int) -> Location:
        entry = listing.entries[number]
        holder = listing.location
        if holder is None:
            return Location(entry.path, listing.storage)
        if listing.inline is not None:
            return replace(holder, content=listing.inline)
        sidecar = holder.resolve(entry.sidecar) if entry.sidecar else None
        others = self._elsewhere(entry.path)
        try:
            location = holder.resolve(entry.path)
        except OutOfReach as refusal:
            if not entry.path.startswith("/") or not others:
                raise
            # The index was written on a disk and then uploaded, so its files may have come along.
            trail = (*holder.listed_in, holder.name)
            location = replace(others[0], listed_in=trail, hint=f". {refusal}")
        fallbacks = tuple(other for other in others if other.url != location.url)
        return replace(location, fallbacks=fallbacks, sidecar=sidecar)

    def _elsewhere(self, path: str) -> list[Location]:
        """Returns the fallback locations that scepter also tries.

        The path may be relative to the root's S3 or OSS bucket. Or the whole tree may have moved,
        so that the file is now near the root.
        """
        root = self.root.location
        assert root is not None
        paths = []
        if scheme_of(root.url) not in ("", "file") and not scheme_of(path):
            paths.append("/".join([*root.url.split("/")[:3], path.lstrip("/")]))
        if not is_web(path):
            paths.append("/".join([".", *path.strip("/").split("/")[-2:]]))
        found = {}
        for other in paths:
            with suppress(OutOfReach):
                location = root.resolve(other)
                found[location.url] = location
        return list(found.values())
