"""The samples of a folder: each image, clip or array, with its related files and its row."""

import os
import posixpath
from array import array
from collections import defaultdict
from hashlib import blake2b

import numpy as np

from pipeline.base.errors import DataError, NotFound
from pipeline.base.packed_strings import PackedStrings
from pipeline.base.sample import field_extension
from pipeline.base.seeds import derive
from pipeline.media.file_types import extension_of
from pipeline.media.kinds import ARRAY_EXTENSIONS, MEDIA_EXTENSIONS, PICTURE_EXTENSIONS, is_array
from pipeline.stages.sources.folder.companions import Picture, companions_among
from pipeline.stages.sources.folder.grouping import (
    CAPTION_EXTENSIONS,
    KOHYA_NAME,
    Group,
    grouped,
    independent_runs,
    is_among,
    key_for,
    stem_of,
)
from pipeline.stages.sources.folder.leftovers import Leftovers
from pipeline.stages.sources.folder.members import UNKNOWN_EXTENSION, Members
from pipeline.stages.sources.folder.metadata import NO_ROW, Metadata
from pipeline.stages.sources.folder.record_members import ListOptions
from pipeline.stages.sources.folder.second_look import (
    arrays_by_owner,
    claimed_in,
    recognised_by_bytes,
    stems_of_arrays,
)
from pipeline.storage.folder_shards import is_named_like_shard
from pipeline.storage.folders import names_under, with_slash
from pipeline.storage.location import Location
from pipeline.storage.urls import local_path


