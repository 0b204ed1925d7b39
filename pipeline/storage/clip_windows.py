"""Loads a file of which a sample needs only a window: a long mp4 in part, and others whole."""

from contextlib import closing
from functools import partial
from typing import Any

from pipeline.base.limits import MEMBER_BYTES
from pipeline.base.threads import in_own_thread
from pipeline.formats.tar.samples import Window, member_reader
from pipeline.media.file_types import extension_named
from pipeline.media.kinds import START_BYTES
from pipeline.media.video.containers import MP4_EXTENSIONS, container_of
from pipeline.media.video.partial import PartialClip, read_window
from pipeline.media.video.time_window import is_set
from pipeline.storage.access import load_object, open_file
from pipeline.storage.file import File
from pipeline.storage.location import Location
from pipeline.storage.reads.windows import SPARSE_MARGIN, SparseWindow

SHORT_CLIP_BYTES = 256 << 10  # one request for so little costs less than several for a part


async def load_file(location: Location, time_window: Any) -> bytes:
    """`time_window` is the sample's `__window__`, which may be empty."""
    if is_set(time_window) and extension_named(location.name) in ("", *MP4_EXTENSIONS):
        with closing(open_file(location, SPARSE_MARGIN)) as file:
            clip = await in_own_thread(partial(_part_of_file, file, time_window))
        if clip is not None:
            return clip
    return await load_object(location, MEMBER_BYTES)


def _part_of_file(file: File, time_window: Any) -> PartialClip | None:
    size, head = file.size, b"" if file.is_local else file.info.head
    if not file.has_ranges:
        return None
    return part_of_clip(SparseWindow(file.read, size, head), 0, size, time_window)


def part_of_clip(window: Window, offset: int, size: int, time_window: Any) -> PartialClip | None:
    """Takes the file of `size` bytes at `offset`. Returns None if it must be read whole."""
    if size <= SHORT_CLIP_BYTES:
        return None
    read = member_reader(window, offset, size)
    start = read(0, START_BYTES)
    return read_window(read, size, start, time_window) if container_of(start) == "mov" else None
