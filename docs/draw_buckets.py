"""Draws buckets.svg, the picture in bucketing.md, beside this file."""

from pathlib import Path

import matplotlib.pyplot as plt

import pipeline as wp

TABLES = {
    "sdxl, pixart-1024": (wp.Buckets.preset("sdxl"), "o"),
    "longcat-1024": (wp.Buckets.preset("longcat-1024"), "+"),
    "generate(1024)": (wp.Buckets.generate(1024), "x"),
    "novelai": (wp.Buckets.preset("novelai"), "s"),
    "pixart-512": (wp.Buckets.preset("pixart-512"), "."),
}

plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "buckets"})
_, axes = plt.subplots(figsize=(5.5, 5.5), layout="tight")
for name, (table, marker) in TABLES.items():
    heights, widths = zip(*table.sizes, strict=True)
    axes.plot(widths, heights, marker, label=name, fillstyle="none")
ticks = range(0, 2049, 256)
axes.set(xlabel="width", ylabel="height", xticks=ticks, yticks=ticks, aspect="equal")
axes.grid(alpha=0.3)
axes.legend()
plt.savefig(Path(__file__).with_name("buckets.svg"), metadata={"Date": None, "Creator": None})
