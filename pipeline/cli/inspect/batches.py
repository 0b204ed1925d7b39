"""Builds example batches for the report. A clip is shown as a strip of evenly spaced frames."""

import warnings
from argparse import Namespace
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
import webdataset as wds

import pipeline as wp
from pipeline.base.sample import BUCKET, Sample
from pipeline.cli.inspect.reading import Findings
from pipeline.formats.indexes.index import Entry, Index
from pipeline.media.crop import Framing
from pipeline.media.kinds import IMAGE, VIDEO
from pipeline.media.video.decoding import decode
from pipeline.media.video.track import Track, why_no_pyav
from pipeline.stages.sources.tree import Listing
from pipeline.stages.sources.walk import WalkStage
from pipeline.storage.location import Location

THUMBNAIL_SIDE, STRIP_FRAMES = 150, "__strip_frames__"
_BATCHES, _MOST_IMAGES, _MOST_CLIPS, _FRAMES = 6, 24, 4, 5


class _Inspected(WalkStage):
    """Yields these shards. `shards` would take an index's URLs for the user's own patterns."""

    kind = "shards"

    def __init__(self, shards: list[Location]) -> None:
        super().__init__(shuffle=True, passes=1, seed=0)
        self._shards = shards

    def read_root(self) -> Listing:
        entries = [Entry(shard.url, 0) for shard in self._shards]
        return Listing(Index(entries), None, self._shards[0].storage)


def batches_to_show(
    findings: Findings, table: wp.Buckets, arguments: Namespace
) -> list[list[Sample]]:
    def first(shards: list[Location], *stages: Any) -> Iterator[list[Sample]]:
        if findings.folder is not None:
            # Stop after the samples that were inspected. Otherwise a search for clips in a folder
            # of images, or the reverse, would read the whole folder.
            start = [findings.folder, wds.slice(findings.samples), wp.fetch()]
        elif shards:
            start = [_Inspected(shards), wp.read_tars()]
        else:
            return
        data = wds.DataPipeline(*start, *stages)
        yield from islice(wp.Loader(data, rank=0, world_size=1), _BATCHES)

    images = first(
        findings.with_images,
        *(wds.map(_with_first_image), wp.shuffle(200)),
        *(wp.bucket(table, min(arguments.batch_size, _MOST_IMAGES)), wp.decode_images()),
    )
    clips = first(
        findings.with_clips,
        *(wds.map(_with_first_clip), wp.shuffle(50)),
        wp.bucket(table, min(arguments.batch_size, _MOST_CLIPS), buffer=50, size="clip.mp4"),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the report already lists these as problems
        shown = list(images)
        if not why_no_pyav():  # the report lists a missing PyAV too
            shown += filter(None, ([*filter(None, map(_with_strip, batch))] for batch in clips))
    return shown


def _with_first_image(sample: Sample) -> Sample | None:
    images = [] if VIDEO.fields_in(sample) else IMAGE.fields_in(sample)
    return {k: v for k, v in sample.items() if k not in images[1:]} if images else None


def _with_first_clip(sample: Sample) -> Sample | None:
    clips = VIDEO.fields_in(sample)
    return sample | {"clip.mp4": sample[clips[0]]} if clips else None


def _evenly_spaced_frames(track: Track) -> Any:
    frames = len(track.seconds)
    return np.linspace(0, frames - 1, min(frames, _FRAMES)).round().astype(np.intp)


def _with_strip(sample: Sample) -> Sample | None:
    size = sample[BUCKET][-2:]
    height, width = (max(1, side * THUMBNAIL_SIDE // max(size)) for side in size)
    try:
        clip = decode(sample["clip.mp4"], _evenly_spaced_frames, (height, width), Framing())
    except wp.BrokenSample:
        return None
    frames = clip.video.unbind(1)
    return sample | {"image": torch.cat(frames, dim=2), STRIP_FRAMES: len(frames)}
