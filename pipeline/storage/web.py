"""HTTP and HTTPS, on the session that fsspec builds from the user's options."""

import string
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from aiohttp import ClientTimeout
from fsspec.implementations.http import HTTPFileSystem

from pipeline.core.errors import StorageError
from pipeline.core.threads import lazy
from pipeline.storage.connections import shared_session
from pipeline.storage.pauses import Pauses
from pipeline.storage.transport import Reply, Transport, range_header, to_the_last_byte


class Web(Transport):
    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        self._pauses = Pauses()

    @lazy  # on the I/O thread, to which the connections belong
    def _files(self) -> Any:
        client = {
            "auto_decompress": False,
            "trust_env": True,
            **self.options.get("client_kwargs", {}),
        }
        if "connector" not in client and "get_client" not in self.options:
            client |= {"connector": shared_session().connector, "connector_owner": False}
        # Encoded, so that a signed URL goes out exactly as it was signed.
        settings = {"encoded": True, **self.options, "client_kwargs": client}
        return HTTPFileSystem(**settings, skip_instance_cache=True)

    async def _request(self, method: str, url: str, headers: dict[str, str]) -> Reply:
        session, options = await self._files.set_session(), dict(self._files.kwargs)
        headers = {**options.pop("headers", {}), "Accept-Encoding": "identity", **headers}
        self._pauses.check(host := url.split("/")[2])
        try:
            response = await session.request(
                method,
                self._files.encode_url(quote(url, safe=string.punctuation)),
                headers=headers,
                **{"timeout": ClientTimeout(), **options},  # none: the transfer keeps the time
            )
        except OSError:
            raise  # a bad certificate is a ValueError too
        except ValueError as error:
            raise StorageError(f"The URL or a header is not valid: {error}") from None
        if response.status >= 300:
            response.close()
            raise self._pauses.refusal(
                host, response.status, response.reason or "", response.headers
            )
        read = to_the_last_byte(response.content.read, response)
        return Reply(response.status, response.headers, read, response.close)

    async def head(self, url: str) -> Reply:
        return await self._request("HEAD", url, {})

    async def get(self, url: str, start: int, stop: int | None, tag: str) -> Reply:
        pin = {"If-Match": tag} if tag.startswith('"') else {}  # a weak tag never matches
        return await self._request("GET", url, {"Range": range_header(start, stop), **pin})
