"""Converts decoded frames to upright RGB at the output size."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pipeline.base.errors import BrokenSample
from pipeline.base.sample import Size
from pipeline.media import crop
from pipeline.media.crop import Crop, Turns
from pipeline.media.image.decoding import Placing
from pipeline.media.shape import Box, size_of_box, turned
from pipeline.media.video.filter_graphs import Filter, free_graph, graph_of
from pipeline.media.video.track import UNSPECIFIED, Geometry, Track

_CHANNELS = (1, 2, 0)  # the output channel for each of FFmpeg's planes: green, blue, red
_LEAST_ALIGNED_SIDE = 32  # aligning a smaller box would visibly change its aspect ratio
_CUBIC = "param0=0:param1=0.5"  # the same curve as for images
_COLUMNS_AT_ONCE = 16  # in FFmpeg's shortcut for frames that are not scaled
# Transparent pixels go over white, as in images. Premultiplying puts them over black.
_OVER_WHITE: list[Filter] = [("negate", None), ("premultiply", "inplace=1"), ("negate", None)]

# Matrices, by their numbers in ITU-T H.273.
_RGB, _BT709, _YCGCO, _BT2020, _BT2020_CONSTANT = 0, 1, 8, 9, 10
_SWSCALES_MATRICES = (_RGB, _BT709, UNSPECIFIED, 4, 5, 6, 7, _BT2020)
_BY_THE_PRIMARIES = (12, 13)
_MATRIX_FOR_PRIMARIES = {4: 4, 5: 5, 6: 7, 7: 7, 9: _BT2020}
_OTHER_MODELS = {11: "YDzDx", 14: "ICtCp", 15: "IPT", 16: "YCgCo-R", 17: "YCgCo-R"}
# swscale refuses reserved primaries and log curves, even if it is not asked to convert them.
_UNTAGGED: Filter = ("setparams", "color_primaries=unknown:color_trc=unknown")
_FROM_YCGCO: Filter = ("colorspace", "iall=bt709:ispace=ycgco:all=bt709")


class Scaler:
    """Crops, scales, converts and rotates frames with one graph of FFmpeg filters.

    It does not deinterlace, just as a browser does not.
    """

    def __init__(self, track: Track, placing: Placing) -> None:
        self._track = track
        self._placing = placing
        self._kind: tuple[Any, ...] = ()
        self._graph: Any = None

    def write(self, frame: Any, output: NDArray[np.uint8 | np.uint16]) -> None:
        pixels = "gbrp" if output.dtype == np.uint8 else "gbrp16"
        scaled = self._filtered(frame, lambda: self._scaling(frame, pixels))
        for channel, plane in zip(_CHANNELS, scaled.planes, strict=True):
            output[channel] = _rows_of(plane, output.dtype)

    def values_of(self, frame: Any) -> NDArray[Any]:
        """Returns a mask's visible pixels, unscaled, as [height, width, channels]."""
        left, top, right, bottom = self._track.geometry(frame).visible
        first, *others = frame.format.components
        if not others and 8 <= first.bits <= 16:  # grey, or the indices into a palette
            order = ">" if frame.format.is_big_endian else "<"
            rows = _rows_of(frame.planes[0], "u1" if first.bits == 8 else f"{order}u2")
            return rows[top:bottom, left:right, None]
        if first.bits > 8:
            raise BrokenSample(
                f"its pixels are {frame.format.name}, so its values cannot be kept. Save it as "
                "grey FFV1"
            )
        exact = "scale", "flags=neighbor+accurate_rnd+full_chroma_int"
        pixels = "format", "rgba" if self._track.has_alpha(frame) else "rgb24"
        values: NDArray[Any] = self._filtered(frame, lambda: [exact, pixels]).to_ndarray()
        return values[top:bottom, left:right]

    def close(self) -> None:
        free_graph(self._graph)
        self._graph = None

    def _filtered(self, frame: Any, filters: Callable[[], list[Filter]]) -> Any:
        frame.colorspace = _matrix_of(frame)
        kind = frame.height, frame.width, frame.format.name, frame.colorspace, frame.color_range
        if kind != self._kind:  # a screen recording or a call may change shape midway
            self.close()
            self._kind = kind
            source = (
                "buffer",
                f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1"
                f":colorspace={frame.colorspace}:range={frame.color_range}",
            )
            tags = _FROM_YCGCO if frame.colorspace == _YCGCO else _UNTAGGED
            self._graph = graph_of([source, tags, *filters(), ("buffersink", None)])
        self._graph.vpush(frame)
        return self._graph.vpull()

    def _scaling(self, frame: Any, pixels: str) -> list[Filter]:
        geometry = self._track.geometry(frame)
        wanted, orientation, box = placed(geometry, self._placing)
        stored = frame.height, frame.width
        filters = []
        if self._placing.first:
            # FFmpeg crops at whole pixels, so first give it the pixels of the picture to match.
            stored = turned(wanted.original_size, orientation)
            filters = [_cropping(geometry.visible), _resizing(stored)]
        size = turned(wanted.size, orientation)
        filters += _to_rgb(stored, box, size, pixels, self._track.has_alpha(frame))
        return filters + _turning(crop.turns(orientation, wanted.is_flipped))


