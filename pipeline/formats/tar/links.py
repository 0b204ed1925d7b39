"""Finds the data of hard links. Tar stores it only once, under the first name."""

import io
import tarfile
from collections.abc import Callable, Iterator
from typing import NamedTuple

from pipeline.base.compression import ChunkFile
from pipeline.base.errors import DataError

_KEPT_BYTES = 128 << 20  # of possible targets, in a shard that cannot seek


class _LinkTarget(NamedTuple):
    offset: int
    size: int
    data: bytes | None  # if it was kept


class HardLinks:
    """Looks up link targets in a second read of the shard, which starts at the first link.

    A shard without links therefore costs nothing extra. The second read begins at byte 0, so it
    also finds a target that lies before the point where a reader resumed.
    """

    def __init__(
        self,
        url: str,
        content: Callable[[], Iterator[bytes]],
        read: Callable[[int, int], bytes],
        keep_data: bool,
    ) -> None:
        self._url = url
        self._content = content
        self._read = read
        self._room = _KEPT_BYTES if keep_data else 0  # seeking back in compressed data is slow
        self._archive: tarfile.TarFile | None = None
        self._targets: dict[str, list[_LinkTarget]] = {}

    def __call__(self, target: str, before: int) -> bytes:
        """Returns the data of the last member named `target` before byte `before`."""
        try:
            self._advance(before)
        except (tarfile.TarError, ValueError) as error:
            raise DataError(f"{self._url} is damaged before byte {before}: {error}") from None
        for offset, size, data in reversed(self._targets.get(target.removeprefix("./"), [])):
            if offset < before:
                return self._read(offset, size) if data is None else data
        raise DataError(f"{self._url} has a hard link to {target}, which it does not hold.")

    def _advance(self, offset: int) -> None:
        if self._archive is None:
            stream = io.BufferedReader(ChunkFile(self._content()))
            self._archive = tarfile.open(  # noqa: SIM115 - it lives as long as this object
                fileobj=stream, mode="r|", ignore_zeros=True, encoding="utf-8"
            )
        archive = self._archive
        while archive.offset < offset:
            member = archive.next()
            if member is None:
                return
            if not member.isreg():
                continue
            data = None
            if 0 < member.size <= self._room:
                file = archive.extractfile(member)
                assert file is not None  # a regular member always has one
                data = file.read()
                self._room -= member.size
            places = self._targets.setdefault(member.name.removeprefix("./"), [])
            places.append(_LinkTarget(member.offset_data, member.size, data))
