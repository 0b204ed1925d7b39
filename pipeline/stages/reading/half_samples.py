"""Finds out early that the members of a tar's samples lie apart.

The parser raises once it meets the second half of a sample. By then it has yielded the first, and a
slice may never meet both. But the two halves have no field in common. So when a shard shows two
such kinds of sample, all its headers are checked before reading goes on.
"""

from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice

from pipeline.base.errors import DataError, warn
from pipeline.base.sample import ADDRESS, Sample, field_names
from pipeline.formats.tar.byte_ranges import Cutter
from pipeline.formats.tar.names import Fields, HalfSample, has_media, why_merged
from pipeline.stages.reading.known import Known
from pipeline.storage.access import open_file
from pipeline.storage.file import HEAD_BYTES, File, InlineFile
from pipeline.storage.reads.content import outlines_of

_SAMPLES_AT_AN_END = 16  # compared at the shard's start, and at its end
_MOST_KINDS = 64  # each new kind of sample is compared with all that are remembered
# The tail is read in one piece. It should hold a few samples, but cost little beside a slice.
_TAIL_SAMPLES, _LONGEST_TAIL, _LONGEST_REMOTE_TAIL = 3, 4 << 20, 256 << 10


class HalfSamples:
    """Watches one run of a shard's samples, and compares them with those at the shard's ends."""

    def __init__(self, file: File, known: Known, is_seekable: bool) -> None:
        self._file = file
        self._known = known
        self._is_seekable = is_seekable
        self._kinds: set[Fields] = set()
        self._has_seen_ends = False

    def check(self, sample: Sample, fields: Fields) -> None:
        self._compare(fields)
        # On a store the ends cost requests, so look there only with a reason.
        if not self._has_seen_ends and (self._file.is_local or _looks_like_half(fields)):
            self._compare_ends(sample[ADDRESS][2])
        why = why_merged(self._file.name, sample["__key__"], fields)
        if why:
            self._known.once("warned", lambda: warn(why))

    def _compare(self, fields: Fields) -> None:
        if fields in self._kinds:
            return
        if any(fields.isdisjoint(kind) for kind in self._kinds):
            check_headers(self._file, self._known)
        if len(self._kinds) < _MOST_KINDS:
            self._kinds.add(fields)

    def _compare_ends(self, sample_bytes: int) -> None:
        self._has_seen_ends = True
        first, last = self._known.once("ends", lambda: (self._first(), self._last(sample_bytes)))
        for fields in first + last:
            self._compare(fields)
        # Captions that were appended to replace others do have a field in common with those.
        if last and not has_media(last[-1]) and any(map(has_media, self._kinds)):
            check_headers(self._file, self._known)

    def _first(self) -> list[Fields]:
        if self._file.is_local and self._is_seekable:
            return _kinds_in(outlines_of(self._file))
        head = InlineFile(replace(self._file.location, content=self._file.info.head))
        found = _kinds_in(outlines_of(head))
        if self._is_seekable and not found:  # the first sample is longer than the head
            return _kinds_in(outlines_of(self._file), most=1)
        return found

    def _last(self, sample_bytes: int) -> list[Fields]:
        size = self._file.info.size
        if not self._is_seekable or size < 0:
            return []
        longest = _LONGEST_TAIL if self._file.is_local else _LONGEST_REMOTE_TAIL
        start = max(0, size - min(HEAD_BYTES + _TAIL_SAMPLES * sample_bytes, longest))
        tail = self._file.read(start, size - start)
        cutter = Cutter(lambda *_: (tail, start), self._file.name, size)
        return _kinds_in(cutter.outlines_after(start), most=None)[-_SAMPLES_AT_AN_END:]


def check_headers(file: File, known: Known) -> None:
    """Raises if the parser finds half samples anywhere in the shard."""
    problem = known.once("damage", lambda: _damage_in(file))
    if problem:
        raise DataError(problem)


def _damage_in(file: File) -> str:
    # The file is opened again, because a stream that is being read cannot go back.
    with closing(open_file(file.location)) as again:
        try:
            for _ in outlines_of(again):
                pass
        except HalfSample as error:
            return str(error)
        except DataError:  # the samples before other damage are whole, and reading will report it
            pass
    return ""


def _looks_like_half(fields: Fields) -> bool:
    """Whether it is a picture without a caption, or a caption without a picture."""
    if has_media(fields):
        return fields.isdisjoint(("txt", "cls"))
    return not fields.isdisjoint(("txt", "cls", "json"))


def _kinds_in(samples: Iterator[Sample], most: int | None = _SAMPLES_AT_AN_END) -> list[Fields]:
    found: list[Fields] = []
    with suppress(DataError):
        for sample in islice(samples, most):
            found.append(frozenset(field_names(sample)))
    return found
