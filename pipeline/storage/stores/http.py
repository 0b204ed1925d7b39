"""The transport for HTTP and HTTPS. fsspec builds its session from the user's options.

It follows a redirect once, and then uses its target directly for as long as that works.
"""

import asyncio
import netrc
import os
import string
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple
from urllib.parse import quote, urljoin
from urllib.request import getproxies, proxy_bypass

from aiohttp import ClientResponse, ClientSession, ClientTimeout
from cachetools import LRUCache
from fsspec.implementations.http import HTTPFileSystem
from yarl import URL

from pipeline.base.errors import StorageError
from pipeline.base.threads import lazy
from pipeline.storage.remote.connections import shared_session
from pipeline.storage.remote.transport import (
    HttpStatusError,
    Reply,
    RetryAnyway,
    Transport,
    range_header,
)
from pipeline.storage.urls import site_of

# A proxy's credentials are among them, because only the proxy sees those.
_HARMLESS_OPTIONS = {
    "allow_redirects",
    "connector",
    "proxy",
    "proxy_auth",
    "proxy_headers",
    "ssl",
    "timeout",
    "trust_env",
    "verify_ssl",
}
_HARMLESS_HEADERS = {"accept", "accept-language", "referer", "user-agent"}
# Shared by all transports. A signed target takes about 2 KB. Keyed by process id, because a fork
# may come while the I/O thread is in the middle of an update.
_routes: dict[int, LRUCache[object, "Route"]] = defaultdict(lambda: LRUCache(16_384))

# Sends one request, given its method, URL and headers. Raises for a status of 400 or more.
Send = Callable[[str, str, dict[str, str]], Awaitable[ClientResponse]]

# For this long, we assume that the URL still redirects to its remembered target.
_FRESH_SECONDS = 300
_MOST_FAILURES = 3
_MOST_HOPS = 10
_BAD_SIGNATURE = (400, 401, 403)


@dataclass
class Target:
    url: str
    found_at: float = field(default_factory=time.monotonic)
    tag: str = ""  # the version, if the redirect gave one
    failures: int = 0  # in a row

    def is_fresh(self) -> bool:
        return time.monotonic() - self.found_at < _FRESH_SECONDS


class Route:
    """Remembers the target of one URL.

    Servers that redirect often have quotas. So only one request at a time follows the redirect, and
    the other requests use the target that it finds.
    """

    def __init__(self, url: str) -> None:
        self._url = url
        self._target: Target | None = None
        self._resolving = asyncio.Lock()

    async def request(
        self, method: str, send: Send, headers: dict[str, str], knows_version: bool = False
    ) -> tuple[ClientResponse, Target]:
        """Sends a request to the remembered target, or to the URL if the target is unusable.

        With `knows_version`, the caller checks the version itself, so an old target is acceptable.
        """
        follow = partial(self._follow, method, send, headers)
        known = self._target
        if known and known.url == self._url:
            return await follow(Target(self._url))
        if known and known.failures < _MOST_FAILURES and (knows_version or known.is_fresh()):
            try:
                return await follow(known)
            except HttpStatusError as refusal:
                # A target that is signed for GET always refuses HEAD, so a new one would not help.
                if method == "HEAD" or refusal.status not in (*_BAD_SIGNATURE, 404, 410):
                    raise
        try:
            async with self._resolving:
                if self._target is known or self._target is None:
                    return await follow(Target(self._url), known)
            return await follow(self._target)
        except HttpStatusError as refusal:
            if method == "HEAD" or self._target is known or refusal.status not in _BAD_SIGNATURE:
                raise
            # The server has just accepted the request and signed this target. So the refusal may
            # come from one faulty edge of a CDN.
            raise RetryAnyway(refusal, tries=3) from None

    async def _follow(
        self,
        method: str,
        send: Send,
        headers: dict[str, str],
        target: Target,
        old: Target | None = None,
    ) -> tuple[ClientResponse, Target]:
        """Follows redirects from `target`, and remembers each hop. `old` is the previous target."""
        for _ in range(_MOST_HOPS):
            # Do not send Range or If-Match to the server that signs. The Hub may include the Range
            # in its signature, and that target would then be useless for other ranges.
            home = site_of(self._url)
            is_signer = old is not None and site_of(target.url) == home != site_of(old.url)
            try:
                response = await send(method, target.url, {} if is_signer else headers)
            except BaseException as error:  # a stall arrives as a CancelledError
                if not isinstance(error, HttpStatusError) or error.status >= 500:
                    target.failures += 1
                raise
            target.failures = 0
            if response.status < 300:
                if target.url == self._url:  # no redirect, so later requests can skip the lock
                    self._target = target
                return response, target
            response.close()
            if "location" not in response.headers:
                raise HttpStatusError(response.status, response.reason or "")
            url = urljoin(target.url, response.headers["location"])
            if not url.lower().startswith(("http://", "https://")):
                raise StorageError("The server redirects to a URL that is not HTTP.")
            tag = response.headers.get("x-linked-etag", target.tag)
            self._target = target = replace(target, url=url, tag=tag)
        raise StorageError("The server redirects too many times.")


