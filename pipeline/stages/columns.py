"""Turns the values that a batch's samples have in one field into a column, for `collate`."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from pipeline.base.errors import ArgumentError, DataError
from pipeline.base.sample import Sample, label
from pipeline.media.arrays.fields import Tensors
from pipeline.stages.stacking import in_one_block, padded, stacked

_OR_LEAVE_OUT = "or leave it out with collate(fields=)"


class Columns:
    def __init__(self, samples: list[Sample], stacks: bool) -> None:
        self._samples = samples
        self._stacks = stacks

    def of_dicts(
        self, name: str, dicts: Sequence[Mapping[str, Any]], keys: Iterable[str], pad: Any
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns a column for each key, and the true shapes of those that are padded.

        `pad` has a value for some keys, or is one value for all that can be padded.
        """
        columns, shapes = {}, {}
        for key in keys:
            path = f"{name}[{key!r}]" if name else key
            values = [own[key] for own in dicts]
            if isinstance(pad, Mapping):
                value = pad.get(key)
            else:
                value = pad if all(_as_numbers(own) is not None for own in values) else None
            if value is None:
                columns[key] = self._column(path, values)
            else:
                columns[key], shapes[key] = self._padded(path, values, value)
        if isinstance(pad, Mapping):
            for key in pad:
                if key not in columns:
                    where = name or "the batch"
                    raise ArgumentError(
                        f"collate(pad=) names {key!r}, but {where} has {list(columns)}"
                    )
        return columns, shapes

    def _of_entries(self, name: str, dicts: list[Any], pad: Any) -> tuple[Any, Any]:
        entries = [tuple(sorted(own, key=str)) for own in dicts]
        fix = f"Rename them with map_samples(), {_OR_LEAVE_OUT}"
        self._check_alike(f"{name} has the entries", entries, fix)
        return self.of_dicts(name, dicts, dicts[0], pad)

    def _column(self, name: str, values: list[Any]) -> Any:
        if all(isinstance(value, Tensors) for value in values):
            columns, _ = self._of_entries(name, values, {})
            return columns
        if all(isinstance(value, list) for value in values):
            return _with_tensors_in_one_block(values)
        if not all(isinstance(v, torch.Tensor) or _is_numeric_array(v) for v in values):
            return values
        tensors = self._tensors(name, values)
        if not self._stacks:
            return in_one_block(tensors)
        fix = (
            "Pad it with collate(pad=), group by it with bucket(by=), keep lists with "
            f"collate(stack=False), {_OR_LEAVE_OUT}"
        )
        self._check_alike(f"{name} has the shape", [tuple(t.shape) for t in tensors], fix)
        return stacked(tensors)

    def _padded(self, name: str, values: list[Any], pad: Any) -> tuple[Any, Any]:
        if all(isinstance(value, Mapping) for value in values):
            return self._of_entries(name, values, pad)
        numbers = list(map(_as_numbers, values))
        for sample, value, own in zip(self._samples, values, numbers, strict=True):
            if own is None or isinstance(pad, Mapping):
                wanted = "a dict" if isinstance(pad, Mapping) else "a tensor or a list of numbers"
                raise DataError(
                    f"To be padded, the {name} of {label(sample)} must be {wanted}, but it is "
                    f"{value!r:.40}. Convert it with decode_tensors() or map_samples()."
                )
        tensors = self._tensors(name, numbers)
        ndim = max(tensor.ndim for tensor in tensors)  # an empty list does not show its depth
        tensors = [t.view([0] * ndim) if t.shape == (0,) else t for t in tensors]
        fix = "Reshape it with map_samples()"
        self._check_alike(f"{name} has a shape of length", [t.ndim for t in tensors], fix)
        shapes = torch.tensor([tensor.shape for tensor in tensors], dtype=torch.int64)
        return padded(name, tensors, pad), shapes

    def _tensors(self, name: str, values: list[Any]) -> list[torch.Tensor]:
        tensors = []
        for sample, value in zip(self._samples, values, strict=True):
            if isinstance(value, np.ndarray) and any(stride < 0 for stride in value.strides):
                value = value.copy()  # torch refuses a mirrored view, such as pixels[:, ::-1]
            try:
                tensors.append(value if isinstance(value, torch.Tensor) else torch.tensor(value))
            except (TypeError, ValueError) as error:  # such as a big-endian array, or long doubles
                what = f"the {name} of {label(sample)}"
                raise DataError(f"torch cannot hold {what}: {error}") from None
        return tensors

    def _check_alike(self, what: str, found: list[Any], fix: str) -> None:
        ((usual, _),) = Counter(found).most_common(1)
        for sample, own in zip(self._samples, found, strict=True):
            if own != usual:
                raise DataError(
                    f"{what} {own} in {label(sample)}, but {usual} elsewhere in its batch. {fix}."
                )


def _as_numbers(value: Any) -> Any:
    """Returns a tensor or a numeric array, which a list of numbers becomes. Otherwise None."""
    if isinstance(value, list | tuple):
        with suppress(TypeError, ValueError, RuntimeError, OverflowError):
            return torch.tensor(value) if value else torch.zeros(0, dtype=torch.int64)
    return value if isinstance(value, torch.Tensor) or _is_numeric_array(value) else None


def _is_numeric_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufc"


def _with_tensors_in_one_block(lists: list[list[Any]]) -> list[list[Any]]:
    tensors = [entry for own in lists for entry in own if isinstance(entry, torch.Tensor)]
    if not tensors:
        return lists
    moved = iter(in_one_block(tensors))
    return [[next(moved) if isinstance(e, torch.Tensor) else e for e in own] for own in lists]
