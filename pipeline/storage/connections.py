"""One pool of connections for the process, however many sources and hosts it reads."""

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

from pipeline.storage.transport import in_background


class _Pool(TCPConnector):
    """aiohttp's own limit counts only the connections in use. This closes idle ones too."""

    def __init__(self) -> None:
        allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        allowed = 2048 if allowed == resource.RLIM_INFINITY else min(allowed, 2048)
        # S3 hangs up after about 20 idle seconds.
        super().__init__(limit=allowed * 3 // 8, keepalive_timeout=12)
        self._most_kept = allowed // 4
        self._last_uses: WeakKeyDictionary[Any, Connection] = WeakKeyDictionary()  # oldest first

    async def connect(self, *arguments: Any, **options: Any) -> Connection:
        connection, uses = await super().connect(*arguments, **options), self._last_uses
        uses.pop(connection.protocol, None)
        uses[connection.protocol] = connection
        idle = (protocol for protocol, use in uses.items() if use.closed)
        for protocol in list(islice(idle, max(0, len(uses) - self._most_kept))):
            del uses[protocol]
            if protocol.transport and not protocol.transport.is_closing():
                protocol.transport.abort()
        return connection


def shared_session() -> ClientSession:
    """To be called on the I/O thread. Other sessions may borrow its connector."""
    return _session_of(os.getpid())


@cache  # which also keeps a forked child from freeing the parent's, and so closing it
def _session_of(process: int) -> ClientSession:
    session = ClientSession(
        connector=_Pool(),
        cookie_jar=DummyCookieJar(),
        timeout=ClientTimeout(),  # none: the transfer keeps the time
        auto_decompress=False,
    )

    @atexit.register
    def close() -> None:
        if os.getpid() == process:
            with suppress(Exception):
                in_background(session.close()).result(timeout=1)

    return session
