"""AWS's Signature Version 4, for a GET with no query.

botocore's signer takes ten times as long, because it handles every kind of request.
"""

import hmac
import time
from functools import lru_cache
from hashlib import sha256
from typing import Any

_EMPTY_BODY = sha256().hexdigest()


def signed(path: str, headers: dict[str, str], credentials: Any, region: str) -> dict[str, str]:
    """Returns `headers` plus the headers of the signature.

    The names in `headers` must be in lower case, and must include `host`. `path` must be
    percent-encoded exactly as it is sent.
    """
    now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    headers = headers | {"x-amz-content-sha256": _EMPTY_BODY, "x-amz-date": now}
    if credentials.token:
        headers["x-amz-security-token"] = credentials.token
    ordered = sorted(headers)
    lines = "".join(f"{name}:{' '.join(headers[name].split())}\n" for name in ordered)
    names, scope = ";".join(ordered), f"{now[:8]}/{region}/s3/aws4_request"
    request = f"GET\n{path}\n\n{lines}\n{names}\n{_EMPTY_BODY}"
    text = f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{sha256(request.encode()).hexdigest()}"
    # `hmac.digest` would release the GIL, and then have to wait to get it back.
    signature = hmac.new(_key(credentials.secret_key, scope), text.encode(), sha256).hexdigest()
    headers["authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={credentials.access_key}/{scope}, "
        f"SignedHeaders={names}, Signature={signature}"
    )
    return headers


@lru_cache(1024)
def _key(secret: str, scope: str) -> bytes:
    key = f"AWS4{secret}".encode()
    for part in scope.split("/"):
        key = hmac.new(key, part.encode(), sha256).digest()
    return key
