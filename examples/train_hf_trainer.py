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
    """Keeps the Loader's state in trainer_state.json, so that it is part of each checkpoint."""

    def on_train_begin(self, args, state, control, train_dataloader, **_) -> None:
        if state.global_step:
            train_dataloader.load_state_dict(state.stateful_callbacks["loader"])

    def on_step_end(self, args, state, control, train_dataloader, **_) -> None:
        # With save_strategy="best", Trainer decides to save only after it has evaluated.
        if control.should_save or control.should_evaluate:
            state.stateful_callbacks["loader"] = train_dataloader.state_dict()

    on_epoch_end = on_step_end


class StreamingTrainer(Trainer):
    def get_train_dataloader(self) -> wp.Loader:
        # Trainer uses this loader as it is, and so does not split it a second time.
        batches = self.args.max_steps * self.args.gradient_accumulation_steps
        return wp.Loader(training_data(), num_workers=2, steps=batches, gather_state=True)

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
        # The Loader restores its own position, so Trainer must not skip batches as well.
        ignore_data_skip=True,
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
    trainer = StreamingTrainer(
        model_init=lambda: ConvNextForImageClassification(config),
        args=arguments,
        callbacks=[LoaderCheckpoint()],
    )
    trainer.train(resume_from_checkpoint=checkpoint)


if __name__ == "__main__":
    main()
    end_process_group()
