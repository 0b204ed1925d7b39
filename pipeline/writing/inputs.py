"""Lists the input shards of a chain, and names the output of each."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pipeline.base.errors import ArgumentError
from pipeline.base.sample import ADDRESS
from pipeline.stages.sources.files import files
from pipeline.stages.sources.tree import Tree
from pipeline.storage.location import Location
from pipeline.storage.shard_names import names_for
from pipeline.writing.routes import InputShard, SourceRoute


def shards_of(route: SourceRoute) -> Iterator[InputShard]:
    source = route.source
    if isinstance(source, files):
        for number, entries in enumerate(_groups_of(source)):
            yield InputShard(route, entries, Location(f"{source.root.location.url}{number:05}"))
        return
    tree = Tree(source.root)
    seen = set()
    for leaf in source.leaves:
        location = tree.shard(leaf, route.name, 0)[ADDRESS].shard_pass.location
        if location.url not in seen:  # a list may name a shard twice, to give it more weight
            seen.add(location.url)
            yield InputShard(route, leaf, location)


def _count_groups(samples: int) -> int:
    """Enough to keep several ranks busy even on a small set, and few enough for a huge one.

    Another number makes every output stale, so it changes only when the samples grow fourfold.
    """
    return int(2 ** max(0, math.ceil(math.log2(math.sqrt(samples) / 2))))


def _groups_of(source: files) -> list[Any]:
    """A sample's key decides its group, so a new file changes one output. It also shuffles them."""
    numbers, entries = np.unique(source.root.samples, return_index=True)  # without kohya's repeats
    hashes = np.array(source.root.folder.hashes)[numbers]
    count = _count_groups(len(numbers))
    groups = (hashes % np.uint64(count)).astype(np.int64)
    ends = np.bincount(groups, minlength=count).cumsum()
    return np.split(entries[np.lexsort((hashes, groups))], ends[:-1])


def output_names(inputs: Sequence[InputShard]) -> list[str]:
    """Returns what stands for `{shard}`: the shortest of each shard's names at which all differ."""
    choices = [names_for(shard.location.name, shard.route.name) for shard in inputs]
    # `join` takes all the numbered files in a folder for the groups of one source.
    has_groups = any(isinstance(shard.route.source, files) for shard in inputs)
    first = 1 if has_groups and len({shard.route for shard in inputs}) > 1 else 0
    for level in range(first, len(choices[0])):
        names = [own[level] for own in choices]
        if len(set(names)) == len(names):
            return names
    ((name, _),) = Counter(names).most_common(1)
    one, other, *_ = (shard for shard, own in zip(inputs, names, strict=True) if own == name)
    raise ArgumentError(
        f"{one.location.name} and {other.location.name} have the same name, so they would share an "
        "output. Rename one, or make each a source of mix()."
    )
