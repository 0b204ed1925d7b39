"""Parses index files (plain lists, scepter roots, wids JSON and our own), and writes our own."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice
from typing import Any, NamedTuple

from pipeline.base.errors import DataError
from pipeline.base.limits import DOCUMENT_BYTES, INDEX_ENTRIES, LINE_BYTES
from pipeline.base.text import check_version, parse_json, whole_text
from pipeline.formats.braces import expanded
from pipeline.formats.tar.header import has_magic
from pipeline.media.file_types import other_kind
from pipeline.media.shape import Shape

_MARKER, _VERSION = "wds_pipeline_index", 1
_SIZES_KEPT = 8192  # in a file, so that the root stays small
_SIZES_HELD = 1_000_000  # while they are added up
_LIST_NAME = re.compile(r"\.(txt|json|lst|list)(\.gz)?(\?.*)?$", re.I)
_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*["\]{])')
_LINE = re.compile(r"\S[^\r\n]*")
_RECORD = re.compile(r"#;#|\.(jpe?g|png|webp|mp4)[,;\t|]", re.I)
_TAR_NAME = re.compile(r"\.(tar|tgz|tbz2?|txz|tar\.(gz|bz2|xz))(\?.*)?$", re.I)

# The depth of a list whose level is not stated. Its content and the names of its entries then
# decide which entries are further lists.
BY_NAME = -1


class Stamp(NamedTuple):
    """What a shard was like when it was indexed."""

    size: int
    version: str  # on the store where it was indexed
    ends: str  # a checksum of its first and last bytes, or "" if there is none


class Entry(NamedTuple):
    path: str
    depth: int  # 0 for a shard, 1 for a list of shards, and so on; or BY_NAME
    sidecar: str | None = None
    samples: int | None = None  # the shard's number of samples, if the index stores it
    stamp: Stamp | None = None


@dataclass
class Totals:
    """How many of a dataset's samples have each shape, in its stored form."""

    sizes: Counter[Any] = field(default_factory=Counter)
    full_sizes: Counter[Any] = field(default_factory=Counter)  # with clips' lengths, for bucketing
    can_crop: bool = True  # False if some samples have a size but no picture, such as latents

    def add(self, other: "Totals") -> None:
        self.can_crop &= other.can_crop
        self.sizes.update(other.sizes)
        self.full_sizes.update(other.full_sizes)
        if len(self.sizes) > _SIZES_HELD:
            self.sizes = _thinned(self.sizes)
        if len(self.full_sizes) > _SIZES_HELD:
            self.full_sizes = _thinned(self.full_sizes)


@dataclass
class Index:
    entries: list[Entry]
    records: list[str] | None = None  # a scepter root of level 1 holds records instead of entries
    totals: Totals | None = None


def looks_like_tar(path: str) -> bool:
    return bool(_TAR_NAME.search(path))


def looks_like_index(name: str) -> bool:
    """YAML is not supported. It is included so that the user gets an error that says what to do."""
    return bool(re.search(r"\.(json|txt|lst|list|ya?ml)(\.gz)?$", name))


def parse_index(data: bytes, url: str, depth: int = BY_NAME) -> Index:
    if has_magic(data):
        raise DataError(f"{url} is a tar, where a list was expected. Is the index level wrong?")
    what = other_kind(data)
    if what:
        raise DataError(f"{url} is not an index: it is {what}.")
    text = whole_text(data, url)
    is_json = url.lower().endswith((".json", ".json.gz")) or _JSON_START.match(text)
    if depth == BY_NAME and is_json:
        return _from_json(parse_json(text, url), url)
    # Count the lines first, because a short line takes a hundred times its size as an Entry.
    if len(text) > INDEX_ENTRIES.value:
        lines = sum(1 for _ in islice(_LINE.finditer(text), INDEX_ENTRIES.value + 1))
        INDEX_ENTRIES.check(lines, f"The lines of {url}")
    paths = [line.strip().lstrip("\ufeff") for line in _LINE.findall(text)]
    paths = [path for path in paths if path and not path.startswith("#")]
    LINE_BYTES.check(max(map(len, paths), default=0), f"The bytes in a line of {url}")
    record = next(filter(_RECORD.search, paths), None)
    if record:
        raise DataError(
            f"{url} holds records, such as {record[:80]!r}, where paths were expected. "
            "Check the index level. To read a single record list, pass it to shards()."
        )
    return _listing(paths, depth, url)


def _listing(paths: Sequence[str], depth: int, url: str) -> Index:
    INDEX_ENTRIES.check(len(paths), f"The paths in {url}")
    paths = _with_patterns_expanded(paths, url)
    if depth == BY_NAME:
        return _checked([Entry(p, BY_NAME if _LIST_NAME.search(p) else 0) for p in paths], url)
    return _checked([Entry(path, depth - 1) for path in paths], url)


def _with_patterns_expanded(paths: Sequence[str], url: str) -> list[str]:
    found: list[str] = []
    nbytes = 0
    for path in paths:
        if not isinstance(path, str) or "{" not in path or path.startswith("pipe:"):
            found.append(path)
            continue
        try:
            own = expanded(path, f"The URLs in a line of {url}")
        except ValueError:  # not a pattern, just a name with a brace in it
            own = [path]
        found += own
        nbytes += sum(map(len, own))
        INDEX_ENTRIES.check(len(found), f"The paths in {url}")
        DOCUMENT_BYTES.check(nbytes, f"The bytes that the patterns in {url} expand to")
    return found


