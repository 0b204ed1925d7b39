"""Data and chains for samples with several parts: references, `expand`, padding, two budgets."""

import safetensors.torch
import torch
import webdataset as wds

import pipeline as wp
from tests.support.chains import roll
from tests.support.data import SHAPES, TABLE, image_bytes, samples_of, write_index
from tests.support.jobs import tokens, write_samples


def number_of(sample):
    return int(sample["__key__"].rpartition("-")[2])


def reference_sizes(number):
    """Every fourth sample has none. Some have only the size of their target."""
    return [SHAPES[(number + at) % 3] for at in range(number % 4)]


def edit(number, size):
    refs = {f"ref{at}.jpg": image_bytes(*own) for at, own in enumerate(reference_sizes(number))}
    text = {"embedding": torch.full((1 + number % 5, 4), number + 1.0)}
    files = {"target.jpg": image_bytes(*size), "text.safetensors": safetensors.torch.save(text)}
    return files | refs


def write_parts(root):
    write_samples(root / "references", [9, 14, 7], edit)
    write_index(root / "references", "--size", "target.jpg")


def views(sample, rng):
    """Makes 0 to 3 samples, each with its own random number."""
    return [sample | {"view": view, "draw": rng.random()} for view in range(rng.integers(4))]


def count_references(sample):
    return len(wp.size_of(sample, "ref*"))


def tokens_and_time(sample):
    return tokens(sample), tokens(sample) ** 2


def part_chains(root, passes=None):
    def addresses(name, *stages):
        return wds.DataPipeline(wp.shards(root / name, passes=passes), wp.read_addresses(), *stages)

    def samples(name, *stages):
        return samples_of(root / name, *stages, passes=passes)

    expand = wp.expand(views)
    decoded = (
        wp.decode_images("random", "ref*", into="refs", size=TABLE, flip=0.5),
        wp.decode_images("random"),
        wp.decode_tensors(),
        wp.collate(pad={"text.safetensors": 0}),
    )
    by_count = {"size": "target", "by": count_references}
    return {
        "expanded": samples(
            "a",
            wp.map_samples(roll),
            expand,
            wp.shuffle(5),
            wp.bucket(TABLE, 3, sync=True, buffer=8),
            wp.decode_images("random"),
        ),
        "expanded twice": samples("gz", expand, wp.shuffle(3), wp.expand(views), wp.shuffle(4)),
        "expanded files": wds.DataPipeline(
            wp.files(root / "loose", passes=passes), expand, wp.split(), wp.shuffle(3), wp.fetch()
        ),
        "late expanded": addresses(
            "a",
            expand,
            wp.shuffle(5),
            wp.bucket(TABLE, global_batch_size=6),
            wp.split_batches(),
            wp.fetch(concurrency=4),
            wp.decode_images("random"),
        ),
        "expanded mix": wds.DataPipeline(
            wp.mix({"a": samples("a", expand), "b": samples("b")}), expand, wp.shuffle(5)
        ),
        "references": samples(
            "references", wp.bucket(TABLE, 2, **by_count), *decoded, wp.shuffle(2)
        ),
        "late references": addresses(
            "references",
            wp.bucket(TABLE, global_batch_size=4, **by_count),
            wp.split_batches(),
            wp.fetch(concurrency=4),
            *decoded,
        ),
        "two budgets": samples("a", wp.batch((40, 500), tokens_and_time, buffer=6), wp.shuffle(2)),
    }


PART_CHAINS = (
    "expanded",
    "expanded twice",
    "expanded files",
    "late expanded",
    "expanded mix",
    "references",
    "late references",
    "two budgets",
)
