"""Finds the files and settings that each output of `write` depends on."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import copy

from pipeline.base.errors import DataError, NotFound
from pipeline.base.sample import Sample
from pipeline.base.seeds import digest
from pipeline.stages.joining.join import join
from pipeline.stages.reading.fetch import fetch
from pipeline.stages.reading.read_records import read_records
from pipeline.stages.sources.files import files
from pipeline.storage.location import Location
from pipeline.storage.receipts import LIST, stamp_of_list
from pipeline.storage.spellings import spellings_of
from pipeline.storage.urls import local_path, scheme_of
from pipeline.writing.origin import INPUT, InputFiles, Origin
from pipeline.writing.routes import InputShard, ShardRun

GROUPS = "the number of groups"  # a setting of the outputs of loose files
_REMOTE_FILES_TO_GIVE_UP = 1000  # a list that begins with so many is taken to name no local file


class Origins:
    def __init__(self, inputs: Sequence[InputShard], settings: dict[str, str]) -> None:
        self._inputs = inputs
        self._settings = settings
        self._groups = Counter(shard.route for shard in inputs)
        self._shared: dict[tuple[join, str], InputFiles] = {}  # by the source that joins them
        # Look at these now, so that not every thread and worker has to.
        for shard in {shard.route: shard for shard in inputs}.values():
            self._joined_with(shard)
        for shared in self._shared.values():
            _ = shared.version

    def read_shared_files(self) -> None:
        for shared in self._shared.values():
            _ = shared.checksum

    def of(self, number: int) -> Origin:
        shard = self._inputs[number]
        settings = self._settings | shard.route.settings
        source = shard.route.source
        if isinstance(source, files):
            own, settings[INPUT] = _files_in_group(source, shard.only)
            settings[GROUPS] = str(self._groups[shard.route])
        else:
            own = [shard.location, *_listed_on_disk(shard)]
            if shard.route.reads_records and scheme_of(shard.location.url) != "pipe":
                settings[LIST] = stamp_of_list(shard.location)
        return Origin(settings, [InputFiles(own), *self._joined_with(shard)])

    def _joined_with(self, shard: InputShard) -> list[InputFiles]:
        route, name = shard.route, shard.route.name
        is_loose = isinstance(route.source, files)
        url = route.source.root.name if isinstance(route.source, files) else shard.location.name
        found = []
        for stage in route.stages:
            if not isinstance(stage, join):
                continue
            key = stage, name if stage.is_by_shard else ""
            try:
                tables = self._shared.get(key) or InputFiles(stage.files_for(url, name, is_loose))
            except NotFound:  # a shard without samples needs no table, and any other will raise
                tables = InputFiles([])
            if is_loose or not stage.is_by_shard:
                self._shared[key] = tables
            found.append(tables)
        return found


def _files_in_group(source: files, entries: Sequence[int]) -> tuple[list[Location], str]:
    """Returns the files of a group, and a digest of all else that makes its samples."""
    root = source.root
    locations = []
    described: list[object] = [source.kohya_repeats]
    for number in root.samples[entries].tolist():
        described.append(root.folder.key(number))
        for field, member in root.folder.members(number).items():
            if isinstance(member, str):
                urls = spellings_of(member) if local_path(member) else [member]
                locations += [Location(url, root.location.storage) for url in urls]
                member = member.removeprefix(root.location.url)
            described.append((field, member))
    return locations, digest(described)


def _listed_on_disk(shard: InputShard) -> list[Location]:
    """Returns the local files that a list names for `fetch`. Remote ones may be billions.

    It runs none of the user's stages, which may keep a state or draw random numbers.
    """
    stages = shard.route.stages
    fetches = [stage for stage in stages if isinstance(stage, fetch) and stage.columns]
    if not (fetches and shard.route.reads_records):
        return []
    reader = copy(next(stage for stage in stages if isinstance(stage, read_records)))
    reader.handler = None
    on_disk: set[str] = set()
    remote = 0
    with suppress(DataError):  # the real run reports it, or skips the rest of the list
        for record in ShardRun(shard, [reader]):
            for url in _named_in(record, fetches):
                if local_path(url) is None:
                    remote += 1
                else:
                    on_disk.update(spellings_of(url))
            if remote > _REMOTE_FILES_TO_GIVE_UP and not on_disk:
                break
    return [Location(url) for url in sorted(on_disk)]


def _named_in(record: Sample, fetches: Sequence[fetch]) -> Iterator[str]:
    for stage in fetches:
        for column in stage.columns:
            cell = record.get(column)
            for path in cell if isinstance(cell, list) else [cell]:
                with suppress(DataError):  # a filter may keep the row from being fetched
                    yield stage.location_of(record, column, path).url
