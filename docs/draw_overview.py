"""Draws overview.svg beside this file, from the batches of a real run on the demo's data."""

import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import webdataset as wds
from matplotlib.patches import Rectangle

import pipeline as wp
from pipeline.cli.demo import write_demo_data

RANKS, STEPS, STOP = 3, 9, 5
TABLE = wp.Buckets([(64, 64), (48, 80), (80, 48)])
INK, ACCENT = "#24292f", "#c4432b"


def batches_of(rank, data):
    """Returns a rank's batches from a run that is stopped and resumed."""
    first, second, unbroken = (
        wp.Loader(data, steps=steps, rank=rank, world_size=RANKS)
        for steps in (STOP, STEPS - STOP, STEPS)
    )
    batches = list(first)
    second.load_state_dict(first.state_dict())
    batches += second
    assert [b["__key__"] for b in batches] == [b["__key__"] for b in unbroken]
    return batches


def draw_batch(axes, batch, x, y):
    """Draws the batch's first image, on a pile of its shape."""
    height, width = (side / 105 for side in batch["__bucket__"])
    for shift in (0.08, 0.04, 0):
        left, low = x - width / 2 + shift, y - height / 2 + shift
        fill = "white" if shift else "none"
        axes.add_patch(
            Rectangle((left, low), width, height, fc=fill, ec=INK, lw=0.6, zorder=2 - shift)
        )
    image = batch["image"][0].permute(1, 2, 0)
    axes.imshow(image, extent=(left, left + width, low, low + height), zorder=1.99)


def draw(runs):
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "overview", "text.color": INK})
    plt.rcParams["font.family"] = "sans-serif"
    axes = plt.figure(figsize=(9.6, 3.3)).add_axes((0, 0, 1, 1))
    for rank, batches in enumerate(runs):
        axes.text(0.3, -rank, f"rank {rank}", ha="right", va="center")
        for step, batch in enumerate(batches, 1):
            draw_batch(axes, batch, step + 0.4 * (step > STOP), -rank)
    for step in range(1, STEPS + 1):
        axes.text(step + 0.4 * (step > STOP), 0.58, f"step {step}", ha="center", size=9)
    axes.plot([STOP + 0.72] * 2, [0.75, -2.5], "--", color=ACCENT)
    axes.text(STOP + 0.72, 0.85, "stop and resume", ha="center", color=ACCENT, weight="bold")
    axes.text(3, -2.78, "At each step, all ranks have the same shape.", ha="center")
    axes.text(7.9, -2.78, "It resumes with the very same batches.", ha="center")

    for place in range(4):
        box = Rectangle((-2.2, -0.5 - 0.45 * place), 1.1, 0.35, fc="#f0f2f4", ec=INK, lw=0.6)
        axes.add_patch(box)
        axes.text(-1.65, -0.33 - 0.45 * place, f"0000{place}.tar", ha="center", va="center", size=9)
    axes.text(-1.65, 0.05, "plain tars,\nwith no index", ha="center")
    axes.annotate("", (-0.45, -1), (-0.98, -1), arrowprops={"arrowstyle": "-|>", "color": INK})
    axes.set(xlim=(-2.45, 10.15), ylim=(-3.05, 1.2), aspect="equal")
    axes.axis("off")
    plt.savefig(Path(__file__).with_name("overview.svg"), metadata={"Date": None, "Creator": None})


with tempfile.TemporaryDirectory() as folder:
    write_demo_data(Path(folder))
    samples = wds.DataPipeline(wp.shards(folder), wp.split(), wp.read_tars())
    buckets = wp.bucket(TABLE, 4, sync=wp.survey(samples, n=512))
    data = samples.compose(wp.shuffle(100), buckets, wp.decode_images(), wp.collate())
    draw([batches_of(rank, data) for rank in range(RANKS)])
