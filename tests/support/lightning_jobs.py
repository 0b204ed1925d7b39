"""A Lightning job whose model remembers every sample that it has trained on."""

import lightning.pytorch
import torch

import pipeline as wp
from tests.support.data import keys, samples_of, take

STEPS = 4
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def chain(folder, **options):
    return samples_of(folder, wp.shuffle(6), wp.batch(2), **options)


def stream(data, count, **options):
    """Returns the keys of the batches that a run without Lightning gets."""
    return [keys(batch) for batch in take(wp.Loader(data, steps=count, **options), count)]


def model_of(make_loader, package=lightning.pytorch, estimates=False, validates=False):
    """`make_loader(model)` is the `train_dataloader`. `seen` is saved with the weights."""

    class Model(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)
            self.seen = []

        def train_dataloader(self):
            return make_loader(self)

        def training_step(self, batch):
            if isinstance(batch, dict):
                self.seen.append(
                    {name: keys(own) for name, own in batch.items() if name != "other"}
                )
            else:
                self.seen.append(keys(batch))
            return self.layer(torch.ones(1)).sum()

        def configure_optimizers(self):
            if estimates:
                assert self.trainer.estimated_stepping_batches
            return torch.optim.SGD(self.parameters(), lr=0.1)

        def on_save_checkpoint(self, checkpoint):
            checkpoint["seen"] = self.seen

        def on_load_checkpoint(self, checkpoint):
            self.seen = checkpoint["seen"]

    class Validating(Model):
        def val_dataloader(self):
            return [torch.zeros(1)]

        def validation_step(self, _):
            self.log("score", -float(self.global_step), batch_size=1)

    return Validating() if validates else Model()
