import json
import pickle
from functools import cache
from itertools import islice

import pytest
import torch
import webdataset as wds
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline as wp
from pipeline.chain.links import all_links
from pipeline.checkpoint.stored import decode
from pipeline.interop.linking import link_up, stages_of
from tests.support.breadth import LONG
from tests.support.chains import NAMES as IMAGE_CHAINS
from tests.support.chains import chains as image_chains
from tests.support.chains import is_not_third, roll, tagged, write_everything
from tests.support.clips import CLIP_CHAINS, clip_chains, write_clips
from tests.support.data import TABLE, keys, samples_of, take, write_index, write_shards
from tests.support.golden import scepter_job
from tests.support.jobs import JOB_CHAINS, job_chains, write_jobs
from tests.support.parts import PART_CHAINS, part_chains, write_parts
from tests.support.resuming import assert_resumes
from tests.support.s3 import SECRET
from tests.support.servers import Files


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    write_everything(folder := tmp_path_factory.mktemp("everything"))
    write_clips(folder / "clips", [9, 14, 7])
    write_index(folder / "clips")
    write_jobs(folder)
    write_parts(folder)
    return folder


NAMES = (*IMAGE_CHAINS, *CLIP_CHAINS, *JOB_CHAINS, *PART_CHAINS)


@cache
def chains(root, passes=None):
    makers = image_chains, clip_chains, job_chains, part_chains
    return {name: data for make in makers for name, data in make(root, passes).items()}


def test_the_list_of_chains_is_whole(root):
    """Every public stage is in some chain that these tests run."""
    built = chains(root)
    links = [link for name in NAMES for link in all_links(link_up(stages_of(built[name])))]
    used = {type(getattr(link.stage, "stage", link.stage)) for link in links}
    unused = {name for name in wp.__all__ if getattr(wp, name) not in used}
    assert unused == {
        *("Buckets", "Loader", "PipelineError", "Survey", "survey", "weights_by_size"),
        *("BrokenSample", "Stage", "check_resume", "size_of", "count", "dry_run", "write"),
        "StageContext",
        "scepter_mix",  # a function that builds a mix
    }
    assert set(built) == set(NAMES)


def test_a_scepter_mix_resumes_at_every_step(root, monkeypatch):
    monkeypatch.chdir(root)
    assert_resumes(scepter_job(), 28, 1 if LONG else 2, rank=1, world_size=2)


@pytest.mark.parametrize("passes", [None, 1], ids=["endless", "epochs"])
@pytest.mark.parametrize("name", NAMES)
def test_every_stage_resumes_at_every_step(root, name, passes):
    every = 5 if passes is None else 3  # more often where epochs end
    assert_resumes(chains(root, passes)[name], 28, 1 if LONG else every, rank=1, world_size=2)


@pytest.mark.parametrize(
    ("name", "passes", "options"),
    [
        ("whole job", 1, {"num_workers": 3}),
        ("sync", None, {"num_workers": 2, "prefetch_factor": 4, "steps": 5}),
        ("mix of batches", 1, {"num_workers": 2, "persistent_workers": True}),
        ("late mix", 1, {"num_workers": 3}),
    ],
)
def test_workers_resume_in_their_turn(root, name, passes, options):
    assert_resumes(chains(root, passes)[name], 20, every=2 if LONG else 5, **options)


PER_SAMPLE = st.one_of(
    st.builds(wp.shuffle, st.integers(1, 30), st.integers(0, 9)),
    st.sampled_from([wp.map_samples(roll), wds.select(is_not_third), wds.map(tagged)]),
)


@settings(max_examples=15 if LONG else 4)
@given(st.data())
def test_random_chains_resume(root, choose):
    def source(depth):
        stages = choose.draw(st.lists(PER_SAMPLE, max_size=3))
        if depth and choose.draw(st.booleans()):
            strategy = choose.draw(st.sampled_from(["weighted", "random", "turn"]))
            on_end = choose.draw(st.sampled_from(["continue", "stop", "restart"]))
            mix = wp.mix(
                {name: source(depth - 1) for name in "xy"},
                {"x": 1, "y": 2.5},
                strategy,
                on_end=on_end,
            )
            return wds.DataPipeline(mix, *stages)
        folder = root / choose.draw(st.sampled_from(["a", "b", "gz"]))
        return samples_of(folder, *stages, passes=choose.draw(st.sampled_from([None, 1, 2])))

    samples, size = source(2), choose.draw(st.integers(1, 4))
    sync = wp.survey(samples, n=40) if choose.draw(st.booleans()) else None
    data = samples.compose(wp.bucket(TABLE, size, sync, buffer=choose.draw(st.integers(4, 12))))
    assert_resumes(data, 14, rank=0, world_size=choose.draw(st.integers(1, 3)))


def test_steps_give_the_remainder_and_set_epoch_keeps_the_state(root):
    for passes, steps, remainder in ((None, 7, 4), (1, None, 37)):
        data = chains(root, passes)["read_tars"]
        unbroken, resumed = (wp.Loader(data, steps=steps) for _ in range(2))
        list(unbroken)
        take(stream := iter(unbroken), 3)
        resumed.load_state_dict(unbroken.state_dict())
        resumed.set_epoch(1)
        assert keys(resumed) == (rest := keys(stream)) and len(rest) == remainder
        assert keys(resumed) == keys(unbroken)


