"""Reads a selection of shards or loose files, and records sizes, fields and problems."""

import dataclasses
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from pipeline.base.errors import (
    ArgumentError,
    BrokenSample,
    DataError,
    NotFound,
    PipelineError,
    shortened,
)
from pipeline.base.limits import PIXELS
from pipeline.base.sample import Sample, field_extension, field_names, label, payload_bytes
from pipeline.base.seeds import derive
from pipeline.formats.indexes.sidecar import Sidecar
from pipeline.formats.members import with_decoded_members
from pipeline.formats.tar.list_members import with_lists
from pipeline.media.arrays.fields import tensors_in
from pipeline.media.crop import Framing
from pipeline.media.description import describe
from pipeline.media.file_types import undecodable_image
from pipeline.media.image import decoding as image
from pipeline.media.kinds import IMAGE, VIDEO, Kind
from pipeline.media.shape import AmbiguousSize, Shape
from pipeline.media.video.decoding import open_clip
from pipeline.media.video.track import NeedsPyAV
from pipeline.stages.reading.tar_loaders import check_unchanged
from pipeline.stages.sources.folder.folder import Folder
from pipeline.stages.sources.folder.members import load_members
from pipeline.stages.sources.folder.record_members import ListOptions
from pipeline.storage.access import open_file, read_document
from pipeline.storage.location import Location
from pipeline.storage.reads.content import Content
from pipeline.storage.remote.transport import in_background

_BUDGET_BYTES, _LEAST_SHARDS, _MOST_SHARDS = 2 << 30, 4, 500
_DECODED_PER_SHARD = 16  # for the other samples, only the image's header is read
_MOST_LOOSE, _LOOSE_DECODED, _LOOSE_AT_ONCE = 20_000, 256, 16
_MOST_NAMED = 100  # files or samples for one kind of problem, unless everything is read
_MOST_EXAMPLES, _EXAMPLE_BYTES = 1000, 512 << 20  # of images, and again of clips
# The parts that vary within one kind of complaint: quoted values, paths, file names and numbers.
_PARTICULARS = re.compile(
    r"""b?'(?:[^'\\]|\\.)*'(?!\w)|b?"(?:[^"\\]|\\.)*"|\S*(?:/|\w\.[\w*]|\d)\S*"""
)


@dataclass
class _ProblemKind:
    complaint: str  # the first one
    count: int = 0
    names: list[str] = dataclasses.field(default_factory=list)


