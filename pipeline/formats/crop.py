"""Where an image is cut so that it covers its bucket, under any EXIF orientation."""

from collections.abc import Sequence

from pipeline.core.sample import Size

Box = tuple[int, int, int, int]  # left, top, right, bottom

# EXIF orientation to the steps that make the stored image upright, in order:
# (mirror left-right, mirror top-bottom, transpose).
TURNS = {
    1: (False, False, False),
    2: (True, False, False),
    3: (True, True, False),
    4: (False, True, False),
    5: (False, False, True),
    6: (False, True, True),
    7: (True, True, True),
    8: (True, False, True),
}


def cropped_share(size: Sequence[int], bucket: Sequence[int]) -> float:
    """The share of an image's area that is lost when it is scaled to cover the bucket."""
    ratio = size[-2] * bucket[-1] / (size[-1] * bucket[-2])
    return 1 - (ratio if ratio < 1 else 1 / ratio)


def enlargement(size: Sequence[int], bucket: Sequence[int]) -> float:
    """The factor by which an image is scaled to cover the bucket. Frames make no difference."""
    return max(bucket[-2] / size[-2], bucket[-1] / size[-1])


def cover_box(size: Size, bucket: Size, place: float) -> Box:
    """The largest box of the bucket's shape, `place` (0 to 1) of the way along the spare side."""
    height, width = size
    scale = min(height / bucket[0], width / bucket[1])
    rows, columns = (max(1, round(side * scale)) for side in bucket)
    top, left = (min(spare, int((spare + 1) * place)) for spare in (height - rows, width - columns))
    return left, top, left + columns, top + rows


def aligned(box: Box, size: Size, factor: int) -> Box:
    """The nearest box whose edges fall between the pixels of an image reduced by `factor`."""

    def span(start: int, stop: int, side: int) -> tuple[int, int]:
        length = min(round((stop - start) / factor), side // factor)
        first = min(round(start / factor), side // factor - length)
        return first * factor, (first + length) * factor

    left, right = span(box[0], box[2], size[1])
    top, bottom = span(box[1], box[3], size[0])
    return left, top, right, bottom


def turned(size: Size, orientation: int) -> Size:
    """A stored size as it is upright, or the reverse."""
    return (size[1], size[0]) if orientation > 4 else size


def stored_box(upright: Box, stored_size: Size, orientation: int) -> Box:
    return _mirrored(_transposed(upright, orientation), stored_size, orientation)


def upright_box(stored: Box, stored_size: Size, orientation: int) -> Box:
    return _transposed(_mirrored(stored, stored_size, orientation), orientation)


def _transposed(box: Box, orientation: int) -> Box:
    return (box[1], box[0], box[3], box[2]) if TURNS[orientation][2] else box


def _mirrored(box: Box, size: Size, orientation: int) -> Box:
    left, top, right, bottom = box
    left_right, top_bottom, _ = TURNS[orientation]
    if left_right:
        left, right = size[1] - right, size[1] - left
    if top_bottom:
        top, bottom = size[0] - bottom, size[0] - top
    return left, top, right, bottom
