"""Builds and frees chains of FFmpeg's filters, for frames and for sound."""

import gc
from typing import Any

from pipeline.media.video.track import pyav

Filter = tuple[str, str | None]  # one of FFmpeg's, and its arguments


def graph_of(filters: list[Filter]) -> Any:
    """Links the filters one after another. Pass the graph to `free_graph` afterwards."""
    graph = pyav().filter.Graph()
    graph.threads = 1
    graph.link_nodes(*(graph.add(*each) for each in filters)).configure()
    return graph


def free_graph(graph: Any) -> None:
    """PyAV's graph and its filters form a reference cycle.

    Left to the garbage collector, they would keep megabytes of frames alive for each clip.
    """
    for filters in gc.get_referents(graph):
        if isinstance(filters, (dict, list)):
            filters.clear()
