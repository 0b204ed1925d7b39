"""Resuming on another layout: from a large cluster's states, and on shards that cannot seek."""

import gc
import io
import json
import random
import tarfile
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np
import webdataset as wds

import pipeline as wp
from benchmarks.data import FOLDER
from benchmarks.scale.process import medians, megabytes
from benchmarks.timing import Row
from pipeline.base.sample import ShardPass, ShardSlice
from pipeline.base.seeds import digest
from pipeline.checkpoint.stored import decode, encode
from pipeline.runtime.context import StageState
from tests.support.servers import Files

RANKS, WORKERS, HELD = 1024, 8, 2000
# For each source: its shards, the samples in each, and the 512-byte blocks in a usual sample.
_MANY, _SOME, _FEW = (100_000, 1000, 234), (2000, 20_000, 100), (256, 100_000, 40)
JOBS = {
    "100,000 shards": [_MANY],
    "256 shards": [_FEW],
    "a mix of 100,000, 2,000 and 256 shards": [_MANY, _SOME, _FEW],
}
_OPEN = 4  # shards that a reader has open. The same number wait to be opened.


def _shards(count):
    """Returns a source of empty files. The benchmark never reads them."""
    folder = FOLDER / "empty"
    if not (folder / f"{count - 1:06}.tar").exists():
        folder.mkdir(parents=True, exist_ok=True)
        for number in range(count):
            (folder / f"{number:06}.tar").touch()
    return wp.shards(f"{folder}/{{000000..{count - 1:06}}}.tar")


def _chain(job):
    sources = {
        f"s{n}": wds.DataPipeline(_shards(count), wp.split(), wp.read_tars())
        for n, (count, *_) in enumerate(JOBS[job])
    }
    samples = wds.DataPipeline(wp.mix(sources)) if len(sources) > 1 else sources["s0"]
    return samples.compose(wp.shuffle(HELD), wp.bucket(wp.Buckets.preset("sdxl"), 8))


