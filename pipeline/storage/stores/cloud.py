"""What the transports for Cloud Storage and Azure share: a client from an optional library.

gcsfs and adlfs find the endpoint and the credentials, so their options and variables apply. Their
other methods are not used, because they retry for minutes, show no progress, need further requests
for a range's version, and do not check a reply's length.
"""

import asyncio
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from pipeline.base.errors import StorageError
from pipeline.storage.remote.transport import HttpStatusError, RetryAnyway, Transport


class Cloud(Transport):
    how_to_install: str

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        self._clients: dict[str, asyncio.Task[Any]] = {}  # by the host that URLs name, if any
        self.has_signed_in = False

    @abstractmethod
    def new_client(self, host: str) -> Any:
        """Imports the library, and builds its client. It runs on a thread, so it may block."""

    async def client(self, host: str = "") -> Any:
        """Returns the client. A search for credentials can outlast a request, so all share one."""
        if host not in self._clients:
            self._clients[host] = asyncio.create_task(asyncio.to_thread(self.new_client, host))
        building = self._clients[host]
        try:
            return await asyncio.shield(building)
        except Exception as error:
            if self._clients.get(host) is building:
                del self._clients[host]
            if isinstance(error, ImportError):
                raise StorageError(f"{self.how_to_install} ({error})") from None
            if isinstance(error, (ValueError, KeyError)):
                cause = f"{type(error).__name__}: {error}"
                raise StorageError(f"Cannot connect ({cause}). {self.advice}.") from None
            raise

    def sign_in_failure(self, error: Exception) -> Exception:
        """Returns what to raise if the library got no token for its credentials."""
        refusal = HttpStatusError(401, detail=f"cannot sign in: {error}")
        # Credentials that have worked are more likely to have met an outage than to be wrong.
        return RetryAnyway(refusal) if self.has_signed_in else refusal
