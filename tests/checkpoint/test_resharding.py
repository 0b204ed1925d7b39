"""Resuming from many ranks' states: which reader gets what, and how few states are decoded."""

import base64
import json
import random
import tracemalloc
import zlib
from collections import defaultdict

import pytest
import webdataset as wds

import pipeline as wp
from pipeline.base.batch_address import BatchAddress, Marked
from pipeline.base.sample import BUCKET, REPEAT, ShardPass, ShardSlice
from pipeline.checkpoint import stored
from pipeline.checkpoint.stored import decode, encode
from pipeline.runtime.context import StageState
from tests.support.data import ranks, samples_of, take, write_shards


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    write_shards(folder := tmp_path_factory.mktemp("shards"), [9] * 5)
    return wds.DataPipeline(wp.mix({name: samples_of(folder) for name in "ab"}), wp.shuffle(6))


def states_of(data, by_rank):
    """Yields a fresh state for each rank, in which the workers hold the given buffers."""
    loader = wp.Loader(data, len(by_rank[0]), rank=0, world_size=len(by_rank))
    (fresh,) = decode(loader.state_dict())
    for rank, workers in enumerate(by_rank):
        readers = [{name: StageState({}, own[name]) for name in own} for own in workers]
        yield encode(fresh._replace(rank=rank, readers=readers))


def assigned(data, states, rank, world_size, workers):
    loader = wp.Loader(data, workers, rank=rank, world_size=world_size)
    loader.load_state_dict(states)
    return [
        {(name, b): list(held) for name, own in reader.items() for b, held in own.buffers.items()}
        for reader in decode(loader.state_dict())[0].readers
    ]


def random_buffers(rng, shards, start):
    def shard(source):
        # Two versions of a shard have the same sort key, which tests how ties are broken.
        return ShardPass(source, (f"{rng.randrange(shards)}.tar",), rng.randrange(2), 9, tag)

    def sample():
        where = start + rng.randrange(30) * 512, rng.choice([512, 1024]), rng.choice([-1, 1 << 40])
        return shard(rng.choice(["a", "a", "b", "gone"])), *where

    def batch():
        marks = [{BUCKET: (8, 8)}, {BUCKET: (8, 8)}, {BUCKET: (8, 8), REPEAT: 1}]
        return BatchAddress(tuple(Marked(sample(), rng.choice(marks)) for _ in range(2)))

    def part(source):
        offset, first = rng.choice([(0, 0), (start, -1), (start + 512, 1 << 40)])
        return ShardSlice(shard(source), offset, first, rng.randrange(3), 3)

    def some(make, most, *arguments):
        return [make(*arguments) for _ in range(rng.choice([0, rng.randint(1, most)]))]

    tag = rng.choice("xy")
    stages = [
        (f"{name}/read_tars", {"open": some(part, 4, name), "waiting": some(part, 4, name)})
        for name in "ab"
    ]
    held = {"held": some(sample, 60), "user:x": some(batch, 4), "reservoir": some(sample, 4)}
    return dict(rng.sample([*stages, ("shuffle", held)], 3))


def assigned_by_sorting(by_rank, rank, world_size, workers):
    """The reference: gathers all addresses, sorts them, and cuts the list into shares."""
    work = defaultdict(list)
    for old in (old for worker in zip(*by_rank, strict=True) for old in worker):
        for name, item in (
            (name, item) for own in old.values() for name, held in own.items() for item in held
        ):
            for address, marks in item.members if name == "user:x" else [(item, {})]:
                if name != "reservoir" and address[0].source != "gone":
                    to = "mix", f"backlog:{address[0].source}"
                    if isinstance(address, ShardSlice):
                        to = f"{address[0].source}/read_tars", "waiting"
                    work[to] += [address] * (REPEAT not in marks)
    readers, count = [{} for _ in range(workers)], workers * world_size
    for shift, (to, addresses) in enumerate(work.items()):
        addresses.sort(key=lambda a: (a[0].pass_number, a[0].uid, *a[1:]))
        for worker, reader in enumerate(readers):
            n, total = (worker * world_size + rank + shift) % count, len(addresses)
            run = slice(total * n // count, total * (n + 1) // count)
            reader[to] = addresses[slice(n, None, count) if to[1] == "waiting" else run]
    return readers


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(40))
def test_each_reader_gets_what_sorting_all_addresses_would_give_it(data, seed):
    rng = random.Random(seed)
    # From 2**40 on, a census's float32 offsets are equal for all of these samples.
    shards, start, workers = (
        rng.choice([1, 3, 200]),
        rng.choice([0, 1 << 34, 1 << 40]),
        seed % 3 + 1,
    )
    by_rank = [
        [random_buffers(rng, shards, start) for _ in range(workers)]
        for _ in range(rng.randint(1, 7))
    ]
    states = list(states_of(data, by_rank))
    rng.shuffle(states)
    world_size = rng.choice([size for size in (1, 2, 5, 300) if size != len(states)])
    for rank in rng.sample(range(world_size), min(world_size, 3)):
        layout = rank, world_size, rng.randint(1, 3)
        assert assigned(data, states, *layout) == assigned_by_sorting(by_rank, *layout)


