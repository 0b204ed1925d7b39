"""Finds the problems in a sample that would stop a run or drop it, and groups them by kind."""

import re
from collections import Counter
from collections.abc import Iterator

import numpy as np

from pipeline.base.errors import BrokenSample
from pipeline.base.sample import Sample, field_names
from pipeline.formats.members import why_no_tensor, with_decoded_members
from pipeline.media.crop import Framing
from pipeline.media.file_types import undecodable_image
from pipeline.media.image.decoding import Method, decode
from pipeline.media.kinds import IMAGE, VIDEO
from pipeline.media.video import decoding
from pipeline.media.video.track import NeedsPyAV

# The parts that vary within one kind of complaint: quoted values, paths, file names and numbers.
_PARTICULARS = re.compile(
    r"""b?'(?:[^'\\]|\\.)*'(?!\w)|b?"(?:[^"\\]|\\.)*"|\S*(?:/|\w\.[\w*]|\d)\S*"""
)


class Problems:
    def __init__(self) -> None:
        self._first: dict[str, str] = {}
        self._counts: Counter[str] = Counter()

    def add(self, complaint: str) -> None:
        kind = _PARTICULARS.sub("", complaint)
        self._first.setdefault(kind, complaint)
        self._counts[kind] += 1

    @property
    def total(self) -> int:
        return self._counts.total()

    def lines(self) -> list[str]:
        """Returns the first complaint of each kind with its count, most common kind first."""
        return [
            self._first[kind] + f" ({count:,} like this)" * (count > 1)
            for kind, count in self._counts.most_common()
        ]


def complaints_about(sample: Sample, decode_pixels: bool) -> Iterator[str]:
    """Yields the sample's problems, using the same code as `collate` and the decoding stages."""
    for field in field_names(sample):
        try:
            value = with_decoded_members(sample, [field])[field]
        except BrokenSample as error:
            yield str(error)
            continue
        if isinstance(value, np.ndarray) and (why := why_no_tensor(field, value)):
            yield why
    images = IMAGE.fields_in(sample)
    if len(images) > 1:
        yield f"it has several images, {images}, so decode_images() needs field= or fields="
    if not images and (why := undecodable_image(sample)):
        yield why
    clips = VIDEO.fields_in(sample)
    if len(clips) > 1:
        yield f"it has several clips, {clips}, so decode_videos() needs field="
    for field in clips if decode_pixels else ():
        try:
            decoding.decode(
                sample[field], decoding.Excerpt(1, None, 1.0).choose, (16, 16), Framing()
            )
        except (BrokenSample, NeedsPyAV) as error:
            yield str(error)
    for field in images if decode_pixels else ():
        try:
            decode(sample[field], (16, 16), Framing(), Method())
        except BrokenSample as error:
            yield str(error)
