"""Checks that the names of a tar's members form whole samples."""

import re
from collections.abc import Callable

from pipeline.base.errors import DataError
from pipeline.base.sample import Sample, field_extension, field_names
from pipeline.media.kinds import MEDIA_EXTENSIONS

_METADATA = re.compile(r"(\./)?__[^/]*__($|/)|(.*/)?(__MACOSX|PaxHeaders?[^/]*)/")
_KEYS_REMEMBERED, _KINDS_REMEMBERED = 100_000, 1000  # these cap the memory of a scan

Fields = frozenset[str]
# Called before the first sample with each set of fields is yielded. It may raise.
OnNewKind = Callable[[Sample, Fields], None]


class HalfSample(DataError):
    """Unlike other damage, this spoils samples that come before it in the tar."""


def decoded(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def member_key(key: str) -> str:
    """Returns the key as a tar can hold it. There it ends at the first dot of the base name."""
    folder, slash, name = key.rpartition("/")
    return folder + slash + name.replace(".", "_")


def is_metadata(key: str) -> bool:
    return bool(_METADATA.match(key))


def has_media(fields: Fields) -> bool:
    return any(field_extension(field) in MEDIA_EXTENSIONS for field in fields)


def check_symlink(url: str, name: str, target: str) -> None:
    """Raises if the link stands for a member of a sample, or for a folder outside the tar."""
    base_name = name.rpartition("/")[2]
    if base_name.startswith(".") or is_metadata(name.removesuffix(base_name)):
        return
    if "." in base_name or target.startswith(("/", "../")):
        raise DataError(
            f"{url} holds {name} as a symbolic link, without its data. Pack the shard again with "
            "tar --dereference --sort=name."
        )


def lacks_extension(url: str, name: str) -> DataError:
    return DataError(
        f"{url} holds the media file {name}, which is in no sample because its name has no "
        "extension. Rename it, and pack the shard again."
    )


def _numbered_parts(fields: Fields) -> list[str]:
    """Returns `0` and `1` for `v1.0.jpg` and `v1.1.jpg`, unless they share one like `v1.json`."""
    if not all(field[:1].isdigit() and "." in field for field in fields):
        return []
    return sorted({field.rpartition(".")[0] for field in fields})


def why_merged(url: str, key: str, fields: Fields) -> str:
    """Returns a message if the sample may have been meant as several, and otherwise ""."""
    parts = _numbered_parts(fields)
    if len(parts) < 2:
        return ""
    return (
        f"{url}: {key}.{parts[0]}.* and {key}.{parts[1]}.* became one sample, because a key ends "
        "at the first dot. If they are separate samples, rename them so that only the extension "
        f"has a dot. If they are one, add a member that they share, such as {key}.json."
    )


class NameChecks:
    """Checks the samples of one scan, each before it is yielded."""

    def __init__(self, url: str, on_new_kind: OnNewKind | None) -> None:
        self._url = url
        self._on_new_kind = on_new_kind
        self._kinds: dict[tuple[str, ...], Fields] = {}  # by all the names in a sample
        self._fields_by_key: dict[str, Fields] = {}

    def check(self, key: str, sample: Sample) -> None:
        fields = self._kinds.get(tuple(sample))
        if fields is None:
            fields = self._add_kind(key, sample)
        earlier = self._fields_by_key.setdefault(key, fields)
        if earlier is not fields:
            self._check_not_halves(key, earlier, fields)
        if len(self._fields_by_key) > _KEYS_REMEMBERED:
            # The first keys stay, because members that were appended are far from them.
            for _ in range(_KEYS_REMEMBERED // 2):
                self._fields_by_key.popitem()

    def _add_kind(self, key: str, sample: Sample) -> Fields:
        fields = frozenset(field_names(sample))
        why = why_merged(self._url, key, fields)
        # Bare parts may be frames, but these have a caption or a label each.
        if why and len(fields) >= 2 * len(_numbered_parts(fields)):
            raise DataError(why)
        if self._on_new_kind is not None:
            self._on_new_kind(sample, fields)
        if len(self._kinds) >= _KINDS_REMEMBERED:
            self._kinds.clear()
        self._kinds[tuple(sample)] = fields
        return fields

    def _check_not_halves(self, key: str, one: Fields, other: Fields) -> None:
        """Whole samples may share a key, as in tars that were joined."""
        if one.isdisjoint(other) or has_media(one) != has_media(other):
            raise HalfSample(
                f"{self._url} holds {key}.{min(one - other or one)} and {key}.{min(other)} apart "
                "from each other, so each would be half a sample. Unpack the shard, and pack it "
                "again in name order with tar --sort=name."
            )