class _Source:
    """Makes up one source's part of the readers' states, in the middle of the first pass."""

    def __init__(self, name, shards, samples, blocks):
        self._name, self._shards, self._samples, self._blocks = name, shards, samples, blocks
        self._prefix = f"{name}/" if name else ""
        self._stride = -(-RANKS * WORKERS // shards)
        self._slices = min(3 * _OPEN, shards * self._stride // (RANKS * WORKERS))
        self._places = {rounds: self._place(rounds) for rounds in (1, 2, 3)}

    def _place(self, rounds):
        """Returns real states of `shards` and `split`. `rounds` varies how far a reader has got."""
        data = wds.DataPipeline(_shards(self._shards), wp.split())
        loader = wp.Loader(data, rank=0, world_size=RANKS * WORKERS)
        list(islice(loader, self._slices + rounds))
        (reader,) = decode(loader.state_dict())[0].readers
        return reader

    def _slice(self, reader, turn):
        number, phase = divmod(turn * RANKS * WORKERS + reader, self._stride)
        pass_number, number = divmod(number, self._shards)
        name, tag = (f"{number:06}.tar",), f"{number * 2654435761 % 2**32:08x}"
        shard = ShardPass(self._name, name, pass_number, self._samples * self._blocks * 512, tag)
        return ShardSlice(shard, phase=phase, stride=self._stride)

    def reader(self, reader, count, rng):
        """Returns one reader's stage states and `count` held addresses, mostly recent ones."""
        stages = dict(self._places[rng.integers(1, 4)])
        lined_up = self._slices + _OPEN
        backlog = len(stages["split"].buffers["backlog"])
        slices = [self._slice(reader, turn) for turn in range(lined_up + backlog)]
        stages["split"] = stages["split"]._replace(buffers={"backlog": slices[lined_up:]})
        width, length = min(_OPEN, self._slices), self._samples // self._stride
        read = self._slices * length - int(rng.integers(width * length // 4))
        ages = np.unique(rng.exponential(count, 3 * count).astype(int) % read)
        wave, within = divmod(read - 1 - rng.permutation(ages)[:count], width * length)
        turns = wave * width + within % width
        indexes = within // width * self._stride + np.array([s.phase for s in slices])[turns]
        offsets = (indexes * self._blocks + indexes * 7919 % 997 % self._blocks) * 512
        lengths = (2 + rng.gamma(3, self._blocks / 3, len(indexes)).astype(int)) * 512
        shards = [slices[turn].shard_pass for turn in turns.tolist()]
        held = list(zip(shards, offsets.tolist(), lengths.tolist(), indexes.tolist(), strict=True))
        rests = [
            part._replace(offset=int(offsets.max()), first=int(indexes.max()))
            for part in slices[self._slices - width : self._slices]
        ]
        buffers = {"open": rests, "waiting": slices[self._slices : lined_up]}
        stages["read_tars"] = StageState({"passes": {}, "stopped": False}, buffers)
        return {self._prefix + name: own for name, own in stages.items()}, held


def _states(job):
    """Yields made-up states for all ranks, because running 8,192 readers would take hours."""
    rng = np.random.default_rng(0)
    is_mix = len(JOBS[job]) > 1
    sources = [_Source(f"s{n}" if is_mix else "", *size) for n, size in enumerate(JOBS[job])]
    (fresh,) = decode(wp.Loader(_chain(job), WORKERS, rank=0, world_size=RANKS).state_dict())

    def reader(number):
        stages, held = {}, []
        for source in sources:
            own, samples = source.reader(number, -(-HELD // len(sources)), rng)
            stages |= own
            held += samples
        held = [held[at] for at in rng.permutation(HELD).tolist()]
        drawn = int(rng.integers(10**4))
        if is_mix:
            credits = {f"s{n}": int(rng.integers(1 << 40)) for n in range(len(sources))}
            state = {"clock": drawn * WORKERS, "draws": drawn, "ended": []}
            stages["mix"] = StageState(state | {"schedule": {"credits": credits, "hand": []}}, {})
        state = {"drawn": drawn, "only_pass": None, "draining": False}
        stages["shuffle"] = StageState(state, {"held": held[100:]}, HELD - 100)
        return stages | {"bucket": StageState({}, {"held": held[:100]}, 100)}

    for rank in range(RANKS):
        readers = [reader(worker * RANKS + rank) for worker in range(WORKERS)]
        yield encode(fresh._replace(rank=rank, readers=readers))


def _load(job, path, world_size):
    """Times `load_state_dict`. Run it in a fresh process. The peak includes the list of states."""
    loader = wp.Loader(_chain(job), WORKERS, rank=7, world_size=world_size)
    loader.stats()  # lists the shards, which is not part of the measurement
    before = megabytes("VmRSS")
    with open(path) as lines:
        states = list(map(json.loads, lines))
    listed = megabytes("VmRSS")
    started, cpu = time.perf_counter(), time.process_time()
    loader.load_state_dict(states)
    times = time.perf_counter() - started, time.process_time() - cpu
    return *times, megabytes() - before, listed - before


def _saved_states(job):
    """Returns a file with one state on each line. It is kept between runs."""
    path = FOLDER / f"states-{digest(JOBS[job], RANKS, WORKERS, HELD)}.jsonl"
    if not path.exists():
        text = "".join(f"{json.dumps(state)}\n" for state in _states(job))
        path.write_text(text)
    return path


def elastic():
    cases = [(job, 1000) for job in JOBS]
    cases.append(("100,000 shards", RANKS))  # the same layout
    for job, ranks in cases:
        gc.disable()  # it would scan millions of addresses and find no cycle
        path = _saved_states(job)
        gc.enable()
        seconds, cpu, peak, listed = medians(_load, job, path, ranks)
        yield Row(
            f"Resuming {RANKS:,} x {WORKERS} readers on {ranks:,} ranks, {job}",
            f"{seconds:.1f} s, {peak:.0f} MB",
            f"{cpu:.1f} s of CPU; {listed:.0f} MB of that memory is the list of states",
        )


def _write_gzip_shard(path, samples):
    rng = random.Random(path.name)
    with tarfile.open(path, "w:gz", compresslevel=1) as archive:
        for number in range(samples):
            member = tarfile.TarInfo(f"{path.stem}{number}.bin")
            member.size = rng.randrange(1000, 3000)
            archive.addfile(member, io.BytesIO(rng.randbytes(member.size)))


def _times_read(server, size, new_ranks):
    """Yields for each new reader the bytes served to it, divided by the size of its shards."""
    source = wp.shards(f"{server.url}/{{a,b,c,d}}.tgz", passes=1)
    data = wds.DataPipeline(source, wp.split(), wp.read_tars(), wp.shuffle(5000))
    old = [wp.Loader(data, rank=rank, world_size=4) for rank in range(4)]
    for loader in old:
        list(islice(loader, 100))
    states = [loader.state_dict() for loader in old]
    time.sleep(0.5)  # lets the old loaders' requests finish
    for rank in range(new_ranks):
        loader = wp.Loader(data, rank=rank, world_size=new_ranks)
        loader.load_state_dict(states)
        sent = server.bytes_sent
        shards = {sample["__url__"] for sample in loader}
        yield (server.bytes_sent - sent) / (len(shards) * size)


def gzip():
    with tempfile.TemporaryDirectory() as folder, Files(folder) as server:
        for name in "abcd":
            path = Path(folder, f"{name}.tgz")
            _write_gzip_shard(path, 8000)
        for ranks in (1, 3):
            reads = list(_times_read(server, path.stat().st_size, ranks))
            yield Row(
                f"Resuming 4 readers of gzip shards on {ranks}, with 5,000 held each",
                f"{max(reads):.2f} reads of a shard",
                "bytes served to a reader for the rest of the pass, over the size of its shards",
            )
