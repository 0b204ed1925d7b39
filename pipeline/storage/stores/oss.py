"""The transport for Alibaba's OSS, through its S3 interface."""

import os
import re
from typing import Any

from pipeline.base.errors import ArgumentError
from pipeline.storage.remote.transport import Transport
from pipeline.storage.stores.s3 import S3


class Oss(S3):
    """Configured by `storage=` and the OSS variables, never by AWS's endpoint or keys."""

    advice = Transport.advice
    variables = ("OSS_REGION", "OSS_ACCESS_KEY_ID", "OSS_ACCESS_KEY_SECRET", "OSS_SESSION_TOKEN")

    def s3fs_options(self) -> dict[str, Any]:
        options = dict(self.options)
        client = options.get("client_kwargs", {})
        endpoint = (
            options.pop("endpoint", None)  # the name that ossfs uses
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
            # botocore's default checksums cause chunked uploads, which OSS refuses.
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
            **options.get("config_kwargs", {}),
        }
        return options
