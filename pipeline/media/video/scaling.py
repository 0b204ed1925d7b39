"""Converts decoded frames to upright RGB at the output size."""

import gc
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.base.errors import BrokenSample
from pipeline.base.sample import Size
from pipeline.media import crop
from pipeline.media.crop import Crop, Framing, Turns
from pipeline.media.shape import Box, size_of_box, turned
from pipeline.media.video.track import Geometry, Track, pyav

Filter = tuple[str, str | None]  # one of FFmpeg's, and its arguments

_CHANNELS = (1, 2, 0)  # the output channel for each of FFmpeg's planes: green, blue, red
_LEAST_ALIGNED_SIDE = 32  # aligning a smaller box would visibly change its aspect ratio
_CUBIC = "param0=0:param1=0.5"  # the same curve as for images
_COLUMNS_AT_ONCE = 16  # in FFmpeg's shortcut for frames that are not scaled
# Transparent pixels go over white, as in images. Premultiplying puts them over black.
_OVER_WHITE: list[Filter] = [("negate", None), ("premultiply", "inplace=1"), ("negate", None)]

# Matrices, by their numbers in ITU-T H.273.
_RGB, _BT709, _UNSPECIFIED, _YCGCO, _BT2020, _BT2020_CONSTANT = 0, 1, 2, 8, 9, 10
_SWSCALES_MATRICES = (_RGB, _BT709, _UNSPECIFIED, 4, 5, 6, 7, _BT2020)
_BY_THE_PRIMARIES = (12, 13)
_MATRIX_FOR_PRIMARIES = {4: 4, 5: 5, 6: 7, 7: 7, 9: _BT2020}
_OTHER_MODELS = {11: "YDzDx", 14: "ICtCp", 15: "IPT", 16: "YCgCo-R", 17: "YCgCo-R"}
# swscale refuses reserved primaries and log curves, even if it is not asked to convert them.
_UNTAGGED: Filter = ("setparams", "color_primaries=unknown:color_trc=unknown")
_FROM_YCGCO: Filter = ("colorspace", "iall=bt709:ispace=ycgco:all=bt709")


class Scaler:
    """Crops, scales, converts and rotates frames with one graph of FFmpeg filters."""

    def __init__(self, track: Track, size: Size, framing: Framing) -> None:
        self._track = track
        self._size = size
        self._framing = framing
        self._kind: tuple[Any, ...] = ()
        self._graph: Any = None

    def write(self, frame: Any, output: NDArray[np.uint8 | np.uint16]) -> None:
        frame.colorspace = _matrix_of(frame)
        kind = frame.height, frame.width, frame.format.name, frame.colorspace, frame.color_range
        if kind != self._kind:  # a screen recording or a call may change shape midway
            self.close()
            self._kind = kind
            self._build_graph(frame, "gbrp" if output.dtype == np.uint8 else "gbrp16")
        self._graph.vpush(frame)
        for channel, plane in zip(_CHANNELS, self._graph.vpull().planes, strict=True):
            rows = np.frombuffer(plane, output.dtype).reshape(plane.height, -1)
            output[channel] = rows[:, : plane.width]

    def close(self) -> None:
        """Frees the filter graph at once.

        PyAV's graph and its filters form a reference cycle. Left to the garbage collector, they
        would keep megabytes of frames alive for each clip.
        """
        for filters in gc.get_referents(self._graph):
            if isinstance(filters, (dict, list)):
                filters.clear()
        self._graph = None

    def _build_graph(self, frame: Any, pixels: str) -> None:
        geometry = self._track.geometry(frame)
        _, box = placed(geometry, self._size, self._framing)
        size = turned(self._size, geometry.orientation)
        filters = [
            (
                "buffer",
                f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1"
                f":colorspace={frame.colorspace}:range={frame.color_range}",
            ),
            _FROM_YCGCO if frame.colorspace == _YCGCO else _UNTAGGED,
            *_to_rgb(frame, box, size, pixels, self._track.has_alpha(frame)),
            *_turning(crop.turns(geometry.orientation, self._framing.is_flipped)),
            ("buffersink", None),
        ]
        self._graph = graph = pyav().filter.Graph()
        graph.threads = 1
        graph.link_nodes(*(graph.add(*each) for each in filters)).configure()


