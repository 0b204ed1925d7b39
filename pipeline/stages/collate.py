"""The `collate` stage."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from numbers import Real
from typing import Any

import torch

from pipeline.base.batch_address import BATCH_ADDRESS, as_batch, nested_address_of
from pipeline.base.errors import ArgumentError, DataError
from pipeline.base.sample import (
    ADDRESS,
    BUCKET,
    FILLER,
    FPS,
    GROUP,
    REPEAT,
    SHAPES,
    Sample,
    field_names,
    is_reserved,
    label,
    loader_of,
)
from pipeline.chain.traits import BATCHES, CONVERTER_TRAITS, UNKNOWN
from pipeline.chain.validation import wrong_items
from pipeline.formats.members import with_decoded_members
from pipeline.runtime.context import Context, Runner
from pipeline.stages.builtin_stage import BuiltinStage
from pipeline.stages.columns import Columns
from pipeline.stages.per_sample import Converter


class collate(BuiltinStage):
    """Turns each batch, a list of samples, into one dict.

    - Tensors, numeric NumPy arrays and `npy` members are stacked into tensors.
    - A dict from `decode_tensors` is collated entry by entry.
    - `txt`, `json` and `cls` members are decoded, and become lists. Text loses the white space at
      its end, and its line breaks become line feeds.
    - `__bucket__` and `__fps__` hold one value for the whole batch.
    - `__filler__` is a bool tensor that marks the stand-ins for broken samples.
    - `__repeat__` is a bool tensor that marks the samples that `bucket` has repeated.

    Any other field becomes a list of the samples' values, unchanged. So each sample keeps its own
    list of images from `decode_images(into=)`.

    Args:
        fields: The fields to keep. By default all are kept, and all samples of a batch must have
            the same fields. Reserved fields, such as `__key__`, need not be listed.
        stack: If False, tensors stay in lists, so they may differ in shape. They also stay in
            lists under `Buckets.orientation()`.
        pad: `{field: value}`. Pads that field's tensors, arrays or lists of numbers with the value,
            to the largest in the batch in every dimension. For a field that holds a dict, pass one
            value for all entries, or `{entry: value}`. `batch["__shapes__"][field]` has a row with
            the true shape of each sample. See docs/decoding.md#padding.

    Example:
        >>> samples = wds.DataPipeline(wp.shards("data/"), wp.split(), wp.read_tars())
        >>> batches = samples.compose(wp.bucket(wp.Buckets([(32, 48)]), 4), wp.decode_images())
        >>> next(iter(batches.compose(wp.collate())))["image"].shape
        torch.Size([4, 3, 32, 48])
    """

    kind = "collate"
    traits = replace(CONVERTER_TRAITS, takes=BATCHES, yields=UNKNOWN, is_surveyed=False)

    def __init__(
        self,
        fields: Sequence[str] | None = None,
        *,
        stack: bool = True,
        pad: Mapping[str, float | Mapping[str, float]] | None = None,
    ) -> None:
        super().__init__()
        if isinstance(fields, str):
            raise ArgumentError(f"fields must be a list of names, such as [{fields!r}]")
        self.fields = None if fields is None else list(fields)
        if self.fields == []:
            raise ArgumentError('fields is empty. Pass None to keep all, or ["__key__"] for none.')
        self.stack = bool(stack)
        self.pad = {} if pad is None else _checked_pad(pad)
        self.traits = replace(self.traits, stacks=self.stack)

    def settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {}
        if self.fields is not None:
            settings["fields"] = set(self.fields)
        if not self.stack:
            settings["stack"] = False
        if self.pad:
            settings["pad"] = self.pad
        return settings

    def run(self, items: Any, context: Context) -> Runner:
        return _Collator(self, context)


def _checked_pad(pad: Any) -> dict[str, Any]:
    if not isinstance(pad, Mapping):
        raise ArgumentError(f'pad must be a dict of numbers, such as {{"ids": 0}}, not {pad!r}')
    return {name: own if isinstance(own, Real) else _checked_pad(own) for name, own in pad.items()}


class _Collator(Converter):
    def __init__(self, stage: collate, context: Context) -> None:
        super().__init__(context)
        self._fields = stage.fields
        self._stacks = stage.stack
        self._pad = stage.pad
        self._keeps_address = context.link.may_be_held_later

    def __iter__(self) -> Iterator[Sample]:
        for batch in self.upstream:
            if not isinstance(batch, list) or not batch:
                raise wrong_items("collate", BATCHES, f"a {type(batch).__name__}")
            batch = self.convert_item(batch, self.convert)
            if batch:
                yield self._collated(batch)
            del batch  # free its pixels before the next batch is decoded

    def restore_samples(self, addresses: Sequence[Any]) -> list[Any]:
        batches = super().restore_samples(list(map(as_batch, addresses)))
        return [self._collated(batch) if batch else batch for batch in batches]

    def convert(self, sample: Sample) -> Sample:
        return with_decoded_members(sample, self._fields or sample)

    def _collated(self, samples: list[Sample]) -> Sample:
        samples = _with_optional_fields(samples)
        first = samples[0]
        names = Counter(chain.from_iterable(samples))
        _check_fields(samples, names, self._fields)
        batch: Sample = {"__key__": [None] * len(samples)}
        for name in names:
            if is_reserved(name) and name not in (ADDRESS, GROUP):
                batch[name] = [sample.get(name) for sample in samples]
        # An orientation bucket does not fix the size, so its tensors always stay in lists.
        stacks = self._stacks and not isinstance(first.get(BUCKET), str)
        fields = self._fields or field_names(first)
        columns, shapes = Columns(samples, stacks).of_dicts("", samples, fields, self._pad)
        batch.update(columns)
        if self._pad:
            batch[SHAPES] = shapes
        batch.update({name: first[name] for name in (BUCKET, FPS) if name in first})
        if self._keeps_address:
            batch[BATCH_ADDRESS] = as_batch(nested_address_of(samples), is_collated=True)
        batch[FILLER] = torch.tensor([bool(sample.get(FILLER)) for sample in samples])
        batch[REPEAT] = torch.tensor([REPEAT in sample for sample in samples])
        return batch


def _with_optional_fields(samples: list[Sample]) -> list[Sample]:
    """Sets a scanned JSON field to None in the samples that lack it, if another sample has it."""
    optional: set[str] = set()
    for loader in set(map(loader_of, samples)):
        if loader is not None:
            optional.update(loader.optional_fields)
    found = {name: None for sample in samples for name in sample if name in optional}
    return [found | sample for sample in samples] if found else samples


def _check_fields(samples: list[Sample], names: Counter[str], wanted: list[str] | None) -> None:
    """Raises if the samples' fields differ, naming a sample that differs from the majority."""
    counts = {name: count for name, count in names.items() if not is_reserved(name)}
    if all(names[name] == len(samples) for name in wanted or counts):
        return
    usual = wanted or [name for name, count in counts.items() if 2 * count >= len(samples)]
    for sample in samples:
        lacking = [name for name in usual if name not in sample]
        extra = [] if wanted else [name for name in field_names(sample) if name not in usual]
        if lacking or extra:
            raise DataError(
                f"{label(sample)} has the fields {sorted(field_names(sample))}, where its batch "
                f"needs {sorted(usual)}. Pass the fields that all samples have as collate(fields=)."
            )
