"""The transport for S3 and for the stores that speak its protocol.

s3fs builds the client, so its options and the AWS configuration apply. Its read methods are not
used, because their nested retries can last half an hour, and because they accept bodies that are
too short or from the wrong offset.
"""

import asyncio
import math
import time
from collections.abc import Mapping
from typing import Any

from botocore.exceptions import ClientError, NoCredentialsError

from pipeline.base.errors import StorageError
from pipeline.storage.remote.pauses import Pauses
from pipeline.storage.remote.transport import Page, Reply, RetryAnyway, Transport, range_header
from pipeline.storage.stores.s3_client import connect
from pipeline.storage.stores.s3_direct import DirectBucket

_EXPIRED_CODES = (
    "ExpiredToken",
    "ExpiredTokenException",
    "TokenRefreshRequired",
    "SecurityTokenExpired",
)
_BETWEEN_LOOK_UPS = 1.0  # the least time between two look-ups of credentials, in seconds


class S3(Transport):
    advice = (
        f"{Transport.advice}. Without the permission s3:ListBucket, a glob or a folder cannot be "
        "listed, and a key that does not exist gets the same refusal"
    )
    variables: tuple[str, ...] = ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_PROFILE")

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        self._pauses = Pauses()
        self._connecting: asyncio.Task[Any] | None = None  # shared by all waiting requests
        self._connected_at, self._has_expired = -math.inf, False
        self._direct: dict[tuple[Any, str], DirectBucket] = {}  # by client and bucket

    def s3fs_options(self) -> dict[str, Any]:
        return dict(self.options)

    async def _connect(self) -> Any:
        """Builds a new client, which looks up the credentials again."""
        await asyncio.sleep(self._connected_at + _BETWEEN_LOOK_UPS - time.monotonic())
        files = await connect(self.s3fs_options())
        self._connected_at = time.monotonic()
        return files

    def _discard(self, connecting: asyncio.Task[Any]) -> None:
        if self._connecting is connecting:  # otherwise another request has already discarded it
            self._connecting = None
            self._direct.clear()

    async def _call(self, method: str, url: str, key: str = "Key", **arguments: Any) -> Any:
        bucket, _, path = url.partition("://")[2].partition("/")
        self._pauses.check(bucket)
        connecting = self._connecting = self._connecting or asyncio.create_task(self._connect())
        try:
            files = await asyncio.shield(connecting)
        except Exception:
            self._discard(connecting)
            raise
        try:
            client = await files.get_s3(bucket)
            arguments |= _extra_arguments(files, client, method)
            if method == "get_object" and path:
                return await self._get_object(client, bucket, path, arguments)
            return await getattr(client, method)(Bucket=bucket, **{key: path}, **arguments)
        except NoCredentialsError:
            self._discard(connecting)
            missing = StorageError(
                "Found no credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or pass "
                "storage={'anon': True} for a public bucket."
            )
            # A throttled metadata service looks the same as having no credentials, so try three
            # times. If credentials were found before and have expired, try until the deadline.
            raise RetryAnyway(missing, math.inf if self._has_expired else 3) from None
        except ClientError as error:
            metadata = error.response.get("ResponseMetadata", {})
            status, headers = metadata.get("HTTPStatusCode", 500), metadata.get("HTTPHeaders", {})
            code = str(error.response.get("Error", {}).get("Code") or "")
        refusal = self._pauses.refusal(bucket, status, "" if code.isdecimal() else code, headers)
        if code not in _EXPIRED_CODES:
            raise refusal
        if self.options.get("key") or "aws_access_key_id" in files.client_kwargs:
            raise StorageError(f"The credentials in storage= have expired ({refusal}).")
        self._has_expired = True
        self._discard(connecting)
        raise RetryAnyway(refusal)

    async def _get_object(self, client: Any, bucket: str, key: str, arguments: Any) -> Any:
        if direct := self._direct.get((client, bucket)):
            response = await direct.get_object(key, arguments["Range"], arguments.get("IfMatch"))
            if response is not None:
                return response
            self._direct.pop((client, bucket), None)
        response = await client.get_object(Bucket=bucket, Key=key, **arguments)
        # A session from the user may have hooks, which must see every request.
        is_plain = arguments.keys() <= {"Range", "IfMatch"} and not self.options.get("session")
        if is_plain and (direct := DirectBucket.from_response(client, key, _raw(response["Body"]))):
            self._direct[client, bucket] = direct
        return response

    async def head(self, url: str) -> Reply:
        response = await self._call("head_object", url)
        return Reply(200, {**response["ResponseMetadata"]["HTTPHeaders"], "accept-ranges": "bytes"})

    async def get(self, url: str, start: int, stop: int | None, tag: str) -> Reply:
        pin = {"IfMatch": tag} if tag else {}
        response = await self._call("get_object", url, Range=range_header(start, stop), **pin)
        metadata, body = response["ResponseMetadata"], response["Body"]
        return Reply(metadata["HTTPStatusCode"], metadata["HTTPHeaders"], body.read, body.close)

    async def list_page(self, prefix: str, deep: bool, token: str | None) -> Page:
        bucket = "/".join(prefix.split("/")[:3])
        if bucket.endswith(("--x-s3", "--xa-s3")):  # a directory bucket lists only whole folders
            prefix = prefix[: prefix.rindex("/") + 1]
        arguments = {} if deep else {"Delimiter": "/"}
        arguments |= {"ContinuationToken": token} if token else {}
        page = await self._call("list_objects_v2", prefix, key="Prefix", **arguments)
        names = [file["Key"] for file in page.get("Contents", ()) if file["Key"][-1] != "/"]
        names += [folder["Prefix"] for folder in page.get("CommonPrefixes", ())]
        return [f"{bucket}/{name}" for name in names], page.get("NextContinuationToken")

    async def put(self, url: str, data: bytes) -> None:
        await self._call("put_object", url, Body=data)

    async def delete(self, url: str) -> None:
        await self._call("delete_object", url)


def _raw(body: Any) -> Any:
    """Returns aiohttp's response. In older versions of aiobotocore, the body is a proxy for it."""
    return getattr(body, "raw_stream", body)


def _extra_arguments(files: Any, client: Any, method: str) -> dict[str, Any]:
    """Returns the user's extra S3 arguments, such as SSE-C keys, that `method` accepts."""
    extra = {**files.s3_additional_kwargs, **files.req_kw}
    if not extra:
        return extra
    operation = client.meta.service_model.operation_model(client.meta.method_to_api_mapping[method])
    return {name: value for name, value in extra.items() if name in operation.input_shape.members}