class Findings:
    def __init__(self, reads_everything: bool, keeps_examples: bool) -> None:
        self._reads_everything = reads_everything
        self._keeps_examples = keeps_examples
        self.shards = 0  # it stays 0 for loose files
        self.shards_read = 0
        self.all_samples = 0  # for shards it is an estimate, unless all of them were read
        self.samples = 0
        self.sample_bytes = 0
        self.compressed = 0
        self.pictures = 0  # samples with an image or a clip
        self.unsized = 0
        self.fields: Counter[str] = Counter()
        self.sizes: Counter[Shape] = Counter()
        self.array_sizes: Counter[Shape] = Counter()  # of the samples that have no other size
        self.array_fields: Counter[str] = Counter()
        self._problems: dict[str, _ProblemKind] = {}
        self.examples: dict[Kind, list[Sample]] = {IMAGE: [], VIDEO: []}  # for the report
        self._example_bytes: Counter[Kind] = Counter()

    def read_shards(self, shards: Sequence[Location]) -> None:
        self.shards = len(shards)
        # Read in a pseudo-random order, so that the shards within the budget are representative.
        scattered = sorted(shards, key=lambda shard: derive(shard.name.rpartition("/")[2]))
        with tqdm(scattered, unit="shard", leave=False, disable=None) as progress:
            for shard in progress:
                with self._noting_warnings(), self._noting_errors():
                    self._read_shard(shard)
                self.shards_read += 1
                has_enough = self.sample_bytes > _BUDGET_BYTES or self.shards_read >= _MOST_SHARDS
                if has_enough and self.shards_read >= _LEAST_SHARDS and not self._reads_everything:
                    break
        if not self.samples:
            raise DataError(next(iter(self.problem_lines()), "The shards hold no samples"))
        self.all_samples = round(self.samples * self.shards / self.shards_read)

    def read_folder(self, location: Location) -> None:
        with self._noting_warnings():
            try:
                folder = Folder(location, ListOptions())
            except ArgumentError as error:  # the column of captions is unclear
                self._note(str(error))
                folder = Folder(location, ListOptions(caption_field=""))
        for problem in folder.problems:
            self._note(f"{problem.message}.", problem.files)
        self.all_samples = len(folder)
        scattered = sorted(range(len(folder)), key=folder.hashes.__getitem__)
        loads = _loaded(folder, scattered)
        for number, load in tqdm(loads, total=len(folder), leave=False, disable=None):
            with self._noting_errors():
                place = {"__key__": folder.key(number), "__url__": location.name}
                sample = place | with_lists(load.result())
                file = folder.location.name + folder.main_file(number)
                self._add(sample, file, decodes=self.samples < _LOOSE_DECODED)
            has_enough = self.sample_bytes > _BUDGET_BYTES or self.samples >= _MOST_LOOSE
            if has_enough and not self._reads_everything:
                break
        if not self.samples:
            raise DataError(self.problem_lines()[0])

    @property
    def problem_count(self) -> int:
        return sum(kind.count for kind in self._problems.values())

    def problem_lines(self) -> list[str]:
        """Returns one line for each kind of problem, the most common first.

        It has the first complaint, and then names the other files or samples.
        """
        lines = []
        for kind in sorted(self._problems.values(), key=lambda kind: -kind.count):
            line = kind.complaint
            if kind.names[1:]:
                more = ", ..." if len(kind.names) < kind.count else ""
                line = f"{line.removesuffix('.')}. Also {', '.join(kind.names[1:])}{more}"
            lines.append(f"{line} ({kind.count:,} like this)" if kind.count > 1 else line)
        return lines

    def _note(self, complaint: str, names: Sequence[str] = (), kind: str = "") -> None:
        """`names` are the files or samples that have the problem. The complaint names the first."""
        kind = _PARTICULARS.sub("", kind or complaint)
        problems = self._problems.setdefault(kind, _ProblemKind(complaint))
        problems.count += len(names) or 1
        problems.names += names or [shortened(_subject_of(complaint))]
        if not self._reads_everything:
            del problems.names[_MOST_NAMED:]

    @contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except (DataError, NotFound) as error:
            self._note(str(error))

    @contextmanager
    def _noting_warnings(self) -> Iterator[None]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            yield
        for warning in caught:
            if warning.category is UserWarning:
                self._note(str(warning.message))

    def _read_shard(self, shard: Location) -> None:
        before = self.samples
        with closing(open_file(shard)) as file:
            content = Content(file)
            if not content.is_verbatim:
                self.compressed += 1
            if shard.sidecar is not None:
                with self._noting_errors():
                    sidecar = Sidecar.loads(read_document(shard.sidecar)[0], shard.sidecar.name)
                    check_unchanged(file, sidecar.stamp)
            for number, sample in enumerate(content.samples()):
                self._add(sample, label(sample), decodes=number < _DECODED_PER_SHARD)
        if self.samples == before:
            self._note(f"{shard.name} holds no samples")

    def _add(self, sample: Sample, name: str, decodes: bool) -> None:
        self.samples += 1
        self.sample_bytes += payload_bytes(sample)
        self.fields.update(field_names(sample))
        if describe(sample).holds_picture():
            self.pictures += 1
        if self._keeps_examples:
            self._keep_example(sample)
        broken = list(_decoding_errors(sample)) if decodes or self._reads_everything else []
        complaints = [*_complaints_about(sample), *broken]
        try:
            self._measure(sample)
        except (DataError, NeedsPyAV) as error:
            # Measuring and decoding have different words for one broken file.
            if isinstance(error, AmbiguousSize) or not broken:
                complaints.append(str(error).replace(label(sample), "it"))
        for complaint in dict.fromkeys(complaints):
            self._note(f"{name}: {complaint}", [name], kind=complaint)

    def _measure(self, sample: Sample) -> None:
        size = _size_of(sample)
        arrays = describe(sample).arrays()
        if size:
            self.sizes[size] += 1
            if IMAGE.fields_in(sample):
                PIXELS.check(size.height * size.width, "Its pixels")
        elif arrays:
            # Of `vae.npz` and `vae_te.npz`, the second is likely to hold text embeddings.
            field = min(arrays, key=lambda name: ("latent" not in name, len(name)))
            size = describe(sample).shape(field, with_frames=True)
            assert size is not None
            self.array_sizes[size] += 1
            self.array_fields[field] += 1
        elif not undecodable_image(sample):
            self.unsized += 1

    def _keep_example(self, sample: Sample) -> None:
        """Keeps the sample's caption, and its first clip or else its first image."""
        kind = VIDEO if VIDEO.fields_in(sample) else IMAGE
        fields = kind.fields_in(sample)
        has_room = self._example_bytes[kind] < _EXAMPLE_BYTES
        if fields and has_room and len(self.examples[kind]) < _MOST_EXAMPLES:
            kept = ("__key__", "__url__", "txt", fields[0])
            example = {name: sample[name] for name in kept if name in sample}
            self.examples[kind].append(example)
            self._example_bytes[kind] += payload_bytes(example)


