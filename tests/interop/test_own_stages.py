"""Stages that users write either resume exactly, or cause an error that names them."""

import json
import pickle
import traceback
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import webdataset as wds
from torch.utils.data import DataLoader

import pipeline as wp
from examples.deduplicate import deduplicate
from examples.pack_tokens import pack_tokens
from examples.pair_up import pair_up
from pipeline.base.batch_address import real_samples, samples_at
from pipeline.checkpoint.stored import decode
from tests.support.breadth import LONG
from tests.support.chains import roll, tagged, write_everything
from tests.support.data import (
    TABLE,
    assert_balanced,
    fresh_keys,
    keys,
    plain,
    ranks,
    samples_of,
    take,
)
from tests.support.processes import ROOT
from tests.support.resuming import assert_resumes


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    write_everything(folder := tmp_path_factory.mktemp("everything"))
    return folder


def number(sample):
    return int(sample["__key__"].rpartition("-")[2])


def label(sample):
    return number(sample) % 5


def tokens(sample):
    return 1 + number(sample)


def with_content(sample, rng):
    """Gives samples 0 and 1 of each shard the same content, and all others unique content."""
    key = sample["__key__"]
    return sample | {"content": (key[:-1] + "0" if number(sample) == 1 else key).encode()}


EXAMPLES = {
    "deduplicate": deduplicate("content"),
    "pair_up": pair_up(label),
    "pack_tokens": pack_tokens(12, tokens),
}


def addresses(root, *stages, passes=None):
    return wds.DataPipeline(wp.shards(root / "a", passes=passes), wp.read_addresses(), *stages)


def late(root, *stages, passes=None):
    batches = wp.bucket(TABLE, global_batch_size=6)
    return addresses(root, wp.shuffle(9), batches, wp.split_batches(), *stages, passes=passes)


def placed(root, place, stage, passes=None):
    content = wp.map_samples(with_content)
    if place == "after the early split":
        return samples_of(root / "a", content, wp.shuffle(4), stage, wp.shuffle(3), passes=passes)
    if place == "before the early split":
        stages = (content, stage, wp.shuffle(2), wp.split(), wp.fetch(), wp.shuffle(3))
        return addresses(root, *stages, passes=passes)
    return late(root, wp.fetch(concurrency=4), content, stage, wp.decode_images(), passes=passes)


PLACES = ("after the early split", "before the early split", "after the late split")
EVERYWHERE = [(name, place) for name in EXAMPLES for place in PLACES]


def each_once(shift):
    """Pairs each example with one place. The three shifts together give all pairs."""
    if LONG:
        return EVERYWHERE
    return [(name, PLACES[(at + shift) % 3]) for at, name in enumerate(EXAMPLES)]


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_is_short_and_uses_public_names_alone(name):
    text = (ROOT / f"examples/{name}.py").read_text()
    assert len(text.splitlines()) < 30
    assert [line for line in text.splitlines() if "pipeline" in line] == ["import pipeline as wp"]


def test_the_examples_do_what_they_say(root):
    def run(name):
        data = samples_of(root / "a", wp.map_samples(with_content), EXAMPLES[name], passes=1)
        loader = wp.Loader(data)
        return list(loader), assert_balanced(loader)["dropped"]

    samples, dropped = run("deduplicate")
    assert len({sample["content"] for sample in samples}) == len(samples) == 36
    assert dropped == {"copy": 4}
    pairs, dropped = run("pair_up")
    assert all(label(one) == label(other) for one, other in pairs)
    assert (len(pairs), dropped) == (19, {"no mate": 2})
    batches, dropped = run("pack_tokens")
    totals = [sum(map(tokens, batch)) for batch in batches]
    assert max(totals) <= 12 and dropped == {"too long": 2} and len(keys(batches)) == 38
    assert all(t + tokens(b[0]) > 12 for t, b in zip(totals, batches[1:], strict=False))


