"""Opens, reads, writes and deletes files on any store."""

import asyncio
import os
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import replace

from pipeline.base.compression import whole_content
from pipeline.base.errors import NotFound, Replaced
from pipeline.base.limits import DOCUMENT_BYTES, Limit
from pipeline.storage.file import HEAD_BYTES, File, InlineFile
from pipeline.storage.local import LocalFile, PartialFile, named_errors
from pipeline.storage.location import Location
from pipeline.storage.pipe import PipeFile
from pipeline.storage.remote.remote_file import RemoteFile, RemoteObject, read_object
from pipeline.storage.remote.retry import RetryPolicy
from pipeline.storage.remote.sending import put_object
from pipeline.storage.remote.transfer import Version
from pipeline.storage.remote.transport import wait_for
from pipeline.storage.urls import local_path

_VERSIONS_AT_ONCE = 64  # to overlap the requests, without a task for each of a million files
_REREADS = 20  # many ranks may replace one index, one after another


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


def versions_of(locations: Iterable[Location]) -> list[tuple[int, str]]:
    """Returns each file's size and version, or (-1, "") if it is missing or is a command.

    No file is read, so the version of one on disk is its time, unlike in `File.info`.
    """
    versions: list[tuple[int, str]] = []
    remote: dict[int, Location] = {}  # by position
    for location in locations:
        version = -1, ""
        try:
            if location.content is not None:
                info = InlineFile(location).info
                version = info.size, info.tag
            elif not location.url.startswith("pipe:"):
                place = _choose_place(location)
                path = local_path(place.url)
                if path is None:
                    remote[len(versions)] = place
                else:
                    with named_errors(place):
                        status = os.stat(path)
                    version = status.st_size, str(status.st_mtime_ns)
        except NotFound:
            pass
        versions.append(version)
    if remote:
        wait_for(_fill_in_versions(versions, remote))
    return versions


async def _fill_in_versions(versions: list[tuple[int, str]], remote: dict[int, Location]) -> None:
    waiting = iter(remote.items())

    async def ask() -> None:
        for position, location in waiting:
            with suppress(NotFound):
                found = await RemoteObject.find(location)
                versions[position] = found.version.size, found.version.tag

    askers = [asyncio.create_task(ask()) for _ in range(min(len(remote), _VERSIONS_AT_ONCE))]
    try:
        await asyncio.gather(*askers)
    finally:
        for asker in askers:
            asker.cancel()


def read_document(location: Location) -> tuple[bytes, Location]:
    """Returns a small file, such as an index, decompressed, and the place where it was found."""
    with closing(open_file(location)) as file:
        return _read_whole(file, DOCUMENT_BYTES), file.location


def document_at(location: Location) -> bytes | None:
    """Returns a small file that another process may be writing or deleting, or None."""
    try:
        for _ in range(_REREADS):
            with suppress(Replaced):
                return read_document(location)[0]
        return read_document(location)[0]
    except NotFound:
        return None


def exists(location: Location) -> bool:
    try:
        with suppress(Replaced), closing(open_file(location, head_bytes=0)) as file:
            _ = file.info  # it raises if the file is missing
    except NotFound:
        return False
    return True


def in_memory(file: File, limit: Limit) -> File:
    """Returns a copy of the file in memory, decompressed."""
    return InlineFile(replace(file.location, content=_read_whole(file, limit)))


def _read_whole(file: File, limit: Limit) -> bytes:
    limit.check(file.info.size, f"The bytes of {file.name}")
    chunks = iter([file.read(0, file.info.size)]) if file.is_local else file.chunks()
    return whole_content(chunks, file.info.head, file.name, limit)


def write_file(location: Location, data: bytes) -> None:
    """Writes a small file, which appears whole or not at all. Processes may do so at once."""
    if local_path(location.url) is None:
        wait_for(put_object(location, data))
        return
    file = PartialFile(location, takes_over=False)
    try:
        file.write(data)
        file.commit()
    except BaseException:
        file.abort()
        raise


def delete_file(location: Location) -> None:
    """Deletes the file, if there is one."""
    path = local_path(location.url)
    if path is not None:
        with suppress(NotFound), named_errors(location):
            os.unlink(path)
        return

    async def delete() -> None:
        retries = RetryPolicy(location)
        await retries.attempt(lambda: retries.transport.delete(location.url))

    with suppress(NotFound):
        wait_for(delete())
