"""The `collate` stage."""

import io
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from pipeline.core.converting import Converting
from pipeline.core.errors import ArgumentError, BrokenSample, DataError
from pipeline.core.sample import (
    ADDRESS,
    BUCKET,
    FILLER,
    REPEAT,
    Sample,
    field_names,
    is_reserved,
    label,
)
from pipeline.core.stage import Context, Stage, Stream
from pipeline.formats.text import whole_text


class collate(Stage):
    """A batch as one dict.

    Tensors and `npy` are stacked, `txt`, `json` and `cls` are decoded, and the rest become lists.
    `__bucket__` is the batch's bucket, and `__filler__` a bool tensor that marks stand-ins. Samples
    whose fields differ are an error, unless `fields` picks ones that they share.
    """

    kind = "collate"

    def __init__(self, fields: Sequence[str] | None = None) -> None:
        super().__init__()
        if isinstance(fields, str):
            raise ArgumentError(f"fields must be a list of names, such as [{fields!r}]")
        self.fields = None if fields is None else list(fields)

    def open(self, upstream: Stream, context: Context) -> Stream:
        return upstream if context.survey_width else _Collating(self.fields, upstream, context)


def _text(data: bytes) -> str:
    return whole_text(data, "it")


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    "txt": _text,
    "json": lambda data: json.loads(_text(data)),
    "cls": lambda data: int(_text(data)),
    "npy": lambda data: np.lib.format.read_array(io.BytesIO(data), allow_pickle=False),
}


class _Collating(Converting):
    def __init__(self, fields: list[str] | None, upstream: Stream, context: Context) -> None:
        super().__init__(upstream, context)
        self._fields = fields

    def __iter__(self) -> Iterator[Sample]:
        for batch in self.upstream:
            if not isinstance(batch, list) or not batch:
                raise ArgumentError("collate() takes batches, as lists. Put bucket() before it.")
            yield self._collated(self.convert_item(batch, self.convert))

    def convert(self, sample: Sample) -> Sample:
        decoded = dict(sample)
        for name in self._fields or sample:
            decoder = _DECODERS.get(name.rpartition(".")[2])
            if decoder and isinstance(sample.get(name), bytes):
                try:
                    decoded[name] = decoder(sample[name])
                except (ValueError, DataError, RecursionError, MemoryError) as error:
                    raise BrokenSample(f"its {name} cannot be decoded ({error})") from None
        return decoded

    def _collated(self, samples: list[Sample]) -> Sample:
        first = samples[0]
        fields = self._fields or field_names(first)
        for sample in samples:
            has = set(field_names(sample))
            if has != set(fields) if self._fields is None else not set(fields) <= set(sample):
                raise DataError(
                    f"{label(sample)} has the fields {sorted(has)}, where its batch needs "
                    f"{sorted(fields)}. Pick those that all samples share with collate(fields=)."
                )
        marks = {"__key__": None} | {
            n: None for sample in samples for n in sample if is_reserved(n)
        }
        batch = {n: [s.get(n) for s in samples] for n in marks if n not in (ADDRESS, REPEAT)}
        # An orientation says nothing of size, so there arrays stay a list, whatever their shapes.
        stacks = not isinstance(first.get(BUCKET), str)
        columns = {name: _column(name, samples, stacks) for name in fields}
        shared = {BUCKET: first[BUCKET]} if BUCKET in first else {}
        filler = torch.tensor([bool(sample.get(FILLER)) for sample in samples])
        return {**batch, **columns, **shared, FILLER: filler}


def _column(name: str, samples: list[Sample], stacks: bool) -> Any:
    values = [sample[name] for sample in samples]
    if not all(isinstance(v, torch.Tensor) or _is_numeric_array(v) for v in values):
        return values
    tensors = [v if isinstance(v, torch.Tensor) else torch.tensor(v) for v in values]
    if not stacks:
        return tensors
    for sample, tensor in zip(samples, tensors, strict=True):
        if tensor.shape != tensors[0].shape:
            raise DataError(
                f"{name} has the shape {tuple(tensor.shape)} in {label(sample)}, but "
                f"{tuple(tensors[0].shape)} elsewhere in its batch. Group by it with bucket(by=), "
                "or leave it out with collate(fields=)."
            )
    return default_collate(tensors)  # in a worker, this stacks straight into shared memory


def _is_numeric_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
