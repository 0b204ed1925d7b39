"""Converts decoded frames to upright RGB at the output size."""

import gc
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.core.sample import Size
from pipeline.formats import crop
from pipeline.formats.crop import Box, Framing
from pipeline.formats.video.track import Geometry, pyav

_CHANNELS = (1, 2, 0)  # the output channel for each of FFmpeg's planes: green, blue, red
_LEAST_ALIGNED_SIDE = 32  # aligning a smaller box would visibly change its aspect ratio


class Scaler:
    """Crops, scales, converts and rotates frames with one graph of FFmpeg filters."""

    def __init__(self, geometry: Geometry, size: Size, framing: Framing) -> None:
        self._geometry, self._size = geometry, size
        turn = geometry.orientation
        self._square = crop.turned(geometry.size, turn)  # as stored, but in square pixels
        wanted = crop.crop_of(geometry.size, size, framing)
        square_box = crop.stored_box(wanted.box, self._square, turn)
        box = left, top, right, bottom = _scaled(square_box, self._square, geometry.stored)
        # Most clips store chroma for blocks of 2 x 2 pixels, so a crop at odd offsets shifts the
        # colours. Align the box, unless it has the output's size: aligning might force a rescale.
        is_scaled = (bottom - top, right - left) != crop.turned(size, turn)
        can_align = is_scaled and min(bottom - top, right - left) >= _LEAST_ALIGNED_SIDE
        self._stored_box = crop.aligned(box, geometry.stored, 2) if can_align else box
        square_box = _scaled(self._stored_box, geometry.stored, self._square)
        self.crop = wanted._replace(box=crop.upright_box(square_box, self._square, turn))
        self._kind: tuple[Any, ...] = ()
        self._graph: Any = None

    def write(self, frame: Any, output: NDArray[np.uint8]) -> None:
        kind = frame.height, frame.width, frame.format.name, frame.colorspace, frame.color_range
        if kind != self._kind:  # a screen recording or a call may change size midway
            self.close()
            self._kind = kind
            self._build_graph(frame)
        self._graph.vpush(frame)
        for channel, plane in zip(_CHANNELS, self._graph.vpull().planes, strict=True):
            rows = np.frombuffer(plane, np.uint8).reshape(plane.height, plane.line_size)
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

    def _build_graph(self, frame: Any) -> None:
        stored, turn, _ = self._geometry
        left, top, right, bottom = _scaled(self._stored_box, stored, (frame.height, frame.width))
        height, width = crop.turned(self._size, turn)
        left_right, top_bottom, transpose = crop.turns(turn, self.crop.is_flipped)
        steps = [
            (
                "buffer",
                f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1"
                f":colorspace={frame.colorspace}:range={frame.color_range}",
            ),
            ("crop", f"{right - left}:{bottom - top}:{left}:{top}:exact=1"),
            ("scale", f"{width}:{height}:flags=bicubic:param0=0:param1=0.5"),  # as for images
            ("format", "gbrp"),
            *[("hflip", None)] * left_right,
            # Mirror vertically with two transposes, because vflip returns a negative row stride.
            *[("transpose", "clock" if top_bottom else "cclock_flip")] * (top_bottom or transpose),
            *[("transpose", "cclock_flip")] * (top_bottom and not transpose),
            ("buffersink", None),
        ]
        self._graph = graph = pyav().filter.Graph()
        graph.threads = 1
        graph.link_nodes(*(graph.add(*step) for step in steps)).configure()


def _scaled(box: Box, size: Size, other: Size) -> Box:
    """Maps a box to the nearest whole pixels in a picture of size `other`. It is never empty."""
    left, top, right, bottom = map(round, crop.in_proportion(box, size, other))
    left, top = min(left, other[1] - 1), min(top, other[0] - 1)
    return left, top, max(left + 1, right), max(top + 1, bottom)
