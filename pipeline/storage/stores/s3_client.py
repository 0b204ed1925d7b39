"""Builds S3 clients that share connections and memory, so that a process can have hundreds."""

import ssl
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

from aiobotocore.awsrequest import AioAWSResponse
from aiobotocore.httpsession import AIOHTTPSession
from aiobotocore.session import AioSession
from aiohttp import ClientResponse
from botocore.httpsession import ProxyConfiguration, create_urllib3_context, get_cert_path
from s3fs import S3FileSystem
from yarl import URL

from pipeline.base.errors import StorageError
from pipeline.storage.remote.connections import shared_session

# These options configure the connections, so a client that sets one cannot use the shared pool.
_OWN_CONNECTIONS = {"client_cert", "connector_args", "http_session_cls", "proxies_config"}


async def connect(options: dict[str, Any]) -> Any:
    """Returns an `S3FileSystem` that has built its client and looked up its credentials."""
    config = {"max_pool_connections": 64, **(options.get("config_kwargs") or {})}
    config["retries"] = {"total_max_attempts": 1}
    has_own = config.keys() & _OWN_CONNECTIONS
    config.setdefault("http_session_cls", _WithoutRedirects if has_own else SharedConnections)
    files = S3FileSystem(**options | {"config_kwargs": config}, skip_instance_cache=True)
    if files.session is None:
        files.session = AioSession(**files.kwargs)
        files.session.register_component("data_loader", _loader())
    try:
        await files.set_session()
    except ValueError as error:
        if not str(error).startswith("Invalid endpoint"):
            raise
        raise StorageError(f"{error}. It must start with https:// or http://.") from None
    return files


@cache
def _loader() -> Any:
    """Returns the shared loader. Its description of S3's API is most of a client's memory."""
    return AioSession().get_component("data_loader")


class _WithoutRedirects(AIOHTTPSession):  # type: ignore[misc]
    """Leaves redirects to botocore, which signs again, and only for the user's endpoint.

    Older versions of aiobotocore let aiohttp follow them, with the session token.
    """

    async def _get_session(self, proxy_url: str | None) -> Any:
        session = await super()._get_session(proxy_url)
        return SimpleNamespace(request=partial(session.request, allow_redirects=False))


class SharedConnections(_WithoutRedirects):
    """Sends requests through the process's pool. aiobotocore still encodes and sends uploads."""

    def __init__(self, *, verify: bool | str, proxies: dict[str, str], **options: Any) -> None:
        super().__init__(verify=verify, proxies=proxies, **options)
        self.verify, self.proxies = verify, ProxyConfiguration(proxies)

    async def send(self, request: Any) -> Any:
        if request.method == "PUT":
            return await super().send(request)
        headers = {n: v.decode() if isinstance(v, bytes) else v for n, v in request.headers.items()}
        proxy = self.proxies.proxy_url_for(request.url)
        response = await self.request(request.method, request.url, headers, proxy)
        headers = {name.lower(): value for name, value in response.headers.items()}
        reply = AioAWSResponse(request.url, response.status, headers, response)
        if not request.stream_output:
            await reply.content
        return reply

    async def request(
        self, method: str, url: str, headers: dict[str, str], proxy: str | None = None
    ) -> ClientResponse:
        return await shared_session().request(
            method,
            URL(url, encoded=True),
            headers=headers | {"Accept-Encoding": "identity"},
            proxy=proxy,
            allow_redirects=False,
            ssl=_ssl_context(self.verify) if self.verify else False,
        )


@cache  # clients can share a connection only if they share its SSL context
def _ssl_context(authorities: bool | str) -> ssl.SSLContext:
    context: ssl.SSLContext = create_urllib3_context()
    context.check_hostname = True
    try:
        context.load_verify_locations(path := get_cert_path(authorities))
    except OSError as error:
        raise StorageError(f"Cannot read the certificates in {path}: {error}") from None
    return context
