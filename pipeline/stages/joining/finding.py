"""Finds what `{shard}` stands for. If shards share a name, `write` has used a longer one."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from pipeline.base.errors import ArgumentError, NotFound
from pipeline.base.sample import SOURCE, Sample, address_of, label
from pipeline.chain.links import Link, routes
from pipeline.stages.sources.files import files
from pipeline.stages.sources.tree import Listing, Tree
from pipeline.stages.sources.walk import WalkStage
from pipeline.storage.location import Location
from pipeline.storage.reach import OutOfReach
from pipeline.storage.remote.transport import Denied
from pipeline.storage.shard_names import SHARD, filled_in, names_for
from pipeline.storage.urls import redacted, shard_name

T = TypeVar("T")
FIRST_GROUP = "00000"
# The hashes of each listing's shard names. They are kept, because every epoch needs them.
_hashed: WeakKeyDictionary[Listing, np.ndarray] = WeakKeyDictionary()


class JoinedShard(NamedTuple):
    """A shard, or a folder of loose files, whose table is wanted."""

    url: str
    source: str

    def names(self) -> list[str]:
        """The tables may have been written without the mix that they are read in."""
        names = names_for(self.url, self.source)
        return names + names_for(self.url, "") if self.source else names

    def first_group(self) -> "JoinedShard":
        return self._replace(url=f"{self.url}/{FIRST_GROUP}")


def shard_of(sample: Sample, link: Link) -> JoinedShard:
    url, address = sample.get("__url__"), address_of(sample)
    if not isinstance(url, str):
        raise ArgumentError(f"{SHARD} needs a __url__, and {label(sample)} has none")
    return JoinedShard(url, address[0].source if address else sample.get(SOURCE, link.source))


def _name_hashes(root: Listing) -> np.ndarray:
    if root not in _hashed:
        names = (shard_name(redacted(entry.path)) for entry in root.entries)
        _hashed[root] = np.fromiter(map(hash, names), np.int64)
    return _hashed[root]


class Namesakes:
    """The shards and folders before a join. Every reader knows them, whichever ones it gets."""

    def __init__(self, link: Link | None) -> None:
        self.folders: list[JoinedShard] = []
        self._lists: list[tuple[str, Listing, np.ndarray]] = []
        if link is None or not link.earlier:
            return
        for first, *_ in routes(list(link.earlier)):
            if first.is_dormant:
                continue
            stage = first.stage
            if isinstance(stage, files):
                self.folders.append(JoinedShard(stage.root.name, first.source))
            elif isinstance(stage, WalkStage):
                self._lists.append((first.source, stage.root, _name_hashes(stage.root)))

    def own_names(self, shard: JoinedShard, folders: Iterable[JoinedShard]) -> list[str]:
        """Returns those of the shard's names that tell it from all the others."""
        name = shard_name(shard.url)
        namesakes = [folder for folder in folders if shard_name(folder.url) == name]
        for source, root, hashes in self._lists:
            for number in np.flatnonzero(hashes == hash(name)).tolist():
                if root.entries[number].depth == 0:
                    namesakes.append(JoinedShard(Tree(root).locate(root, number).name, source))
        owners = defaultdict(set)
        for other in namesakes:
            for place in enumerate(other.names()):
                owners[place].add(other.url)
        return [name for at, name in enumerate(shard.names()) if len(owners[at, name]) <= 1]


def first_found(
    template: Location, shard: JoinedShard, own_names: list[str], find: Callable[[str], T]
) -> tuple[str, T]:
    """Returns the first name for which `find` has a result. It must be one of `own_names`."""
    errors = []
    for name in dict.fromkeys([*own_names, *shard.names()]):
        try:
            found = find(name)
        except (NotFound, Denied, OutOfReach) as error:
            errors.append(error)
            continue
        if name not in own_names:
            raise shared_name(template, shard, name)
        return name, found
    raise errors[0]


def shared_name(template: Location, shard: JoinedShard, name: str) -> ArgumentError:
    table = filled_in(template, name)
    return ArgumentError(
        f"{shard.url} and another shard have the same name, so both would be joined with "
        f"{table.name}. Make each folder a source of mix(), with its own join()."
    )
