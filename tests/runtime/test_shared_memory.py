"""Workers reuse the memory of their batches, but a batch that the user holds must never change."""

import multiprocessing
import os
import signal
import sys
from itertools import islice
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

import pipeline as wp
from pipeline.stages import stacking
from tests.support.breadth import LONG
from tests.support.clips import clip_bytes, numbers_in
from tests.support.data import encoded, keys, members_of, samples_of, take, tar_bytes
from tests.support.versions import pretend_to_pin

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux reuses memory")

SIZE, BATCH = (160, 160), 4  # just large enough for a batch to get a block that is reused
SAMPLES = 240


def colour(key):
    number = int(key.rpartition("-")[2])
    return number, 255 - number, number // 2


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """Each image has a single colour, which follows from its key."""
    folder, members = tmp_path_factory.mktemp("colours"), []
    for key in (f"s-{number}" for number in range(SAMPLES)):
        image = encoded(Image.new("RGB", (8, 8), colour(key)), "PNG")
        members += [(f"{key}.png", image), *islice(members_of(key, (8, 8)), 1, None)]
    for half, own in enumerate((members[: len(members) // 2], members[len(members) // 2 :])):
        (folder / f"{half}.tar").write_bytes(tar_bytes(own))
    return folder


def job(shards, *between, threads=1, **options):
    decoding = wp.bucket(wp.Buckets([SIZE]), BATCH), wp.decode_images(threads=threads)
    return samples_of(shards, *decoding, *between, wp.collate(**options))


def matches_keys(keys, images):
    expected = torch.tensor(list(map(colour, keys)))
    pairs = zip(images, expected, strict=True)
    return all((torch.as_tensor(image) == rgb[:, None, None]).all() for image, rgb in pairs)


def is_intact(batch):
    return matches_keys(batch["__key__"], batch["image"])


def block_of(tensor):
    """The inode of the file that the tensor's memory is mapped from."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, _, _, inode, *_ = line.split()
        start, stop = (int(address, 16) for address in span.split("-"))
        if start <= tensor.data_ptr() < stop:
            return int(inode)


def blocks_in(process):
    lines = Path(f"/proc/{process}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "memfd:wds-pipeline" in line}


def with_pid(sample, rng):
    return sample | {"pid": os.getpid()}


def as_floats(sample, rng):
    return sample | {"image": sample["image"].float()}


CHAINS = {
    "decoded in place": ((), {}),
    "changed by the user": ((wp.map_samples(as_floats),), {}),
    "held between": ((wp.shuffle(3),), {}),
    "in a list": ((), {"stack": False}),
}


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("chain", CHAINS)
def test_memory_is_used_again_but_never_while_any_view_is_held(shards, chain, threads):
    between, options = CHAINS[chain]
    views = {
        3: lambda images: (slice(None), images),
        7: lambda images: (slice(1, 3), images[1:3]),
        8: lambda images: (slice(3, 4), [images[3][:, 5:7, ::9]]),
        12: lambda images: (slice(0, 1), [images[0].numpy()]),
        13: lambda images: (slice(2, 3), [torch.from_dlpack(images[2].detach())]),
    }
    held, blocks = [], set()
    loader = wp.Loader(job(shards, *between, threads=threads, **options), num_workers=1, steps=50)
    for step, batch in enumerate(loader):
        assert is_intact(batch)
        blocks.add(block_of(batch["image"][0]))
        if step in views:
            rows, view = views[step](batch["image"])
            held.append((batch["__key__"][rows], view))
    loader.close()
    assert len(held) == 5 and all(matches_keys(*pair) for pair in held)
    assert len(blocks) <= len(held) + 7  # the other blocks are queued, being written or being read


@pytest.mark.parametrize("start", ["fork", "spawn"] if LONG else ["fork"])
def test_more_batches_can_be_held_than_a_worker_keeps_and_it_then_lets_go(shards, start):
    data = job(shards, wp.map_samples(with_pid))
    loader = wp.Loader(data, num_workers=1, multiprocessing_context=start)
    held = list(islice(batches := iter(loader), 55))
    worker = held[0]["pid"][0]
    assert all(map(is_intact, held)) and 25 < len(blocks_in(worker)) <= 33
    del held
    assert all(map(is_intact, islice(batches, 10)))
    assert len(blocks_in(worker)) <= 11
    loader.close()


def test_batches_of_many_sizes_take_few_blocks_and_none_in_dev_shm(shards):
    sides = (160, 170, 230, 320, 450, 640, 900)
    bucket = wp.bucket(
        wp.Buckets.exact(), BATCH, size=lambda s: (sides[colour(s["__key__"])[0] % 7],) * 2
    )
    data = samples_of(shards, bucket, wp.decode_images(), wp.map_samples(with_pid), wp.collate())
    loader, shapes = wp.Loader(data, num_workers=1, steps=28), set()
    for batch in loader:
        shapes.add(batch["image"].shape)
        assert len(blocks_in(batch["pid"][0])) <= 11
        assert str(block_of(batch["image"])) in blocks_in("self")
    loader.close()
    assert len(shapes) == len(sides)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_killed_worker_leaves_held_batches_whole_and_nothing_behind(shards, threads):
    before = blocks_in("self")
    loader = wp.Loader(job(shards, wp.map_samples(with_pid), threads=threads), num_workers=1)
    held = list(islice(batches := iter(loader), 30))[::6]
    with pytest.raises(Exception, match=r"(?i)killed|exited|connection|no such file|EOF|^$"):
        os.kill(held[0]["pid"][0], signal.SIGKILL)
        for _ in batches:
            pass
    loader.close()
    assert all(map(is_intact, take(wp.Loader(job(shards), num_workers=1), 20)))
    assert all(map(is_intact, held))
    blocks = {str(block_of(batch["image"])) for batch in held}
    assert blocks <= blocks_in("self") - before
    del held
    assert not blocks & blocks_in("self")


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_run_goes_on_with_other_threads_after_its_worker_is_killed(shards, start):
    def loader_with(threads):
        data = job(shards, wp.map_samples(with_pid), threads=threads)
        return wp.Loader(data, num_workers=1, multiprocessing_context=start)

    loader = loader_with(3)
    held = take(batches := iter(loader), 10)
    state = loader.state_dict()
    with pytest.raises(Exception, match=r"(?i)killed|exited|connection|no such file|EOF|^$"):
        os.kill(held[0]["pid"][0], signal.SIGKILL)
        for _ in batches:
            pass
    loader.close()
    loader = loader_with(2)
    loader.load_state_dict(state)
    held += take(loader, 40)
    loader.close()
    assert keys(held) == keys(take(job(shards), 50)) and all(map(is_intact, held))


def test_a_view_that_only_another_process_holds_does_not_change(shards):
    def check_when_told(keys, images):
        told.wait()
        sys.exit(not matches_keys(keys, images))

    fork = multiprocessing.get_context("fork")
    loader, told = wp.Loader(job(shards), num_workers=1), fork.Event()
    batch = next(batches := iter(loader))
    child = fork.Process(target=check_when_told, args=(batch["__key__"], batch["image"]))
    child.start()
    block = block_of(batch.pop("image"))
    assert str(block) not in blocks_in("self")
    later = {block_of(batch["image"]) for batch in islice(batches, 20)}
    told.set()
    child.join()
    loader.close()
    assert child.exitcode == 0 and block not in later


def test_pinned_batches_stay_as_they_are(shards, monkeypatch):
    """Without an accelerator, this patches torch so that its pinning thread makes plain copies."""
    if not torch.cuda.is_available():
        pretend_to_pin(monkeypatch, torch.Tensor.clone)
    data = job(shards, wp.map_samples(with_pid))
    loader = wp.Loader(data, num_workers=1, pin_memory=True)
    held = list(islice(batches := iter(loader), 40))
    assert all(map(is_intact, held)) and not any(batch["image"].is_shared() for batch in held)
    assert 0 < len(blocks_in(next(batches)["pid"][0])) <= 7
    loader.close()


def test_a_plain_dataloader_with_either_sharing_strategy_keeps_batches_whole(shards):
    for strategy in ("file_system", "file_descriptor"):
        loader = DataLoader(
            job(shards),
            batch_size=None,
            num_workers=2,
            worker_init_fn=lambda _, s=strategy: torch.multiprocessing.set_sharing_strategy(s),
        )
        held = [batch for step, batch in enumerate(islice(loader, 40)) if step % 5 == 0]
        assert all(map(is_intact, held))


def test_where_locks_do_nothing_no_memory_is_used_again(shards, monkeypatch):
    monkeypatch.setattr("fcntl.flock", lambda *_: None)
    assert all(map(is_intact, take(wp.Loader(job(shards), num_workers=1), 12)))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("stage", [wp.decode_images, wp.decode_videos])
def test_decoded_pixels_are_not_copied_again(shards, monkeypatch, workers, stage, threads):
    monkeypatch.setattr(torch, "stack", None)
    decode = stage(threads=threads)
    data = samples_of(shards, wp.bucket(wp.Buckets([SIZE]), BATCH), decode, wp.collate())
    for batch in take(wp.Loader(data, num_workers=workers), 3):
        images = batch["image"] if "image" in batch else batch["video"][:, :, 0]
        assert images.is_contiguous() and matches_keys(batch["__key__"], images)


def test_nor_are_the_frames_of_clips(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "stack", None)
    clips = [(f"{length}.mp4", clip_bytes(length, (32, 64), 25)) for length in range(8, 32, 2)]
    (tmp_path / "0.tar").write_bytes(tar_bytes(clips))
    bucket = wp.bucket(wp.Buckets([(64, 128)]).with_frames([4]), BATCH)
    data = samples_of(tmp_path, bucket, wp.decode_videos(start="middle"), wp.collate())
    for batch in take(wp.Loader(data, num_workers=1), 8):
        for key, video in zip(batch["__key__"], batch["video"], strict=True):
            first = int(key) // 2 - 2
            assert numbers_in(video) == list(range(first, first + 4))


def test_two_fields_with_one_image_do_not_share_memory(shards):
    twice = wp.map_samples(lambda sample, _: sample | {"target": sample["image"]})
    for workers in (0, 1):
        (batch,) = take(wp.Loader(job(shards, twice), num_workers=workers), 1)
        batch["target"].zero_()
        assert is_intact(batch)


def test_rows_that_are_reordered_turned_or_missing_are_copied():
    def rows():
        room = stacking.RowAllocator(3)
        return [
            torch.from_numpy(room("image", row, (2, 2))).copy_(torch.arange(n, n + 4).view(2, 2))
            for row, n in enumerate((0, 4, 8))
        ]

    for change in (
        lambda r: [r[0], r[2], r[1]],
        lambda r: [r[0], r[1].T, r[2]],
        lambda r: [r[0], r[0], r[2]],
        lambda r: r[:2],
        lambda r: [row.view(torch.int8) for row in r],
    ):
        found, expected = stacking.stacked(changed := change(rows())), torch.stack(changed)
        assert torch.equal(found, expected) and found.dtype == expected.dtype


def test_a_stand_in_takes_the_row_of_a_broken_image(shards):
    def broken(sample, rng):
        return sample | {"png": b"no"} if sample["__key__"].endswith("5") else sample

    stages = wp.bucket(wp.Buckets([SIZE]), BATCH), wp.map_samples(broken), wp.decode_images()
    batches = take(wp.Loader(samples_of(shards, *stages, wp.collate()), num_workers=1), 12)
    assert all(map(is_intact, batches)) and sum(b["__filler__"].sum() for b in batches) > 2
