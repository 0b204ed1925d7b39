"""Runs a measurement in a fresh process, so that earlier work does not add to its memory."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def medians(function, *arguments, rounds=3):
    """Returns the median of each of the function's figures, over several fresh processes."""
    runs = [in_fresh_process(function, *arguments) for _ in range(rounds)]
    return [median(figures) for figures in zip(*runs, strict=True)]


def megabytes(name="VmHWM"):
    """Returns this process's peak resident memory, or with "VmRSS" its current one."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name)) * 1024 / 1e6