@pytest.fixture
def decoded(monkeypatch):
    """A list that records the rank of each state that is decoded."""
    seen, real = [], stored._decoded
    monkeypatch.setattr(stored, "_decoded", lambda *given: seen.append(given[0]) or real(*given))
    return seen


def held_by(shard, numbers):
    shard_pass = ShardPass("a", (f"{shard}.tar",), 0)
    return [{"shuffle": {"held": [(shard_pass, n * 4096, 4096, n) for n in numbers]}}]


@pytest.mark.parametrize("shards", [1, 50])
def test_a_rank_never_holds_all_addresses(data, shards, decoded):
    by_rank = [held_by(rank % shards, range(rank, 100_000, 50)) for rank in range(50)]
    states, loader = list(states_of(data, by_rank)), wp.Loader(data, rank=20, world_size=49)
    loader.load_state_dict(states)  # warm up, because numpy imports some modules lazily
    decoded.clear()
    tracemalloc.start()
    loader.load_state_dict(states)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 30 * 100_000  # a tuple of four takes 72 bytes without its numbers
    assert shards == 1 or len(decoded) <= 1 + 50 + 2  # this rank's share lies in two shards


def saved(data, world_size):
    loaders = ranks(data, world_size)
    for loader in loaders:
        take(loader, 3)
    return [loader.state_dict() for loader in loaders]


@pytest.mark.parametrize("strict", [True, False])
def test_on_the_same_layout_a_rank_decodes_only_its_own_state(data, decoded, strict):
    states = saved(data, 4)
    wp.Loader(data, rank=2, world_size=4).load_state_dict(states, strict)
    assert decoded == [2]


def rewritten(state, change):
    """Returns the state with `change` applied to its JSON, and a matching checksum."""
    (marker, version), (key, text) = state.items()
    body = zlib.decompress(base64.b64decode(text.partition(":")[2])).decode()
    assert change(body) != body
    text = base64.b64encode(zlib.compress(change(body).encode())).decode()
    return {marker: version, key: f"{stored._digest(text)}:{text}"}


@pytest.mark.parametrize("world_size", [3, 2], ids=["same layout", "another"])
def test_a_list_that_is_not_whole_or_not_of_one_run_is_refused(data, world_size):
    zero, one, two = saved(data, 3)
    for last, message in (
        (one, r"lacks the states of ranks \[2\]"),
        (saved(data, 4)[2], "from different runs: their world_size differs"),
        (
            saved(data.compose(wp.shuffle(2)), 3)[2],
            "from different runs: their fingerprint differs",
        ),
        (two | {"rank_2": two["rank_2"][:-9]}, "rank_2 is damaged: its checksum"),
        (two | {"rank_2": one["rank_1"]}, "rank_2 is damaged"),
        (two | {"rank_two": two["rank_2"]}, "rank_two is damaged"),
    ):
        with pytest.raises(wp.PipelineError, match=message):
            wp.Loader(data, rank=0, world_size=world_size).load_state_dict([zero, one, last])


def test_ranks_with_unequal_numbers_of_workers_are_refused_on_a_new_layout(data):
    states = [wp.Loader(data, 1 + rank, rank=rank, world_size=2).state_dict() for rank in (0, 1)]
    with pytest.raises(wp.PipelineError, match="from different runs: their num_workers differs"):
        wp.Loader(data).load_state_dict(states)


def test_a_state_may_be_any_json(data):
    states = saved(data, 2)
    spaced = [rewritten(state, lambda body: json.dumps(json.loads(body))) for state in states]
    for layout in ((1, 2, 0), (1, 3, 0)):
        assert assigned(data, spaced, *layout) == assigned(data, states, *layout)


@pytest.mark.parametrize("world_size", [1, 2], ids=["same layout", "another"])
@pytest.mark.parametrize("buffer", ["held", "other"])
@pytest.mark.parametrize(
    "columns",
    [
        *("[0,1],[0,9],[9,9],[0,1]", "[0,0],[0],[9,9],[0,1]", "[0,0],[0,9],[9,9],[0]"),
        *("[0,0],[0,9.5],[9,9],[0,1]", "[0,0],[0,9],[9,null],[0,1]", '[0,0],[0,"9"],[9,9],[0,1]'),
        *("[0,0],[0,9],[9,9]", "[0,0],[0,9],[9,[9]],[0,1]", ",".join(["[0]"] * 20)),
        "[0,-1.5],[0,-1.5],[9,-1.5],[0,-1.5]",
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # older numpy warns about these
def test_damaged_columns_are_refused(data, columns, buffer, world_size):
    (state,) = states_of(data, [held_by(0, [0])])
    sound = '"held":[[0],[0],[4096],[0]]'
    state = rewritten(state, lambda body: body.replace(sound, f'"{buffer}":[{columns}]'))
    with pytest.raises(wp.PipelineError, match="is damaged"):
        wp.Loader(data, rank=0, world_size=world_size).load_state_dict([state])