class Web(Transport):
    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        self._name = object()  # stands for this transport in `_routes`, without keeping it alive
        self._trusts_environment = options.get("client_kwargs", {}).get("trust_env", True)

    @staticmethod
    def harmless(options: Mapping[str, Any]) -> dict[str, Any]:
        kept = {name: value for name, value in options.items() if name in _HARMLESS_OPTIONS}
        if "connector" in kept:
            kept["connector_owner"] = False  # the session with all the options closes it
        if options.get("headers"):
            headers = dict(options["headers"])
            kept["headers"] = {n: v for n, v in headers.items() if n.lower() in _HARMLESS_HEADERS}
        if options.get("client_kwargs"):
            kept["client_kwargs"] = Web.harmless(options["client_kwargs"])
        return kept

    @lazy  # so that it is built on the I/O thread, which owns the connections
    def _files(self) -> Any:
        client = {"auto_decompress": False, **self.options.get("client_kwargs", {})}
        client["trust_env"] = False
        if "connector" not in client and "get_client" not in self.options:
            client |= {"connector": shared_session().connector, "connector_owner": False}
        # `encoded` makes aiohttp send a signed URL exactly as it was signed.
        settings = {"encoded": True, **self.options, "client_kwargs": client}
        return HTTPFileSystem(**settings, skip_instance_cache=True)

    @lazy
    def _headers(self) -> dict[str, str]:
        given = dict(self._files.kwargs.get("headers") or {})
        return {name.title(): value for name, value in given.items()}

    @lazy
    def _for_other_hosts(self) -> "Web":
        """It has its own session, because a session adds its credentials to every request."""
        return Web(Web.harmless(self.options))

    async def head(self, url: str) -> Reply:
        reply, _ = await self.request("HEAD", url, {})
        return reply

    async def get(self, url: str, start: int, stop: int | None, tag: str) -> Reply:
        headers = {"Range": range_header(start, stop)}
        if tag.startswith('"'):  # a weak tag never matches
            headers["If-Match"] = tag
        reply, _ = await self.request("GET", url, headers, knows_version=bool(tag))
        return reply

    async def request(
        self, method: str, url: str, headers: dict[str, str], knows_version: bool = False
    ) -> tuple[Reply, Target]:
        routes = _routes[os.getpid()]
        if (self._name, url) not in routes:
            routes[self._name, url] = Route(url)
        route = routes[self._name, url]
        response, target = await route.request(
            method, partial(self.send, url), headers, knows_version
        )
        reply = Reply(response.status, response.headers, response.content.read, response.close)
        return reply, target

    async def send(
        self, named: str, method: str, url: str, headers: dict[str, str]
    ) -> ClientResponse:
        """Sends one request to `url`, which is the user's URL `named` or a redirect from it."""
        if url != named and not site_of(named).includes(url):
            return await self._for_other_hosts.send(url, method, url, headers)
        session: ClientSession = await self._files.set_session()
        host = url.split("/")[2]
        self.check_pause(host)
        try:
            address, options = self._prepare(session, named, url, headers)
            response = await session.request(method, address, **options)
        except OSError:
            raise  # a certificate error is also a ValueError, and must not be caught below
        except ValueError as error:
            raise StorageError(f"The URL or a header is not valid: {error}") from None
        if response.status >= (400 if self.options.get("allow_redirects", True) else 300):
            response.close()
            code = response.headers.get("x-error-code") or response.reason or ""
            raise self.refusal(host, response.status, code, response.headers)
        return response

    def forget(self, url: str) -> None:
        """Forgets the redirect of `url`, so that the next read sees its new content."""
        _routes[os.getpid()].pop((self._name, url), None)

    def default_credentials(self) -> dict[str, str]:
        """Returns the headers that authenticate to the user's host if the options have none."""
        return {}

    def _prepare(
        self, session: ClientSession, named: str, url: str, headers: dict[str, str]
    ) -> tuple[URL, dict[str, Any]]:
        """Returns aiohttp's arguments for a request to the site of `named`."""
        headers = {**self._headers, "Accept-Encoding": "identity", **headers}
        # No timeout here, because RetryPolicy times each request.
        options = {"timeout": ClientTimeout(), **self._files.kwargs, "allow_redirects": False}
        address = home = self._files.encode_url(_quoted(named))
        if url != named:
            address = URL(_quoted(url), encoded=True)
            options.pop("params", None)
        found = _HostSettings()
        if self._trusts_environment:
            second = int(time.monotonic())
            found = _settings_for(address.scheme, address.host or "", address.port, second)
        login = (home.user, home.password or "") if home.user else found.login
        has_auth = options.get("auth") or session.auth
        if not has_auth and "Authorization" not in session.headers:
            headers = self.default_credentials() | headers
        if "Authorization" in headers or "Authorization" in session.headers:
            address = address.with_user(None)
        elif not has_auth:
            address = _with_login(address, login)
        if found.proxy and not (options.get("proxy") or "proxy" in self._files.client_kwargs):
            options["proxy"] = found.proxy
        return address, options | {"headers": headers}