@pytest.mark.parametrize(
    ("name", "place", "passes"),
    [(name, place, 1) for name, place in EVERYWHERE]
    + [(name, place, None) for name, place in each_once(0)],
)
def test_an_example_resumes_at_every_step(root, name, place, passes):
    data = placed(root, place, EXAMPLES[name], passes)
    if LONG:
        steps, every = 24, 1
    else:  # 24 steps reach the second epoch
        steps, every = (24, 2) if passes else (10, 1)
    assert_resumes(data, steps, every, rank=1, world_size=2)


@pytest.mark.parametrize(("name", "place"), each_once(1))
def test_an_example_resumes_at_every_step_with_workers(root, name, place):
    steps = 8 if LONG else 5
    wp.check_resume(placed(root, place, EXAMPLES[name]), steps, num_workers=2, rank=0, world_size=2)


@pytest.mark.parametrize(
    ("name", "place", "world_size", "workers"),
    [(name, place, 1, 0) for name, place in EVERYWHERE]
    # Only the pairer's counts depend on the new layout.
    + [(name, place, 3, 2) for name, place in EVERYWHERE if LONG or name == "pair_up"],
)
def test_an_example_loses_and_repeats_nothing_on_another_layout(
    root, name, place, world_size, workers
):
    data = placed(root, place, EXAMPLES[name], passes=3)
    old = ranks(data, 2, num_workers=2 if LONG or workers else 0)
    items = [take(loader, 3 + at) for at, loader in enumerate(old)]
    states = json.loads(json.dumps([loader.state_dict() for loader in old]))
    new, padding = ranks(data, world_size, num_workers=workers), 0
    for loader in new:
        loader.load_state_dict(states)
        padding += repeats_that_wait_in(loader)
        items.append(list(loader))
        assert assert_balanced(loader)["held"] == 0
    unbroken = list(wp.Loader(placed(root, place, wds.map(same), passes=3)))
    seen, arriving = Counter(fresh_keys(items)), Counter(fresh_keys(unbroken))
    missing = arriving - seen
    assert not seen - arriving
    if name == "deduplicate":
        assert all(key[-2:] in ("-0", "-1") for key in missing) and missing
        assert all(seen[f"a{shard}-0"] + seen[f"a{shard}-1"] >= 2 for shard in (0, 1, 3, 4))
    elif name == "pack_tokens":
        assert set(missing) == {"a1-12", "a1-13"}
    else:
        unpaired = [loader.stats()["dropped"].get("no mate", 0) for loader in new]
        assert len(keys(unbroken)) + padding - len(keys(items)) == sum(unpaired)


def repeats_that_wait_in(loader):
    """The late split fills up a global batch whose slices only some old ranks had held."""
    readers = decode(loader.state_dict())[0].readers
    waiting = [reader["split_batches"] for reader in readers if "split_batches" in reader]
    batches = [batch for own in waiting for batch in own.buffers["backlog"]]
    return sum(samples_at(batch) - len(real_samples(batch)) for batch in batches)


def same(item):
    return item


@pytest.mark.parametrize(("name", "place"), each_once(2))
def test_an_example_gives_the_same_items_under_a_plain_dataloader(root, name, place):
    data = placed(root, place, EXAMPLES[name], passes=1)
    found = DataLoader(data, batch_size=None, num_workers=2, collate_fn=same)
    assert plain(list(found)) == plain(list(wp.Loader(data, num_workers=2)))


class numbered(wp.Stage):
    """Has a state and changes samples, but defines neither merge_states nor restore_sample."""

    def run(self, items, context):
        for item in items:
            context.state["held"] = count = context.state.get("held", 0) + 1
            first = item[0] if isinstance(item, list) else item
            first["number"] = count
            yield item


class numbered_on(numbered):
    def merge_states(self, states):
        return {"held": sum(state.get("held", 0) for state in states)}


def test_each_worker_has_its_own_state_after_the_late_split(root):
    data = late(root, numbered_on())
    assert_resumes(data, 8, every=2 if LONG else 4, num_workers=3, rank=0, world_size=2)
    old, whole = ranks(data, 2, num_workers=3, steps=5), take(wp.Loader(data), 9)
    assert [[batch[0]["number"] for batch in loader] for loader in old] == [[1, 1, 1, 2, 2]] * 2
    new = wp.Loader(data, steps=4)
    new.load_state_dict([loader.state_dict() for loader in old])
    batches = list(new)
    assert keys(batches) == keys(whole[5:]) and batches[0][0]["number"] == 11
    with pytest.raises(wp.PipelineError, match="list of all ranks' states"):
        new.load_state_dict(old[0].state_dict())


