"""Decodes a sample's captions, JSON, class numbers and arrays from their bytes."""

import io
import json
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from pipeline.base.errors import BrokenSample
from pipeline.base.sample import Sample, field_extension
from pipeline.base.text import check_json_member, encoding_of, why_undecodable
from pipeline.media.arrays import npy


def _text(data: bytes) -> str:
    return data.decode(encoding_of(data))


def _json(data: bytes) -> Any:
    check_json_member(data)
    return json.loads(_text(data))


def _class_number(data: bytes) -> int:
    text = _text(data)
    try:
        return int(text)
    except ValueError:
        raise ValueError(
            f"{text.strip()[:40]!r} is not a class number. To keep it as text, rename the field "
            "so that it ends in .txt"
        ) from None


def _array(data: bytes) -> Any:
    # Check the header first, because NumPy allocates the stated size before it reads the data.
    npy.header_of(data, len(data))
    return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    "txt": _text,
    "json": _json,
    "cls": _class_number,
    "npy": _array,
}


def with_decoded_members(sample: Sample, fields: Iterable[str]) -> Sample:
    """Returns a copy of the sample with `fields` decoded. Raises BrokenSample if one fails."""
    decoded = dict(sample)
    for name in fields:
        decoder = _DECODERS.get(field_extension(name))
        if decoder and isinstance(sample.get(name), bytes):
            try:
                decoded[name] = decoder(sample[name])
            except Exception as error:  # numpy's header parser raises nearly anything
                why = why_undecodable(error) if isinstance(error, UnicodeDecodeError) else error
                raise BrokenSample(f"its {name} cannot be decoded ({why})") from None
    return decoded


def why_no_tensor(field: str, array: Any) -> str | None:
    """Returns why torch cannot hold this numeric array, or None if it can."""
    if not array.dtype.isnative:
        return (
            f"its {field} is a big-endian array ({array.dtype.str}), which torch cannot hold. "
            "Save it again after array.astype(array.dtype.newbyteorder('<'))"
        )
    if array.dtype.type in (np.longdouble, np.clongdouble):
        return f"its {field} is an array of long doubles, which torch cannot hold"
    return None