def test_a_state_is_small_plain_and_without_bytes_or_secrets(tmp_path, s3):
    write_shards(tmp_path / "data", [30] * 60)
    data = samples_of(
        s3.new_bucket(tmp_path / "data"), wp.shuffle(1500), wp.bucket(TABLE, 8), storage=s3.storage
    )
    loader = wp.Loader(data)
    take(stream := iter(loader), 3)
    state = loader.state_dict()
    assert len(json.dumps(state)) <= 32 * loader.stats()["held"] and loader.stats()["held"] >= 1500
    torch.save(state, tmp_path / "state.pt")
    resumed = wp.Loader(data)
    resumed.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    assert keys(batches := take(resumed, 3)) == keys(take(stream, 3))
    assert SECRET not in repr(
        (*decode(state), batches, data.pipeline)
    ) and SECRET.encode() not in pickle.dumps(batches)
    assert "caption" not in repr(list(decode(state)))


def test_resuming_reads_only_what_was_buffered_with_neighbours_joined(tmp_path):
    write_shards(tmp_path, [400], padding=5000)
    with Files(tmp_path) as server:
        data = samples_of(f"{server.url}/000.tar", wp.shuffle(20))
        for step in (380, 4 * 400 + 380):
            loader, resumed = wp.Loader(data), wp.Loader(data)
            take(stream := iter(loader), step - 20)
            resumed.load_state_dict(loader.state_dict())
            expected = keys(take(stream, 1))
            stream.close()
            requests, sent = len(server.gets()), server.bytes_sent
            assert keys(take(resumed, 1)) == expected
            assert len(server.gets()) - requests < 15
            assert server.bytes_sent - sent < (tmp_path / "000.tar").stat().st_size / 2


def backwards(batch):
    return batch[::-1]


def only_text(sample):
    return {"txt": sample["txt"]}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda url: samples_of(url, wds.shuffle(5)), r"wds\.shuffle .*Use shuffle\(\)"),
        (
            lambda url: wds.DataPipeline(wds.SimpleShardList([url]), wp.read_tars()),
            r"SimpleShardList.*shards\(\)",
        ),
        (lambda url: samples_of(f"pipe:cat {url}"), "shards has a pipe:"),
        (
            lambda url: samples_of(url, wds.map(only_text), wp.shuffle(5)),
            r"shuffle holds.*map_samples",
        ),
        (
            lambda url: samples_of(url, wp.bucket(TABLE, 2), wds.map(backwards), wp.shuffle(2)),
            r"shuffle holds.*wds\.map works on whole batches.*map_samples",
        ),
    ],
)
def test_what_cannot_resume_is_named_with_its_fix(root, build, message):
    loader = wp.Loader(build(str(root / "a/000.tar")), steps=2)
    assert len(list(loader)) == 2
    with pytest.raises(wp.PipelineError, match=message):
        loader.state_dict()


def job(folder, seed=0, table=TABLE):
    return samples_of(folder, wp.shuffle(8, seed), wp.bucket(table, 2))


def state_of(loader):
    list(islice(loader, 3))
    return loader.state_dict()


def test_a_state_that_does_not_fit_is_refused_with_what_differs(folder):
    state = state_of(wp.Loader(job(folder), rank=0, world_size=2))
    text = state["rank_0"]
    for data, rank, given_state, message in (
        (job(folder / "00[0-3].tar"), 0, state, "shards: entries was '6 .* is '4 "),
        (job(folder, seed=1), 0, state, "shuffle: seed was 0 and is 1"),
        (job(folder, table=wp.Buckets([(8, 8)])), 0, state, "bucket: buckets was"),
        (job(folder).compose(wp.collate()), 0, state, "collate is new"),
        (job(folder), 1, state, "from rank 0 of 2.*this is rank 1"),
        (job(folder), 0, state | {"rank_0": text[:99] + text[100:]}, "damaged"),
        (job(folder), 0, state | {"wds_pipeline_state": 4}, "format 4.*Upgrade"),
        (job(folder), 0, {"model": 1}, "not a Loader's"),
    ):
        with pytest.raises(wp.PipelineError, match=message):
            wp.Loader(data, rank=rank, world_size=2).load_state_dict(given_state)


def test_a_different_survey_is_a_different_chain(folder):
    def synced(n):
        return wp.Loader(samples_of(folder, wp.bucket(TABLE, 2, wp.survey(samples_of(folder), n))))

    with pytest.raises(wp.PipelineError, match="bucket: survey was"):
        synced(20).load_state_dict(state_of(synced(30)))


def test_a_replaced_shard_is_refused(tmp_path):
    write_shards(tmp_path, [30])
    state = state_of(wp.Loader(job(tmp_path)))
    path = tmp_path / "000.tar"
    path.write_bytes(path.read_bytes().replace(b"caption", b"CAPTION"))
    loader = wp.Loader(job(tmp_path))
    loader.load_state_dict(state)
    with pytest.raises(wp.PipelineError, match=r"000\.tar was replaced.*strict=False"):
        take(loader, 1)