def _rows_of(plane: Any, dtype: DTypeLike) -> NDArray[Any]:
    return np.frombuffer(plane, dtype).reshape(plane.height, -1)[:, : plane.width]


def _matrix_of(frame: Any) -> int:
    """Returns the frame's matrix, or the nearest that FFmpeg's filters take.

    FFmpeg reads an unspecified one as BT.601 at any size. That stays so, because other trainers
    have made their latents with it.
    """
    matrix = int(frame.colorspace)
    if matrix in _SWSCALES_MATRICES:
        return matrix
    if frame.format.is_rgb or len(frame.format.components) < 3:  # it needs none
        return UNSPECIFIED
    if matrix in _OTHER_MODELS:  # any matrix would give false colours
        raise BrokenSample(
            f"its colours are stored as {_OTHER_MODELS[matrix]}, which we cannot convert. Convert "
            "it to YCbCr"
        )
    if matrix in _BY_THE_PRIMARIES:
        return _MATRIX_FOR_PRIMARIES.get(frame.color_primaries, _BT709)
    return {_YCGCO: _YCGCO, _BT2020_CONSTANT: _BT2020}.get(matrix, UNSPECIFIED)


def placed(geometry: Geometry, placing: Placing) -> tuple[Crop, int, Box]:
    """Returns the crop, the orientation, and the crop's box in the stored frame.

    Beside a first picture, that box is in a frame that has been resized to match it.
    """
    stored = size_of_box(geometry.visible)
    square = turned(geometry.size, geometry.orientation)  # as stored, but in square pixels
    wanted, turn = placing.crop_for(square, geometry.orientation)
    if placing.first:
        return wanted, turn, crop.stored_box(wanted.box, turned(wanted.original_size, turn), turn)
    size = wanted.size
    box = _scaled(crop.stored_box(wanted.box, square, turn), square, stored)
    # Most clips store chroma for blocks of 2 x 2 pixels, and whole blocks scale fastest. So align
    # the box, unless it has the output's size: aligning might force a rescale.
    if size_of_box(box) != turned(size, turn) and min(size_of_box(box)) >= _LEAST_ALIGNED_SIDE:
        box = crop.aligned(box, stored, 2)
    used = wanted._replace(box=crop.upright_box(_scaled(box, stored, square), square, turn))
    left, top, right, bottom = box
    x, y, _, _ = geometry.visible
    return used, turn, (x + left, y + top, x + right, y + bottom)


def _scaled(box: Box, size: Size, other: Size) -> Box:
    """Maps a box to the nearest whole pixels in a picture of size `other`. It is never empty."""
    left, top, right, bottom = map(round, crop.in_proportion(box, size, other))
    left, top = min(left, other[1] - 1), min(top, other[0] - 1)
    return left, top, max(left + 1, right), max(top + 1, bottom)


def _to_rgb(frame: Size, box: Box, size: Size, pixels: str, has_alpha: bool) -> list[Filter]:
    """Returns the filters that make planar RGB of this size from a box of the frame."""
    scaling = [_resizing(size), ("format", pixels)]
    if has_alpha:  # blend before scaling, or hidden colours would bleed into the edges
        return [*_cut_out(frame, box, "gbrap", may_hurry=False), *_OVER_WHITE, *scaling]
    if size_of_box(box) == size:
        return _cut_out(frame, box, pixels, may_hurry=True)
    left, top, _, _ = box
    if left % 2 or top % 2:
        return [*_cut_out(frame, box, pixels, may_hurry=False), *scaling]
    return [_cropping(box), *scaling]


def _cut_out(frame: Size, box: Box, pixels: str, may_hurry: bool) -> list[Filter]:
    """Returns the filters that convert a box of the frame to the format `pixels`, at its own size.

    A cut through blocks of chroma would shift the colours, so they convert a larger box first.
    """
    left, top, right, bottom = box
    x, y = left - left % 2, top - top % 2
    # FFmpeg has a shortcut that is ten times as fast, but leaves the last columns black unless
    # they form a whole group. `accurate_rnd` turns it off.
    stop = min(right + (x - right) % _COLUMNS_AT_ONCE, frame[1])
    has_whole_groups = (stop - x) % _COLUMNS_AT_ONCE == 0
    flags = "bicubic" if may_hurry and has_whole_groups else "bicubic+accurate_rnd"
    return [
        _cropping((x, y, stop, min(bottom + bottom % 2, frame[0]))),
        ("scale", f"flags={flags}:{_CUBIC}"),
        ("format", pixels),
        _cropping((left - x, top - y, right - x, bottom - y)),
    ]


def _resizing(size: Size) -> Filter:
    return "scale", f"{size[1]}:{size[0]}:flags=bicubic:{_CUBIC}"


def _cropping(box: Box) -> Filter:
    left, top, right, bottom = box
    return "crop", f"{right - left}:{bottom - top}:{left}:{top}:exact=1"


def _turning(turns: Turns) -> list[Filter]:
    filters: list[Filter] = [("hflip", None)] if turns.left_right else []
    # Mirror vertically with two transposes, because vflip returns a negative row stride.
    if turns.top_bottom:
        filters.append(("transpose", "clock"))
    if turns.top_bottom != turns.transpose:
        filters.append(("transpose", "cclock_flip"))
    return filters
