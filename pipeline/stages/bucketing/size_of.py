"""The public `size_of` function."""

from typing import Any

from pipeline.base.errors import DataError
from pipeline.base.sample import Sample, as_sample
from pipeline.media.shape import Clip
from pipeline.stages.bucketing.size_lookup import array_fields, full_size, why_unsized


def size_of(sample: Sample, field: str | None = None) -> tuple[int, ...]:
    """Returns an image's upright (height, width), or a clip's (frames, height, width).

    It reads the header and decodes nothing. A sample without its bytes has the size that its
    sidecar or its record states. The size of an array is its last two dimensions, or the last three
    of (channels, frames, height, width). See docs/decoding.md#the-size-of-an-array.

    It raises `BrokenSample` if the file is broken, and `PipelineError` if the sample has no size.

    Args:
        sample: A sample from any reading stage.
        field: The image, clip or array to measure, if the sample has several. By default a clip is
            preferred to an image. If the sample has neither and states no size, its only array is
            measured.

    Example:
        >>> samples = wds.DataPipeline(wp.shards("data/"), wp.split(), wp.read_tars())
        >>> wide = samples.compose(wds.select(lambda sample: wp.size_of(sample)[-1] >= 512))
        >>> height, width = wp.size_of(next(iter(wide)))
        >>> width >= 512
        True
    """
    size = full_size(as_sample(sample, "size_of()"), field)
    if size is None and field is None and len(arrays := array_fields(sample)) == 1:
        size = full_size(sample, arrays[0])
    if size is None:
        raise DataError(why_unsized(sample))
    return ClipSize.of(size) if isinstance(size, Clip) else size


class ClipSize(tuple[int, ...]):
    """A clip's size as a tuple. It keeps the frame rate, in case a `size=` function returns it."""

    clip: Clip | None = None

    @staticmethod
    def of(clip: Clip) -> "ClipSize":
        size = ClipSize((clip.frames, *clip.size))
        size.clip = clip
        return size

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle as a plain tuple, because users may store it and this class is private.
        return tuple, (tuple(self),)
