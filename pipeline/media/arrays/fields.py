"""Loads the tensors in a sample's field, and finds their height and width."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

from pipeline.base.errors import BrokenSample, PipelineError
from pipeline.base.limits import HEADER_BYTES
from pipeline.base.sample import field_extension
from pipeline.media.arrays import archives, npy
from pipeline.media.file_types import starts
from pipeline.media.shape import AmbiguousSize, Shape

Dimensions = tuple[int, ...]


def _safetensors_header_length(start: bytes) -> int:
    return 8 + int.from_bytes(start[:8], "little")


def _safetensors_shapes(start: bytes, file_bytes: int) -> dict[str, Dimensions]:
    """Reads the shapes from the header alone, which the safetensors library cannot do.

    Raises if the header is invalid, or claims more than the file has.
    """
    end = _safetensors_header_length(start)
    if start[8:9] != b"{":
        raise ValueError("it does not begin with a safetensors header")
    if end > file_bytes:
        raise ValueError(f"it claims a header of {end:,} bytes, and has {file_bytes:,} in all")
    HEADER_BYTES.check(end, "the bytes of its header", BrokenSample)
    tensors = json.loads(start[8:end])
    tensors.pop("__metadata__", None)
    used = 0
    for tensor in sorted(tensors.values(), key=lambda tensor: tensor["data_offsets"]):
        shape = tuple(tensor["shape"])
        first, stop = tensor["data_offsets"]
        digits = re.search(r"\d+", tensor["dtype"])  # as in F32 and F8_E4M3. BOOL has none.
        bits = int(digits[0]) if digits else 8
        are_counts = all(type(number) is int and number >= 0 for number in (*shape, first, stop))
        if not are_counts or math.prod(shape) * bits != 8 * (stop - first):
            raise ValueError(f"its header claims the shape {shape} for {stop - first:,} bytes")
        if first != used:
            raise ValueError("its tensors overlap, or have gaps between them")
        used = stop
    if end + used != file_bytes:
        raise ValueError(f"its header claims {end + used:,} bytes, and it has {file_bytes:,}")
    return {name: tuple(tensor["shape"]) for name, tensor in tensors.items()}


def _load_safetensors(data: bytes) -> dict[str, Any]:
    import safetensors.torch

    names = _safetensors_shapes(data, len(data))
    tensors = safetensors.torch.load(data)
    return {name: tensors[name] for name in names}  # the library's order differs from run to run


_LOADERS: dict[str, Callable[[bytes], Any]] = {
    "npy": npy.load,
    "npz": archives.load_npz,
    "safetensors": _load_safetensors,
    "pt": archives.load_pt,
    "pth": archives.load_pt,
}
_HEADER_LENGTHS = {"npy": npy.header_length, "safetensors": _safetensors_header_length}
EXTENSIONS = frozenset(_LOADERS)
ARCHIVES = EXTENSIONS - set(_HEADER_LENGTHS)
START = starts(
    {
        "npy": npy.MAGIC,
        "safetensors": rb'....\0\0\0\0\{"',
        # Both are zip archives, which differ in the name of their first member.
        "npz": rb"PK\x03\x04.{26}[^\0-\x1f]{1,255}\.npy",
        "pt": rb"PK\x03\x04.{26}[^\0-\x1f]{1,255}/data\.pkl",
    }
)


class Tensors(dict[str, Any]):
    """A dict from `decode_tensors`. `collate` stacks it entry by entry, unlike a user's dict."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle as a plain dict, so that a user's files never refer to this private class.
        return dict, (dict(self),)

    def __deepcopy__(self, memo: Any) -> "Tensors":
        return Tensors(deepcopy(dict(self), memo))


class _SkimmedArray(bytes):
    """An array file's header, used in place of the file where only the array's size is needed."""

    file_bytes: int  # the length of the whole file


def skim(field: str, read: Callable[[int, int], bytes], start: bytes, size: int) -> bytes:
    """Returns the header. An archive has none, so it cannot be measured after this."""
    extension = field_extension(field)
    if extension in ARCHIVES:
        return start
    length = _HEADER_LENGTHS[extension](start)
    if len(start) < length <= HEADER_BYTES.value:
        start = read(0, length)
    skimmed = _SkimmedArray(start)
    skimmed.file_bytes = size
    return skimmed


@contextmanager
def _reading(field: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # these parsers raise nearly anything
        if isinstance(error, PipelineError) and not isinstance(error, BrokenSample):
            raise
        why = str(error) or type(error).__name__
        raise BrokenSample(f"its {field} cannot be decoded ({why})") from None


def tensors_in(field: str, data: bytes) -> Any:
    with _reading(field):
        return _marked(_LOADERS[field_extension(field)](data))


def _marked(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return Tensors({name: _marked(own) for name, own in value.items()})


def measure(field: str, value: Any) -> Shape:
    """Returns the size of an array file or of its loaded tensors, assuming channels first."""
    with _reading(field):
        shapes = _shapes_in(field, value)
    shapes = {name: _without_batch(shape) for name, shape in shapes.items()}
    # Keep the arrays with the most dimensions. Text embeddings and metadata have fewer.
    most = max(map(len, shapes.values()), default=0)
    largest = {name: shape for name, shape in shapes.items() if len(shape) == most}
    named = [shape for name, shape in largest.items() if "latent" in name.lower()]
    sizes = {shape[1:] if most > 2 else shape for shape in named or largest.values()}
    if len(sizes) != 1 or not 2 <= most <= 4:
        raise AmbiguousSize(
            f"Cannot find a single height and width in {field}, whose shapes are {shapes}. Put "
            "decode_tensors() first, and pass a function as size=."
        )
    size = sizes.pop()
    if not all(size):
        raise BrokenSample(f"its {field} is empty")
    *frames, height, width = size
    if frames and frames != [1]:
        return Shape(height, width, frames[0], is_clip=True)
    return Shape(height, width)


def _without_batch(shape: Dimensions) -> Dimensions:
    while len(shape) > 2 and shape[0] == 1:
        shape = shape[1:]
    return shape


def _shapes_in(field: str, value: Any) -> dict[str, Dimensions]:
    if not isinstance(value, bytes):
        return dict(_shapes_of_loaded(field, value))
    length = getattr(value, "file_bytes", len(value))
    kind = field_extension(field)
    if kind == "npy":
        return {field: npy.header_of(value, length).shape}
    if kind == "safetensors":
        return _safetensors_shapes(value, length)
    if kind == "npz":
        members = archives.npz_members(value)
        return {name: npy.header_of(data, len(data)).shape for name, data in members}
    return dict(_shapes_of_loaded(field, archives.load_pt(value)))


def _shapes_of_loaded(name: str, value: Any) -> Iterator[tuple[str, Dimensions]]:
    if hasattr(value, "shape"):
        yield name, tuple(value.shape)
    elif isinstance(value, Mapping):
        for inner, own in value.items():
            yield from _shapes_of_loaded(str(inner), own)
    elif isinstance(value, list | tuple):
        for at, own in enumerate(value):
            yield from _shapes_of_loaded(f"{name}[{at}]", own)
