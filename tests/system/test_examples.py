"""The examples and notebooks, run as their docstrings say."""

import os
import re
import shutil
import signal
import sys
from collections import defaultdict
from importlib import import_module
from statistics import fmean
from unittest.mock import patch

import nbformat
import pytest
import torch
from nbclient import NotebookClient

import pipeline as wp
from examples import common
from tests.support.data import in_order, keys, ranks, take
from tests.support.ports import free_port
from tests.support.processes import ROOT, environment, new_python, torchrun


@pytest.fixture
def example(scratch_folder):
    def example(name, *arguments, processes=None):
        program = [f"examples/{name}.py", *arguments]
        launch = torchrun(*program, ranks=processes) if processes else program
        hub = {"HF_HUB_OFFLINE": "1", "HF_ENDPOINT": "http://127.0.0.1:1", "HF_TOKEN": "dummy"}
        return new_python(*launch, TMPDIR=str(scratch_folder), MASTER_PORT=str(free_port()), **hub)

    return example


LOG_LINE = re.compile(r"rank (\d) step (\d+) size (\S+) first (\S+) loss ([\d.]+)")


def logged(printed):
    """Parses an example's log into {(rank, step): (size, first key, loss)}."""
    lines = LOG_LINE.findall(printed)
    return {
        (int(rank), int(step)): (size, key, float(loss)) for rank, step, size, key, loss in lines
    }


def assert_unbroken(seen, steps, data=common.training_data):
    """Asserts that both ranks got the same batches as in a run without a restart."""
    expected = {
        (rank, step): ("x".join(map(str, batch["__bucket__"])), batch["__key__"][0])
        for rank, loader in enumerate(ranks(data(), 2, num_workers=2))
        for step, batch in enumerate(take(loader, steps), 1)
    }
    assert {at: line[:2] for at, line in seen.items()} == expected
    assert all(seen[0, step][0] == seen[1, step][0] for step in range(1, steps + 1))


def test_ddp_learns_and_resumes_on_a_new_layout(example):
    first = logged(example("train_ddp", processes=2))
    assert_unbroken(first, 40)
    later = logged(example("train_ddp"))
    assert sorted(later) == [(0, step) for step in range(41, 81)]
    assert (
        fmean(later[0, step][2] for step in range(41, 51))
        < fmean(first[0, step][2] for step in (1, 2)) / 2
    )


def test_images_and_clips_train_together_and_resume(example, monkeypatch):
    first, second = (logged(example("train_video", "--steps", 12, processes=2)) for _ in range(2))
    assert min(step for _, step in second) == 13
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setitem(sys.modules, "common", common)
    assert_unbroken(first | second, 24, import_module("train_video").training_data)
    shapes = [list(map(int, size.split("x"))) for size, _, _ in (first | second).values()]
    assert {frames for frames, _, _ in shapes} == {1, 5, 9}
    assert {height * width > 2000 for _, height, width in shapes} == {False, True}
    before, after = (fmean(loss for _, _, loss in run.values()) for run in (first, second))
    assert after < before


@pytest.mark.parametrize(
    ("name", "processes"), [("train_accelerate", 2), ("train_lightning", None)]
)
def test_frameworks_resume_exactly_from_their_own_checkpoints(example, name, processes):
    first, second = (logged(example(name, processes=processes)) for _ in range(2))
    assert min(step for _, step in second) == 11
    assert_unbroken(first | second, 20)


def test_hugging_faces_trainer_resumes_exactly_with_gradient_accumulation(example):
    def batches_by_rank():
        lines = LOG_LINE.findall(example("train_hf_trainer", processes=2))
        return [[line for line in lines if line[0] == rank] for rank in "01"]

    first = batches_by_rank()
    shutil.rmtree(common.SCRATCH / "trainer/checkpoint-10")  # as if it had stopped before saving
    second = batches_by_rank()
    seen = {}
    for rank, (before, after) in enumerate(zip(first, second, strict=True)):
        assert [int(line[1]) for line in after] == sorted(list(range(6, 16)) * 2)
        assert after[:10] == before[10:], "steps 6 to 10 should have the same batches and losses"
        seen |= {(rank, at): line[2:] for at, line in enumerate(before[:10] + after, 1)}
    assert_unbroken(seen, 30)


