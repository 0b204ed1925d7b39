"""Finds the data of hard links. Tar stores it only once, under the first name."""

import io
import tarfile
from collections.abc import Callable, Iterator

from pipeline.base.compression import ChunkFile
from pipeline.base.errors import DataError

_KEPT_BYTES = 128 << 20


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
        self._url, self._content, self._read = url, content, read
        self._room = _KEPT_BYTES if keep_data else 0  # seeking back in compressed data is slow
        self._archive: tarfile.TarFile | None = None
        self._targets: dict[str, list[tuple[int, int, bytes | None]]] = {}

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
        while archive.offset < offset and (member := archive.next()):
            if member.isreg():
                data = None
                if 0 < member.size <= self._room and (file := archive.extractfile(member)):
                    data, self._room = file.read(), self._room - member.size
                places = self._targets.setdefault(member.name.removeprefix("./"), [])
                places.append((member.offset_data, member.size, data))
