"""A tiny classifier under Hugging Face's Trainer, with gradient accumulation.

    torchrun --nproc-per-node 2 examples/train_hf_trainer.py

Run it again, and it continues from Trainer's last checkpoint with exactly the next batch.
"""

import torch
from common import SCRATCH, end_process_group, log, training_data
from transformers import (
    ConvNextConfig,
    ConvNextForImageClassification,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from transformers.trainer_utils import get_last_checkpoint

import pipeline as wp

OUTPUT, STEPS, ACCUMULATION = SCRATCH / "trainer", 10, 2
FIGURES = ["triangle", "square", "hexagon", "circle"]


class LoaderCheckpoint(TrainerCallback):
    def on_train_begin(self, args, state, control, train_dataloader, **_) -> None:
        if state.global_step:
            train_dataloader.load_state_dict(state.stateful_callbacks["loader"])

    def on_optimizer_step(self, args, state, control, train_dataloader, **_) -> None:
        # Each rank saves such a checkpoint when its own signal comes, even in the middle of a step.
        if args.enable_jit_checkpoint:
            state.stateful_callbacks["loader"] = train_dataloader.state_dict()


class LoaderTrainer(Trainer):
    """Trains on a Loader, and keeps its state in each checkpoint's trainer_state.json."""

    def __init__(self, *arguments, loader: wp.Loader, **options) -> None:
        super().__init__(*arguments, **options)
        self.loader = loader
        self.add_callback(LoaderCheckpoint())

    def get_train_dataloader(self) -> wp.Loader:
        return self.loader  # Trainer uses it as it is, and so does not split it a second time

    def get_resumed_dataloader(self, dataloader: wp.Loader, num_batches: int) -> wp.Loader:
        return dataloader  # it has its own state, so no batches must be skipped

    def _save_checkpoint(self, *arguments, **options) -> None:
        # No callback can do this, since a later one may still ask for a checkpoint.
        if not self.args.enable_jit_checkpoint:
            self.state.stateful_callbacks["loader"] = self.loader.state_dict()
        super()._save_checkpoint(*arguments, **options)


class FigureTrainer(LoaderTrainer):
    def compute_loss(self, model, batch: dict, **_) -> torch.Tensor:
        labels = [FIGURES.index(facts["figure"]) for facts in batch["json"]]
        pixels = batch["image"] / 127.5 - 1
        loss = model(pixels, labels=torch.tensor(labels, device=pixels.device)).loss
        log(self.args.process_index, self.state.global_step + 1, batch, loss)
        return loss


def main() -> None:
    checkpoint = get_last_checkpoint(OUTPUT) if OUTPUT.exists() else None
    done = int(checkpoint.rpartition("-")[2]) if checkpoint else 0
    arguments = TrainingArguments(
        OUTPUT,
        max_steps=done + STEPS,
        gradient_accumulation_steps=ACCUMULATION,
        save_steps=5,
        learning_rate=3e-3,
        lr_scheduler_type="constant",
        use_cpu=not torch.cuda.is_available(),
        ddp_find_unused_parameters=False,
        report_to="none",
        disable_tqdm=True,
    )
    config = ConvNextConfig(
        num_stages=2, hidden_sizes=[8, 16], depths=[1, 1], drop_path_rate=0.1, num_labels=4
    )
    trainer = FigureTrainer(
        model_init=lambda: ConvNextForImageClassification(config),
        args=arguments,
        # `steps` is the number of batches that Trainer takes for an epoch.
        loader=wp.Loader(training_data(), num_workers=2, steps=14, gather_state=True),
    )
    trainer.train(resume_from_checkpoint=checkpoint)


if __name__ == "__main__":
    main()
    end_process_group()
