"""Resuming from many ranks' states: which reader gets what, and how few states are decoded."""

import base64
import json
import random
import tracemalloc
import zlib
from collections import Counter, defaultdict
from itertools import chain

import pytest
import webdataset as wds

import pipeline as wp
from pipeline.base.batch_address import BatchAddress, Marked
from pipeline.base.sample import BUCKET, REPEAT, ShardPass, ShardSlice
from pipeline.checkpoint import stored, stored_buffers
from pipeline.checkpoint.stored import decode, encode
from pipeline.runtime.context import StageState
from tests.support.breadth import LONG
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


def sent_back(by_rank):
    """Returns all addresses that must re-enter the chain, by the buffer that takes them."""
    work = defaultdict(Counter)
    for old in chain.from_iterable(by_rank):
        for name, held in chain.from_iterable(own.items() for own in old.values()):
            for item in held:
                for address, marks in item.members if name == "user:x" else [(item, {})]:
                    to = "mix", f"backlog:{address[0].source}"
                    if isinstance(address, ShardSlice):
                        to = f"{address[0].source}/read_tars", "waiting"
                    if name != "reservoir" and address[0].source != "gone" and REPEAT not in marks:
                        work[to][address] += 1
    return work


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(40 if LONG else 12))
def test_each_held_address_goes_to_one_new_reader_in_reading_order(data, seed):
    rng = random.Random(seed)
    shards, start = rng.choice([1, 3, 200]), rng.choice([0, 1 << 34, 1 << 40])
    by_rank = [
        [random_buffers(rng, shards, start) for _ in range(seed % 3 + 1)]
        for _ in range(rng.randint(1, 7))
    ]
    states = list(states_of(data, by_rank))
    rng.shuffle(states)
    world_size = rng.choice([size for size in (1, 2, 5, 11) if size != len(states)])
    workers, found = rng.randint(1, 3), defaultdict(Counter)
    for rank in range(world_size):
        for reader in assigned(data, states, rank, world_size, workers):
            for to, addresses in reader.items():
                assert addresses == sorted(
                    addresses, key=lambda a: (a[0].pass_number, a[0].uid, *a[1:])
                )
                if addresses:
                    found[to].update(addresses)
    assert found == sent_back(by_rank)


def shares(data, by_rank, world_size, workers):
    """Returns how many items each new reader gets."""
    states, sizes = list(states_of(data, by_rank)), []
    for rank in range(world_size):
        for reader in assigned(data, states, rank, world_size, workers):
            sizes.append(sum(map(len, reader.values())))
    return sizes


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_shares_are_even_however_the_old_readers_held_the_items(data):
    by_rank = [held_by(0, range(600)), held_by(1, []), held_by(2, range(6))]
    assert shares(data, by_rank, 2, 3) == [101] * 6

    def one_shard(source, number):
        return [ShardSlice(ShardPass(source, (f"{number}.tar",), 0))]

    reader = {
        f"{source}/read_tars": {"open": one_shard(source, 0), "waiting": one_shard(source, 1)}
        for source in "ab"
    }
    assert shares(data, [[reader]], 4, 0) == [1] * 4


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
def test_a_rank_parses_only_the_buffers_in_its_slice(data, shards, decoded, monkeypatch):
    by_rank = [held_by(rank % shards, range(rank, 50_000, 50)) for rank in range(50)]
    states, loader = list(states_of(data, by_rank)), wp.Loader(data, rank=20, world_size=49)
    loader.load_state_dict(states)  # warm up, because some modules are imported lazily
    decoded.clear()
    parsed, parse = [], stored_buffers._parsed

    def noting(*given):
        addresses = parse(*given)
        parsed.append(len(addresses))
        return addresses

    monkeypatch.setattr(stored_buffers, "_parsed", noting)
    tracemalloc.start()
    loader.load_state_dict(states)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 30 * 50_000  # a tuple of four takes 72 bytes without its numbers
    assert parsed == [1000, 1000]  # this rank's share lies in two old buffers
    assert len(decoded) <= 1 + 50 + 1 + 2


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
def test_damaged_columns_are_refused(data, columns, buffer, world_size):
    (state,) = states_of(data, [held_by(0, [0])])
    sound = '"held":[[0],[0],[4096],[0]]'
    state = rewritten(state, lambda body: body.replace(sound, f'"{buffer}":[{columns}]'))
    with pytest.raises(wp.PipelineError, match="is damaged"):
        wp.Loader(data, rank=0, world_size=world_size).load_state_dict([state])