class Folder:
    """Lists a folder and numbers its samples, in an order that depends on their file names.

    It reads only the metadata files, and the start of files whose names say nothing. Call `check`
    before using the samples.
    """

    def __init__(self, location: Location, options: ListOptions) -> None:
        self.location = Location(with_slash(location.url), location.storage)
        self._skips = options.skip_unmatched
        # For each sample: key, field, file, field, file, ...
        self._samples = PackedStrings()
        self._row_numbers = array("i")
        self._has_caption = bytearray()
        self._fields: set[str] = set()
        self._lone_fields: set[int] = set()  # the samples such as `0.txt` with only `0.mask.png`
        names = names_under(location.url, location.storage)
        path = local_path(location.url)
        if not names and path and not os.path.isdir(path):
            what = "is a file, not a folder" if os.path.exists(path) else "does not exist"
            raise NotFound(f"{location.name} {what}")
        metadata = Metadata(self.location, names, options)
        self._rows = metadata.rows
        self.leftovers = Leftovers(self.location, metadata)
        self._add_by_name(names, metadata)
        self._add_by_bytes(metadata)
        cached = self._add_arrays(metadata)
        if not self:
            why = self.leftovers.why_empty(self._fields)
            raise DataError(f"{self.location.name} holds no images or clips{why}")

        if not options.all_images and NO_ROW in self._row_numbers:  # a row vouches for its image
            self._leave_out_companions(options.kohya_repeats)
        self._caches = self._caches_of_samples(cached)
        self._count_missing_captions()
        self.problems = self.leftovers.problems(self._fields, options.caption_field != "")
        self.hashes = array("Q")  # of the keys
        self._underscores = array("I", [0]) * len(self)  # appended to a key to make it distinct
        self._make_keys_distinct()

    def check(self) -> None:
        """Raises unless the folder can be read with certainty."""
        for message, _, can_skip in self.problems:
            if not can_skip:
                raise DataError(f"{message}.")
            if not self._skips:
                raise DataError(
                    f"{message}. To read the rest anyway, pass skip_unmatched=True "
                    "(--skip-unmatched)."
                )

    def _add_by_name(self, names: list[str], metadata: Metadata) -> None:
        for run in independent_runs(names):
            rows, files = {}, []
            for number in run:
                own = metadata.rows_of(number)
                if own:
                    rows[names[number]] = own
                if own or not (metadata.is_further[number] or number in metadata.own_files):
                    files.append(names[number])
            used: set[str] = set()
            for group in grouped(files, rows):
                used.update(group.files.values())
                for row in rows.get(group.image or "", (NO_ROW,)):
                    self._add(group, row, metadata)
            self.leftovers.files += [file for file in files if file not in used]
            names[run.start : run.stop] = [""] * len(run)  # frees the names, to limit peak memory

    def _add_by_bytes(self, metadata: Metadata) -> None:
        left = self.leftovers
        left.extensions = recognised_by_bytes(self.location, left.files)
        captioned = self._stems_of_spare_captions()
        mains = set()
        for file, extension in left.extensions.items():
            has_caption = bool(captioned & {file, stem_of(file)})
            if extension in PICTURE_EXTENSIONS or (extension in ARRAY_EXTENSIONS and has_caption):
                mains.add(file)
        if mains:
            self._add_from_leftovers(grouped(left.files, mains), metadata)

    def _add_arrays(self, metadata: Metadata) -> dict[str, dict[str, str]]:
        """Adds the arrays that are samples. Returns those that belong to other samples, by stem.

        An array is a sample if it has a caption, or if the folder has no other samples.
        """
        arrays = [file for file in self.leftovers.files if is_array(extension_of(file))]
        if not arrays:
            return {}
        taken = {stem_of(self.main_file(number)) for number in range(len(self))}
        stems = self._stems_of_spare_captions()
        others = [file for file in self.leftovers.files if extension_of(file) != "txt"]
        if not self and not any(map(is_named_like_shard, others)):
            claimed = claimed_in(arrays_by_owner(arrays, stems))
            stems |= stems_of_arrays([file for file in arrays if file not in claimed])
        by_owner = arrays_by_owner(arrays, taken | stems)
        claimed = claimed_in(by_owner)
        self.leftovers.files = [file for file in self.leftovers.files if file not in claimed]
        cached = {stem: by_owner.pop(stem) for stem in taken.intersection(by_owner)}
        # A made-up image for each stem collects the caption and the other files of that name.
        groups = []
        made_up = [f"{stem}.jpg" for stem in by_owner]
        for group in grouped(sorted(self.leftovers.files + made_up), set(made_up)):
            del group.files["jpg"]
            groups.append(Group(group.stem, None, by_owner[group.stem] | group.files))
        self._add_from_leftovers(groups, metadata)
        return cached

    def _stems_of_spare_captions(self) -> set[str]:
        return {stem_of(f) for f in self.leftovers.files if extension_of(f) in CAPTION_EXTENSIONS}

    def _add_from_leftovers(self, groups: list[Group], metadata: Metadata) -> None:
        for group in groups:
            self._add(group, NO_ROW, metadata)
        used = {file for group in groups for file in group.files.values()}
        self.leftovers.files = [file for file in self.leftovers.files if file not in used]

    def _add(self, group: Group, row: int, metadata: Metadata) -> None:
        has_caption = "txt" in group.files or "caption" in group.files
        if not has_caption and row != NO_ROW:
            self._rows.list_of(row).check_caption_column_is_known()
            has_caption = bool(metadata.has_caption[row])
        if group.image is None:
            media = list(filter(_is_media, group.files))
            if len(media) == 1 and not is_array(media[0]):
                self._lone_fields.add(len(self))
        self._has_caption.append(has_caption)
        self._row_numbers.append(row)
        self._fields.update(group.files)
        self._samples.append("\0".join((key_for(group.stem), *map("\0".join, group.files.items()))))

    def _leave_out_companions(self, is_kohya: bool) -> None:
        by_folder: dict[str, list[Picture]] = defaultdict(list)
        for number, row in enumerate(self._row_numbers):
            file = self.main_file(number)
            # kohya's folders are each a concept of their own, and it reads no others.
            folder = posixpath.dirname(file) if is_kohya else ""
            if not folder or ("/" not in folder and KOHYA_NAME.fullmatch(folder)):
                has_caption = bool(self._has_caption[number]) and number not in self._lone_fields
                by_folder[folder].append(Picture(file, has_caption, row != NO_ROW))
        unwanted: set[str] = set()
        for pictures in by_folder.values():
            for companions in companions_among(pictures):
                self.leftovers.companions.append(companions)
                if companions.are_secondary:
                    unwanted.update(companions.files)
        if unwanted:
            self._keep([n for n in range(len(self)) if self.main_file(n) not in unwanted])

    def _keep(self, numbers: list[int]) -> None:
        samples = PackedStrings()
        for number in numbers:
            samples.append(self._samples[number])
        self._samples = samples
        self._row_numbers = array("i", [self._row_numbers[number] for number in numbers])
        self._has_caption = bytearray(self._has_caption[number] for number in numbers)

    def _caches_of_samples(self, by_stem: dict[str, dict[str, str]]) -> PackedStrings:
        """These stay out of the digest, because another trainer may write them during a run."""
        caches = PackedStrings()
        if not by_stem:
            return caches
        for number in range(len(self)):
            own = by_stem.get(stem_of(self.main_file(number)), {})
            caches.append("".join(f"\0{field}\0{file}" for field, file in own.items()))
        return caches

    def _count_missing_captions(self) -> None:
        self.leftovers.without_caption = self._has_caption.count(0)
        if self.leftovers.without_caption:
            self.leftovers.first_without = self.main_file(self._has_caption.index(0))

    def _make_keys_distinct(self) -> None:
        """Appends underscores to duplicate keys.

        This is a separate step that works on hashes, because a set of all keys would take more
        memory than the samples do.
        """
        self.hashes.extend(derive(self.plain_key(number)) for number in range(len(self)))
        firsts, numbers = np.unique(np.array(self.hashes), return_index=True)
        taken: set[int] = set()
        for number in np.delete(np.arange(len(self)), numbers).tolist():
            hashed = self.hashes[number]
            while hashed in taken or is_among(firsts, hashed):
                self._underscores[number] += 1
                hashed = derive(self.key(number))
            taken.add(hashed)
            self.hashes[number] = hashed

    def __len__(self) -> int:
        return len(self._row_numbers)

    def plain_key(self, number: int) -> str:
        """Returns the key that the sample's name gives, which other samples may share."""
        return self._samples[number].partition("\0")[0]

    def key(self, number: int) -> str:
        return self.plain_key(number) + "_" * self._underscores[number]

    def main_file(self, number: int) -> str:
        """Returns the path of the sample's first image, clip or array, within this folder."""
        parts = self._samples[number].split("\0")
        for at in range(1, len(parts), 2):
            if _is_media(parts[at]):
                return parts[at + 1]
        return parts[2]

    def subfolder(self, number: int) -> str:
        return posixpath.dirname(self.main_file(number))

    def members(self, number: int) -> Members:
        cached = self._caches[number] if self._caches else ""
        _, *parts = (self._samples[number] + cached).split("\0")
        files: Members = {}
        for field, name in zip(parts[::2], parts[1::2], strict=True):
            files.setdefault(field, self.location.url + name)
        if "txt" not in files and "caption" in files:
            files["txt"] = files.pop("caption")
        row = self._row_numbers[number]
        if row != NO_ROW:
            return self._rows.add_to(files, row)
        return {**files, "txt": files.get("txt", b"")}

    def digest(self) -> str:
        """Hashes the relative file names and the metadata, so moving the folder has no effect."""
        summed = blake2b(self._samples.data, digest_size=4)
        summed.update(self._rows.texts.data)
        return summed.hexdigest()


def _is_media(field: str) -> bool:
    return field == UNKNOWN_EXTENSION or field_extension(field) in MEDIA_EXTENSIONS
