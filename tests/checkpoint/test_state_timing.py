"""A state resumes exactly, no matter at which moment it was taken."""

import gc
import json
import logging
import re
import signal
import sys
import threading
from collections import Counter
from contextlib import contextmanager
from itertools import chain, islice, repeat

import pytest
import webdataset as wds

import pipeline as wp
from pipeline.checkpoint.stored import decode
from tests.support.breadth import LONG
from tests.support.data import TABLE, assert_balanced, keys, ranks, samples_of, take, write_shards


def stream_of(loader):
    return chain.from_iterable(repeat(loader))


@pytest.fixture
def uneven(tmp_path):
    """A chain and its keys. On two ranks, one rank gets twice as many samples as the other."""
    every = write_shards(tmp_path, [10] * 3)
    return samples_of(tmp_path, wp.shuffle(4), passes=1), every


def test_states_of_ranks_in_different_epochs_resume_exactly(uneven):
    loaders = ranks(uneven[0], 2, steps=1)
    streams, states, batches = [*map(stream_of, loaders)], [], []
    for _ in range(50):
        states.append([loader.state_dict() for loader in loaders])
        batches.append(keys(map(next, streams)))
    assert [c.epoch for c in decode(states[-1])] == [2, 4]
    for step in range(45):
        for rank, loader in enumerate(ranks(uneven[0], 2, steps=5)):
            loader.load_state_dict(states[step])
            assert keys(loader) == [both[rank] for both in batches[step : step + 5]]


def seen_around_a_change_of_layout(data, steps, world_size):
    """Returns the keys seen until the last started epoch ends, and the number of epochs."""
    old = ranks(data, 2, steps=steps)
    seen, states = Counter(keys(map(list, old))), [loader.state_dict() for loader in old]
    for loader in ranks(data, world_size):
        loader.load_state_dict(states)
        seen.update(keys(loader))
        assert_balanced(loader)
    return seen, 1 + max(checkpoint.epoch for checkpoint in decode(states))


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize("steps", [11, 20, 21, 37, 130])
def test_on_a_new_layout_the_slower_ranks_are_made_up_for(uneven, caplog, steps, world_size):
    data, every = uneven
    with caplog.at_level(logging.WARNING, "pipeline"):
        seen, epochs = seen_around_a_change_of_layout(data, steps, world_size)
    assert seen == Counter(every * epochs)
    assert "different epochs" in caplog.text and "left out" not in caplog.text


def test_what_is_too_far_behind_is_left_out_and_logged(uneven, caplog):
    data, every = uneven
    with caplog.at_level(logging.WARNING, "pipeline"):
        seen, epochs = seen_around_a_change_of_layout(data, 245, 1)
    assert "from 12 to 24" in caplog.text and "of 3 other epoch(s) is left out" in caplog.text
    assert not seen - Counter(every * epochs) and seen.total() == 30 * epochs - 3 * 20


def test_endless_streams_in_different_epochs_load_on_a_new_layout(folder):
    loaders = ranks(samples_of(folder, wp.shuffle(4)), 2)
    for loader, epochs in zip(loaders, (1, 2), strict=True):
        for _ in range(epochs):
            take(loader, 3)
    (resumed := wp.Loader(samples_of(folder, wp.shuffle(4)), steps=99)).load_state_dict(
        [loader.state_dict() for loader in loaders]
    )
    assert len(list(resumed)) == 99 and assert_balanced(resumed)


class Job:
    """A short run that crosses the end of an epoch, with the batches expected at each step."""

    STEPS = 12

    def __init__(self, folder, **options):
        write_shards(folder, [7, 3, 9])
        self.data = samples_of(folder, wp.shuffle(4), wp.bucket(TABLE, 3), passes=1)
        self.options, self._steps = {"steps": 5, **options}, {}
        self.batches = [keys(batch) for batch in take(stream_of(self.loader()), self.STEPS + 5)]

    def loader(self):
        return wp.Loader(self.data, **self.options)

    def step_of(self, state):
        """Returns the step at which the state was taken, and checks that it resumes exactly."""
        if (text := json.dumps(state)) not in self._steps:
            (resumed := self.loader()).load_state_dict(state)
            delivered = assert_balanced(resumed)["delivered"]
            sizes = [sum(map(len, self.batches[:n])) for n in range(len(self.batches))]
            step = self._steps[text] = sizes.index(delivered)
            assert [*map(keys, resumed)] == self.batches[step : step + 5 - step % 5]
        return self._steps[text]


@contextmanager
def at_every_line(act):
    """Calls `act` at each line of Loader's own code, as a signal handler could be called."""

    def trace(frame, event, argument):
        if re.search("/pipeline/(loader|checkpoint)/", frame.f_code.co_filename):
            if event == "line":
                act()
            return trace

    gc.disable()  # it would run the finalisers of earlier Loaders, which swallow exceptions
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)
        gc.enable()


def test_a_state_taken_at_any_line_is_that_of_a_whole_batch(tmp_path):
    job, taken = Job(tmp_path), set()
    loader, received = job.loader(), []
    loader.stats()
    with at_every_line(lambda: taken.add((len(received), json.dumps(loader.state_dict())))):
        for batch in stream_of(loader):
            received.append(keys(batch))
            if len(received) == job.STEPS:
                break
    assert received == job.batches[: job.STEPS]
    assert {job.step_of(json.loads(state)) - count for count, state in taken} == {0, 1}


class Preempted(BaseException):
    pass


def test_a_state_taken_after_a_handler_has_raised_at_any_line(tmp_path):
    job = Job(tmp_path)
    for first in (2, 6):  # within an epoch, and over its end
        for line in range(0, 600, 3 if LONG else 11):
            take(stream := stream_of(loader := job.loader()), first)
            lines, received = iter(range(line)), first

            def preempt(lines=lines):
                if next(lines, None) is None:
                    raise Preempted

            with pytest.raises(Preempted), at_every_line(preempt):
                for _ in islice(stream, 9):
                    received += 1
            assert job.step_of(loader.state_dict()) - received in (0, 1)


@pytest.mark.timeout(method="thread")  # the default method uses SIGALRM, which this test needs
@pytest.mark.parametrize("workers", [0, 2])
def test_states_from_a_real_handler_and_from_another_thread(tmp_path, workers):
    job, taken, done = Job(tmp_path, num_workers=workers), [], threading.Event()
    loader = job.loader()
    loader.stats()

    def save(*_):
        taken.append(loader.state_dict())
        signal.setitimer(signal.ITIMER_REAL, 0 if done.is_set() else 2e-4)

    def keep_saving():
        while not done.wait(1e-4):
            taken.append(loader.state_dict())

    before, thread = signal.signal(signal.SIGALRM, save), threading.Thread(target=keep_saving)
    thread.start()
    save()
    try:
        assert [*map(keys, take(stream_of(loader), job.STEPS))] == job.batches[: job.STEPS]
    finally:
        done.set()
        thread.join()
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert len({job.step_of(state) for state in taken}) > 2


def test_a_workers_stale_copy_gives_no_state(folder):
    loader = wp.Loader(samples_of(folder, wds.map(lambda _: loader.state_dict())), num_workers=1)
    with pytest.raises(wp.PipelineError, match=r"in a worker.*get_worker_info"):
        take(loader, 1)
