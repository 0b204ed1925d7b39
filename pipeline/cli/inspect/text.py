"""Formats a summary for the terminal."""

from collections.abc import Iterator, Sequence
from typing import Any


def headline(summary: dict[str, Any]) -> str:
    samples = f"{summary['samples']:,} samples of {summary['mean_sample_bytes'] / 1000:,.0f} KB"
    shards, shards_read = summary["shards"], summary["shards_read"]
    if shards_read < shards:
        return (
            f"{shards:,} shards, about {samples} on average (from the {shards_read:,} shards read)"
        )
    if shards:
        return f"{shards:,} shards, {samples} on average"
    if summary["samples_read"] < summary["samples"]:
        return f"Loose files, {samples} on average (from the {summary['samples_read']:,} read)"
    return f"Loose files, {samples} on average"


def problems(summary: dict[str, Any]) -> list[str]:
    more = summary["problems_not_listed"]
    rest = [f"and {more:,} more kinds of problem"] if more else []
    return [*summary["problems"], *rest] or ["None found"]


def as_text(summary: dict[str, Any]) -> str:
    # Escape control characters, because names from the data could otherwise control the terminal.
    return "\n".join(line if line.isprintable() else ascii(line)[1:-1] for line in _lines(summary))


def _spreads(title: str, spreads: dict[str, Any], names: Sequence[str]) -> Iterator[str]:
    yield ""
    yield f"{title:9}" + "".join(f"{point:>9}" for point in spreads[names[0]])
    for name in names:
        if name in spreads:
            yield f"  {name:7}" + "".join(f"{value:9g}" for value in spreads[name].values())


def _lines(summary: dict[str, Any]) -> Iterator[str]:
    yield headline(summary)
    yield "Fields: " + ", ".join(f"{name} ({n:,})" for name, n in summary["fields"].items())
    if summary["sizes"]:
        yield from _spreads("Sizes", summary["sizes"], ("height", "width", "ratio"))
        if summary["lengths"]:
            yield from _spreads("Lengths", summary["lengths"], ("frames", "fps", "seconds"))
    if summary["buckets"]:
        yield ""
        yield f"{'Buckets of ' + summary['table']:24}{'samples':>9}{'share':>8}{'crop':>8}"
    for bucket in summary["buckets"]:
        size = " x ".join(map(str, bucket["size"]))
        yield f"  {size:22}{bucket['samples']:9,}{bucket['share']:8.1%}{bucket['mean_crop']:8.1%}"
    for title, lines in (("Problems", problems(summary)), ("Advice", summary["advice"])):
        yield ""
        yield title
        for line in lines:
            yield f"  {line}"
