"""S3, and OSS through its S3 interface.

s3fs builds the client, so its options and the AWS configuration apply. Its own reads are not used:
they nest retries for half an hour, and accept short or misplaced bodies.
"""

import asyncio
import os
import re
from collections.abc import Mapping
from typing import Any

from botocore.exceptions import ClientError, NoCredentialsError
from s3fs import S3FileSystem

from pipeline.core.errors import ArgumentError, StorageError
from pipeline.storage.pauses import Pauses
from pipeline.storage.transport import (
    Page,
    Reply,
    Transport,
    range_header,
    to_the_last_byte,
)


class S3(Transport):
    advice = (
        f"{Transport.advice}. Without the permission s3:ListBucket, a glob or a folder cannot be "
        "listed, and a missing key is refused like this too"
    )

    def __init__(self, options: Mapping[str, Any]) -> None:
        config = {"max_pool_connections": 64, **options.get("config_kwargs", {})}
        self._options = {
            **options,
            "config_kwargs": config | {"retries": {"total_max_attempts": 1}},
        }
        self._extra = {"RequestPayer": "requester"} if options.get("requester_pays") else {}
        self._files: Any = None
        self._pauses = Pauses()

    async def _call(self, method: str, url: str, key: str = "Key", **arguments: Any) -> Any:
        bucket, _, path = url.partition("://")[2].partition("/")
        if self._files is None:
            self._files = S3FileSystem(**self._options, skip_instance_cache=True)
        files = self._files
        self._pauses.check(bucket)
        try:
            await _connect(files)
            call = getattr(await files.get_s3(bucket), method)
            extra = files._get_s3_method_kwargs(call) | self._extra  # such as SSE-C keys
            return await call(Bucket=bucket, **{key: path}, **arguments, **extra)
        except ClientError as error:
            metadata = error.response.get("ResponseMetadata", {})
            status, headers = metadata.get("HTTPStatusCode", 500), metadata.get("HTTPHeaders", {})
            code = str(error.response.get("Error", {}).get("Code") or "")
            raise self._pauses.refusal(
                bucket, status, "" if code.isdecimal() else code, headers
            ) from None
        except NoCredentialsError:
            raise StorageError(
                "Found no credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or pass "
                "storage={'anon': True} for a public bucket."
            ) from None

    async def head(self, url: str) -> Reply:
        response = await self._call("head_object", url)
        return Reply(200, {**response["ResponseMetadata"]["HTTPHeaders"], "accept-ranges": "bytes"})

    async def get(self, url: str, start: int, stop: int | None, tag: str) -> Reply:
        pin = {"IfMatch": tag} if tag else {}
        response = await self._call("get_object", url, Range=range_header(start, stop), **pin)
        metadata, body = response["ResponseMetadata"], response["Body"]
        read = to_the_last_byte(body.read, getattr(body, "raw_stream", body))
        return Reply(metadata["HTTPStatusCode"], metadata["HTTPHeaders"], read, body.close)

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

    async def renew(self) -> None:
        if self._files is not None:
            await self._files.set_session(refresh=True)


async def _connect(files: Any) -> None:
    try:
        # Shielded: a client abandoned half built would be found by the next request.
        await asyncio.shield(files.set_session())
    except ValueError as error:
        if not str(error).startswith("Invalid endpoint"):
            raise
        raise StorageError(f"{error}. An endpoint starts with https:// or http://.") from None


def oss_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """s3fs options for OSS. AWS's endpoint and keys are never a fallback."""
    options, client = dict(given), given.get("client_kwargs", {})
    endpoint = (
        options.pop("endpoint", None)  # as ossfs spells it
        or options.get("endpoint_url")
        or client.get("endpoint_url")
        or os.environ.get("OSS_ENDPOINT")
    )
    if not endpoint:
        raise ArgumentError("oss:// needs storage={'endpoint_url': ...} or $OSS_ENDPOINT")
    options["endpoint_url"] = endpoint if "://" in endpoint else f"https://{endpoint}"
    if not (options.get("key") or options.get("anon") or "aws_access_key_id" in client):
        options["key"] = os.environ.get("OSS_ACCESS_KEY_ID")
        options["secret"] = os.environ.get("OSS_ACCESS_KEY_SECRET")
        options["token"] = os.environ.get("OSS_SESSION_TOKEN")
        if not (options["key"] and options["secret"]):
            raise ArgumentError(
                "oss:// needs storage={'key': ..., 'secret': ...}, or $OSS_ACCESS_KEY_ID and "
                "$OSS_ACCESS_KEY_SECRET"
            )
    in_host = re.search(r"oss-([a-z0-9-]+?)(-internal)?\.aliyuncs", endpoint)
    region = os.environ.get("OSS_REGION") or (in_host[1] if in_host else "us-east-1")
    options["client_kwargs"] = {"region_name": region, **client}
    options["config_kwargs"] = {
        "s3": {"addressing_style": "virtual"},
        # OSS refuses the chunked uploads that botocore's default checksums bring.
        "request_checksum_calculation": "when_required",
        "response_checksum_validation": "when_required",
        **options.get("config_kwargs", {}),
    }
    return options
