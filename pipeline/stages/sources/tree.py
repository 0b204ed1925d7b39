"""A tree of lists with shards at its leaves. Each list is read when it is needed."""

import posixpath
from collections import OrderedDict
from dataclasses import replace

from pipeline.core.errors import DataError
from pipeline.core.limits import INDEX_DEPTH
from pipeline.core.seeds import digest
from pipeline.core.threads import lazy
from pipeline.formats.index import BY_NAME, Entry, Index, parse_index
from pipeline.stages.sources.order import Keys, name_hashes, short_names
from pipeline.storage.access import read_document
from pipeline.storage.location import Location
from pipeline.storage.options import Storage
from pipeline.storage.urls import beside, is_web, redacted, scheme_of

_ENTRIES_CACHED = 100_000


class Listing:
    """One list of the tree. `location` is its file, or None if the user passed the entries."""

    def __init__(self, index: Index, location: Location | None, storage: Storage) -> None:
        self.location, self.storage, self.totals = location, storage, index.totals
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


class Tree:
    """Finds lists and leaves by name, and caches the lists that were used last."""

    def __init__(self, root: Listing) -> None:
        self.root = root
        self._cached: OrderedDict[tuple[str, ...], Listing] = OrderedDict()
        self._entries = 0

    def below(self, parent: Listing, number: int, names: tuple[str, ...]) -> Listing:
        """Returns the list that is entry `number` of `parent`. `names` is its path in the tree."""
        listing = self._cached.get(names)
        if listing is None:
            listing = Listing.read(self.locate(parent, number), parent.entries[number].depth)
            self._cached[names] = listing
            self._entries += len(listing.entries)
        self._cached.move_to_end(names)
        while self._entries > _ENTRIES_CACHED and len(self._cached) > 1:
            self._entries -= len(self._cached.popitem(last=False)[1].entries)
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

    def locate(self, listing: Listing, number: int) -> Location:
        entry, holder = listing.entries[number], listing.location
        if holder is None:
            return Location(entry.path, listing.storage)
        if listing.inline is not None:
            return replace(holder, content=listing.inline)
        location = holder.resolve(entry.path)
        sidecar = holder.resolve(entry.sidecar) if entry.sidecar else None
        return replace(location, fallbacks=self._elsewhere(entry.path, location), sidecar=sidecar)

    def _elsewhere(self, path: str, location: Location) -> tuple[Location, ...]:
        """Returns the fallback locations that scepter also tries.

        The path may be relative to the root's S3 or OSS bucket. Or the whole tree may have moved,
        so that the file is now near the root.
        """
        root = self.root.location
        assert root is not None
        urls = []
        if scheme_of(root.url) not in ("", "file") and not scheme_of(path):
            urls.append(posixpath.join("/".join(root.url.split("/")[:3]), path.lstrip("/")))
        if not is_web(path):
            urls.append(beside(root.url, "/".join(path.strip("/").split("/")[-2:])))
        return tuple(
            Location(url, root.storage) for url in dict.fromkeys(urls) if url != location.url
        )
