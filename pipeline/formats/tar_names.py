"""Checks members' names, and warns where they will not form the samples that the user expects."""

import re
import warnings

from pipeline.core.sample import Sample

_METADATA = re.compile(r"(\./)?__[^/]*__($|/)|(.*/)?(__MACOSX|PaxHeaders?[^/]*)/")
_KEYS_REMEMBERED = 100_000


def decoded(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def is_metadata(key: str) -> bool:
    return bool(_METADATA.match(key))


def _is_numbered(field: str) -> bool:
    """Whether the field looks like the rest of a dotted name, such as `0.jpg` from `v1.0.jpg`."""
    return field[:1].isdigit() and "." in field


class NameChecks:
    """Checks the names in one shard, and warns once for each kind of problem."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._warned: set[str] = set()
        self._keys: set[str] = set()
        self.has_numbered_fields = False

    def note_field(self, field: str) -> None:
        if _is_numbered(field):
            self.has_numbered_fields = "collapsed" not in self._warned

    def check_fields(self, sample: Sample) -> None:
        stems = dict.fromkeys(field.rpartition(".")[0] for field in sample if _is_numbered(field))
        if len(stems) > 1:
            self.has_numbered_fields = False
            names = " and ".join(f"{sample['__key__']}.{stem}.*" for stem in list(stems)[:2])
            self._warn(
                "collapsed",
                f"{names} became one sample, because a key ends at the first dot. If they are "
                "separate samples, rename them so that only the extension has a dot.",
            )

    def check_key(self, key: str) -> None:
        if key in self._keys:
            self._warn(
                "apart",
                f"the members of {key!r} are not next to each other, so they became separate "
                "samples. Pack the shard again in name order: tar --sort=name.",
            )
        if len(self._keys) >= _KEYS_REMEMBERED:
            self._keys.clear()
        self._keys.add(key)

    def symlink(self, name: bytes) -> None:
        self._warn(
            "symlink",
            f"{decoded(name)} is a symbolic link, so it has no data and is left out. "
            "Pack the shard again with tar --dereference.",
        )

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(f"{self._url}: {message}", stacklevel=1)
