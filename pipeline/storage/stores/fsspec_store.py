"""The transport for all other fsspec stores. It makes them answer like an HTTP server."""

import asyncio
import io
from collections.abc import Callable
from typing import Any, TypeVar

from fsspec.core import url_to_fs

from pipeline.base.errors import StorageError
from pipeline.storage.remote.transport import HttpStatusError, Page, Reply, Transport

T = TypeVar("T")
# The entries of fsspec's `info` that can serve as a version. States hold a digest of the first one
# that a file has, so add new names at the end.
_VERSION_KEYS = (
    "ETag",
    "etag",
    "generation",
    "md5Hash",
    "mtime",
    "last_modified",
    "blob_id",
    "xet_hash",
    "lfs",
    "LastModified",
)


class FsspecStore(Transport):
    shows_progress = False

    async def _in_thread(self, url: str, work: Callable[[Any, str], T]) -> T:
        def run() -> T:
            try:
                files, path = url_to_fs(url, **self.options)
            except (ImportError, ValueError, TypeError) as error:
                raise StorageError(f"fsspec cannot open this kind of URL: {error}") from None
            return work(files, path)

        try:
            return await asyncio.to_thread(run)
        except FileNotFoundError:
            raise HttpStatusError(404) from None
        except PermissionError:
            raise HttpStatusError(403) from None

    async def head(self, url: str) -> Reply:
        return Reply(200, await self._in_thread(url, _headers))

    async def get(self, url: str, start: int, stop: int | None, tag: str) -> Reply:
        # Read the version after the bytes, so that a replacement during the read is detected.
        data, headers = await self._in_thread(
            url, lambda fs, path: (fs.cat_file(path, start=start, end=stop), _headers(fs, path))
        )
        body = io.BytesIO(data)
        size = headers["content-length"]

        async def read(count: int) -> bytes:
            return body.read(count)

        return Reply(206, {**headers, "content-range": f"bytes {start}-{start}/{size}"}, read)

    async def list_page(self, prefix: str, deep: bool, token: str | None) -> Page:
        folder = prefix.rpartition("/")[0]

        def find(files: Any, path: str) -> list[str]:
            files.invalidate_cache()
            found = files.find(path, None if deep else 1, withdirs=not deep, detail=True)
            urls = []
            for name, info in found.items():
                below = name[len(path) :].strip("/")
                if below:
                    slash = "/" if info["type"] == "directory" else ""
                    urls.append(f"{folder}/{below}{slash}")
            return urls

        return await self._in_thread(folder, find), None

    async def put(self, url: str, data: bytes) -> None:
        await self._in_thread(url, lambda files, path: files.pipe_file(path, data))

    async def delete(self, url: str) -> None:
        await self._in_thread(url, lambda files, path: files.rm_file(path))


def _headers(files: Any, path: str) -> dict[str, str]:
    files.invalidate_cache(path)
    info = files.info(path)
    if info["type"] == "directory":
        raise FileNotFoundError(path)
    # The creation time is a version only in memory://. Other stores may keep it when a file is
    # overwritten.
    keys = ("created",) if files.protocol == "memory" else _VERSION_KEYS
    tag = next((str(info[key]) for key in keys if info.get(key)), "")
    return {"content-length": str(info["size"]), "etag": tag, "accept-ranges": "bytes"}
