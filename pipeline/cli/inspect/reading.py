"""Reads a selection of shards or loose files, and records sizes, fields and problems."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

import webdataset as wds
from tqdm import tqdm

import pipeline as wp
from pipeline.base.errors import ArgumentError, BrokenSample, DataError, NotFound
from pipeline.base.limits import PIXELS
from pipeline.base.sample import Sample, field_names, label, payload_bytes
from pipeline.base.seeds import derive
from pipeline.formats.indexes.sidecar import Sidecar
from pipeline.formats.members import with_decoded_members
from pipeline.media.crop import Framing
from pipeline.media.description import describe
from pipeline.media.file_types import undecodable_image
from pipeline.media.image import decoding as image
from pipeline.media.kinds import IMAGE, VIDEO, Kind
from pipeline.media.shape import Shape
from pipeline.media.video import decoding as video
from pipeline.media.video.track import NeedsPyAV
from pipeline.stages.reading.tar_loaders import check_unchanged
from pipeline.storage.access import open_file, read_document
from pipeline.storage.location import Location
from pipeline.storage.reads.content import Content

_BUDGET_BYTES, _LEAST_SHARDS, _MOST_SHARDS = 2 << 30, 4, 500
_DECODED_PER_SHARD = 16  # for the other samples, only the image's header is read
_MOST_LOOSE, _LOOSE_DECODED = 20_000, 256
_MOST_EXAMPLES, _EXAMPLE_BYTES = 1000, 512 << 20  # of images, and again of clips
# The parts that vary within one kind of complaint: quoted values, paths, file names and numbers.
_PARTICULARS = re.compile(
    r"""b?'(?:[^'\\]|\\.)*'(?!\w)|b?"(?:[^"\\]|\\.)*"|\S*(?:/|\w\.[\w*]|\d)\S*"""
)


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
        self.problems: Counter[str] = Counter()  # by the first complaint of each kind
        self._first_of_kind: dict[str, str] = {}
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

    def read_folder(self, url: str, storage: Mapping[str, Any] | None) -> None:
        with self._noting_warnings():
            try:
                source = wp.files(url, passes=1, storage=storage)
                self.all_samples = wp.count(source)
            except (ArgumentError, DataError) as error:
                self._note(str(error))
                captions = "" if isinstance(error, ArgumentError) else None
                source = wp.files(
                    url, passes=1, caption_field=captions, skip_unmatched=True, storage=storage
                )
                self.all_samples = wp.count(source)
        samples = wp.Loader(wds.DataPipeline(source, wp.fetch()), rank=0, world_size=1)
        for sample in tqdm(iter(samples), total=self.all_samples, leave=False, disable=None):
            self._add(sample, decodes=self.samples < _LOOSE_DECODED)
            has_enough = self.sample_bytes > _BUDGET_BYTES or self.samples >= _MOST_LOOSE
            if has_enough and not self._reads_everything:
                break

    def problem_lines(self) -> list[str]:
        """Returns the first complaint of each kind with its count, most common kind first."""
        return [
            f"{complaint} ({count:,} like this)" if count > 1 else complaint
            for complaint, count in self.problems.most_common()
        ]

    def _note(self, complaint: str) -> None:
        first = self._first_of_kind.setdefault(_PARTICULARS.sub("", complaint), complaint)
        self.problems[first] += 1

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
                self._add(sample, decodes=number < _DECODED_PER_SHARD)
        if self.samples == before:
            self._note(f"{shard.name} holds no samples")

    def _add(self, sample: Sample, decodes: bool) -> None:
        self.samples += 1
        self.sample_bytes += payload_bytes(sample)
        self.fields.update(field_names(sample))
        if describe(sample).holds_picture():
            self.pictures += 1
        if self._keeps_examples:
            self._keep_example(sample)
        complaints = list(_complaints_about(sample, decodes or self._reads_everything))
        try:
            size = _size_of(sample)
            if size:
                self.sizes[size] += 1
                if IMAGE.fields_in(sample):
                    PIXELS.check(size.height * size.width, "Its pixels")
            elif not undecodable_image(sample):
                self.unsized += 1
        except (DataError, NeedsPyAV) as error:
            complaints.append(str(error))
        for complaint in dict.fromkeys(complaints):
            self._note(f"{label(sample)}: {complaint}")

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


def _size_of(sample: Sample) -> Shape | None:
    try:
        return describe(sample).shape(with_frames=True)
    except NeedsPyAV:
        shape = describe(sample).shape()
        if shape is None:
            raise
        return shape


def _complaints_about(sample: Sample, decodes: bool) -> Iterator[str]:
    """Yields the sample's problems, using the same code as `collate` and the decoding stages."""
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
        yield f"it has several clips, {clips}, so decode_videos() needs field="
    if not decodes:
        return
    last_frame = video.Excerpt(frames=1, fps=None, place=1.0)
    for field in clips:
        try:
            video.decode(sample[field], last_frame.choose, (16, 16), Framing())
        except (BrokenSample, NeedsPyAV) as error:
            yield str(error)
    for field in images:
        try:
            image.decode(sample[field], (16, 16), Framing(), image.Method())
        except BrokenSample as error:
            yield str(error)
