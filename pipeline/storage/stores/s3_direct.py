"""Sends plain GETs without botocore's client, which multiplies the CPU time of a request.

The client makes the first request to an S3 bucket. That request shows the URL, the region and the
kind of signature that result from the configuration and from any redirect. Later requests copy
them, and use the client's credentials.

The client makes every request if the source has its own connections, a proxy, a `session` or extra
arguments such as `requester_pays`. It also does so for any signature other than S3's plain Version
4, such as a directory bucket's.
"""

import re
from dataclasses import dataclass
from typing import Any

from aiobotocore.response import StreamingBody
from aiohttp import ClientResponse
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.exceptions import ClientError
from botocore.parsers import RestXMLParser
from botocore.utils import percent_encode

from pipeline.storage.stores.s3_client import SharedConnections

_SIGV4 = re.compile(r"AWS4-HMAC-SHA256 Credential=[^,]*/\d{8}/([^/,]+)/s3/aws4_request,")
# A request with any other header, such as a payer or an SSE-C key, needs botocore's client.
_PLAIN_HEADERS = {
    *("host", "user-agent", "accept", "accept-encoding", "range", "if-match"),
    *("authorization", "x-amz-date", "x-amz-content-sha256", "x-amz-security-token"),
    *("x-amz-checksum-mode", "amz-sdk-invocation-id", "amz-sdk-request"),
}
_WRONG_REGION = ("AuthorizationHeaderMalformed", "IllegalLocationConstraintException")


@dataclass(frozen=True)
class DirectBucket:
    connections: SharedConnections
    prefix: str  # the part of the URL before the key
    host: str
    user_agent: str
    credentials: Any  # the client's self-renewing credentials, or None if it does not sign
    region: str

    @staticmethod
    def from_response(client: Any, key: str, response: ClientResponse) -> "DirectBucket | None":
        """Copies the settings of the client's GET of `key`. Returns None if it was not plain."""
        connections = client._endpoint.http_session
        if not isinstance(connections, SharedConnections):
            return None
        url, headers = response.request_info.url, response.request_info.headers
        scope = _SIGV4.match(headers.get("authorization", ""))
        is_plain = (
            url.raw_path.endswith(f"/{_quoted(key)}")
            and not url.query_string
            and not connections.proxies.proxy_url_for(str(url))
            and _PLAIN_HEADERS.issuperset(map(str.lower, headers))
            and (scope or "authorization" not in headers)
        )
        if not is_plain:
            return None
        return DirectBucket(
            connections,
            prefix=str(url.origin()) + url.raw_path.removesuffix(_quoted(key)),
            host=headers["host"],
            user_agent=headers["user-agent"],
            credentials=client._get_credentials() if scope else None,
            region=scope[1] if scope else "",
        )

    async def get_object(self, key: str, wanted: str, tag: str | None) -> dict[str, Any] | None:
        """Acts like the client's `get_object`, but returns None if the S3 bucket has moved."""
        url = self.prefix + _quoted(key)
        headers = {"host": self.host, "range": wanted}
        if tag:
            headers["if-match"] = tag
        if self.credentials is not None:
            credentials = await self.credentials.get_frozen_credentials()
            request = AWSRequest("GET", url, headers)
            S3SigV4Auth(credentials, "s3", self.region).add_auth(request)
            headers = dict(request.headers.items())
        headers["user-agent"] = self.user_agent
        response = await self.connections.request("GET", url, headers)
        if response.status < 300:
            metadata = {"HTTPStatusCode": response.status, "HTTPHeaders": response.headers}
            body = StreamingBody(response, response.headers.get("content-length"))
            return {"ResponseMetadata": metadata, "Body": body}
        answer = {"status_code": response.status, "headers": response.headers}
        parsed = RestXMLParser().parse(answer | {"body": await response.read()}, None)
        if response.status < 400 or parsed.get("Error", {}).get("Code") in _WRONG_REGION:
            return None
        raise ClientError(parsed, "GetObject")


def _quoted(key: str) -> str:
    return str(percent_encode(key, safe="/~"))