@pytest.fixture
def precompute(scratch_folder, monkeypatch):
    """The example as a module, whose processes find the same folders as this one."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setitem(sys.modules, "common", common)
    with patch.dict(os.environ, environment(TMPDIR=str(scratch_folder), CUDA_VISIBLE_DEVICES="")):
        yield import_module("precompute")


def test_precompute_survives_a_kill_and_feeds_a_trainer(precompute, monkeypatch, capfd):
    folder = precompute.LATENTS
    kill_midway, left = precompute.kill_midway, {}

    def identities():
        return {
            path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.glob("*.tar")
        }

    def kill_and_look(job):
        kill_midway(job)
        assert job.returncode == -signal.SIGKILL
        left.update(identities())
        with pytest.raises(wp.PipelineError, match="UNFINISHED"):
            next(iter(precompute.training_data()))

    monkeypatch.setattr(precompute, "kill_midway", kill_and_look)
    precompute.story()
    printed = capfd.readouterr().out
    assert [path.stem for path in sorted(left)] == ["00000", "00001", "00002", "00003"]
    assert left.items() < identities().items()
    assert re.findall("{.*}", printed) == ["{'written': 4, 'skipped': 4, 'samples': 320}"]
    assert_unbroken(logged(printed), 40, precompute.training_data)
    assert_encoded_once(precompute)
    assert_each_pass_draws_a_caption(precompute)


@torch.no_grad()
def assert_encoded_once(precompute):
    vae, text_encoder = precompute.encoders()
    images = in_order(common.demo_shards()).compose(wp.decode_images(size=precompute.TABLE))
    expected = {sample["__key__"]: sample for sample in images}
    written = list(in_order(precompute.LATENTS).compose(wp.decode_tensors()))
    assert sorted(keys(written)) == sorted(expected) and len(expected) == 640
    for sample in written:
        source = expected[sample["__key__"]]
        latent = vae(source["image"] / 127.5 - 1)
        torch.testing.assert_close(sample["latent.npy"].float(), latent, atol=2e-3, rtol=2e-3)
        texts = text_encoder(precompute.with_captions(source)["captions"]).bfloat16()
        assert torch.equal(sample["text.safetensors"]["embeddings"], texts)


@torch.no_grad()
def assert_each_pass_draws_a_caption(precompute):
    _, text_encoder = precompute.encoders()
    drawn = defaultdict(list)
    for batch in take(wp.Loader(precompute.training_data()), 120):  # three passes
        assert torch.equal(batch["text"], text_encoder(batch["caption"]).bfloat16())
        for key, caption in zip(batch["__key__"], batch["caption"], strict=True):
            drawn[key].append(caption)
    pairs = [captions[:2] for captions in drawn.values() if len(captions) > 1]
    assert len(pairs) > 500
    assert 0.55 < fmean(first != second for first, second in pairs) < 0.75  # two in three


def test_evaluation_is_exact_on_any_number_of_ranks(example):
    alone = example("evaluate")
    assert alone.startswith("240 samples") and example("evaluate", processes=2) == alone


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("stream_s3", r"\[16, 3, \d+, \d+\] \w+"),
        ("scepter_oss", r"(wide \[4, 3, 48|tall \[4, 3, 64).* a drawing"),
    ],
)
def test_storage_examples(example, name, line):
    assert len(re.findall(line, example(name))) == 6


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("notebooks/*.ipynb")))
def test_notebooks_run_and_plot(name, scratch_folder, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(scratch_folder))
    notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", as_version=4)
    NotebookClient(notebook, resources={"metadata": {"path": ROOT / "notebooks"}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) >= 2
