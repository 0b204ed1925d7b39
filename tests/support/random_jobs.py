"""Random chains over the dataset of `write_everything`, each with what it must deliver.

To add a stage to test_differential.py, add it to `PER_SAMPLE` or to a method of `Builder`.
"""

import math
import random
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial

import webdataset as wds

import pipeline as wp
from pipeline.chain.links import all_links
from pipeline.chain.traits import SHARDS
from pipeline.interop.linking import link_up, stages_of
from tests.support.chains import is_not_third, roll, tagged
from tests.support.clips import CLIP_TABLE, LEVELS, clip_bytes, tokens_of_clip
from tests.support.data import (
    RECORD_FIELDS,
    SHAPES,
    TABLE,
    image_bytes,
    note_later_passes,
    tar_bytes,
    write_index,
    write_records,
    write_shards,
)
from tests.support.layouts import write_files
from tests.support.sound import long_clip

SHARD_SAMPLES = {"a": [9, 14, 0, 5, 12], "b": [7, 6], "sorted": [50, 30, 44], "videos": [3, 2]}
LIST_RECORDS = {"one.txt/x.txt": 7, "one.txt/y.txt": 3, "two.txt/z.txt": 11}
COMES_AND_GOES = "a3-"  # how the keys begin in the shard that a `Variant` may leave out
GLOBAL_BATCH = 6  # divides evenly among 1, 2 and 3 ranks


@dataclass(frozen=True)
class Job:
    data: wds.DataPipeline
    epoch: Counter | None  # the keys of one epoch, computed without running the chain, if known
    story: str  # describes the chain when a test fails
    in_step: bool = False  # on an endless stream, all ranks have one shape at each step
    has_bytes: bool = True
    is_late: bool = False
    is_synced: bool = False  # some source has a synchronised bucket
    has_buckets: bool = True  # the batches come from bucket(), so each has one image size

    def then(self, *stages, **changes):
        added = ", ".join(getattr(stage, "kind", type(stage).__name__) for stage in stages)
        return replace(
            self, data=self.data.compose(*stages), story=f"{self.story}, {added}", **changes
        )


class Variant(random.Random):
    """Builds the same job for the same seed, but with other sizes, names, sources and shards.

    Variant 0 changes nothing. Only a variant that `may_omit` leaves out a source.
    """

    def __new__(cls, *args, **kwargs):
        return super().__new__(cls)  # before Python 3.11, it refuses a second argument

    def __init__(self, seed, number, may_omit=False):
        super().__init__(seed)
        self.changes = random.Random(f"{seed} {number}") if number else None
        self.may_omit = may_omit


def varied(rng, value, *others):
    """Returns `value`, or in a `Variant` sometimes one of the others."""
    changes = getattr(rng, "changes", None)
    return changes.choice(others) if changes and changes.random() < 0.3 else value


def write_sorted(root):
    """Adds shards of one shape each, and a list that is sorted by shape."""
    write_shards(root / "sorted", SHARD_SAMPLES["sorted"], lambda n: [SHAPES[n]], name="sorted")
    write_index(root / "sorted")
    write_records(root / "sorted list/rows.txt", 120, shapes=sorted(SHAPES * 40))


def write_videos(root):
    """Adds clips that are long enough to be read in part, each with a control clip."""
    for shard in range(2):
        names = [f"videos{shard}-{number}" for number in range(SHARD_SAMPLES["videos"][shard])]
        clips = {"mp4": long_clip(4), "control.mp4": clip_bytes(40, fps=10)}
        members = [(f"{name}.{field}", clips[field]) for name in names for field in clips]
        write_files(root, {f"videos/{shard:03}.tar": tar_bytes(members)})
    write_index(root / "videos")


def shard_keys(name):
    counts = enumerate(SHARD_SAMPLES[name])
    return [f"{name}{shard}-{number}" for shard, count in counts for number in range(count)]


def record_keys():
    return [f"{name}:{number}" for name, count in LIST_RECORDS.items() for number in range(count)]


