"""Formats a summary for the terminal."""

from collections.abc import Iterator, Sequence

from pipeline.cli.inspect.summary import Summary


def headline(summary: Summary) -> str:
    mean = f"of {summary['mean_sample_bytes'] / 1000:,.0f} KB on average"
    if not summary["shards"]:
        basis = f" (from the {summary['samples_read']:,} read)"
        basis *= summary["samples_read"] < summary["samples"]
        return f"Loose files, {summary['samples']:,} samples {mean}{basis}"
    is_estimate = summary["shards_read"] < summary["shards"]
    basis = f" (from the {summary['shards_read']:,} shards read)" if is_estimate else ""
    return (
        f"{summary['shards']:,} shards, {'about ' * is_estimate}{summary['samples']:,} samples "
        f"{mean}{basis}"
    )


def problems(summary: Summary) -> list[str]:
    more = summary["problems_not_listed"]
    rest = [f"and {more:,} more kinds of problem"] if more else []
    return [*summary["problems"], *rest] or ["None found"]


def as_text(summary: Summary) -> str:
    # Escape control characters, because names from the data could otherwise control the terminal.
    return "\n".join(line if line.isprintable() else ascii(line)[1:-1] for line in _lines(summary))


def _spreads(title: str, spreads: Summary, names: Sequence[str]) -> Iterator[str]:
    yield ""
    yield f"{title:9}" + "".join(f"{point:>9}" for point in spreads[names[0]])
    for name in filter(spreads.__contains__, names):
        yield f"  {name:7}" + "".join(f"{value:9g}" for value in spreads[name].values())


def _lines(summary: Summary) -> Iterator[str]:
    yield headline(summary)
    yield "Fields: " + ", ".join(f"{name} ({n:,})" for name, n in summary["fields"].items())
    if sizes := summary["sizes"]:
        yield from _spreads("Sizes", sizes, ("height", "width", "ratio"))
        if lengths := summary["lengths"]:
            yield from _spreads("Lengths", lengths, ("frames", "fps", "seconds"))
        yield ""
        yield f"{'Buckets of ' + summary['table']:24}{'samples':>9}{'share':>8}{'crop':>8}"
    for bucket in summary["buckets"]:
        size = " x ".join(map(str, bucket["size"]))
        yield f"  {size:22}{bucket['samples']:9,}{bucket['share']:8.1%}{bucket['mean_crop']:8.1%}"
    for title, lines in (("Problems", problems(summary)), ("Advice", summary["advice"])):
        yield from ("", title, *(f"  {line}" for line in lines))
