"""The same training under Accelerate. Run it again, and it goes on from Accelerate's checkpoint.

torchrun --nproc-per-node 2 examples/train_accelerate.py
"""

import torch
from accelerate import Accelerator
from common import SCRATCH, Flow, GatheringLoader, log, training_data

CHECKPOINT, STEPS = SCRATCH / "accelerate", 10


def main() -> None:
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    model = Flow()
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=3e-3))

    # The loader is not prepared: it is split already, and must not be split again.
    loader = GatheringLoader(training_data(), num_workers=2, steps=STEPS)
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

    accelerator.save_state(CHECKPOINT)
    loader.close()
    accelerator.end_training()


if __name__ == "__main__":
    main()