def parquet_keys():
    parts = {"train-00000-of-00003.parquet": 11, "train-00002-of-00003.parquet": 6}
    return [f"{name}:{number}" for name, count in parts.items() for number in range(count)]


def a_shuffle(rng):
    size = varied(rng, rng.choice([1, 3, 8, 60]), 2, 20)
    return wp.shuffle(size, rng.randrange(9), rng.choice([6000, 1 << 30]))


class delay(wp.Stage):
    """A user's stage that has a buffer and a state, and adds a field. It drops nothing."""

    def __init__(self, items):
        self.items = items

    def run(self, items, context):
        held = context.buffer("held")
        for item in items:
            held.append(item)
            if len(held) > self.items:
                context.state["turn"] = turn = context.state.get("turn", 0) + 1
                yield self.changed(held.pop(turn % len(held)))
        while held:
            yield self.changed(held.pop())

    def changed(self, item):
        return list(map(self.changed, item)) if isinstance(item, list) else item | {"late": True}

    restore_sample = changed

    def merge_states(self, states):
        return {"turn": max(state.get("turn", 0) for state in states)}


def last_digit(sample):
    return int(sample["__key__"][-1])


def filtered(job):
    kept = job.epoch and Counter({k: n for k, n in job.epoch.items() if k[-1] not in "36"})
    return job.then(wds.select(is_not_third), epoch=kept)


def part_keys(key):
    """Returns up to three keys, which keep the start and the last digit that the tests go by."""
    return [f"{key}+{number}{key[-1]}" for number in range((int(key[-1]) + 1) % 4)]


def parts(sample, rng):
    return [sample | {"__key__": key, "part": rng.random()} for key in part_keys(sample["__key__"])]


def expanded(job, rng):
    epoch = job.epoch and Counter(part for key in job.epoch.elements() for part in part_keys(key))
    return job.then(wp.expand(parts, rng.randrange(9)), epoch=epoch)


def scene_keys(key):
    return [f"{key}@{number}" for number in range(4)]


def scenes(sample, rng):
    """The lengths go by the key, since a test counts on all of the scenes fitting a bucket."""
    made = []
    for number, key in enumerate(scene_keys(sample["__key__"])):
        start = 3 * rng.random()
        made.append(sample | {"__key__": key, "__window__": (start, start + 0.2 + number / 4)})
    return made


def digit_and_one(sample):
    return last_digit(sample), 1


def with_references(sample, rng):
    count = last_digit(sample) % 3
    return sample | {"refs": [image_bytes(*size) for size in SHAPES[:count]], "ids": [7] * count}


# Off for the seeds that once failed, so that they keep the chains with which they did.
HAS_PARTS = HAS_SCENES = True
PER_SAMPLE = [
    lambda job, rng: job.then(a_shuffle(rng)),
    lambda job, rng: job.then(a_shuffle(rng)),
    lambda job, rng: job.then(wp.map_samples(roll, rng.randrange(9))),
    lambda job, rng: job.then(wds.map(tagged)),
    lambda job, rng: filtered(job),
    lambda job, rng: job.then(wp.decode_tensors()) if job.has_bytes else job,
    lambda job, rng: job.then(delay(rng.randrange(4))),
]


def with_sample_stages(job, rng):
    ways = [*PER_SAMPLE, expanded, expanded] if HAS_PARTS else PER_SAMPLE
    for add in rng.choices(ways, k=rng.randrange(3)):
        job = add(job, rng)
    return job


def has_weights_that_no_survey_follows(job):
    mixes = [link for link in all_links(link_up(stages_of(job.data))) if link.branches]
    has_schedule = any(link.traits.has_schedule for link in mixes)
    return has_schedule and any(link.flow.items == SHARDS for link in mixes)


