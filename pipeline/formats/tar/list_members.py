"""A field that holds a list of files, as the members `refs[0].jpg`, `refs[1].png` and so on.

An empty member stands for None, and `refs[]` for an empty list.
"""

import re
from collections.abc import Iterator, Sequence
from typing import TypeVar

from pipeline.base.sample import Hollow, Sample, field_names

T = TypeVar("T")

_ENTRY = re.compile(r"([\w-]+)\[(\d{0,9})\](\.\w+)?")


def as_members(field: str, entries: Sequence[tuple[str, T] | None]) -> dict[str, T | bytes]:
    """Names the members for a list. Each entry is an extension and a file, or None."""
    if not entries:
        return {f"{field}[]": b""}
    members: dict[str, T | bytes] = {}
    for number, entry in enumerate(entries):
        if entry is None:
            members[f"{field}[{number}]"] = b""
        else:
            extension, file = entry
            members[f"{field}[{number}].{extension}"] = file
    return members


def with_lists(sample: Sample) -> Sample:
    """Gathers the members of each list. Those that are not numbered from 0 stay as they are."""
    numbered: dict[str, list[tuple[int, str]]] = {}
    for name in sample:
        match = _ENTRY.fullmatch(name)
        if match and match[1] not in sample:
            numbered.setdefault(match[1], []).append((int(match[2] or -1), name))
    gathered = dict(sample)
    for field, members in numbered.items():
        members.sort()
        numbers = [number for number, _ in members]
        if numbers == list(range(len(members))):
            gathered[field] = [gathered.pop(name) or None for _, name in members]
        elif numbers == [-1] and not sample[members[0][1]]:
            del gathered[members[0][1]]
            gathered[field] = []
    return gathered


def files_in(sample: Sample) -> Iterator[bytes]:
    """Yields the bytes of all members of a sample that was parsed from a tar."""
    for name in field_names(sample):
        if isinstance(sample[name], list):
            yield from filter(None, sample[name])
        elif isinstance(sample[name], Hollow):
            yield from sample[name].chunks()
        else:
            yield sample[name]
