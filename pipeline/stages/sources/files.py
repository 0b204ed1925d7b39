"""The `files` stage."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pipeline.core.buffer import BACKLOG
from pipeline.core.context import Context, Runner
from pipeline.core.declared import NOTHING, SAMPLES, State, Traits
from pipeline.core.errors import ArgumentError, DataError
from pipeline.core.nesting import real_samples, restore_members, unmarked
from pipeline.core.sample import ADDRESS, Address, Sample, ShardPass
from pipeline.stages.reading.lists import without_arguments
from pipeline.stages.sources.loose.entries import FolderEntries
from pipeline.stages.sources.loose.folder import Folder
from pipeline.stages.sources.loose.record_list import ListOptions
from pipeline.stages.sources.passes import Level, Passes, Source
from pipeline.storage.location import Location


class files(Source[FolderEntries]):
    """Yields a folder's samples without their bytes, each once per pass, in a full permutation.

    It is the first stage of a pipeline, and `split` and `fetch` follow it. Each image or clip takes
    the files that begin with its name, and its row of a Hugging Face `metadata.jsonl` or
    `metadata.csv`. After `fetch`, a sample is what `wds-pipeline pack` would have made of it.

    Args:
        url: A folder, on disk or on a store that can list it.
        shuffle: Whether every pass of every epoch has its own order.
        passes: The passes in an epoch. None is endless.
        seed: The seed of the order.
        kohya_repeats: Whether an image in a folder such as `10_cat` comes 10 times in a pass, with
            "cat" for a caption if it has none. Folders without a number are then left out.
        caption_field: The metadata's column of captions, or "" for none. By default it is found by
            its name.
        storage: Options for the store, such as `endpoint_url`.

    Example:
        >>> loose = wds.DataPipeline(wp.files("kohya/img"), wp.split(), wp.fetch())
        >>> [name for name in next(iter(loose)) if not name.startswith("__")]
        ['jpg', 'txt']
    """

    kind = "files"

    def __init__(
        self,
        url: str | os.PathLike[str],
        shuffle: bool = True,
        passes: int | None = None,
        seed: int = 0,
        kohya_repeats: bool = False,
        *,
        caption_field: str | None = None,
        storage: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(shuffle, passes, seed)
        if not isinstance(url, str | os.PathLike) or not os.fspath(url):
            raise ArgumentError(f"url must be one folder, not {url!r}. Join several with mix().")
        if not isinstance(caption_field, str | None):
            raise ArgumentError(f"caption_field must be a column's name, not {caption_field!r}")
        self._location = Location.of_file(url, storage)
        self.kohya_repeats, self.caption_field = bool(kohya_repeats), caption_field
        self.traits = Traits(NOTHING, SAMPLES, has_payload=False, is_endless=passes is None)

    def read_root(self) -> FolderEntries:
        try:
            folder = Folder(self._location, ListOptions(caption_field=self.caption_field))
        except (DataError, ArgumentError) as error:
            raise type(error)(without_arguments(str(error))) from None
        entries = FolderEntries(folder, self.kohya_repeats)
        entries.tell_what_did_not_fit()
        return entries

    def config(self) -> State:
        own = {"kohya_repeats": self.kohya_repeats, "caption_field": self.caption_field}
        return super().config() | own

    def readmit(self, address: Any, states: list[State]) -> tuple[str, list[Any]]:
        return BACKLOG, list(map(unmarked, real_samples(address)))

    def run(self, items: None, context: Context) -> Runner:
        return _Files(self, context)

    def __repr__(self) -> str:
        return f"files({self._location.name!r})"


class _Files(Passes[FolderEntries]):
    """All of a pass is one `ShardPass`. A sample's index in it is the number of its entry."""

    _current: ShardPass | None = None

    def __iter__(self) -> Iterator[Sample]:
        yield from self.context.drain_backlog(self.restore_samples)
        yield from super().__iter__()

    def leaf(self, level: Level[FolderEntries]) -> Sample:
        entries, entry = level.listing, level.order.item(level.at)
        shard_pass = self._current = self._current or self._shard_pass(self.pass_number)
        return self._sample(shard_pass, entries.samples.item(entry), entry)

    def end_pass(self) -> None:
        super().end_pass()
        self._current = None
        self.context.counts["passes", self.source] += 1

    def _shard_pass(self, pass_number: int) -> ShardPass:
        entries = self.stage.root
        version = len(entries.hashes), entries.digest
        return ShardPass(
            self.source, ("folder",), pass_number, *version, entries.location, folder=entries
        )

    def _sample(self, shard_pass: ShardPass, number: int, entry: int) -> Sample:
        entries = self.stage.root
        address = shard_pass, entries.id_of(number), 0, entry
        return {"__key__": entries.folder.key(number), "__url__": entries.name, ADDRESS: address}

    def restore_samples(self, addresses: Sequence[Any]) -> list[Any]:
        passes: dict[int, ShardPass] = {}

        def restored(address: Address) -> Sample | None:
            saved, number = address[0], self.stage.root.find(address)
            if number is None or saved.source != self.source:
                return None
            if saved.pass_number not in passes:
                passes[saved.pass_number] = self._shard_pass(saved.pass_number)
            return self._sample(passes[saved.pass_number], number, address[3])

        return restore_members(addresses, lambda own: list(map(restored, own)))

    def find_place(self, level: Level[FolderEntries], key: int, lenient: bool) -> bool:
        is_found = super().find_place(level, key, lenient)
        # A split of samples counts on through the passes, and the earlier ones had the old length.
        growth = len(level.order) - self.context.state["length"]
        self.shift = (self.shift or 0) + self.pass_number * growth
        return is_found

    def state_dict(self) -> State:
        # Until it has gone on, its marks are those of the folder that it was saved with.
        length = len(self.levels[0].order) if self.levels else self.context.state.get("length", 0)
        return super().state_dict() | {"length": length}
