"""Following a redirect once, and then going straight to its target for as long as that works."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from functools import partial
from urllib.parse import urljoin

from aiohttp import ClientResponse

from pipeline.core.errors import StorageError
from pipeline.storage.recent import Recent
from pipeline.storage.transport import Refusal, Setback

# One request, by its method, URL and headers. It raises for a status of 400 and up.
Send = Callable[[str, str, dict[str, str]], Awaitable[ClientResponse]]

_FRESH_SECONDS = 300  # for this long, a target may stand for whatever the URL now leads to
_MOST_FAILURES = 3
_MOST_HOPS = 10
_BAD_SIGNATURE = (400, 401, 403)


@dataclass
class Target:
    url: str
    found_at: float = field(default_factory=time.monotonic)
    tag: str = ""  # the version, if the redirect gave one
    failures: int = 0  # in a row


class Route:
    """Where a URL leads. Redirectors have quotas, so one request asks on behalf of all."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._target: Target | None = None
        self._asking = asyncio.Lock()

    async def request(
        self, method: str, send: Send, headers: dict[str, str], knows_version: bool = False
    ) -> tuple[ClientResponse, Target]:
        follow = partial(self._follow, method, send, headers)
        known = self._target
        if known and known.url == self._url:
            return await follow(Target(self._url))
        if known and known.failures < _MOST_FAILURES and (knows_version or _is_fresh(known)):
            try:
                return await follow(known)
            except Refusal as refusal:
                # A target that is signed for GET refuses a HEAD, however new it is.
                if method == "HEAD" or refusal.status not in (*_BAD_SIGNATURE, 404, 410):
                    raise
        try:
            async with self._asking:
                if self._target is known or self._target is None:
                    return await follow(Target(self._url), known)
            return await follow(self._target)
        except Refusal as refusal:
            if method == "HEAD" or self._target is known or refusal.status not in _BAD_SIGNATURE:
                raise
            # We were let in and given a signature, so the fault may be with one edge of a CDN.
            raise Setback(refusal, tries=3) from None

    async def _follow(
        self,
        method: str,
        send: Send,
        headers: dict[str, str],
        target: Target,
        old: Target | None = None,
    ) -> tuple[ClientResponse, Target]:
        """From `target` to the end, noting each hop. `old` is where the URL led before."""
        for _ in range(_MOST_HOPS):
            # The Hub may sign the Range too, and such a target would serve no other request.
            is_signer = old and _host(target.url) == _host(self._url) != _host(old.url)
            try:
                response = await send(method, target.url, {} if is_signer else headers)
            except BaseException as error:  # a stall comes as a cancellation
                target.failures += not isinstance(error, Refusal) or error.status >= 500
                raise
            target.failures = 0
            if response.status < 300:
                if target.url == self._url:  # no redirect, so later requests need not take turns
                    self._target = target
                return response, target
            response.close()
            if "location" not in response.headers:
                raise Refusal(response.status, response.reason or "")
            url = urljoin(target.url, response.headers["location"])
            if not url.lower().startswith(("http://", "https://")):
                raise StorageError("It redirects to a URL that is not HTTP.")
            tag = response.headers.get("x-linked-etag", target.tag)
            self._target = target = replace(target, url=url, tag=tag)
        raise StorageError("It redirects too many times.")


def _is_fresh(target: Target) -> bool:
    return time.monotonic() - target.found_at < _FRESH_SECONDS


def _host(url: str) -> str:
    return url.split("/")[2].rpartition("@")[2]


# For all transports together. A signed target takes about 2 KB.
routes = Recent[Route](16_384)
