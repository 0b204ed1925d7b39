"""Trains under Hugging Face's Trainer and Accelerate, and resumes from their checkpoints.

Argument: the output folder, which must hold shards in `data`. Each result is a list of the keys of
each batch, for the run without a break and for each resumed run.
"""

import gc
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from transformers import TrainerCallback, TrainingArguments

import pipeline as wp
from tests.programs import finish
from tests.support.data import keys, samples_of
from tests.support.processes import ROOT

sys.path.insert(0, str(ROOT / "examples"))
from train_hf_trainer import LoaderTrainer

FOLDER = Path(sys.argv[1])
DATA = samples_of(FOLDER / "data", wp.shuffle(6), wp.batch(2), wp.collate(), passes=1)


class SavesAtStep2(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_save |= state.global_step == 2


class IsPreempted(TrainerCallback):
    """Does after step 2 what SIGTERM does, so that Trainer saves in the middle of step 3."""

    def __init__(self, trainer):
        self.trainer = trainer

    def on_step_end(self, args, state, control, **_):
        for callback in self.trainer.callback_handler.callbacks:
            if state.global_step == 2 and hasattr(callback, "jit_manager"):
                callback.jit_manager.is_checkpoint_requested = True


# An epoch has 5 batches, which make steps of 2, 2 and 1.
ARGUMENTS = {
    "default": {"max_steps": 4},
    "epochs": {"save_strategy": "epoch"},
    "steps": {"save_steps": 2},
    "ignore_data_skip": {"save_steps": 2, "ignore_data_skip": True},
    "callback": {"save_strategy": "no", "max_steps": 4},
    "preempted": {"save_strategy": "no", "max_steps": 4, "enable_jit_checkpoint": True},
}


def train(name, checkpoint=None):
    seen = []

    class Recording(LoaderTrainer):
        def compute_loss(self, model, batch, **_):
            seen.append((self.state.global_step, keys([batch])))
            return model(torch.ones(1)).sum()

    options = ARGUMENTS[name] | {"num_train_epochs": 2}
    options |= {"use_cpu": True, "report_to": "none", "disable_tqdm": True}
    if checkpoint:
        options |= {"save_strategy": "no", "max_steps": 8}
    arguments = TrainingArguments(FOLDER / name, gradient_accumulation_steps=2, **options)
    loader = wp.Loader(DATA, steps=5, gather_state=True)
    trainer = Recording(torch.nn.Linear(1, 1), arguments, loader=loader)
    if name == "callback" and not checkpoint:
        trainer.add_callback(SavesAtStep2())
    if name == "preempted" and not checkpoint:
        trainer.add_callback(IsPreempted(trainer))
    trainer.train(checkpoint)
    dist.barrier()
    return seen


def under_trainer(name):
    first = train(name)
    resumed = {}
    for checkpoint in (FOLDER / name).glob("checkpoint-*"):
        step = int(checkpoint.name.removeprefix("checkpoint-"))
        before = [batch for at, batch in first if at < step]
        resumed[step] = before + [batch for _, batch in train(name, str(checkpoint))]
    return resumed


def under_accelerate(steps, stop):
    """Saves at the end of each epoch and after `stop` batches, and loads the latest."""
    seen = []
    for is_resumed in (False, True):
        project = ProjectConfiguration(
            FOLDER / f"accelerate-{steps}-{stop}", automatic_checkpoint_naming=True
        )
        accelerator = Accelerator(cpu=True, project_config=project)
        loader = accelerator.prepare(wp.Loader(DATA, steps=steps, uneven="stop", gather_state=True))
        accelerator.register_for_checkpointing(loader)
        if is_resumed:
            accelerator.load_state()
        for _ in range(2):
            for batch in loader:
                seen.append(keys([batch]))
                if len(seen) == stop:
                    break
            if not is_resumed:
                accelerator.save_state()
            if len(seen) == stop:
                break
        accelerator.wait_for_everyone()
    return seen


if __name__ == "__main__":
    dist.init_process_group("gloo")
    results = {name: under_trainer(name) for name in ARGUMENTS}
    for steps in (5, None):
        results[f"accelerate, steps={steps}"] = {
            str(stop): under_accelerate(steps, stop) for stop in (None, 3, 5)
        }
    gc.collect()
    finish(results)
