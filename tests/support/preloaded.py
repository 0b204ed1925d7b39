"""What the forkserver of processes.py imports, once for all the programs that it starts."""

import gc

import pytest  # noqa: F401
import torch.distributed.checkpoint  # noqa: F401

import tests.support.data  # noqa: F401

gc.freeze()
