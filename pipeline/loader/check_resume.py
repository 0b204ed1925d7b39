"""`check_resume`: a test that users can run on their own chains."""

import json
import pickle
from collections.abc import Iterator, Mapping
from contextlib import closing
from copy import copy
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch

from pipeline.base.errors import StateError
from pipeline.loader.loader import Loader


def check_resume(data: Any, steps: int = 50, **loader_options: Any) -> None:
    """Resumes a chain at every step, and raises at the first step and field that differ.

    Each resume is compared with the unbroken run up to the last step, so the work grows with the
    square of `steps`. It raises `PipelineError` for a difference, or if the chain cannot be saved.

    Args:
        data: A `wds.DataPipeline`.
        steps: The length of the unbroken run.
        loader_options: Further keywords, such as `num_workers`, go to `Loader`.

    Example:
        >>> samples = wds.DataPipeline(wp.shards("data/"), wp.split(), wp.read_tars())
        >>> wp.check_resume(samples.compose(wp.shuffle(20)), steps=5)
    """
    with closing(Loader(data, steps=steps, **loader_options)) as loader:
        states = [loader.state_dict()]
        expected = []
        for item in loader:
            states.append(loader.state_dict())
            expected.append(item)
    for start, state in enumerate(states[:-1]):
        with closing(Loader(data, steps=steps, **loader_options)) as loader:
            loader.load_state_dict(json.loads(json.dumps(state)))
            for step, item in enumerate(loader, start):
                for difference in _differences(expected[step], item, "item"):
                    raise StateError(
                        f"After a resume at step {start}, step {step} differs: {difference}. "
                        "Keep all state in the context, and use no random generator of your own."
                    )


def _differences(expected: Any, found: Any, path: str) -> Iterator[str]:
    if isinstance(expected, Mapping) and isinstance(found, Mapping):
        for name in {**expected, **found}:
            yield from _differences(expected.get(name), found.get(name), f"{path}[{name!r}]")
    elif isinstance(expected, (list, tuple)) and isinstance(found, (list, tuple)):
        if len(expected) != len(found):
            yield f"{path} has {len(found)} entries, not {len(expected)}"
        for at, pair in enumerate(zip(expected, found, strict=False)):
            yield from _differences(*pair, f"{path}[{at}]")
    elif is_dataclass(type(expected)) and type(found) is type(expected):
        for field in fields(expected):  # its own __eq__ would raise if it holds tensors
            if field.compare:
                pair = getattr(expected, field.name), getattr(found, field.name)
                yield from _differences(*pair, f"{path}.{field.name}")
    elif _holds_objects(expected) and _holds_objects(found):
        yield from _differences(expected.tolist(), found.tolist(), path)
    elif _comparable(expected) != _comparable(found):
        yield f"{path} is {found!r:.80}, not {expected!r:.80}"


def _holds_objects(value: Any) -> bool:
    """Whether it is an array whose bytes are only pointers."""
    return isinstance(value, np.ndarray) and value.dtype == object


def _comparable(value: Any) -> Any:
    """Turns arrays and images into bytes, so that NaN equals itself."""
    if isinstance(value, torch.Tensor):
        # `contiguous()` would keep the stride of a single element, which `view` refuses.
        flat = value.clone(memory_format=torch.contiguous_format).reshape(-1)
        return value.dtype, value.shape, bytes(flat.view(torch.uint8).numpy())
    if hasattr(value, "tobytes"):
        return getattr(value, "shape", None), value.tobytes()
    # An object without __eq__ would never equal its counterpart in the other run.
    return pickle.dumps(value) if value != copy(value) else value
