"""Formats a summary as one self-contained HTML page. All text from the data is escaped."""

import base64
import io
import warnings
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from html import escape
from itertools import islice
from typing import Any

import numpy as np
import torch
import webdataset as wds
from PIL import Image

import pipeline as wp
from pipeline.base.sample import BUCKET, Sample
from pipeline.cli.inspect.text import headline, problems
from pipeline.media.crop import Framing
from pipeline.media.image import decoding as image
from pipeline.media.kinds import IMAGE, VIDEO, Kind
from pipeline.media.video.decoding import open_clip
from pipeline.media.video.track import why_no_pyav
from pipeline.storage.urls import redacted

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
_BATCHES = 6  # of images, and again of clips
_MOST_IN_A_BATCH = {IMAGE: 24, VIDEO: 4}
_THUMBNAIL_SIDE, _STRIP_FRAMES, _CAPTION_LENGTH = 150, 5, 300


def as_page(
    summary: dict[str, Any],
    examples: dict[Kind, list[Sample]],
    table: wp.Buckets,
    arguments: Namespace,
) -> str:
    sections = {
        "Advice": _list(summary["advice"]),
        "Problems": _list(problems(summary)),
        "Fields": _histogram(("field", "samples"), summary["fields"]),
    }
    if summary["sizes"]:
        sides = summary["sizes"]["shorter_side_from"]
        sections["Sizes"] = _histogram(("shorter side", "samples"), sides, "from ")
    if summary["lengths"]:
        lengths = summary["lengths"]["frames_from"]
        sections["Lengths"] = _histogram(("frames", "clips"), lengths, "from ")
    if summary["buckets"]:
        sections[f"Buckets of {summary['table']}"] = _bucket_chart(summary["buckets"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the report already lists these as problems
        batches = "".join(_batches(examples, table, arguments.batch_size))
    sections["Batches"] = batches or "<p>There are no images or clips to show.</p>"
    body = "".join(f"<h2>{escape(name)}</h2>\n{html}\n" for name, html in sections.items())
    name = escape(redacted(arguments.url))
    return (
        f"{_HEAD}<title>{name}</title>\n<h1>{name}</h1>\n<p>{headline(summary)}</p>\n{body}</html>"
    )


def _size(size: Sequence[int]) -> str:
    return " x ".join(map(str, size))


def _list(lines: Iterable[str]) -> str:
    items = "".join(f"<li>{escape(line)}</li>" for line in lines)
    return f"<ul>{items}</ul>"


def _histogram(columns: Sequence[str], counts: dict[str, int], prefix: str = "") -> str:
    rows = [[prefix + name, f"{count:,}"] for name, count in counts.items()]
    return _chart(columns, rows, list(counts.values()))


def _bucket_chart(buckets: list[dict[str, Any]]) -> str:
    rows = [
        [_size(b["size"]), f"{b['samples']:,}", f"{b['share']:.1%}", f"{b['mean_crop']:.1%}"]
        for b in buckets
    ]
    return _chart(("size", "samples", "share", "mean crop"), rows, [b["share"] for b in buckets])


def _chart(columns: Sequence[str], rows: list[list[str]], bars: Sequence[float]) -> str:
    """Returns a table with a bar beside each row."""
    html = "<tr>" + "".join(f"<th>{column}</th>" for column in columns) + "<th></th></tr>"
    for row, length in zip(rows, bars, strict=True):
        cells = "".join(f"<td>{escape(cell)}</td>" for cell in row)
        bar = f'<div class="bar" style="width:{length / max(bars):.1%}"></div>' if length else ""
        html += f"\n<tr>{cells}<td>{bar}</td></tr>"
    return f"<table>{html}</table>"


def _batches(examples: dict[Kind, list[Sample]], table: wp.Buckets, size: int) -> Iterator[str]:
    for kind, samples in examples.items():
        if not samples or (kind is VIDEO and why_no_pyav()):  # the report lists a missing PyAV
            continue
        bucket = wp.bucket(table, min(size, _MOST_IN_A_BATCH[kind]))
        data = wds.DataPipeline(samples.__iter__, wp.shuffle(200), bucket)
        for batch in islice(wp.Loader(data, rank=0, world_size=1), _BATCHES):
            figures = []
            for sample in batch:
                with suppress(wp.BrokenSample):
                    figures.append(_figure(sample, kind))
            if figures:
                title = f"{len(figures)} samples of {_size(batch[0][BUCKET])}"
                yield f'<h3>{title}</h3><div class="batch">{"".join(figures)}</div>\n'


def _figure(sample: Sample, kind: Kind) -> str:
    """Shows an image as its bucket crops it, or a clip as a strip of such frames."""
    data = sample[kind.fields_in(sample)[0]]
    size = sample[BUCKET][-2:]
    height, width = (max(1, side * _THUMBNAIL_SIDE // max(size)) for side in size)
    placing = image.Placing((height, width), Framing())
    if kind is VIDEO:
        with open_clip(data, image.Method()) as clip:
            frames = clip.decode(_evenly_spaced_frames(clip.seconds), placing).pixels
        pixels = torch.cat(frames.unbind(1), dim=2)
    else:
        pixels = image.decode(data, placing, image.Method()).pixels
    encoded = io.BytesIO()
    Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(encoded, "JPEG", quality=80)
    source = f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
    caption = sample.get("txt", b"").decode(errors="replace")[:_CAPTION_LENGTH]
    return (
        f'<figure><img src="{source}" alt="{escape(sample["__key__"])}">'
        f"<figcaption>{escape(caption)}</figcaption></figure>"
    )


def _evenly_spaced_frames(seconds: Any) -> Any:
    frames = len(seconds)
    return np.linspace(0, frames - 1, min(frames, _STRIP_FRAMES)).round().astype(np.intp)
