"""`dry_run` advises threads before workers."""

import re
import time

import pytest

import pipeline as wp
from pipeline.interop.linking import link_up, stages_of
from pipeline.planning.advice import advice_on_threads
from pipeline.stages.decoding import decode_images as images
from tests.support.data import TABLE, samples_of, write_shards


@pytest.mark.parametrize(
    ("threads", "workers", "reading", "decoding", "expected"),
    [
        (1, 0, 1, 19, "95% .* pass threads=4 to decode_images before adding workers"),
        (1, 1, 1, 7, "88% .* pass threads=2 to"),
        (1, 8, 1, 19, "threads=4 in decode_images, num_workers=2 would .* 6,000 MB"),
        (1, 2, 1, 19, "threads=2 in decode_images, num_workers=1 would .* 1,000 MB"),
        (2, 4, 1, 9.5, "95% .* threads=4 in decode_images, num_workers=2 would"),
        (1, 4, 0, 1, "100% .* threads=4"),
        (4, 4, 1, 9, None),
        (1, 4, 1, 2, None),
    ],
)
def test_the_advice_follows_from_the_times(threads, workers, reading, decoding, expected):
    links = link_up(stages_of(samples_of(["a.tar"], wp.decode_images(threads=threads))))
    seconds = {"read_tars": reading, "decode_images": decoding}
    advice = advice_on_threads(links, seconds, workers, 10**9)
    assert re.search(expected, advice[0]) if expected else advice == []


def slowly(function):
    def slow(*arguments):
        time.sleep(0.01)
        return function(*arguments)

    return slow


def test_a_dry_run_advises_threads_only_if_decoding_is_what_takes_the_time(tmp_path, monkeypatch):
    def advice(*stages):
        data = samples_of(tmp_path, wp.bucket(TABLE, 4), *stages, wp.collate(["txt"]))
        return wp.dry_run(data, num_workers=0)["advice"]

    write_shards(tmp_path, [8, 8])
    monkeypatch.setattr("pipeline.planning.dry_run._TRIAL_SAMPLES", 8)
    assert advice() == []
    assert advice(wp.decode_images(), wp.map_samples(slowly(lambda sample, _: sample))) == []
    monkeypatch.setattr(images, "decode", slowly(images.decode))
    (sentence,) = advice(wp.decode_images())
    assert "to decode_images before adding workers" in sentence
