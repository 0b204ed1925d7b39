"""Takes apart what a chain yields and what the user's function returns, into samples to store."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any

import numpy as np
import torch

from pipeline.base.errors import ArgumentError
from pipeline.base.sample import SHAPES, WINDOW, Sample, field_names, is_shard
from pipeline.media.kinds import VIDEO
from pipeline.media.video.partial import PartialClip
from pipeline.media.video.time_window import is_set

_NO_KEYS = (
    "write() needs each sample's __key__, but the chain yields {}. End it with samples, with lists "
    "of them, or with collate()."
)


def _is_collated(item: Any) -> bool:
    return isinstance(item, Mapping) and isinstance(item.get("__key__"), list | tuple)


def keys_in(item: Any) -> list[str]:
    if is_shard(item):
        raise ArgumentError("write() takes samples, but the chain yields shards. Add read_tars().")
    if _is_collated(item):
        keys = list(item["__key__"])
    else:
        samples = item if isinstance(item, list) else [item]
        keys = [own.get("__key__") if isinstance(own, Mapping) else None for own in samples]
    if not all(isinstance(key, str | Integral) for key in keys):
        raise ArgumentError(_NO_KEYS.format(f"a {type(item).__name__} without one"))
    return list(map(str, keys))


def samples_in(item: Any) -> list[Sample]:
    keys = keys_in(item)
    if _is_collated(item):
        samples = _from_columns(_unpadded(item, item.get(SHAPES)), keys, "The batch")
        windows = item.get(WINDOW, [None] * len(keys))
    else:
        members = item if isinstance(item, list) else [item]
        samples = [{**sample, "__key__": key} for sample, key in zip(members, keys, strict=True)]
        windows = [sample.get(WINDOW) for sample in samples]
    for sample, window in zip(samples, windows, strict=True):
        _check_no_window_is_lost(sample, window)
    return samples


def _check_no_window_is_lost(sample: Sample, window: Any) -> None:
    """Reserved fields are not stored, so a caption of a scene would go with the whole clip."""
    is_lost = any(isinstance(value, PartialClip) for value in sample.values())
    if is_set(window) and not is_lost:
        has_arrays = any(getattr(sample[name], "ndim", 0) for name in field_names(sample))
        is_lost = bool(VIDEO.fields_in(sample)) or not has_arrays
    if is_lost:
        raise ArgumentError(
            "write() can neither store a __window__ nor cut an encoded clip. Decode the window, or "
            "keep its times in fields of your own, with __window__ set to None before any fetch()."
        )


def _unpadded(column: Any, shapes: Any) -> Any:
    """Undoes `collate(pad=)`, since a sample's padding depends on the others in its batch."""
    if isinstance(column, Mapping) and isinstance(shapes, Mapping):
        return {name: _unpadded(own, shapes.get(name)) for name, own in column.items()}
    if not (torch.is_tensor(column) and torch.is_tensor(shapes)):
        return column
    if list(column.shape) != [len(shapes), *shapes.amax(0).tolist()]:
        return column  # a later stage has made something else of it
    return [column[row][tuple(map(slice, shape))] for row, shape in enumerate(shapes.tolist())]


def results_of(fn: Callable[[Any], Any], batch: Any) -> list[Sample]:
    keys = keys_in(batch)  # before `fn` can change the batch
    if not (isinstance(batch, list) or _is_collated(batch)):
        raise ArgumentError("fn takes batches, but the chain yields samples. Add batch() to it.")
    if not keys:
        return []
    columns = fn(batch)
    is_dict = isinstance(columns, Mapping) and all(isinstance(name, str) for name in columns)
    if not is_dict or not field_names(columns):
        raise ArgumentError(
            f"fn must return a dict of {{field: one value for each sample}}, not {columns!r:.80}"
        )
    if _is_reordered(batch, keys) or _is_reordered({"__key__": columns.get("__key__")}, keys):
        raise ArgumentError(
            "fn has changed the batch's keys. Return the values in the batch's own order, with "
            "None for a sample that has none."
        )
    return _from_columns(_copied(columns), keys, "The result of fn")


def _is_reordered(batch: Any, keys: list[str]) -> bool:
    with suppress(ArgumentError):  # it no longer has its keys
        now = keys_in(batch)
        return bool(now) and now != keys
    return False


def _copied(value: Any) -> Any:
    """The results are encoded during the next call of `fn`, which may reuse their memory."""
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, Mapping):
        return {name: _copied(entry) for name, entry in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_copied, value))
    return bytes(value) if isinstance(value, bytearray | memoryview) else value


def _from_columns(columns: Sample, keys: Sequence[str], what: str) -> list[Sample]:
    samples: list[Sample] = [{"__key__": key} for key in keys]
    for field in field_names(columns):
        values = _one_for_each(columns[field], len(keys), f"{what} has {field}, which")
        for sample, value in zip(samples, values, strict=True):
            sample[field] = value
    return samples


def _one_for_each(column: Any, count: int, what: str) -> list[Any]:
    """A dict of columns, such as a tokenizer returns, gives each sample a dict."""
    if isinstance(column, Mapping):
        entries = {name: _one_for_each(own, count, what) for name, own in column.items()}
        return [{name: own[at] for name, own in entries.items()} for at in range(count)]
    has_rows = isinstance(column, list | tuple) or getattr(column, "ndim", 0) > 0
    if not has_rows or len(column) != count:
        found = f"has {len(column)}" if has_rows else f"is one {type(column).__name__}"
        raise ArgumentError(f"{what} needs a value for each of {count} samples, but {found}")
    return list(column)