def _quoted(url: str) -> str:
    return quote(url, safe=string.punctuation, errors="surrogateescape")


class _HostSettings(NamedTuple):
    proxy: URL | None = None
    login: tuple[str, str] | None = None


@lru_cache(256)
def _settings_for(scheme: str, host: str, port: int, second: int) -> _HostSettings:
    """Reads the proxy variables and `~/.netrc`.

    aiohttp can do this itself, but it uses other threads for it on every request. It also fails
    when netrc has an entry for a host and the request has an Authorization header.

    `port` and `second` are only cache keys, so a result serves one server for one second.
    """
    named = getproxies().get(scheme)
    # As in aiohttp, a proxy that itself needs TLS is ignored.
    if not named or named.startswith("https:") or proxy_bypass(host):
        return _HostSettings(None, _netrc_login(host))
    proxy = URL(named if "://" in named else f"http://{named}")
    return _HostSettings(_with_login(proxy, _netrc_login(proxy.host or "")), _netrc_login(host))


def _with_login(url: URL, login: tuple[str, str] | None) -> URL:
    if login is None or url.user:
        return url
    user, password = login
    return url.with_user(user).with_password(password)


def _netrc_login(host: str) -> tuple[str, str] | None:
    try:
        # Not `authenticators`: it falls back on the `default` entry, which any host would get.
        hosts = netrc.netrc(os.environ.get("NETRC", os.path.expanduser("~/.netrc"))).hosts
    except (OSError, netrc.NetrcParseError):
        return None
    if host == "default" or host not in hosts:
        return None
    user, account, password = hosts[host]
    return user or account or "", password or ""
