"""Flow matching under Lightning, which starts two processes itself.

    python examples/train_lightning.py

Run it again, and it continues from Lightning's checkpoint, in the middle of an epoch.
"""

import lightning
import torch
from common import SCRATCH, Flow, log, training_data
from lightning.pytorch.callbacks import ModelCheckpoint

import pipeline as wp

CHECKPOINT, STEPS = SCRATCH / "lightning" / "latest.ckpt", 10


class Training(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.flow = Flow()

    def train_dataloader(self) -> wp.Loader:
        # `steps` is the length of Lightning's epoch. Each epoch continues the stream.
        return wp.Loader(training_data(), num_workers=2, steps=7, gather_state=True)

    def training_step(self, batch: dict) -> torch.Tensor:
        loss = self.flow(batch["image"])
        log(self.global_rank, self.global_step + 1, batch, loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=3e-3)


if __name__ == "__main__":
    resume = CHECKPOINT if CHECKPOINT.exists() else None
    done = torch.load(resume, map_location="cpu", weights_only=True)["global_step"] if resume else 0
    saving = ModelCheckpoint(
        CHECKPOINT.parent, CHECKPOINT.stem, every_n_train_steps=5, enable_version_counter=False
    )
    trainer = lightning.Trainer(
        accelerator="cuda" if torch.cuda.device_count() > 1 else "cpu",
        devices=2,
        strategy="ddp",
        max_steps=done + STEPS,
        callbacks=[saving],
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(Training(), ckpt_path=resume)
