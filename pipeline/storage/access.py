"""Opens, reads, writes and deletes files on any store."""

import asyncio
import os
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from pipeline.base.compression import whole_content
from pipeline.base.errors import NotFound
from pipeline.base.limits import DOCUMENT_BYTES, Limit
from pipeline.storage.file import HEAD_BYTES, File, InlineFile
from pipeline.storage.local import LocalFile, PipeFile, named_errors
from pipeline.storage.location import Location
from pipeline.storage.remote.remote_file import RemoteFile, RemoteObject, read_object
from pipeline.storage.remote.retry import RetryPolicy
from pipeline.storage.remote.transfer import Version
from pipeline.storage.remote.transport import wait_for
from pipeline.storage.urls import local_path


def _choose_place(location: Location) -> Location:
    """Returns the first local place that exists, or else a location with only the remote places."""
    if not location.fallbacks:
        return location
    remote = []
    for place in location.places():
        path = local_path(place.url)
        if path is None:
            remote.append(place)
        elif os.path.exists(path):
            return place
    if not remote:
        raise location.not_found_anywhere()
    return replace(remote[0], fallbacks=tuple(remote[1:]))


def open_file(location: Location, head_bytes: int = HEAD_BYTES) -> File:
    if location.content is not None:
        return InlineFile(location)
    if location.url.startswith("pipe:"):
        return PipeFile(location)
    location = _choose_place(location)
    is_remote = local_path(location.url) is None
    return RemoteFile(location, head_bytes) if is_remote else LocalFile(location)


async def load_object(location: Location, limit: Limit) -> bytes:
    """Returns a whole file, in one request unless it has fallbacks or is cached."""
    location = _choose_place(location)
    if local_path(location.url) is None:
        data = await read_object(location, limit)
    else:
        data = await asyncio.to_thread(LocalFile(location).read, 0, limit.value + 1)
    limit.check(len(data), f"The bytes of {location.name}")
    return data


async def load_range(location: Location, size: int, tag: str, offset: int, length: int) -> bytes:
    """Returns a range of a remote file whose version is already known, in one request."""
    return await RemoteObject(location, Version(size, tag, True)).read(offset, length)


def read_document(location: Location) -> tuple[bytes, Location]:
    """Returns a small file, such as an index, decompressed, and the place where it was found."""
    with closing(open_file(location)) as file:
        return _read_whole(file, DOCUMENT_BYTES), file.location


def in_memory(file: File, limit: Limit) -> File:
    """Returns a copy of the file in memory, decompressed."""
    return InlineFile(replace(file.location, content=_read_whole(file, limit)))


def _read_whole(file: File, limit: Limit) -> bytes:
    limit.check(file.info.size, f"The bytes of {file.name}")
    chunks = iter([file.read(0, file.info.size)]) if file.is_local else file.chunks()
    return whole_content(chunks, file.info.head, file.name, limit)


def write_file(location: Location, data: bytes) -> None:
    """Writes the file atomically: either all of `data` appears, or none of it."""
    path = local_path(location.url)
    if path is None:
        wait_for(_upload(location, data))
        return
    folder, name = os.path.split(path)
    # A kill leaves at most this hidden file, which the next try overwrites.
    partial = Path(folder, f".{name}.partial")
    with named_errors(location):
        partial.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(data)
        partial.replace(path)


async def _upload(location: Location, data: bytes) -> None:
    retries = RetryPolicy(location)
    seconds = retries.stall + len(data) / (1 << 20)
    await retries.attempt(lambda: retries.transport.put(location.url, data), seconds)


def delete_file(location: Location) -> None:
    path = local_path(location.url)
    if path is not None:
        with named_errors(location):
            os.unlink(path)
        return

    async def delete() -> None:
        retries = RetryPolicy(location)
        await retries.attempt(lambda: retries.transport.delete(location.url))

    with suppress(NotFound):  # a first try may have deleted it, although its reply was lost
        wait_for(delete())