class Builder:
    def __init__(self, root, rng, is_endless):
        self.root, self.rng, self.is_endless = root, rng, is_endless

    def source(self, stage, path, keys):
        rng = self.rng
        passes = None if self.is_endless else rng.choice([1, 1, 2, 3])
        source = stage(self.root / path, rng.random() < 0.8, passes, rng.randrange(9))
        return Job(wds.DataPipeline(source), Counter(keys * (passes or 1)), f"{path} x {passes}")

    def shards(self, names=("a", "b", "gz")):
        name = self.rng.choice(names)
        path = varied(self.rng, name, "a/00[0124].tar") if name == "a" else name
        return self.source(wp.shards, path, shard_keys("b" if name == "gz" else name))

    def sorted_samples(self, split):
        """A synchronised bucket has these read in slices, even if the split does not ask."""
        rows = [f"rows.txt:{number}" for number in range(120)]
        records = wp.read_records(RECORD_FIELDS), wp.fetch("img_path", concurrency=2)
        ways = [
            lambda: self.shards(["sorted"]).then(split, wp.read_tars()),
            lambda: self.shards(["sorted"]).then(split, wp.read_addresses(), wp.fetch()),
            lambda: self.shards(["sorted"]).then(wp.read_tars(), wp.split()),
            lambda: self.source(wp.shards, "sorted list/rows.txt", rows).then(split, *records),
        ]
        return self.rng.choice(ways)()

    def loose_files(self):
        job = self.source(wp.files, "loose", [f"train/{number:04}" for number in range(13)])
        if self.rng.random() < 0.3:
            job = job.then(wp.join(self.root / "notes", missing="keep"))
        return replace(job, has_bytes=False)

    def joined(self, job):
        """Adds a join half of the time. The job must yield the samples of `a` or `b`."""
        rng = self.rng
        draw = rng.random()
        if draw < 0.5:
            return job
        table = self.root / ("scores/{shard}.parquet" if draw < 0.75 else "notes")
        job = job.then(a_shuffle(rng)) if rng.random() < 0.5 else job
        return job.then(wp.join(table, missing="keep"))

    def mixed(self, make, in_step_only=False):
        rng = self.rng
        jobs = {name: make() for name in "xy"}
        strategies = ["weighted", "random", "turn"]
        if not in_step_only:
            strategies.append("staggered")
        strategy = rng.choice(strategies)
        weight = rng.choice([1, 2.5, [(0, 1), (20, 4)]])
        on_end = rng.choice(["continue", "continue", "continue", "stop"])
        x, y = jobs.values()
        first = varied(rng, "x", "p")
        second = varied(rng, "y", "q")
        sources = {first: x.data, second: y.data}
        weights = {first: varied(rng, 1, 3), second: weight}
        if varied(rng, False, True) and rng.may_omit:
            weights = {first: weight, second: 0}  # a schedule stays, as it limits later choices
            if varied(rng, True, False):
                del sources[second], weights[second]
        mix = wp.mix(sources, weights, strategy, rng.randrange(9), on_end=on_end)
        is_known = on_end == "continue" and None not in (x.epoch, y.epoch)
        return Job(
            wds.DataPipeline(mix),
            x.epoch + y.epoch if is_known else None,
            f"mix {weights} {strategy} {on_end} [{x.story}] [{y.story}]",
            in_step=x.in_step and y.in_step and strategy != "staggered",
            has_bytes=x.has_bytes and y.has_bytes,
            is_synced=x.is_synced or y.is_synced,
            has_buckets=x.has_buckets and y.has_buckets,
        )

    def samples(self, depth=1):
        """Returns a job that splits early, and yields samples with their bytes."""
        rng = self.rng
        tars = wp.read_tars(interleave=self.rng.choice([1, 2, 4]))
        split = wp.split(byte_ranges=rng.random() < 0.5)
        # Compressed shards and UTF-16 lists cannot be sliced, so they keep the split above.
        slicing = wp.split(byte_ranges=split.byte_ranges, slice_samples=rng.choice([None, 1, 3]))
        plain = partial(self.shards, "ab")
        addresses = wp.read_addresses(scan=rng.random() < 0.6, interleave=rng.choice([1, 4]))
        ways = [
            lambda: self.shards().then(split, tars),
            lambda: self.joined(self.shards().then(split, tars)),
            lambda: with_sample_stages(self.loose_files(), rng).then(
                wp.split(), wp.fetch(), has_bytes=True
            ),
            lambda: self.source(wp.shards, "hub", parquet_keys()).then(slicing, wp.read_records()),
            lambda: self.sorted_samples(slicing),
            lambda: self.sorted_samples(slicing),
            lambda: self.joined(plain().then(slicing, tars)),
            lambda: plain().then(a_shuffle(rng), slicing, a_shuffle(rng), tars),
            lambda: self.mixed(plain, in_step_only=True).then(slicing, tars),
            lambda: self.shards().then(a_shuffle(rng), split, a_shuffle(rng), tars),
            lambda: with_sample_stages(self.shards().then(tars), rng).then(wp.split()),
            lambda: self.joined(plain().then(slicing, addresses)).then(wp.fetch()),
            lambda: plain().then(slicing, addresses, a_shuffle(rng), wp.fetch()),
            lambda: self.source(wp.walk_index, "lists/root.json", record_keys()).then(
                split, wp.read_records(RECORD_FIELDS), wp.fetch("img_path", concurrency=2)
            ),
            lambda: self.mixed(self.shards, in_step_only=True).then(split, tars),
        ]
        if depth:
            ways += [lambda: self.mixed(lambda: self.samples(depth - 1))] * 3
        return with_sample_stages(rng.choice(ways)(), rng)

    def batches(self, depth=1):
        rng = self.rng
        job = self.samples(depth)
        size = varied(rng, rng.randint(1, 4), 2, 3)
        buffer = varied(rng, rng.randint(12, 30), 15)
        way = rng.choice(
            ["full", "full", "drop_last", "sync", "sync", "balanced", "levels", "plain", "packed"]
        )
        if way in ("sync", "balanced", "levels") and has_weights_that_no_survey_follows(job):
            way = "full"
        job = replace(job, story=f"{job.story}, {way} {size} of {buffer}")
        if way == "plain":
            return job.then(wp.batch(size, drop_last=buffer % 2), has_buckets=False)
        if way == "packed" and HAS_PARTS and rng.random() < 0.5:
            stage = wp.batch((10 * size, 3), digit_and_one, buffer // 4)
            return job.then(stage, has_buckets=False)
        if way == "packed":
            return job.then(wp.batch(10 * size, last_digit, buffer // 4), has_buckets=False)
        if way in ("full", "drop_last"):
            return job.then(wp.bucket(TABLE, size, buffer=buffer // 3, drop_last=way != "full"))
        survey = wp.survey(job.data, n=40) if rng.random() < 0.5 else True
        if way == "sync":
            stage = wp.bucket(TABLE, size, survey, buffer, max_crop=rng.choice([None, 1]))
            return job.then(stage, in_step=True, is_synced=True)
        if way == "levels":  # a bucket that may not borrow skips and repeats samples
            table = rng.choice([LEVELS, LEVELS.with_frames([1, 9], 8)])
            stage = wp.bucket(table, size, survey, buffer, max_crop=rng.choice([None, 0.6]))
            return job.then(stage, in_step=True, is_synced=True)
        stage = wp.bucket(TABLE, size, survey, buffer, temperature=math.inf)
        # Balancing skips and repeats samples, so the epoch's keys are unknown.
        return job.then(stage, in_step=True, is_synced=True, epoch=None)

    def scenes(self):
        """Returns decoded batches of windows, which are loaded before or after the batching."""
        rng = self.rng
        way = rng.choice(["late", "sync", "full", "packed"])
        job = self.shards(["videos"])
        if way != "late":
            job = job.then(wp.split(slice_samples=rng.choice([None, 1])))
        epoch = Counter(own for key in job.epoch.elements() for own in scene_keys(key))
        reader = wp.read_addresses(scan=way != "late" and rng.random() < 0.5)
        job = job.then(reader, wp.expand(scenes, rng.randrange(9)), epoch=epoch, has_bytes=False)
        job = with_sample_stages(job, rng)
        fetch = wp.fetch(concurrency=2)
        if way == "late":
            stage = wp.bucket(CLIP_TABLE, global_batch_size=GLOBAL_BATCH)
            job = job.then(stage, wp.split_batches(), fetch, in_step=True, is_late=True)
        elif way == "sync":
            stage = wp.bucket(CLIP_TABLE, 2, wp.survey(job.data, n=40), 12)
            job = job.then(stage, fetch, in_step=True, is_synced=True)
        elif way == "full":
            job = job.then(fetch, wp.bucket(CLIP_TABLE, 2, buffer=5, size="video"))
        else:
            job = job.then(wp.batch(6000, tokens_of_clip, 4), fetch, has_buckets=False)
        fields = {"video": "bicubic", "control": rng.choice(["bicubic", "nearest"])}
        job = job.then(wp.decode_videos(fields=fields, size=CLIP_TABLE, flip=0.5, audio=8000))
        if rng.random() < 0.5:
            collate = wp.collate([*fields, "audio"], stack=job.has_buckets)
            job = job.then(wp.map_samples(note_later_passes), collate)
        return with_batch_stages(job, rng)

    def late(self):
        rng = self.rng

        def addresses():
            return with_sample_stages(
                self.joined(self.shards("ab").then(wp.read_addresses(), has_bytes=False)), rng
            )

        def bucketed(job):
            return job.then(wp.bucket(TABLE, global_batch_size=GLOBAL_BATCH))

        job = rng.choice(
            [
                lambda: bucketed(addresses()),
                lambda: bucketed(self.mixed(addresses, in_step_only=True)),
                lambda: self.mixed(lambda: bucketed(addresses()), in_step_only=True),
            ]
        )()
        return job.then(wp.split_batches(), wp.fetch(concurrency=4), in_step=True, is_late=True)


def random_job(root, rng, is_endless):
    build = Builder(root, rng, is_endless)
    if HAS_SCENES and rng.random() < 0.08:
        return build.scenes()
    if rng.random() < 0.2:
        return build.samples(depth=2)
    ways = [build.batches] * 3 + [build.late, lambda: build.mixed(lambda: build.batches(0))]
    job = with_batch_stages(rng.choice(ways)(), rng)
    if rng.random() < 0.4:
        augmented = partial(wp.decode_images, flip=0.5, scale=(0.3, 1))
        stage, field = rng.choice(
            [(wp.decode_images, "image"), (augmented, "image"), (wp.decode_videos, "video")]
        )
        job = job.then(stage(crop="random"))
        fields, pad = [field], None
        if HAS_PARTS and rng.random() < 0.5:
            references = wp.decode_images("random", "refs", into="refs", size=TABLE, flip=0.5)
            job = job.then(wp.map_samples(with_references), references)
            fields, pad = [field, "refs", "ids"], {"ids": -1}
        if rng.random() < 0.5:
            collate = wp.collate(fields, stack=job.has_buckets, pad=pad)
            job = job.then(wp.map_samples(note_later_passes), collate)
        job = with_batch_stages(job, rng)
    return job


def job_that_splits_batches(root, rng, is_endless):
    """Returns a job in which batches pass a split, and are then held."""
    build = Builder(root, rng, is_endless)
    if rng.random() < 0.5:
        return build.late().then(delay(rng.randint(1, 2)))
    job = with_sample_stages(build.shards().then(wp.read_tars()), rng)
    job = job.then(rng.choice([wp.batch(4), wp.bucket(TABLE, 3, buffer=6)]))
    job = job.then(wp.collate(["txt"])) if rng.random() < 0.3 else job
    return job.then(wp.split(), rng.choice([a_shuffle(rng), delay(2)]))


def with_batch_stages(job, rng):
    if rng.random() < 0.25 and not job.is_synced and not job.is_late:
        job = job.then(a_shuffle(rng), in_step=False)
    if rng.random() < 0.25:
        job = job.then(delay(rng.randrange(3)))
    return job
