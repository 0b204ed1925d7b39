"""Parses the sample counts that other tools store beside their shards.

Each function raises ValueError if its input does not have the expected form.
"""

from collections.abc import Iterable
from typing import Any


def as_count(value: Any) -> int:
    """Parses a count. Like open_clip it accepts text, because shell scripts write these files."""
    text = str(value).strip().removesuffix(".0")
    if not (text.isascii() and text.isdecimal()):
        raise ValueError(f"{str(value)[:40]!r} is not a number of samples")
    return int(text)


def in_img2dataset_stats(document: Any) -> int:
    """Returns `successes`, because the file's `count` includes failed downloads."""
    return as_count(_entry(document, "successes"))


def in_open_clip_sizes(document: Any) -> dict[str, int]:
    """Returns the counts in a `sizes.json`, by shard file name."""
    return _by_name(_object(document).items())


def in_timm_info(document: Any) -> dict[str, int]:
    """Returns the counts of all splits, by shard file name."""
    counts: dict[str, int] = {}
    for split in _object(_entry(document, "splits")).values():
        names, lengths = _entry(split, "filenames"), _entry(split, "shard_lengths")
        if not type(names) is type(lengths) is list or len(names) != len(lengths):
            raise ValueError("its filenames and shard_lengths do not match")
        counts |= _by_name(zip(names, lengths, strict=True))
    return counts


def _by_name(pairs: Iterable[tuple[Any, Any]]) -> dict[str, int]:
    return {str(name).removeprefix("./"): as_count(count) for name, count in pairs}


def _object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"expected a JSON object, not {str(value)[:40]!r}")
    return value


def _entry(value: Any, name: str) -> Any:
    if name not in _object(value):
        raise ValueError(f"it has no {name!r}")
    return value[name]
