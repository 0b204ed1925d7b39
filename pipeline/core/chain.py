"""A DataPipeline taken apart into named links, and opened as one reader's streams."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import webdataset as wds

from pipeline.core.errors import ArgumentError
from pipeline.core.stage import Context, Stage, Stream, unique_name
from pipeline.core.stock import StockStage


@dataclass(eq=False)
class Link:
    name: str
    source: str
    stage: Stage | StockStage
    branches: dict[str, list["Link"]] = field(default_factory=dict)  # a mix's sources
    dormant: bool = False  # in a source whose weight is zero, and which must not be touched

    @property
    def kind(self) -> str:
        return self.stage.kind


def stages_of(pipeline: Any) -> list[Any]:
    """The stages in order, with a pipeline that stands first in another spliced in."""
    if not isinstance(pipeline, wds.DataPipeline):
        if not (callable(pipeline) or hasattr(pipeline, "__iter__")) or isinstance(pipeline, str):
            raise ArgumentError(f"Expected a wds.DataPipeline, not {type(pipeline).__name__}")
        return [pipeline]
    if pipeline.repetitions != 1 or pipeline.nsamples > 0:
        raise ArgumentError(
            "with_epoch() and repeat() count per worker and restart from the top. "
            "Use an endless shards() and Loader(steps=) instead."
        )
    if not pipeline.pipeline:
        raise ArgumentError("The pipeline has no stages")
    return [*stages_of(pipeline.pipeline[0]), *pipeline.pipeline[1:]]


def link_up(pipeline: Any, source: str = "", dormant: bool = False) -> list[Link]:
    links: list[Link] = []
    for stage in stages_of(pipeline):
        if isinstance(stage, Stage):
            stage.check_place(is_first=not links)
        else:
            stage = StockStage(stage, is_first=not links)
        name = unique_name(source, stage.kind, [link.name for link in links])
        link = Link(name, source, stage, dormant=dormant)
        for name, (branch, has_weight) in stage.branches().items():
            link.branches[name] = link_up(
                branch, source_path(source, name), dormant or not has_weight
            )
        links.append(link)
    return links


def source_path(parent: str, name: str) -> str:
    return f"{parent}/{name}" if parent else name


def all_links(links: list[Link]) -> Iterator[Link]:
    for link in links:
        for branch in link.branches.values():
            yield from all_links(branch)
        yield link


def routes(links: list[Link]) -> Iterator[list[Link]]:
    """For each source, the links that its items go through."""
    if not links[0].branches:
        yield links
    for branch in links[0].branches.values():
        for route in routes(branch):
            yield route + links


def open_chain(links: list[Link], context: Context) -> Stream:
    stream: Stream | None = None
    for link in links:
        stream = link.stage.open(stream, replace(context, source=link.source, name=link.name))
        if link.name in context.saved:
            stream.restore(context.saved[link.name])
    assert stream is not None
    return stream
