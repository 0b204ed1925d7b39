"""A mock of OSS's S3 interface, which enforces the rules that Alibaba documents."""

from urllib.parse import unquote, urlsplit

from tests.support.s3_mock import Buckets


class Oss(Buckets):
    """Serves each folder as a bucket. It is also the clients' proxy, so hosts need no DNS."""

    def __init__(self, folder, key):
        super().__init__(folder)
        self.key = key
        self.violations = []
        self.storage = {
            "endpoint_url": f"http://localhost:{self.port}",
            "key": key,
            "secret": "dummy-oss-secret",
            "config_kwargs": {"proxies": {"http": self.url}},
        }

    def answer(self, request):
        bucket, dot, _ = request.headers["host"].partition(".localhost")
        if not dot:
            return self.refuse(403, "SecondLevelDomainForbidden")
        if f"Credential={self.key}/" not in request.headers.get("authorization", ""):
            return self.refuse(403, "InvalidAccessKeyId")
        if any(
            "checksum" in name or "aws-chunked" in value for name, value in request.headers.items()
        ):
            return self.refuse(400, "InvalidArgument")
        url = urlsplit(request.path)
        file = self.folder / f"{bucket}{unquote(url.path)}"
        if request.method == "PUT":
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(request.body)
            return 200, {}, b""
        if request.method == "DELETE":
            file.unlink(missing_ok=True)
            return 204, {}, b""
        return super().answer(request._replace(path=f"/{bucket}{url.path}?{url.query}"))

    def ranged(self, data, first, last, headers):
        if last < len(data):
            return super().ranged(data, first, last, headers)
        self.violations.append("a range past the end")
        return 200, headers, data

    def refuse(self, status, code):
        self.violations.append(code)
        return status, {}, f"<Error><Code>{code}</Code></Error>".encode()
