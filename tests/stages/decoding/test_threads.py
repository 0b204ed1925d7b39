"""`threads=` changes nothing but the speed."""

import gc
import json
import os
import signal
import subprocess
import threading
import time
import warnings
from itertools import count, islice, repeat

import psutil
import pytest
import torch
import webdataset as wds
from PIL import Image

import pipeline as wp
from pipeline.media.image import opening
from pipeline.stages.decoding import decode_images as images
from pipeline.stages.decoding import decode_videos as videos
from tests.support.clips import CLIP_TABLE, clip_bytes
from tests.support.data import (
    SHAPES,
    TABLE,
    assert_balanced,
    encoded,
    image_bytes,
    keys,
    members_of,
    plain,
    samples_of,
    sized,
    take,
    tar_bytes,
)
from tests.support.processes import start
from tests.support.profiles import DISPLAY_P3

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
BROKEN = {3, 8, 9, 10, 11, 20, 41}  # without a shuffle, 8 to 11 fill a batch


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("threads")
    for kind in ("images", "clips"):
        (folder / kind).mkdir()
        for shard in range(2):
            members = []
            for number in range(60):
                size = SHAPES[number // 4 % 3]
                (name, data), *others = members_of(f"s{shard}-{number}", size)
                if kind == "clips":
                    name, data, others = name.replace("jpg", "mp4"), clip_bytes(12, size, 10), []
                members += [(name, data[:200] if number in BROKEN else data), *others]
            (folder / kind / f"{shard}.tar").write_bytes(tar_bytes(members))
    return folder


def augmenting(threads, **options):
    return wp.decode_images("random", flip=0.5, scale=(0.3, 1), threads=threads, **options)


def with_references(sample, rng):
    return sample | {"refs": [image_bytes(*size) for size in SHAPES[: rng.integers(3)]]}


def bucketed(root, threads):
    stages = wp.shuffle(20), wp.bucket(TABLE, 4, sync=True), augmenting(threads), wp.collate()
    return samples_of(root / "images", *stages)


def with_a_broken_batch(root, threads):
    samples = wds.DataPipeline(wp.shards(root / "images"), wp.split(), wp.read_tars(interleave=1))
    return samples.compose(wp.batch(4), augmenting(threads, size=16), wp.collate())


def before_the_batching(root, threads):
    stages = augmenting(threads, size=TABLE), wp.shuffle(7), wp.batch(3)
    return samples_of(root / "images", *stages, passes=2)


def twice(root, threads):
    further = wp.decode_images("random", "refs", into="refs", size=8, threads=threads)
    stages = wp.map_samples(with_references), further, wp.bucket(TABLE, 2, sync=True)
    return samples_of(root / "images", *stages, augmenting(threads))


def clips_one_by_one(root, threads):
    decode = wp.decode_videos(crop="random", flip=0.5, size=CLIP_TABLE, threads=threads)
    return samples_of(root / "clips", wp.batch(1), decode, wp.collate())


def in_a_mix(root, threads):
    sources = {
        "images": samples_of(root / "images", augmenting(threads, size=8)),
        "clips": samples_of(root / "clips", wp.decode_videos(size=(2, 8, 8), threads=threads)),
        "late": samples_of(root / "images", augmenting(threads, size=8), seed=1),
    }
    weights = {"images": 2, "clips": 1, "late": [(0, 0), (30, 0), (31, 1)]}
    return wds.DataPipeline(wp.mix(sources, weights), wp.batch(2))


CHAINS = [bucketed, with_a_broken_batch, before_the_batching, twice, clips_one_by_one, in_a_mix]


def history(loader, steps=40):
    """Returns all that a trainer can see at each step."""
    seen = []
    for item in islice(loader, steps):
        seen.append((plain(item), assert_balanced(loader), loader.state_dict()))
    loader.close()
    return seen


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("chain", CHAINS)
def test_items_counters_and_states_are_the_same_for_any_number(root, chain, workers):
    one, two, five = (history(wp.Loader(chain(root, n), workers)) for n in (1, 2, 5))
    assert one == two == five
    _, stats, _ = one[-1]
    assert len(one) == 40 and stats["dropped"]["broken"]


@pytest.mark.parametrize("chain", [with_a_broken_batch, clips_one_by_one])
def test_and_in_a_spawned_worker(root, chain):
    spawned = wp.Loader(chain(root, 3), 1, multiprocessing_context="spawn")
    assert history(spawned, 20) == history(wp.Loader(chain(root, 1), 1), 20)


@pytest.mark.parametrize("chain", CHAINS)
def test_the_number_may_change_on_each_resume_and_a_skip_is_the_same(root, chain):
    expected = plain(take(wp.Loader(chain(root, 1)), 34))
    found, state = [], None
    for threads in (3, 1, 2, 4):
        loader = wp.Loader(chain(root, threads))
        if state:
            loader.load_state_dict(json.loads(json.dumps(state)))
        found += plain(take(loader, 7))
        state = loader.state_dict()
    loader.skip(3)
    assert found + plain(take(loader, 3)) == expected[:28] + expected[31:]


def test_a_survey_and_a_dry_run_find_the_same(root):
    def findings(threads):
        further = wp.decode_images(field="refs", into="refs", size=8, threads=threads)
        samples = samples_of(root / "images", wp.map_samples(with_references), further)
        found = wp.dry_run(before_the_batching(root, threads), steps=50)
        return wp.survey(samples, n=50), found["steps_per_pass"], found["sources"]

    assert findings(1) == findings(3)


@pytest.mark.parametrize("in_batches", [False, True])
def test_samples_without_addresses_get_the_same_crops(in_batches):
    def decoded(threads):
        batching = [wp.batch(3)] if in_batches else []
        return plain(list(sized(SHAPES * 9).compose(*batching, augmenting(threads, size=8))))

    assert decoded(1) == decoded(3)


def test_a_stage_may_change_a_sample_that_it_has_yielded():
    def views(samples):
        for sample in samples:
            for view in range(3):
                sample["view"] = view
                yield sample

    data = sized(SHAPES * 2).compose(views, wp.decode_images(size=8, threads=2))
    assert [sample["view"] for sample in data] == [0, 1, 2] * 6


def without_labels(samples):
    for sample in samples:
        yield {"__key__": sample["__key__"], "jpg": sample["jpg"]}


def test_a_broken_sample_without_a_label_is_charged_to_its_own_source():
    broken = sized(SHAPES * 20, "b", jpg=b"\xff\xd8\xff")
    mix = wp.mix({"sound": sized(SHAPES * 40), "broken": broken}, {"sound": 2, "broken": 1})
    loader = wp.Loader(wds.DataPipeline(mix, without_labels, augmenting(2, size=8)))
    take(loader, 40)
    sound, broken = map(loader.stats()["sources"].get, ("sound", "broken"))
    assert (sound["samples"], sound["dropped"], broken["samples"]) == (40, 0, 0)
    assert broken["dropped"] >= 19


def failing(samples):
    yield from islice(samples, 7)
    raise RuntimeError("the seventh was the last")


def with_a_text(samples):
    yield from islice(samples, 7)
    yield "no sample"


def with_a_field_in_the_way(samples):
    yield from islice(samples, 7)
    yield next(samples) | {"crop_box": 1}


@pytest.mark.parametrize("stage", [failing, with_a_text, with_a_field_in_the_way])
def test_an_error_waits_for_its_turn(stage):
    found = []
    with pytest.raises(Exception, match=r"the seventh|not str|overwrite the crop_box"):
        found.extend(sized(SHAPES * 9).compose(stage, wp.decode_images(size=8, threads=4)))
    assert keys(found) == [f"s{number}" for number in range(7)]


def test_clips_in_batches_of_one_are_decoded_side_by_side(root, monkeypatch):
    three = threading.Barrier(3, timeout=30)
    calls = count()
    open_clip = videos.open_clip

    def meeting(*arguments):
        if next(calls) < 3:
            three.wait()
        return open_clip(*arguments)

    monkeypatch.setattr(videos, "open_clip", meeting)
    stages = wp.bucket(CLIP_TABLE, 1), wp.decode_videos(threads=3)
    assert len(take(samples_of(root / "clips", *stages), 5)) == 5


@pytest.mark.parametrize("loading", [wp.Loader, lambda data: data], ids=["Loader", "plain"])
def test_all_stages_of_a_reader_share_their_threads_which_end_with_it(root, loading):
    def decoders():
        return [own for own in threading.enumerate() if "decoder" in own.name]

    def wait_until_none():
        for thread in decoders():
            thread.join(30)
        assert not decoders()

    gc.collect()  # an earlier test may have left a loader
    wait_until_none()
    sources = {str(n): samples_of(root / "images", augmenting(2), seed=n) for n in range(20)}
    further = wp.decode_images(field="refs", into="refs", size=8, threads=2)
    loader = loading(wds.DataPipeline(wp.mix(sources), wp.map_samples(with_references), further))
    gc.disable()
    try:
        take(batches := iter(loader), 100)
        assert 1 <= len(decoders()) <= 2
        del batches, loader
        wait_until_none()
    finally:
        gc.enable()


def counted(read):
    def stage(samples):
        for sample in samples:
            read.append(sample["__key__"])
            yield sample

    return stage


@pytest.mark.parametrize(
    ("batch", "images_allowed", "ahead"),
    [(1, 99, 6), (4, 99, 8), (16, 99, 16), (1, 3.5, 2), (4, 1, 0)],
)
@pytest.mark.parametrize("has_buckets", [True, False])
def test_it_works_ahead_within_a_bound(monkeypatch, batch, images_allowed, ahead, has_buckets):
    each = 3 * 200 * 200 + len(image_bytes(32, 32))
    monkeypatch.setenv("WDS_PIPELINE_MAX_DECODE_AHEAD_BYTES", str(int(images_allowed * each)))
    read = []
    batching = wp.bucket(wp.Buckets([(200, 200)]), batch) if has_buckets else wp.batch(batch)
    stages = counted(read), batching, wp.decode_images(size=200, threads=3)
    batches = islice(sized(lambda: repeat((32, 32))).compose(*stages), 20)
    assert max(len(read) - step * batch for step, _ in enumerate(batches, 1)) == ahead


def test_the_sources_of_a_mix_share_the_bound(monkeypatch):
    monkeypatch.setenv("WDS_PIPELINE_MAX_DECODE_AHEAD_BYTES", str(25 * 3 * 200 * 200))
    read = []
    decode = wp.decode_images(size=200, threads=8)
    sources = {str(n): sized(SHAPES * 99).compose(counted(read), decode) for n in range(10)}
    take(wds.DataPipeline(wp.mix(sources)), 100)
    assert 100 < len(read) <= 100 + 25


def test_a_fork_waits_for_the_threads_that_are_in_a_codec(monkeypatch):
    in_a_codec = threading.Lock()
    has_begun = threading.Event()
    decode = images.decode

    def slowly(*arguments):
        if next(calls) == 1:
            with in_a_codec:
                has_begun.set()
                time.sleep(0.3)
        return decode(*arguments)

    calls = count()
    monkeypatch.setattr(images, "decode", slowly)
    batches = iter(sized(SHAPES * 9).compose(wp.bucket(TABLE, 1), wp.decode_images(threads=2)))
    reading = threading.Thread(target=take, args=(batches, 5))
    reading.start()
    assert has_begun.wait(30)
    child = os.fork()
    if not child:
        os._exit(in_a_codec.locked())
    reading.join()
    assert os.waitpid(child, 0)[1] == 0


def test_an_open_image_undoes_no_change_that_another_thread_makes_to_the_warnings():
    before = list(warnings.filters)
    with opening.opened(image_bytes(8, 8, "BMP")):
        warnings.filterwarnings("error", "a trainer's own")
    assert warnings.filters[0][1].pattern == "a trainer's own" and warnings.filters[1:] == before


def test_pixels_are_the_same_in_every_format_and_with_a_profile():
    photo = Image.effect_mandelbrot((90, 70), (-2, -1, 1, 1), 50).convert("RGB")
    files = [encoded(photo, kind) for kind in ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP")]
    files += [encoded(photo, kind, icc_profile=DISPLAY_P3) for kind in ("JPEG", "PNG")]
    samples = [{"__key__": str(n), "jpg": data} for n, data in enumerate(files * 30)]

    def decoded(threads):
        data = wds.DataPipeline(samples.__iter__, wp.batch(16), augmenting(threads, size=40))
        return torch.stack([sample["image"] for batch in data for sample in batch])

    assert torch.equal(decoded(1), decoded(8))


def test_public_clips_and_images_decode_alike(shared):
    paths = sorted(path for path in shared.glob("public/*/*.*") if path.stat().st_size < 400_000)
    paths = [path for path in paths if path.parent.name in ("video", "pillow", "pngsuite")]
    samples = [{"__key__": path.name, path.suffix[1:]: path.read_bytes()} for path in paths]
    table = wp.Buckets([(32, 48)]).with_frames([1, 3])

    def decoded(threads):
        stage = wp.decode_videos(size=table, audio=8000, threads=threads)
        return plain(list(wds.DataPipeline(samples.__iter__, stage)))

    expected = decoded(1)
    assert decoded(4) == expected and len(expected) > 40


@pytest.mark.parametrize("workers", [0, 2])
def test_ctrl_c_ends_a_run_without_decoding_the_rest_of_its_batch(root, workers):
    program = f"""
import os, time, pipeline as wp
from pipeline.stages.decoding import decode_images as images
from tests.support.data import samples_of

def slowly(*arguments, decode=images.decode):
    os.write(1, b"decoding\\n")
    time.sleep(0.5)
    return decode(*arguments)

images.decode = slowly
data = samples_of({str(root / "images")!r}, wp.batch(500), wp.decode_images(size=8, threads=2))
list(wp.Loader(data, {workers}, multiprocessing_context="fork"))
"""
    with start("-c", program, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        for _ in range(8):
            assert "decoding" in process.stdout.readline()
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
        for member in family:  # a terminal sends Ctrl-C to the workers too
            member.send_signal(signal.SIGINT)
        printed, errors = process.communicate(timeout=60)
    assert errors.strip().endswith("KeyboardInterrupt") and len(family) == 1 + workers
    assert printed.count("decoding") < 20 and not any(member.is_running() for member in family)


@pytest.mark.parametrize("stage", [wp.decode_images, wp.decode_videos])
@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", None])
def test_a_wrong_number_is_refused(stage, threads):
    with pytest.raises(ValueError, match="threads"):
        stage(threads=threads)