def test_a_state_before_the_late_split_needs_no_merge_and_any_rank_has_it(root):
    ones = wp.Buckets([(8, 8)])
    data = addresses(root, wp.bucket(ones, global_batch_size=6), numbered(), wp.split_batches())
    old, new = wp.Loader(data, 2, steps=3, rank=1, world_size=2), wp.Loader(data, steps=2)
    list(old)
    new.load_state_dict(old.state_dict())
    assert [batch[0]["number"] for batch in new] == [4, 5]


def test_a_stage_with_a_state_and_no_merge_is_refused_on_another_layout(root):
    data = samples_of(root / "a", numbered())
    wp.check_resume(data, 6, rank=0, world_size=2)
    old = ranks(data, 2, steps=3)
    states = [(list(loader), loader.state_dict())[1] for loader in old]
    with pytest.raises(wp.PipelineError, match=r"numbered has a state.*merge_states"):
        wp.Loader(data).load_state_dict(states)


@pytest.mark.parametrize(
    "holder",
    [wp.shuffle(3), wp.bucket(TABLE, 2), EXAMPLES["pair_up"]],
    ids=["shuffle", "bucket", "own"],
)
def test_a_stage_that_cannot_restore_is_refused_before_a_buffer(root, holder):
    loader = wp.Loader(samples_of(root / "a", numbered(), wds.map(tagged), holder), steps=3)
    assert len(list(loader)) == 3
    with pytest.raises(wp.PipelineError, match=r"numbered cannot restore.*restore_sample"):
        loader.state_dict()


@dataclass(frozen=True)
class shout(wp.Stage):
    """Has attributes named like those of built-in stages, and does not call Stage's `__init__`."""

    kind: str = "txt"
    traits: int = 2

    def run(self, items, context):
        return map(self.restore_sample, items)

    def restore_sample(self, sample):
        return sample | {self.kind: sample[self.kind].upper() * self.traits}


def test_a_buffer_gets_back_what_the_stages_before_it_made(root):
    stage = pickle.loads(pickle.dumps(shout()))
    data = samples_of(root / "a", stage, wp.map_samples(roll), stage, wp.shuffle(7))
    assert_resumes(data, 10)
    assert take(data, 1)[0]["txt"].count(b"CAPTION") == 4
    assert wp.survey(data, 30) == wp.survey(samples_of(root / "a"), 30)
    assert [name for name in dir(wp.Stage()) if not name.startswith("__")] == [
        *("merge_states", "restore_sample", "run")
    ]


def stage_of(run):
    return type(run.__name__, (wp.Stage,), {"run": lambda self, *given: run(*given)})()


def own_list(items, context):
    held = []
    for item in items:
        held.append(item)
        if len(held) > 2:
            yield held.pop(0)


def uncounted(items, context):
    return (sample for sample in items if number(sample) % 2)


def changed_first(items, context):
    held = context.buffer("held")
    for item in items:
        held.append(item | {"length": len(item["txt"])})
        if len(held) > 2:
            yield held.pop(0)


def buffered_too_late(items, context):
    held = context.buffer("held")
    for sample in items:
        if len(held) == 2:
            yield torch.tensor([number(held.pop()), number(held.pop())])
        held.append(sample)


def two_crops(items, context):
    for sample in items:
        yield sample | {"side": "left"}
        yield sample | {"side": "right"}


def odd_state(items, context):
    context.state["seen"] = {1: (2, 3)}
    yield from items


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (own_list, r"has taken 2 sample\(s\) that it has not yielded"),
        (uncounted, r"has taken.*context\.drop"),
        (changed_first, "changes samples before it puts them in a buffer"),
        (buffered_too_late, "keeps a sample in a variable"),
        (two_crops, "keeps a sample in a variable"),
        (odd_state, "has a state that JSON would change"),
    ],
)
def test_a_stage_that_would_resume_wrongly_is_refused_by_name(root, run, message):
    loader = wp.Loader(samples_of(root / "a", stage_of(run)), steps=5)
    assert len(list(loader)) == 5
    assert_balanced(loader)
    with pytest.raises(wp.PipelineError, match=f"{run.__name__} {message}"):
        loader.state_dict()


