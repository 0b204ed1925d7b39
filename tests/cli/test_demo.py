"""`wds-pipeline demo`, and its account of time, workers and memory."""

import re

import pytest

from pipeline.cli.demo import Costs, account
from tests.support.data import write_shards

SMALL = ("--batch-size", 2, "--buckets", "pixart-256")


def number(pattern, printed):
    return float(re.search(pattern.replace("N", r"([\d,.]+)"), printed)[1].replace(",", ""))


def test_it_streams_the_given_shards_and_ends_with_their_costs(command, folder):
    printed = command("demo", folder, "--steps", 6, "--rate", 50_000, *SMALL)
    assert re.search(
        r"batches of uint8 \[2, 3, \d+, \d+\].*12 images at \d+ images/s", printed, re.S
    )
    assert re.findall(r"^  (\w+) +[\d.]+ ms per image", printed, re.M) == [
        *("shards", "split", "read_tars", "shuffle", "bucket", "decode_images", "collate", "total")
    ]
    workers, each = number("num_workers=N ", printed), number("N MB for each worker", printed)
    threads = number("threads=N", printed) if "threads=" in printed else 1
    cores = 50 * number("total +N ms", printed) / (1 if threads == 1 else 0.9)
    assert workers == pytest.approx(cores / threads, rel=0.02, abs=1)
    assert number("about N MB of memory", printed) == pytest.approx(workers * each, rel=0.1)
    assert "One pass is 48 images in 24 steps." in printed


def test_a_workers_memory_grows_with_the_samples_that_it_holds(command, tmp_path):
    found = []
    for padding in (0, 200_000):
        write_shards(folder := tmp_path / str(padding), [100], padding=padding)
        printed = command("demo", folder, "--steps", 4, "--workers", 1, *SMALL)
        found.append(number("N MB for each worker", printed))
    assert found[1] - found[0] > 0.7 * 100 * 0.2


def test_start_up_is_left_out_of_the_rate():
    warm = Costs(32, 3.0, {"read_tars": 5.0, "decode_images": 1.0})
    final = Costs(1032, 5.5, {"read_tars": 6.0, "decode_images": 5.0})
    assert account(warm, final, 900, 300_000_000).splitlines() == [
        "Start-up took 3.0 s. Where the time went after that:",
        "  read_tars        1.000 ms per image   20%",
        "  decode_images    4.000 ms per image   80%",
        "  total            5.000 ms per image  100%",
        "At that pace, one worker with one thread delivers about 200 images/s.",
        "For 900 images/s on a rank (--rate), use num_workers=5 with a core for each.",
        "That takes about 1,500 MB of memory: 300 MB for each worker, once its buffers are full.",
    ]


@pytest.mark.parametrize(
    ("reading", "rate", "layout", "megabytes"),
    [
        (0.2, 150, "num_workers=1 with a core for each.", 300),
        (0.2, 300, "decode_images(threads=2) and num_workers=1 with a core for each thread.", 300),
        (0.2, 900, "decode_images(threads=3) and num_workers=2 with a core for each thread.", 600),
        (0.2, 1400, "decode_images(threads=4) and num_workers=2 with a core for each thread.", 600),
        (0.6, 900, "decode_images(threads=2) and num_workers=3 with a core for each thread.", 900),
    ],
)
def test_it_advises_as_many_threads_as_reading_can_feed(reading, rate, layout, megabytes):
    warm = Costs(0, 0.0, {"read_tars": 0.0, "decode_images": 0.0})
    final = Costs(1000, 5.0, {"read_tars": reading, "decode_images": 5.0 - reading})
    *_, advice, memory = account(warm, final, rate, 300_000_000).splitlines()
    assert advice.endswith(f"use {layout}") and f"about {megabytes} MB" in memory


def test_a_short_run_without_workers_says_that_it_includes_start_up(command, folder):
    printed = command("demo", folder, "--steps", 1, "--workers", 0, *SMALL)
    assert "run more --steps" in printed and number("N MB for each worker", printed) > 0


def test_shards_that_cannot_resume_are_still_timed(command, folder):
    printed = command("demo", f"pipe:cat {folder}/001.tar", "--steps", 2, "--workers", 0, *SMALL)
    assert "cannot resume" in printed and "ms per image" in printed and "MB" not in printed
