"""Files on this machine, or on a mounted file system."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from zlib import crc32

from pipeline.base.errors import NotFound, StorageError
from pipeline.base.threads import lazy
from pipeline.storage.file import HEAD_BYTES, File, Info, replaced
from pipeline.storage.location import Location
from pipeline.storage.urls import local_path


@contextmanager
def named_errors(location: Location) -> Iterator[None]:
    """Turns an error of the file system into a `StorageError` that names the location."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise NotFound(f"{location.name} does not exist{location.trail}") from None
    except (OSError, UnicodeError) as error:
        raise StorageError(f"{location.name}: {error}{location.trail}") from None


class _Stat(NamedTuple):
    size: int
    mtime_ns: int


class LocalFile(File):
    """Reopens the file for each read, so that hundreds of sources do not use up the descriptors."""

    is_local = True

    @lazy
    def _path(self) -> str:
        return local_path(self.location.url) or ""

    @lazy
    def _version(self) -> _Stat:
        with named_errors(self.location):
            status = os.stat(self._path)
        return _Stat(status.st_size, status.st_mtime_ns)

    @lazy
    def info(self) -> Info:
        size = self._version.size
        head = self.read(0, HEAD_BYTES)
        # The tag is a checksum of the file's two ends, not its time, so that a fresh copy on
        # another node has the same version.
        tail = self.read(max(len(head), size - HEAD_BYTES), HEAD_BYTES)
        tag = crc32(tail, crc32(head))
        return Info(size, f"{tag:08x}", head)

    def read(self, offset: int, length: int) -> bytes:
        length = min(length, self._version.size - offset)
        try:
            descriptor = os.open(self._path, os.O_RDONLY)
            try:
                data = b""
                while len(data) < length:
                    more = os.pread(descriptor, length - len(data), offset + len(data))
                    if not more:
                        break
                    data += more
                status = os.fstat(descriptor)
            finally:
                os.close(descriptor)
        except OSError:
            with named_errors(self.location):  # entered only here, to keep the normal path fast
                raise
        if (status.st_size, status.st_mtime_ns) != self._version or len(data) < length:
            raise replaced(self.location)
        return data


def write_local(location: Location, path: str, data: bytes) -> None:
    """Writes atomically. A kill leaves at most a hidden file, which the next try overwrites."""
    folder, name = os.path.split(path)
    partial = os.path.join(folder, f".{name}.partial")
    with named_errors(location):
        os.makedirs(folder or ".", exist_ok=True)
        with open(partial, "wb") as file:
            file.write(data)
        os.replace(partial, path)