def _matrix_of(frame: Any) -> int:
    """Returns the frame's matrix, or the nearest that FFmpeg's filters take."""
    matrix = int(frame.colorspace)
    if matrix in _SWSCALES_MATRICES:
        return matrix
    if frame.format.is_rgb or len(frame.format.components) < 3:  # it needs none
        return _UNSPECIFIED
    if matrix in _OTHER_MODELS:  # any matrix would give false colours
        raise BrokenSample(
            f"its colours are stored as {_OTHER_MODELS[matrix]}, which we cannot convert. Convert "
            "it to YCbCr"
        )
    if matrix in _BY_THE_PRIMARIES:
        return _MATRIX_FOR_PRIMARIES.get(frame.color_primaries, _BT709)
    return {_YCGCO: _YCGCO, _BT2020_CONSTANT: _BT2020}.get(matrix, _UNSPECIFIED)


def placed(geometry: Geometry, size: Size, framing: Framing) -> tuple[Crop, Box]:
    """Returns the crop that fills `size`, and its box in the stored frame."""
    stored = size_of_box(geometry.visible)
    turn = geometry.orientation
    square = turned(geometry.size, turn)  # as stored, but in square pixels
    wanted = crop.crop_of(geometry.size, size, framing)
    box = _scaled(crop.stored_box(wanted.box, square, turn), square, stored)
    # Most clips store chroma for blocks of 2 x 2 pixels, and whole blocks scale fastest. So align
    # the box, unless it has the output's size: aligning might force a rescale.
    if size_of_box(box) != turned(size, turn) and min(size_of_box(box)) >= _LEAST_ALIGNED_SIDE:
        box = crop.aligned(box, stored, 2)
    used = wanted._replace(box=crop.upright_box(_scaled(box, stored, square), square, turn))
    left, top, right, bottom = box
    x, y, _, _ = geometry.visible
    return used, (x + left, y + top, x + right, y + bottom)


def _scaled(box: Box, size: Size, other: Size) -> Box:
    """Maps a box to the nearest whole pixels in a picture of size `other`. It is never empty."""
    left, top, right, bottom = map(round, crop.in_proportion(box, size, other))
    left, top = min(left, other[1] - 1), min(top, other[0] - 1)
    return left, top, max(left + 1, right), max(top + 1, bottom)


def _to_rgb(frame: Any, box: Box, size: Size, pixels: str, has_alpha: bool) -> list[Filter]:
    """Returns the filters that make planar RGB of this size from a box of the frame."""
    scaling = [("scale", f"{size[1]}:{size[0]}:flags=bicubic:{_CUBIC}"), ("format", pixels)]
    if has_alpha:  # blend before scaling, or hidden colours would bleed into the edges
        return [*_cut_out(frame, box, "gbrap", may_hurry=False), *_OVER_WHITE, *scaling]
    if size_of_box(box) == size:
        return _cut_out(frame, box, pixels, may_hurry=True)
    left, top, _, _ = box
    if left % 2 or top % 2:
        return [*_cut_out(frame, box, pixels, may_hurry=False), *scaling]
    return [_cropping(box), *scaling]


def _cut_out(frame: Any, box: Box, pixels: str, may_hurry: bool) -> list[Filter]:
    """Returns the filters that convert a box of the frame to the format `pixels`, at its own size.

    A cut through blocks of chroma would shift the colours, so they convert a larger box first.
    """
    left, top, right, bottom = box
    x, y = left - left % 2, top - top % 2
    # FFmpeg has a shortcut that is ten times as fast, but leaves the last columns black unless
    # they form a whole group. `accurate_rnd` turns it off.
    stop = min(right + (x - right) % _COLUMNS_AT_ONCE, frame.width)
    has_whole_groups = (stop - x) % _COLUMNS_AT_ONCE == 0
    flags = "bicubic" if may_hurry and has_whole_groups else "bicubic+accurate_rnd"
    return [
        _cropping((x, y, stop, min(bottom + bottom % 2, frame.height))),
        ("scale", f"flags={flags}:{_CUBIC}"),
        ("format", pixels),
        _cropping((left - x, top - y, right - x, bottom - y)),
    ]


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
