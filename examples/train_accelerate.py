"""Flow matching under Accelerate.

    torchrun --nproc-per-node 2 examples/train_accelerate.py

Run it again, and it continues from Accelerate's checkpoint.
"""

import torch
from accelerate import Accelerator
from common import SCRATCH, Flow, end_process_group, log, training_data

import pipeline as wp

CHECKPOINT, STEPS = SCRATCH / "accelerate", 10


def main() -> None:
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    model = Flow()
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=3e-3))

    # The loader is split already, so it needs no `prepare`, which would leave it as it is.
    loader = wp.Loader(training_data(), num_workers=2, steps=STEPS, gather_state=True)
    accelerator.register_for_checkpointing(loader)
    if CHECKPOINT.exists():
        accelerator.load_state(CHECKPOINT)

    done = int(max((state["step"] for state in optimizer.state.values()), default=0))
    for step, batch in enumerate(loader, done + 1):
        loss = model(batch["image"].to(accelerator.device))
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()
        log(accelerator.process_index, step, batch, loss)

    accelerator.save_state(CHECKPOINT)  # on all ranks, since they gather their states
    loader.close()


if __name__ == "__main__":
    main()
    end_process_group()