def joined(items, context):
    """Three samples become one tensor."""
    held = context.buffer("reservoir")
    for sample in items:
        held.append(sample)
        if len(held) == 3:
            assert [*held][1:] == held[1:] and held[-1] is sample
            yield torch.tensor([number(held.pop(0)) for _ in range(3)])


def twice(items, context):
    held = context.buffer("backlog")
    if held:
        yield held.pop()
    for sample in items:
        held.append(sample)
        yield dict(sample)
        yield held.pop()


def test_stats_balance_whatever_a_stage_yields(root):
    data = samples_of(root / "a", stage_of(joined), passes=1)
    assert_resumes(data, 16)
    loader = wp.Loader(data)
    assert len(list(loader)) == 13
    stats = assert_balanced(loader)
    assert (stats["delivered"], stats["dropped"]) == (39, {"epoch ended": 1})
    data = samples_of(root / "a", stage_of(twice), passes=1)
    assert_resumes(data, 6)
    loader = wp.Loader(data)
    assert len(list(loader)) == 80 and assert_balanced(loader)["repeated"] == 40


def test_a_stage_may_not_drop_after_a_synchronised_bucket(root):
    samples = samples_of(root / "a", wp.map_samples(with_content))
    data = samples.compose(wp.bucket(TABLE, 4, wp.survey(samples)), EXAMPLES["deduplicate"])
    with pytest.raises(wp.PipelineError, match=r"deduplicate drops samples after a synchronised"):
        take(wp.Loader(data, rank=0, world_size=2), 40)


def test_a_stage_that_drops_everything_is_an_error_and_no_hang(root):
    with pytest.raises(wp.PipelineError, match="pack_tokens drops everything"):
        take(wp.Loader(samples_of(root / "b", pack_tokens(0, tokens))), 1)


def test_an_error_in_a_stage_names_the_sample(root):
    with pytest.raises(KeyError) as caught:
        take(wp.Loader(samples_of(root / "a", deduplicate("png"))), 1)
    told = [*caught.value.args, *getattr(caught.value, "__notes__", ())]
    assert "in deduplicate, on sample 'a" in str(told)


def test_an_errors_own_message_is_printed_first_and_the_sample_below_it(root):
    def fail(sample):
        raise ValueError("as planned")

    with pytest.raises(ValueError) as caught:
        take(wp.Loader(samples_of(root / "a", wds.map(fail))), 1)
    printed = "".join(traceback.format_exception_only(caught.value))
    assert printed.startswith("ValueError: as planned\nRaised in wds.map, on sample 'a")


def test_states_of_their_own_cannot_become_one_shared_state(root):
    loader = wp.Loader(late(root, EXAMPLES["pair_up"]), steps=2)
    list(loader)
    with pytest.raises(wp.PipelineError, match="The split cannot change"):
        wp.Loader(late(root)).load_state_dict(loader.state_dict(), strict=False)


def breaks_threes(sample, rng):
    if number(sample) == 3:
        raise wp.BrokenSample("it is a three")
    return sample


def test_a_broken_sample_is_dropped_or_stood_in_for(root, caplog):
    alone = wp.Loader(samples_of(root / "a", wp.map_samples(breaks_threes), passes=1))
    assert len(list(alone)) == 36 and assert_balanced(alone)["dropped"] == {"broken": 4}
    assert "Left out sample 'a0-3'" in caplog.text
    stages = wp.bucket(wp.Buckets([(8, 8)]), 8), wp.map_samples(breaks_threes), wp.collate()
    batches = list(wp.Loader(samples_of(root / "a", *stages, passes=1)))
    assert [len(batch["txt"]) for batch in batches] == [8] * 5
    assert sum(batch["__filler__"].sum() for batch in batches) == 4


