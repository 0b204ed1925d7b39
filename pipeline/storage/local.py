"""Reads and writes files on a file system."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pipeline.base.errors import NotFound, StorageError
from pipeline.base.threads import lazy
from pipeline.storage.file import HEAD_BYTES, File, Info, replaced, tag_of_ends
from pipeline.storage.location import Location
from pipeline.storage.remote.transport import upload_ended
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


class LocalFile(File):
    """Reopens the file for each read, so that hundreds of sources do not use up the descriptors."""

    is_local = True

    @lazy
    def _path(self) -> str:
        return local_path(self.location.url) or ""

    @lazy
    def _status(self) -> os.stat_result:
        with named_errors(self.location):
            return os.stat(self._path)

    @property
    def size(self) -> int:
        return self._status.st_size  # `info` would read the file's two ends

    @lazy
    def info(self) -> Info:
        size = self.size
        head = self.read(0, HEAD_BYTES)
        tail = self.read(max(len(head), size - HEAD_BYTES), HEAD_BYTES)
        return Info(size, tag_of_ends(head, tail), head)

    def read(self, offset: int, length: int) -> bytes:
        first = self._status
        length = min(length, first.st_size - offset)
        try:
            descriptor = os.open(self._path, os.O_RDONLY)
            try:
                data = b""
                while len(data) < length:
                    more = os.pread(descriptor, length - len(data), offset + len(data))
                    if not more:
                        break
                    data += more
                now = os.fstat(descriptor)
            finally:
                os.close(descriptor)
        except OSError:
            with named_errors(self.location):  # entered only here, to keep the normal path fast
                raise
        has_changed = now.st_size != first.st_size or now.st_mtime_ns != first.st_mtime_ns
        if has_changed or len(data) < length:
            raise replaced(self.location)
        return data


class PartialFile:
    """A file that is written under a hidden name of its own, and renamed once it is whole.

    With `takes_over`, it lies in the folder `.NAME.partial`, and first empties that. So a rerun
    deletes what a kill has left, and a writer that is still running has nothing left to rename.
    """

    def __init__(self, location: Location, takes_over: bool) -> None:
        self._location = location
        self._takes_over = takes_over
        self._final = local_path(location.url) or ""
        parent, name = os.path.split(self._final)
        folder = Path(parent, f".{name}.partial") if takes_over else Path(parent)
        self._partial = folder / f".{secrets.token_hex(8)}.partial"
        with named_errors(location):
            if takes_over:
                shutil.rmtree(folder, ignore_errors=True)
                if folder.is_file():  # as release 0.2 left it
                    folder.unlink()
            folder.mkdir(parents=True, exist_ok=True)
            self._file = self._partial.open("xb")

    def write(self, data: bytes) -> None:
        try:
            self._file.write(data)
        except OSError:
            with named_errors(self._location):
                raise

    def commit(self) -> None:
        with named_errors(self._location):
            self._file.flush()
            os.fsync(self._file.fileno())
            self._file.close()
            try:
                os.replace(self._partial, self._final)
            except FileNotFoundError:
                raise StorageError(f"{self._location.name}: {upload_ended()}") from None
        self._remove_folder()

    def abort(self) -> None:
        with suppress(OSError):
            self._file.close()
        with suppress(OSError):
            self._partial.unlink()
        self._remove_folder()

    def _remove_folder(self) -> None:
        if self._takes_over:
            with suppress(OSError):  # another writer may be using it
                self._partial.parent.rmdir()