def _loaded(folder: Folder, numbers: list[int]) -> Iterator[tuple[int, Future[dict[str, bytes]]]]:
    storage = folder.location.storage
    for start in range(0, len(numbers), _LOOSE_AT_ONCE):
        group = numbers[start : start + _LOOSE_AT_ONCE]
        yield from [(n, in_background(load_members(folder.members(n), storage))) for n in group]


def _subject_of(complaint: str) -> str:
    """Returns the file that an error or a warning is about."""
    paths = [word for word in complaint.split() if "/" in word]
    return paths[0].rstrip(":,.") if paths else complaint


def _size_of(sample: Sample) -> Shape | None:
    try:
        return describe(sample).shape(with_frames=True)
    except NeedsPyAV:
        shape = describe(sample).shape()
        if shape is None:
            raise
        return shape


def _complaints_about(sample: Sample) -> Iterator[str]:
    """Yields the problems that show without decoding an image or a clip."""
    for field in field_names(sample):
        try:
            with_decoded_members(sample, [field])
        except BrokenSample as error:
            yield str(error)
    images, clips = IMAGE.fields_in(sample), VIDEO.fields_in(sample)
    if len(images) > 1:
        yield f"it has several images, {images}, so decode_images() needs field= or fields="
    why = None if images else undecodable_image(sample)
    if why:
        yield why
    if len(clips) > 1:
        yield f"it has several clips, {clips}, so decode_videos() needs field= or fields="


def _decoding_errors(sample: Sample) -> Iterator[str]:
    """Uses the same code as the decoding stages."""
    for field in describe(sample).arrays():
        try:
            if field_extension(field) != "npy":  # that is loaded like a caption, as `collate` does
                tensors_in(field, sample[field])
        except PipelineError as error:
            yield str(error)
    placing = image.Placing((16, 16), Framing())
    for field in VIDEO.fields_in(sample):
        try:
            with open_clip(sample[field], image.Method()) as clip:
                clip.decode(np.array([len(clip.seconds) - 1]), placing)
        except (BrokenSample, NeedsPyAV) as error:
            yield str(error)
    for field in IMAGE.fields_in(sample):
        try:
            image.decode(sample[field], placing, image.Method())
        except BrokenSample as error:
            yield str(error)
