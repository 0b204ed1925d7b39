"""Runs tasks in several processes, with a progress bar.

Each process has a pipe of its own, so its death shows as the end of that pipe. The standard pools
share their queues, and can wait for ever on one that a killed process was using.
"""

import multiprocessing
import os
import signal
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, wait
from threading import Thread
from typing import Any, TypeVar

from tqdm import tqdm

from pipeline.base.errors import PipelineError

Task = TypeVar("Task")
Result = TypeVar("Result")


def in_parallel(
    work: Callable[[Task], Result], tasks: Sequence[Task], jobs: int
) -> Iterator[Result]:
    """Yields the results in order. Only the parent handles Ctrl-C, and it stops the children."""
    with ExitStack() as stack:
        results: Iterator[Result] = map(work, tasks)
        processes = min(jobs, len(tasks))
        if processes > 1:
            pipes = [stack.enter_context(_worker(work)) for _ in range(processes)]
            results = _results(pipes, tasks)
        yield from stack.enter_context(tqdm(results, total=len(tasks), unit="shard"))


def _results(idle: list[Any], tasks: Sequence[Any]) -> Iterator[Any]:
    waiting = deque(enumerate(tasks))
    busy: dict[Any, int] = {}  # the number of the task that each pipe was given
    finished: dict[int, Any] = {}
    for number in range(len(tasks)):
        while number not in finished:
            try:
                while idle and waiting:
                    pipe = idle.pop()
                    busy[pipe], task = waiting.popleft()
                    pipe.send(task)
                ready: list[Any] = wait(list(busy))
                pipe = ready[0]
                result, error = pipe.recv()
            except (EOFError, OSError):
                raise PipelineError(
                    "A worker process died, perhaps for lack of memory. Run the command again to "
                    "continue, with fewer --jobs."
                ) from None
            if error is not None:
                raise error
            finished[busy.pop(pipe)] = result
            idle.append(pipe)
        yield finished.pop(number)


@contextmanager
def _worker(work: Callable[[Any], Any]) -> Iterator[Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(work, theirs), daemon=True)
    with theirs:
        process.start()
    try:
        yield ours
    finally:
        process.kill()
        process.join()
        ours.close()


def _serve(work: Callable[[Any], Any], pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    Thread(target=_end_with_parent, daemon=True).start()
    with suppress(EOFError):
        while True:
            task = pipe.recv()
            try:
                pipe.send((work(task), None))
            except PipelineError as error:
                pipe.send((None, error))
            except Exception:
                pipe.send((None, RuntimeError(f"A worker failed:\n{traceback.format_exc()}")))


def _end_with_parent() -> None:
    """A worker that outlived a killed command could write into the output of the next one."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
