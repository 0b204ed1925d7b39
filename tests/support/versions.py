"""What the tests must do differently with the lowest versions, which `make test-lowest` uses."""

from importlib.metadata import version

import pytest
import torch
from packaging.version import Version


def needs(package, lowest, why):
    is_older = Version(version(package)) < Version(lowest)
    return pytest.mark.skipif(is_older, reason=f"before {package} {lowest}, {why}")


needs_pt = needs("torch", "2.6", "pt files are refused")
needs_nesting = needs("webdataset", "0.2.111", "a DataPipeline cannot run inside a DataPipeline")


def pretend_to_pin(monkeypatch, pin):
    """Makes torch believe that it has a GPU, and call `pin` in place of `Tensor.pin_memory`."""
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    if hasattr(torch, "accelerator"):
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
        monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
        monkeypatch.setattr(torch.accelerator, "set_device_index", lambda _: None)
    else:
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
