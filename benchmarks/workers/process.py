"""Drives a side's process, and measures its CPU time from outside. It needs Linux."""

import json
import subprocess
import sys
import time
from typing import NamedTuple

import psutil


class Cost(NamedTuple):
    images: int
    trainer: float  # seconds of CPU time
    worker: float

    @property
    def ms_per_image(self):
        return 1000 * (self.trainer + self.worker) / self.images


def _cpu_seconds(pid):
    """Reads the clock_getcpuclockid clock, which covers all threads. psutil counts in 10 ms."""
    return time.clock_gettime(~pid << 3 | 2)


class Trainer:
    def __init__(self, side, row):
        self._process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.workers.trainer", side, row],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._process.communicate()  # it stops at the end of its input

    def ask(self, command):
        print(command, file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            raise RuntimeError(f"{' '.join(self._process.args)} failed at {command!r}")
        return json.loads(answer)

    def warm_up(self):
        self.ask("round")
        self._when_idle()

    def round(self):
        """Measures one round.

        The prefetch queue is full before and after it, so the worker makes exactly as many batches
        as the trainer takes.
        """
        before = self._when_idle()
        images = self.ask("round")
        after = self._when_idle()
        return Cost(images, after[0] - before[0], after[1] - before[1])

    def _when_idle(self):
        """Waits until the trainer and its children are idle, and returns their CPU seconds."""
        pid = self._process.pid
        children = [child.pid for child in psutil.Process(pid).children(recursive=True)]
        earlier = 0
        while True:
            now = _cpu_seconds(pid), sum(map(_cpu_seconds, children))
            if sum(now) - earlier < 0.0005:
                return now
            earlier = sum(now)
            time.sleep(0.05)
