"""Reads a selection of shards or loose files, and records sizes, fields and problems."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

import webdataset as wds
from tqdm import tqdm

import pipeline as wp
from pipeline.base.errors import ArgumentError, DataError, NotFound
from pipeline.base.limits import PIXELS
from pipeline.base.sample import Sample, field_names, label, payload_bytes
from pipeline.base.seeds import derive
from pipeline.cli.inspect.problems import Problems, complaints_about
from pipeline.formats.indexes.sidecar import Sidecar
from pipeline.media.description import describe
from pipeline.media.file_types import undecodable_image
from pipeline.media.kinds import IMAGE, VIDEO
from pipeline.media.shape import Shape
from pipeline.media.video.track import NeedsPyAV
from pipeline.stages.reading.tar_loaders import check_unchanged
from pipeline.storage.access import open_file, read_document
from pipeline.storage.file import File
from pipeline.storage.location import Location
from pipeline.storage.reads.content import Content

_BUDGET_BYTES, _LEAST_SHARDS, _MOST_SHARDS = 2 << 30, 4, 500
_DECODED_PER_SHARD = 16  # for the other samples, only the image's header is read
_MOST_LOOSE, _LOOSE_DECODED = 20_000, 256


@dataclass
class Findings:
    shards: int  # 0 for loose files
    shards_read: int = 0
    samples: int = 0
    sample_bytes: int = 0
    compressed: int = 0
    pictures: int = 0  # samples with an image or a clip
    unsized: int = 0
    fields: Counter[str] = field(default_factory=Counter)
    sizes: list[Shape] = field(default_factory=list)
    with_images: list[Location] = field(default_factory=list)
    with_clips: list[Location] = field(default_factory=list)
    problems: Problems = field(default_factory=Problems)
    folder: wp.files | None = None  # set for loose files, instead of shards

    @property
    def all_samples(self) -> int:
        """The size of the dataset. For shards it is an estimate, unless all of them were read."""
        if self.folder is not None:
            return wp.count(self.folder)
        return round(self.samples * self.shards / self.shards_read)


def read_shards(shards: Sequence[Location], everything: bool) -> Findings:
    findings = Findings(len(shards))
    # Read in a pseudo-random order, so that the shards within the budget are representative.
    scattered = sorted(shards, key=lambda shard: derive(shard.name.rpartition("/")[2]))
    with tqdm(scattered, unit="shard", leave=False, disable=None) as progress:
        for shard in progress:
            has_enough = (
                findings.sample_bytes > _BUDGET_BYTES or findings.shards_read >= _MOST_SHARDS
            )
            if has_enough and findings.shards_read >= _LEAST_SHARDS and not everything:
                break
            _read_shard(shard, findings, everything)
    if not findings.samples:
        raise DataError(next(iter(findings.problems.lines()), "The shards hold no samples"))
    return findings


def read_folder(url: str, storage: Mapping[str, Any] | None, everything: bool) -> Findings:
    findings = Findings(0)
    with _warnings_as(findings.problems):
        try:
            wp.count(source := wp.files(url, passes=1, storage=storage))
        except (ArgumentError, DataError) as error:
            findings.problems.add(str(error))
            captions = "" if isinstance(error, ArgumentError) else None
            source = wp.files(
                url, passes=1, caption_field=captions, skip_unmatched=True, storage=storage
            )
            wp.count(source)
    findings.folder = source
    samples = wp.Loader(wds.DataPipeline(source, wp.fetch()), rank=0, world_size=1)
    for sample in tqdm(iter(samples), total=findings.all_samples, leave=False, disable=None):
        decodes = everything or findings.samples < _LOOSE_DECODED
        findings.sizes += _record_sample(sample, findings, decodes)
        has_enough = findings.sample_bytes > _BUDGET_BYTES or findings.samples >= _MOST_LOOSE
        if has_enough and not everything:
            break
    return findings


@contextmanager
def _warnings_as(problems: Problems) -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield
    for warning in caught:
        if warning.category is UserWarning:
            problems.add(str(warning.message))


def _read_shard(shard: Location, findings: Findings, everything: bool) -> None:
    samples_before, has_images, has_clips = findings.samples, False, False
    with _warnings_as(findings.problems):
        try:
            with closing(open_file(shard)) as file:
                content = Content(file)
                findings.compressed += not content.is_verbatim
                if shard.sidecar is not None:
                    _check_sidecar(shard.sidecar, file, findings)
                for number, sample in enumerate(content.samples()):
                    is_clip = bool(VIDEO.fields_in(sample))
                    has_clips |= is_clip
                    has_images |= not is_clip and bool(IMAGE.fields_in(sample))
                    findings.sizes += _record_sample(
                        sample, findings, everything or number < _DECODED_PER_SHARD
                    )
            if findings.samples == samples_before:
                findings.problems.add(f"{shard.name} holds no samples")
            findings.with_images += [shard] * has_images
            findings.with_clips += [shard] * has_clips
        except (DataError, NotFound) as error:
            findings.problems.add(str(error))
    findings.shards_read += 1


def _check_sidecar(sidecar: Location, file: File, findings: Findings) -> None:
    try:
        check_unchanged(file, Sidecar.loads(read_document(sidecar)[0], sidecar.name).stamp)
    except (DataError, NotFound) as error:
        findings.problems.add(str(error))


def _size_of(sample: Sample) -> Shape | None:
    try:
        return describe(sample).shape(with_frames=True)
    except NeedsPyAV:
        shape = describe(sample).shape()
        if shape is None:
            raise
        return shape


def _record_sample(sample: Sample, findings: Findings, decode_pixels: bool) -> list[Shape]:
    """Adds the sample to the findings. Returns its size in a list, which is empty if unknown."""
    findings.samples += 1
    findings.sample_bytes += payload_bytes(sample)
    findings.fields.update(field_names(sample))
    findings.pictures += describe(sample).holds_picture()
    size, complaints = None, list(complaints_about(sample, decode_pixels))
    try:
        size = _size_of(sample)
        findings.unsized += size is None and not undecodable_image(sample)
        if size and IMAGE.fields_in(sample):
            PIXELS.check(size.height * size.width, "Its pixels")
    except (DataError, NeedsPyAV) as error:
        complaints.append(str(error))
    for complaint in dict.fromkeys(complaints):
        findings.problems.add(f"{label(sample)}: {complaint}")
    return [size] if size else []
