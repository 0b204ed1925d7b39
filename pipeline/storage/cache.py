"""A disk cache of blocks, shared by all of a user's processes on a node, and its keys."""

import fcntl
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from hashlib import blake2b
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from zlib import crc32

from pipeline.base.errors import warn
from pipeline.storage.location import Location
from pipeline.storage.schemes import STORES
from pipeline.storage.urls import SECRET_OPTION, is_web, signing_parameters, store_of

BLOCK_BYTES = 1 << 20
_BLOCK_NAME = re.compile(r"[0-9a-f]{32}\.block")


class DiskCache:
    """Stores blocks of bytes by key, and evicts the least recently used.

    A block is written under a temporary name and then renamed, and it ends in a checksum. So a
    partly written block is never used.
    """

    def __init__(self, folder: str, limit: int) -> None:
        self._folder, self._limit = Path(folder), limit
        self._writable = True

    def _path(self, key: object) -> Path:
        return self._folder / f"{blake2b(ascii(key).encode(), digest_size=16).hexdigest()}.block"

    def get(self, key: object) -> bytes | None:
        path = self._path(key)
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        data = stored[:-4]
        if not data or _checksum(data) != stored[-4:]:
            return None
        with suppress(OSError):
            os.utime(path)  # eviction removes the oldest modification times first
        return data

    def put(self, key: object, data: bytes) -> None:
        if self._writable and len(data) + 4 <= self._limit:
            try:
                self._store(self._path(key), data + _checksum(data))
            except OSError as error:
                self._writable = False
                warn(f"Stopped caching in {self._folder}: {error}")

    def _store(self, path: Path, stored: bytes) -> None:
        partial = self._folder / "block.partial"
        with self._locked_counter() as counter:
            used = int.from_bytes(os.pread(counter, 8, 0), "little") + len(stored)
            if used > self._limit:
                # Free an extra tenth of the limit, so that the folder is seldom scanned.
                used = self._evict_to(self._limit * 9 // 10 - len(stored)) + len(stored)
            # Count the block before writing it. If the process is killed in between, the count is
            # too high, which is safe, and the next eviction corrects it.
            os.pwrite(counter, used.to_bytes(8, "little"), 0)
            try:
                partial.unlink(missing_ok=True)  # an old file would keep its owner and its mode
                with open(partial, "xb", opener=_open_private) as file:
                    file.write(stored)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

    @contextmanager
    def _locked_counter(self) -> Iterator[int]:
        """Locks the file that counts the bytes in use, and yields its descriptor."""
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        descriptor = _open_private(self._folder / "ledger", os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield descriptor
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may share the descriptor
            os.close(descriptor)

    def _evict_to(self, target: int) -> int:
        """Deletes blocks until at most `target` bytes are in use. Returns the bytes in use."""
        with os.scandir(self._folder) as entries:
            blocks = [entry for entry in entries if _BLOCK_NAME.fullmatch(entry.name)]
        used = sum(block.stat().st_size for block in blocks)
        for block in sorted(blocks, key=lambda block: block.stat().st_mtime_ns):
            if used <= target:
                break
            used -= block.stat().st_size
            os.unlink(block)
        return used


def _open_private(path: str | Path, flags: int) -> int:
    """Other users may not read what this user's credentials fetched, nor redirect it by a link."""
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def _checksum(data: bytes) -> bytes:
    return crc32(data).to_bytes(4, "little")


@cache
def disk_cache(folder: str, limit: int) -> DiskCache:
    return DiskCache(folder, limit)


def identity(location: Location) -> tuple[Any, ...]:
    """Returns a value that is equal for two locations only if they name the same object.

    The value may hold secrets, so hash it before storing it. It includes everything that is not
    known to be a credential. Including too much costs an extra download at worst, whereas including
    too little would serve the bytes of a different object.
    """
    options = _without_credentials(location.storage.options)
    if not is_web(location.url):
        own = store_of(location.url)
        stores = STORES if own.uses_fsspec else [own]  # it may be built on another store's client
        variables = [name for store in stores for name in store.endpoint_variables]
        return location.url, options, [os.environ.get(name) for name in variables]
    url = urlsplit(location.url)
    left_out = signing_parameters(url.query)
    parts = filter(None, url.query.split("&"))
    kept = [part for part in parts if part.partition("=")[0].lower() not in left_out]
    kept.append(repr(location.storage.options.get("params")))  # aiohttp adds these to the query
    return url.scheme, url.username, url.netloc.rpartition("@")[2], url.path, kept, options


def _without_credentials(options: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Returns the options that are plain values, such as an endpoint or a revision.

    Objects, such as sessions, are left out because they differ in every process.
    """
    kept: list[tuple[str, Any]] = []
    for name, value in options.items():
        if isinstance(value, Mapping):
            kept.append((str(name), _without_credentials(value)))
        elif isinstance(value, (str, int, float)) and not SECRET_OPTION.search(str(name)):
            kept.append((str(name), value))
    return sorted(kept)
