"""The entries of one pass over a folder. A sample has one entry for each of its repeats."""

import os
from typing import NamedTuple

import numpy as np

from pipeline.base.errors import DataError, log, warn
from pipeline.base.limits import FOLDER_SAMPLES
from pipeline.base.sample import ADDRESS, WINDOW, Address, Sample, SampleLoader, loader_of
from pipeline.base.seeds import digest
from pipeline.base.threads import lazy
from pipeline.formats.tar.list_members import with_lists
from pipeline.stages.sources.folder.folder import Folder
from pipeline.stages.sources.folder.grouping import KOHYA_NAME
from pipeline.stages.sources.folder.leftovers import note_on_missing_captions
from pipeline.stages.sources.folder.members import load_members
from pipeline.storage.urls import local_path


class Concept(NamedTuple):
    """What the name of a folder such as `10_sks dog` means to kohya."""

    repeats: int
    caption: str


def _concepts_in(folder: Folder) -> dict[str, Concept]:
    """Returns the concept of each subfolder that holds images.

    As in kohya, only the images directly in a numbered child of `folder` count. If no child is
    numbered, `folder` itself may be.
    """
    url, name = folder.location.url, folder.location.name
    subfolders = list(dict.fromkeys(map(folder.subfolder, range(len(folder)))))
    names = {own: KOHYA_NAME.fullmatch(own) for own in subfolders if "/" not in own}
    if not any(names.values()):
        path = os.path.abspath(url) if local_path(url) else url
        names = {"": KOHYA_NAME.fullmatch(path.rstrip("/").rpartition("/")[2])}
    concepts, left_out = {}, []
    for subfolder in subfolders:
        match = names.get(subfolder)
        if match:
            concepts[subfolder] = Concept(int(match[1]), match[2] or "")
        else:
            concepts[subfolder] = Concept(0, "")
            left_out.append(name + subfolder)
    if not any(concept.repeats for concept in concepts.values()):
        raise DataError(
            f"{name} has no images in a folder named like 10_name directly below it, which "
            "kohya_repeats=True needs. Pass the folder that you would give kohya as train_data_dir"
        )
    if left_out:
        warn(
            f"Left out the images in {len(left_out)} folder(s), such as {left_out[0]}. Like kohya, "
            "kohya_repeats=True uses only the images directly in folders named like 10_name"
        )
    return concepts


class FolderEntries(SampleLoader):
    """Finds and loads a folder's samples by address.

    In place of an offset, an address holds the sample's id. The id is a hash of the key, so it
    stays valid when other files are added or removed.
    """

    def __init__(self, folder: Folder, kohya_repeats: bool) -> None:
        self.folder = folder
        self.location = folder.location
        self.name = self.location.name.rstrip("/") or "/"
        self._concepts = _concepts_in(folder) if kohya_repeats else {}
        repeats = [1] * len(folder)
        if self._concepts:
            repeats = [self._concepts[folder.subfolder(n)].repeats for n in range(len(folder))]
        FOLDER_SAMPLES.check(sum(repeats), f"The samples in a pass over {self.location.name}")
        # Maps each entry to its sample's position in `folder`.
        self.samples = np.arange(len(folder), dtype=np.int32).repeat(repeats)
        copies = np.arange(len(self.samples)) - self.samples.searchsorted(self.samples)
        self.hashes = np.array(folder.hashes)[self.samples] + copies.astype(np.uint64)
        self.digest = digest(folder.digest(), len(self.samples))[:8]
        self.place = digest(self.location.name)[:8]

    def report_leftovers(self) -> None:
        leftovers = self.folder.leftovers
        notes = list(leftovers.notes())
        if leftovers.without_caption and not self._concepts:
            notes.insert(0, note_on_missing_captions(leftovers.without_caption))
        for note in notes:
            log.warning("In %s: %s", self.location.name, note)

    def id_of(self, number: int) -> int:
        return self.folder.hashes[number] >> 1  # a state stores signed 64-bit integers

    @lazy
    def _by_id(self) -> tuple[np.ndarray, np.ndarray]:
        ids = (np.array(self.folder.hashes) >> np.uint64(1)).astype(np.int64)
        return np.sort(ids), ids.argsort().astype(np.int32)

    def find(self, address: Address) -> int | None:
        """Returns the sample's position in `folder`, or None if the sample is gone."""
        ids, numbers = self._by_id
        _, wanted, _, _ = address
        number = int(numbers.take(ids.searchsorted(wanted), mode="clip"))
        return number if self.id_of(number) == wanted else None

    async def load(self, sample: Sample) -> Sample:
        number = self.find(sample[ADDRESS])
        assert number is not None
        members = self.folder.members(number)
        if self._concepts and members["txt"] == b"":
            caption = self._concepts[self.folder.subfolder(number)].caption
            members["txt"] = caption.encode(errors="replace")
        return with_lists(await load_members(members, self.location.storage, sample.get(WINDOW)))


def other_keys_of(sample: Sample) -> list[str]:
    """Returns what else a table may call a loose sample, unless the user has changed its key.

    That is its key without the underscores that made it distinct, and the path of its main file.
    """
    loader = loader_of(sample)
    if isinstance(loader, FolderEntries):
        number, folder = loader.find(sample[ADDRESS]), loader.folder
        if number is not None and folder.key(number) == sample.get("__key__"):
            return [folder.plain_key(number), folder.main_file(number)]
    return []
