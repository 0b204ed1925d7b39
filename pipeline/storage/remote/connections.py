"""The connection pool that all sources and hosts of a process share."""

import atexit
import os
import resource
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

from aiohttp import ClientSession, ClientTimeout, DummyCookieJar, TCPConnector
from aiohttp.connector import Connection

from pipeline.storage.remote.transport import in_background


class _CappedConnector(TCPConnector):
    """A pool that also caps idle connections. aiohttp's own limit counts only those in use."""

    def __init__(self) -> None:
        allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        allowed = 2048 if allowed == resource.RLIM_INFINITY else min(allowed, 2048)
        # S3 closes a connection after about 20 idle seconds, so keep one for less than that.
        super().__init__(limit=allowed * 3 // 8, keepalive_timeout=12)
        self._most_kept = allowed // 4
        self._last_uses: WeakKeyDictionary[Any, Connection] = WeakKeyDictionary()  # oldest first

    async def connect(self, *arguments: Any, **options: Any) -> Connection:
        connection = await super().connect(*arguments, **options)
        uses = self._last_uses
        uses.pop(connection.protocol, None)
        uses[connection.protocol] = connection
        idle = (protocol for protocol, use in uses.items() if use.closed)
        for protocol in list(islice(idle, max(0, len(uses) - self._most_kept))):
            del uses[protocol]
            if protocol.transport and not protocol.transport.is_closing():
                protocol.transport.abort()
        return connection


def shared_session() -> ClientSession:
    """Returns the process's session, whose connector other sessions may use too.

    Call it only on the I/O thread.
    """
    return _session_of(os.getpid())


# The cache also keeps the parent's session alive in a forked child. Freeing it there would close
# the parent's connections.
@cache
def _session_of(process: int) -> ClientSession:
    session = ClientSession(
        connector=_CappedConnector(),
        cookie_jar=DummyCookieJar(),
        timeout=ClientTimeout(),  # no timeout, because RetryPolicy times each request
        auto_decompress=False,
    )

    @atexit.register
    def close() -> None:
        if os.getpid() == process:
            with suppress(Exception):
                in_background(session.close()).result(timeout=1)

    return session
