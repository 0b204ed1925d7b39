"""Runs tasks in several processes, with a progress bar."""

import multiprocessing
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import TypeVar

from tqdm import tqdm

Task = TypeVar("Task")
Result = TypeVar("Result")


def in_parallel(
    work: Callable[[Task], Result], tasks: Sequence[Task], jobs: int
) -> Iterator[Result]:
    """Yields the results in order. Only the parent handles Ctrl-C, and it stops the children."""
    with ExitStack() as stack:
        results: Iterator[Result] = map(work, tasks)
        if (processes := min(jobs, len(tasks))) > 1:
            context = multiprocessing.get_context("spawn")
            pool = context.Pool(processes, signal.signal, (signal.SIGINT, signal.SIG_IGN))
            results = stack.enter_context(pool).imap(work, tasks)
        yield from stack.enter_context(tqdm(results, total=len(tasks), unit="shard"))
