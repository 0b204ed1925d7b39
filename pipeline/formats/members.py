"""Decodes a sample's captions, JSON, class numbers and arrays from their bytes."""

import json
from collections.abc import Callable, Iterable
from typing import Any

from pipeline.base.errors import BrokenSample
from pipeline.base.sample import Sample, field_extension
from pipeline.base.text import check_json_member, encoding_of, why_undecodable
from pipeline.media.arrays import npy


def _text(data: bytes) -> str:
    return data.decode(encoding_of(data))


def as_caption(text: str) -> str:
    """Returns the same caption whichever editor and operating system saved it."""
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\n\t ")


def _caption(data: bytes) -> str:
    return as_caption(_text(data))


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


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    "txt": _caption,
    "json": _json,
    "cls": _class_number,
    "npy": npy.load,
}


def with_decoded_members(sample: Sample, fields: Iterable[str]) -> Sample:
    """Returns a copy of the sample with `fields` decoded. Raises BrokenSample if one fails."""
    decoded = dict(sample)
    for name in fields:
        value = sample.get(name)
        if not isinstance(value, bytes):
            continue
        decoder = _DECODERS.get(field_extension(name))
        if decoder:
            try:
                decoded[name] = decoder(value)
            except Exception as error:  # numpy's header parser raises nearly anything
                why = why_undecodable(error) if isinstance(error, UnicodeDecodeError) else error
                raise BrokenSample(f"its {name} cannot be decoded ({why})") from None
    return decoded
