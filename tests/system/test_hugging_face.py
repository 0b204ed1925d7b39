"""Resuming under Hugging Face's Trainer, as its example does it, and under Accelerate."""

from importlib.util import find_spec

import pytest

import pipeline as wp
from tests.support.data import keys, samples_of, write_shards
from tests.support.processes import run_ranks

pytestmark = pytest.mark.skipif(not find_spec("transformers"), reason="needs the frameworks")
HUB = {"HF_HUB_OFFLINE": "1", "HF_ENDPOINT": "http://127.0.0.1:1", "HF_TOKEN": "dummy"}
SAVED_AT = {
    "default": {"4"},
    "epochs": {"3", "6"},
    "steps": {"2", "4", "6"},
    "ignore_data_skip": {"2", "4", "6"},
    "callback": {"2"},
    "preempted": {"2"},
}


@pytest.mark.parametrize("ranks", [1, 2])
def test_every_checkpoint_resumes_with_the_next_batch(tmp_path, ranks):
    write_shards(tmp_path / "data", [6, 6, 6, 6])
    data = samples_of(tmp_path / "data", wp.shuffle(6), wp.batch(2), passes=1)
    for rank, results in enumerate(run_ranks("hugging_face", tmp_path, ranks=ranks, **HUB)):
        loader = wp.Loader(data, steps=50, rank=rank, world_size=ranks)
        unbroken = [keys(batch) for batch in loader]
        for name, steps in SAVED_AT.items():
            assert results[name] == dict.fromkeys(steps, unbroken[:14]), name
        for name in ("accelerate, steps=5", "accelerate, steps=None"):
            for stop, seen in results[name].items():
                assert len(seen) >= 10 and seen == unbroken[: len(seen)], (name, stop)