def _checked(entries: list[Entry], url: str) -> Index:
    if not entries:
        raise DataError(f"{url} is an empty list")
    for entry in entries:
        if not isinstance(entry.path, str) or not isinstance(entry.sidecar, str | None):
            raise DataError(f"{url} lists {entry.path!r}, which is not a path")
        if "*" in entry.path.partition("?")[0] and not entry.path.startswith("pipe:"):
            raise DataError(
                f"{url} lists the glob {entry.path.partition('?')[0].rpartition('/')[2]!r}. An "
                "index may hold only paths and brace patterns. Pass a glob to shards() instead."
            )
        if entry.depth and looks_like_tar(entry.path):
            raise DataError(f"{url} lists a tar where a list belongs. The index level is wrong.")
    return Index(entries)


def _from_json(document: Any, url: str) -> Index:
    try:
        if isinstance(document, list):
            return _listing(document, BY_NAME, url)
        if _MARKER in document:
            return _own_index(document, url)
        if "index_level" in document:
            return scepter_index(document, url)
        if "shardlist" in document or "datasets" in document:
            return _checked(_wids_entries(document, ""), url)
        if any(isinstance(entry, dict) and "data_name" in entry for entry in document.values()):
            raise DataError(f"{url} is a multi-source root. Read it with scepter_mix().")
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise DataError(f"{url} is not a well-formed index: {error!r}") from None
    raise DataError(f"{url} is not an index of a known kind. Its keys are {list(document)[:10]}.")


def scepter_index(document: Mapping[str, Any], url: str) -> Index:
    level = str(document.get("index_level")).removesuffix(".0")
    lines = document.get("list")
    if not level.isdecimal() or int(level) < 1:
        raise DataError(f"{url} has the wrong index_level {level}: it must be 1 or more")
    if not isinstance(lines, list) or not all(isinstance(line, str) for line in lines):
        raise DataError(f"{url} must have a 'list' of strings")
    lines = [line.strip() for line in lines if line.strip()]
    if int(level) > 1 or not lines:
        return _listing(lines, int(level) - 1, url)
    if all(map(looks_like_tar, lines)):
        return _listing(lines, 1, url)
    return Index([], records=lines)


def _wids_entries(document: Mapping[str, Any], base: str) -> list[Entry]:
    base = document.get("base") or base

    def based(path: str) -> str:
        is_absolute = path.startswith(("/", "pipe:")) or "://" in path
        return path if is_absolute or not base else f"{base.rstrip('/')}/{path}"

    entries = [
        Entry(based(shard["url"]), 0, None, _length(shard.get("nsamples")))
        for shard in document.get("shardlist") or ()
    ]
    for dataset in document.get("datasets") or ():
        if "source_url" in dataset:
            entries.append(Entry(based(dataset["source_url"]), BY_NAME))
        else:
            entries += _wids_entries(dataset, base)
    return entries


def _own_index(document: Mapping[str, Any], url: str) -> Index:
    """Parses a file that `dump_index` wrote."""
    check_version(document, _MARKER, _VERSION, url)
    entries = [Entry(part["url"], BY_NAME) for part in document.get("parts", ())]
    entries += [
        Entry(shard["url"], 0, shard["sidecar"], _length(shard.get("samples")), _stamp(shard))
        for shard in document.get("shards", ())
    ]
    index = _checked(entries, url)
    if document.get("sizes"):
        flat = _counts_in(document["sizes"])
        full = _counts_in(document["with_frames"]) if "with_frames" in document else flat
        index.totals = Totals(flat, full, bool(document.get("can_crop", True)))
    return index


def _stamp(shard: Mapping[str, Any]) -> Stamp | None:
    return Stamp(*shard["stamp"]) if "stamp" in shard else None


def _length(noted: Any) -> int | None:
    return noted if type(noted) is int and noted >= 0 else None


def _counts_in(rows: Any) -> Counter[Any]:
    return Counter({Shape.from_stored(size).stored(): int(count) for *size, count in rows})


def dump_index(
    key: str,
    entries: list[dict[str, Any]],
    totals: Totals | None = None,
    dropped: Mapping[str, int] | None = None,
) -> bytes:
    """Serialises one index file. `key` is "shards" or "parts". Only the root has the sums."""
    samples = sum(entry["samples"] for entry in entries)
    document = {_MARKER: _VERSION, "samples": samples, key: entries}
    if dropped:
        document["dropped"] = dict(sorted(dropped.items()))
    if totals and totals.sizes:
        document["sizes"] = _rows(totals.sizes)
        if totals.full_sizes != totals.sizes:
            document["with_frames"] = _rows(totals.full_sizes)
        if not totals.can_crop:
            document["can_crop"] = False
    return json.dumps(document, separators=(",", ":")).encode()


def _rows(sizes: Counter[Any]) -> list[list[Any]]:
    kept = _thinned(sizes)
    return [[*size, kept[size]] for size in sorted(kept, key=lambda s: (s[-2:], repr(s)))]


def _thinned(sizes: Counter[Any]) -> Counter[Any]:
    """Reduces `sizes` to at most `_SIZES_KEPT` entries, and keeps the total count.

    The sizes are sorted by shape, and each run of neighbours is counted under its last size.
    """
    if len(sizes) <= _SIZES_KEPT:
        return sizes
    ordered = sorted(sizes, key=lambda s: (len(s), s[-2] / s[-1], s[-2:], s[0], repr(s)))
    total = sum(sizes.values())
    merged: Counter[Any] = Counter()
    taken = 0
    for size, so_far in zip(ordered, accumulate(sizes[s] for s in ordered), strict=True):
        if so_far * _SIZES_KEPT // total > taken * _SIZES_KEPT // total:
            merged[size] = so_far - taken
            taken = so_far
    return merged


def is_our_index(data: bytes) -> bool:
    return _MARKER.encode() in data[:100]
