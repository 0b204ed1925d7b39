"""Trains under Lightning on two ranks, and resumes.

Argument: the output folder, which must hold shards in `data`. Each result has the keys of the
batches before and after the resume.
"""

import gc
import sys
from pathlib import Path

from lightning.pytorch import Trainer

import pipeline as wp
from tests.programs import finish
from tests.support.lightning_jobs import QUIET, STEPS, chain, model_of

FOLDER = Path(sys.argv[1])


def train(checkpoint, estimates, **options):
    data = chain(FOLDER / "data", passes=1)
    model = model_of(lambda _: wp.Loader(data, steps=STEPS, gather_state=True), estimates=estimates)
    model.on_load_checkpoint = lambda _: None  # it would give all ranks what rank 0 has seen
    trainer = Trainer(
        accelerator="cpu", devices=2, strategy="ddp", default_root_dir=FOLDER, **QUIET, **options
    )
    trainer.fit(model, ckpt_path=checkpoint)
    return model


def resumed(name, first, second, estimates=False):
    before = train(None, estimates, **first)
    before.trainer.save_checkpoint(FOLDER / f"{name}.ckpt")
    return before.seen, train(FOLDER / f"{name}.ckpt", estimates, **second).seen


if __name__ == "__main__":
    reloading = {"reload_dataloaders_every_n_epochs": 1}
    results = {
        "epochs": resumed("epochs", {"max_epochs": 1}, {"max_epochs": 3}),
        "estimated": resumed("estimated", {"max_steps": 6}, {"max_steps": 12}, estimates=True),
        "reloaded": resumed("reloaded", {"max_epochs": 1}, {"max_epochs": 3, **reloading}),
    }
    gc.collect()
    finish(results)
