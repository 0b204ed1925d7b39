"""`collate(pad=)`."""

import math

import numpy as np
import pytest
import safetensors.torch
import torch

import pipeline as wp
from tests.support.data import in_order, samples_of
from tests.support.jobs import source, write_samples
from tests.support.parts import edit


def collated(values, pad, workers=0, **options):
    stages = wp.batch(len(values)), wp.decode_tensors(), wp.collate(pad=pad, **options)
    (batch,) = wp.Loader(source(values, *stages), workers)
    return batch


@pytest.mark.parametrize("form", [list, tuple, np.array, torch.tensor])
def test_token_ids_stay_integers_beside_an_empty_text(form):
    batch = collated([{"ids": form(ids)} for ids in ([], [5, 6, 7], [8])], {"ids": -100})
    assert batch["ids"].tolist() == [[-100] * 3, [5, 6, 7], [8, -100, -100]]
    assert batch["ids"].dtype == torch.int64
    assert batch["__shapes__"]["ids"].tolist() == [[0], [3], [1]]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("stack", [False, True])
def test_every_dimension_is_padded_and_no_other_field(workers, stack):
    sounds = [torch.ones(1, 3, dtype=torch.bfloat16), torch.ones(2, 1, dtype=torch.bfloat16)]
    samples = [{"sound": sound, "other": torch.ones(2)} for sound in sounds]
    batch = collated(samples, {"sound": -math.inf}, workers, stack=stack)
    assert batch["sound"].dtype == torch.bfloat16
    assert batch["sound"].isfinite().int().tolist() == [[[1, 1, 1], [0, 0, 0]], [[1, 0, 0]] * 2]
    assert {name: own.tolist() for name, own in batch["__shapes__"].items()} == {
        "sound": [[1, 3], [2, 1]]
    }
    assert isinstance(batch["other"], list) != stack


@pytest.mark.parametrize("pad", [None, {"pixels": 0}])
def test_a_mirrored_view_of_an_array_is_collated(pad):
    pixels = np.arange(4).reshape(2, 2)
    batch = collated([{"pixels": pixels}, {"pixels": pixels[:, ::-1]}], pad)
    assert batch["pixels"].tolist() == [[[0, 1], [2, 3]], [[1, 0], [3, 2]]]


def test_an_empty_list_fits_any_shape_and_any_value():
    batch = collated([{"boxes": []}, {"boxes": [[1.0, 2.0]]}], {"boxes": -1})
    assert batch["boxes"].tolist() == [[[-1, -1]], [[1, 2]]]
    assert batch["__shapes__"]["boxes"].tolist() == [[0, 0], [1, 2]]
    assert collated([{"boxes": []}] * 2, {"boxes": math.nan})["boxes"].shape == (2, 0)


def text(length):
    tensors = {"states": torch.ones(length, 2), "ids": torch.arange(length), "all": torch.ones(2)}
    return {"t.safetensors": safetensors.torch.save(tensors)}


@pytest.mark.parametrize("pad", [9, {"states": 9, "ids": 9}])
def test_a_dict_is_padded_entry_by_entry(pad):
    batch = collated([text(1), text(2)], {"t.safetensors": pad})
    entries, shapes = batch["t.safetensors"], batch["__shapes__"]["t.safetensors"]
    assert entries["states"].tolist() == [[[1, 1], [9, 9]], [[1, 1], [1, 1]]]
    assert entries["ids"].tolist() == [[0, 9], [0, 1]] and entries["all"].shape == (2, 2)
    assert shapes["states"].tolist() == [[1, 2], [2, 2]] and ("all" in shapes) == (pad == 9)


def test_a_tokenizers_dict_and_a_json_member_can_be_padded():
    samples = [
        {"text": {"ids": [1] * n, "words": ["a"] * n}, "ids.json": str([2] * n).encode()}
        for n in (1, 2)
    ]
    batch = collated(samples, {"text": 0, "ids.json": 0})
    assert batch["text"]["ids"].tolist() == [[1, 0], [1, 1]]
    assert batch["text"]["words"] == [["a"], ["a", "a"]]
    assert batch["ids.json"].tolist() == [[2, 0], [2, 2]]


def test_write_leaves_the_padding_out(tmp_path):
    write_samples(tmp_path / "in", [6], edit)
    collate = wp.collate(["text.safetensors"], pad={"text.safetensors": 0})
    data = samples_of(tmp_path / "in", wp.batch(6), wp.decode_tensors(), collate)
    wp.write(data, tmp_path / "out/{shard}.tar")
    before, after = (
        [sample["text.safetensors"] for sample in in_order(tmp_path / name)]
        for name in ("in", "out")
    )
    assert before == after


BYTE, HALF = torch.zeros(1, dtype=torch.uint8), torch.zeros(1, dtype=torch.float16)


@pytest.mark.parametrize(
    ("values", "pad", "message"),
    [
        ([torch.ones(1), torch.ones(2)], None, r"a has the shape \(2,\) .* collate\(pad=\)"),
        ([[1]], ["a"], "pad must be a dict of numbers"),
        ([[1]], {"a": "0"}, "pad must be a dict of numbers"),
        ([[1]], {"b": 0}, r"names 'b', but the batch has \['a'\]"),
        ([{"x": [1]}], {"a": {"y": 0}}, r"names 'y', but a has \['x'\]"),
        ([[1]], {"a": {"x": 0}}, "the a of sample '0' .* must be a dict"),
        ([[1], None], {"a": 0}, "the a of sample '1' .* must be a tensor or a list of numbers"),
        ([b"RIFF"], {"a": 0}, r"Convert it with decode_tensors\(\) or map_samples\(\)"),
        ([[1], [1], [[1]]], {"a": 0}, "a has a shape of length 2 in sample '2'"),
        ([[1]], {"a": 0.5}, "cannot pad a with 0.5, as it is torch.int64"),
        ([BYTE], {"a": -100}, "cannot pad a with -100"),
        ([HALF], {"a": -1e9}, "cannot pad a with"),
    ],
)
def test_wrong_uses(values, pad, message):
    with pytest.raises(wp.PipelineError, match=message):
        collated([{"a": value} for value in values], pad)


def test_the_error_for_an_entry_names_it_and_the_cure():
    with pytest.raises(wp.PipelineError, match=r"t.safetensors\['\w+'\] has .* collate\(pad=\)"):
        collated([text(1), text(2)], None)
