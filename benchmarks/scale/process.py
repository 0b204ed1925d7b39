"""Measuring in a fresh process, whose memory is that of the work alone."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def megabytes(name="VmHWM"):
    """This process's resident memory: at its peak, or with "VmRSS" now."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name)) * 1024 / 1e6