class forgetful(wp.Stage):
    def run(self, items, context):
        for count, sample in enumerate(items):
            yield sample | {"extra": {"is_fourth": np.array([np.nan, count == 3])}}


def test_check_resume_names_the_first_step_and_field_that_differ(root):
    message = r"resume at step 1, step 3 differs: item\['extra'\]\['is_fourth'\] is array"
    with pytest.raises(wp.PipelineError, match=message):
        wp.check_resume(samples_of(root / "a", forgetful()), steps=6)
    rng = np.random.default_rng(0)
    noisy = wds.map(lambda batch: batch | {"image": batch["image"] + rng.random()})
    job = samples_of(root / "a", wp.bucket(TABLE, 2), wp.decode_images(), wp.collate(), passes=1)
    with pytest.raises(wp.PipelineError, match=r"step 0, step 0 differs: item\['image'\]"):
        wp.check_resume(job.compose(noisy), steps=2)


def of_all_types(sample):
    nan = float("nan")
    more = {"half": torch.full((2, 3), nan, dtype=torch.bfloat16).T, "scalar": torch.tensor(1)}
    return sample | more | {"nan": nan, "object": forgetful(), "set": {1}, "none": None}


def test_check_resume_passes_equal_values_of_any_type(root):
    data = samples_of(root / "b", wds.decode("pil"), wds.map(of_all_types), passes=1)
    assert wp.check_resume(data, steps=15) is None


@dataclass
class Features:
    values: torch.Tensor


@pytest.mark.parametrize(
    ("make", "path"),
    [
        (lambda n: Features(torch.full((2,), n)), r"item\.values is"),
        (lambda n: np.array([f"caption {n}"], dtype=object), r"item\[0\] is"),
        (lambda n: torch.full((2, 3), n)[:1, 0], "item is"),
    ],
    ids=["dataclass", "objects", "one strided element"],
)
def test_check_resume_compares_by_content(root, make, path):
    samples, calls = samples_of(root / "a"), iter(range(100))
    wp.check_resume(samples.compose(wds.map(lambda sample: make(number(sample)))), steps=2)
    with pytest.raises(wp.PipelineError, match=path):
        wp.check_resume(samples.compose(wds.map(lambda sample: make(next(calls)))), steps=2)


def test_an_observed_value_must_be_finite(root):
    def observes_nan(items, context):
        context.observe("score", -1)
        context.observe("score", float("nan"))
        yield from items

    with pytest.raises(wp.PipelineError, match="score must be a finite number, not nan"):
        take(wp.Loader(samples_of(root / "a", stage_of(observes_nan))), 1)


def test_after_close_a_stage_that_cannot_resume_starts_a_new_epoch(root):
    """Continuing in the middle of the epoch would lose the samples that the stage holds."""
    data = samples_of(root / "a", stage_of(own_list))
    loader, later = wp.Loader(data, steps=4), wp.Loader(data, steps=4)
    list(loader)
    loader.close()
    later.set_epoch(1)
    assert keys(loader) == keys(later)
    assert assert_balanced(loader)["dropped"] == {"epoch ended": 2}


class late_filter(wp.Stage):
    """Holds shards, and drops 001.tar only as it leaves the buffer."""

    def run(self, shards, context):
        held = context.buffer("held")
        for shard in shards:
            held.append(shard)
            if len(held) > 3 and not (oldest := held.pop(0))["url"].endswith("001.tar"):
                yield oldest
        while held:
            if not (oldest := held.pop(0))["url"].endswith("001.tar"):
                yield oldest

    def restore_sample(self, shard):
        return shard


def test_held_shards_go_through_a_users_stage_again_on_another_layout(root):
    stages = wp.split(), wp.shuffle(2), late_filter(), wp.read_tars(interleave=1)
    data = wds.DataPipeline(wp.shards(root / "a", passes=4), *stages)
    assert_resumes(data, 6, rank=0, world_size=2)
    old, new = ranks(data, 2, steps=2), wp.Loader(data)
    seen = keys(map(list, old))
    new.load_state_dict([loader.state_dict() for loader in old])
    assert Counter(seen + keys(new)) == Counter(keys(wp.Loader(data)))
