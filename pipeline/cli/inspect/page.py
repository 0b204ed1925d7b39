"""Formats a summary as one self-contained HTML page. All text from the data is escaped."""

import base64
import io
from collections.abc import Iterable, Sequence
from html import escape

from PIL import Image

from pipeline.base.sample import BUCKET, Sample
from pipeline.cli.inspect.batches import STRIP_FRAMES, THUMBNAIL_SIDE
from pipeline.cli.inspect.summary import Summary
from pipeline.cli.inspect.text import headline, problems

_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1d2733; background: white;
  max-width: 64rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.4rem; margin-bottom: 0 }
h2 { font-size: 1.1rem; margin: 2rem 0 .5rem; border-bottom: 1px solid #d5dbe3 }
h3 { font-size: 1rem; margin: 1rem 0 .3rem }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: 1px 12px 1px 0; text-align: right; white-space: nowrap }
th { font-weight: 500; color: #5b6776 }
td:last-child { width: 100% }
.bar { height: 13px; min-width: 1px; background: #3f7fd0; border-radius: 2px }
.batch { display: flex; flex-wrap: wrap; gap: 8px }
figure { margin: 0; width: min-content }
figure img { display: block; outline: 1px solid #d5dbe3 }
figcaption { font-size: 11px; line-height: 1.3; max-height: 3.9em; overflow: hidden }
</style>
"""
_CAPTION_LENGTH = 300


def as_page(title: str, summary: Summary, batches: Iterable[list[Sample]]) -> str:
    read, sizes = summary["samples_read"], summary["sizes"]
    sections = {
        "Advice": _list(summary["advice"]),
        "Problems": _list(problems(summary)),
        "Fields": _chart(
            ("field", "samples"),
            [(n / read, name, f"{n:,}") for name, n in summary["fields"].items()],
        ),
    }
    if sizes:
        sections["Sizes"] = _chart(
            ("shorter side", "samples"),
            [(n, f"from {side}", f"{n:,}") for side, n in sizes["shorter_side_from"].items()],
        )
    if lengths := summary["lengths"]:
        sections["Lengths"] = _chart(
            ("frames", "clips"),
            [(n, f"from {frames}", f"{n:,}") for frames, n in lengths["frames_from"].items()],
        )
    if summary["buckets"]:
        sections[f"Buckets of {summary['table']}"] = _chart(
            ("size", "samples", "share", "mean crop"),
            [
                (
                    b["share"],
                    _size(b["size"]),
                    f"{b['samples']:,}",
                    f"{b['share']:.1%}",
                    f"{b['mean_crop']:.1%}",
                )
                for b in summary["buckets"]
            ],
        )
    sections["Batches"] = (
        "".join(map(_batch, batches)) or "<p>There are no images or clips to show.</p>"
    )
    body = "".join(f"<h2>{escape(name)}</h2>\n{html}\n" for name, html in sections.items())
    name = escape(title)
    return (
        f"{_HEAD}<title>{name}</title>\n<h1>{name}</h1>\n<p>{headline(summary)}</p>\n{body}</html>"
    )


def _size(size: Sequence[int]) -> str:
    return " x ".join(map(str, size))


def _list(lines: Iterable[str]) -> str:
    return f"<ul>{''.join(f'<li>{escape(line)}</li>' for line in lines)}</ul>"


def _chart(
    columns: Sequence[str],
    rows: Sequence[tuple[float, str, str] | tuple[float, str, str, str, str]],
) -> str:
    """Returns a bar chart as a table. Each row holds the length of its bar, and then its cells."""
    longest = max(row[0] for row in rows)
    html = ["<tr>", *(f"<th>{column}</th>" for column in columns), "<th></th></tr>"]
    for length, *cells in rows:
        bar = f'<div class="bar" style="width:{length / longest:.1%}"></div>' if length else ""
        html += ["\n<tr>", *(f"<td>{escape(cell)}</td>" for cell in cells), f"<td>{bar}</td></tr>"]
    return f"<table>{''.join(html)}</table>"


def _batch(samples: list[Sample]) -> str:
    title = f"{len(samples)} samples of {_size(samples[0][BUCKET])}"
    return f'<h3>{title}</h3><div class="batch">{"".join(map(_figure, samples))}</div>\n'


def _figure(sample: Sample) -> str:
    image = Image.fromarray(sample["image"].permute(1, 2, 0).numpy())
    image.thumbnail((THUMBNAIL_SIDE * sample.get(STRIP_FRAMES, 1), THUMBNAIL_SIDE))
    image.save(encoded := io.BytesIO(), "JPEG", quality=80)
    source = f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
    caption = sample.get("txt", b"").decode(errors="replace")[:_CAPTION_LENGTH]
    return (
        f'<figure><img src="{source}" alt="{escape(sample["__key__"])}">'
        f"<figcaption>{escape(caption)}</figcaption></figure>"
    )
