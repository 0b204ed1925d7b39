"""What Lightning does with our batches. Importing it is slow, so this is a system test."""

import pytest
import torch

import pipeline as wp
from tests.support.data import TABLE, samples_of, take


def test_lightning_moves_uncollated_batches(folder):
    utilities = pytest.importorskip("lightning.fabric.utilities")
    (batch,) = take(wp.Loader(samples_of(folder, wp.bucket(TABLE, 2), wp.decode_images())), 1)
    moved = utilities.move_data_to_device(batch, torch.device("meta"))
    assert moved[0]["image"].is_meta and moved[0]["__address__"] == batch[0]["__address__"]
