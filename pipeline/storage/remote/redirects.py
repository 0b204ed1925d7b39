"""Follows a redirect once, and then uses its target directly for as long as that works."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from functools import partial
from urllib.parse import urljoin

from aiohttp import ClientResponse

from pipeline.base.errors import StorageError
from pipeline.storage.remote.transport import HttpStatusError, RetryAnyway
from pipeline.storage.urls import site_of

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
            is_signer = old is not None and site_of(target.url) == site_of(self._url) != site_of(
                old.url
            )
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
