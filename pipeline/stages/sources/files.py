"""The `files` stage."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pipeline.base.batch_address import real_samples, restore_members, unmarked
from pipeline.base.errors import ArgumentError
from pipeline.base.sample import ADDRESS, Address, Sample, ShardPass, is_part
from pipeline.chain.declarations import State
from pipeline.chain.traits import SAMPLES, SOURCE_TRAITS
from pipeline.runtime.buffer import BACKLOG
from pipeline.runtime.context import Context, Runner
from pipeline.stages.sources.folder.entries import FolderEntries
from pipeline.stages.sources.folder.folder import Folder
from pipeline.stages.sources.folder.record_members import ListOptions
from pipeline.stages.sources.passes import Level, Passes, Source
from pipeline.storage.location import Location


class files(Source[FolderEntries]):
    """Yields the samples in a folder of loose files, once per pass and without their bytes.

    It is the first stage of a chain. Put `split` and `fetch` after it. Each pass is a full
    permutation of the folder.

    A sample is an image, a clip or an array, plus the files that begin with its name, such as
    `cat.txt` for `cat.jpg`. It also gets its row from a Hugging Face `metadata.jsonl` or
    `metadata.csv`. After `fetch`, it equals the sample that `wds-pipeline pack` would write. To add
    masks or captions from a parallel folder, use `join`. See docs/sources.md#loose-files.

    Args:
        url: A folder on disk, or on a store that supports listing.
        shuffle: Whether to shuffle. Every pass of every epoch then has a different order.
        passes: The number of passes in an epoch. With None, the epoch never ends.
        seed: Seeds the shuffling.
        kohya_repeats: Whether to follow kohya's folder names. An image in `10_cat` is then yielded
            10 times in each pass, and gets the caption "cat" if it has none. As in kohya, only
            the images directly in such folders are used.
        caption_field: The metadata column that holds the captions, or "" if there are no captions.
            By default it is detected from the column names.
        skip_unmatched: Whether to go on without the files that would otherwise stop it, such as
            captions that match no image, masks, or images that cannot be decoded.
        all_images: Whether images are samples even if their names suggest masks or thumbnails.
        storage: Options for the store, such as `endpoint_url`. The later stages use them too. See
            docs/storage.md.

    Example:
        >>> loose = wds.DataPipeline(wp.files("kohya/img"), wp.split(), wp.fetch())
        >>> [name for name in next(iter(loose)) if not name.startswith("__")]
        ['jpg', 'txt']
    """

    kind = "files"
    only: Sequence[int] | None = None  # set to yield these entries, once

    def __init__(
        self,
        url: str | os.PathLike[str],
        shuffle: bool = True,
        passes: int | None = None,
        seed: int = 0,
        kohya_repeats: bool = False,
        *,
        caption_field: str | None = None,
        skip_unmatched: bool = False,
        all_images: bool = False,
        storage: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(shuffle, passes, seed)
        if not isinstance(url, str | os.PathLike) or not os.fspath(url):
            raise ArgumentError(f"url must be one folder, not {url!r}. To read several, use mix().")
        if not isinstance(caption_field, str | None):
            raise ArgumentError(f"caption_field must be a column's name, not {caption_field!r}")
        self._location = Location.of_file(url, storage)
        self.kohya_repeats = bool(kohya_repeats)
        self.caption_field = caption_field
        self._options = ListOptions(
            caption_field=caption_field,
            skip_unmatched=bool(skip_unmatched),
            all_images=bool(all_images),
            kohya_repeats=self.kohya_repeats,
        )
        self.traits = replace(
            SOURCE_TRAITS,
            yields=SAMPLES,
            has_payload=False,
            is_endless=passes is None,
            fixed_order="" if shuffle else "listed",
        )

    def read_root(self) -> FolderEntries:
        folder = Folder(self._location, self._options)
        entries = FolderEntries(folder, self.kohya_repeats)
        folder.check()
        entries.report_leftovers()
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
    """Treats the whole folder as one shard. The sample number is the number of the entry."""

    stage: files
    _current: ShardPass | None = None

    def __iter__(self) -> Iterator[Sample]:
        if self.stage.only is not None:
            yield from map(self._at_entry, map(int, self.stage.only))
            return
        yield from self.context.drain_backlog(self.restore_samples)
        yield from super().__iter__()

    def leaf(self, level: Level[FolderEntries]) -> Sample:
        return self._at_entry(level.order.item(level.at))

    def _at_entry(self, entry: int) -> Sample:
        if self._current is None:
            self._current = self._shard_pass(self.pass_number)
        return self._sample(self._current, self.stage.root.samples.item(entry), entry)

    def end_pass(self) -> None:
        super().end_pass()
        self._current = None

    def _shard_pass(self, pass_number: int) -> ShardPass:
        entries = self.stage.root
        return ShardPass(
            self.source,
            ("folder",),
            pass_number,
            size=len(entries.hashes),
            tag=entries.digest,
            location=entries.location,
            loader=entries,
            is_folder=True,
        )

    def _sample(self, shard_pass: ShardPass, number: int, entry: int) -> Sample:
        entries = self.stage.root
        address = shard_pass, entries.id_of(number), 0, entry
        return {"__key__": entries.folder.key(number), "__url__": entries.name, ADDRESS: address}

    def restore_samples(self, addresses: Sequence[Any]) -> list[Any]:
        passes: dict[int, ShardPass] = {}

        def restored(address: Address) -> Sample | None:
            if is_part(address):  # its `expand` has left the chain
                return None
            saved, _, _, entry = address
            number = self.stage.root.find(address)
            if number is None or saved.source != self.source:
                return self.in_place_of(address)
            if saved.pass_number not in passes:
                passes[saved.pass_number] = self._shard_pass(saved.pass_number)
            return self._sample(passes[saved.pass_number], number, entry)

        return restore_members(addresses, lambda own: list(map(restored, own)))
