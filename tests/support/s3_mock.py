"""A mock S3 server whose listings, roles and tokens a test controls."""

from urllib.parse import parse_qsl, urlsplit

from tests.support.s3 import storage_at
from tests.support.servers import Files

_SESSION = (
    "<CreateSessionResult><Credentials><SessionToken>t</SessionToken><AccessKeyId>k</AccessKeyId>"
    "<SecretAccessKey>s</SecretAccessKey><Expiration>2999-01-01T00:00:00Z</Expiration>"
    "</Credentials></CreateSessionResult>"
)


def refusal(status, code):
    return status, {}, f"<Error><Code>{code}</Code></Error>".encode()


class Buckets(Files):
    """Serves each folder as an S3 bucket. `listed` holds every name that a listing returned."""

    def __init__(self, folder, may_list=True, **behaviour):
        super().__init__(folder, **behaviour)
        self.may_list = may_list
        self.listed = []
        self.storage = storage_at(self.port)

    def answer(self, request):
        url = urlsplit(request.path)
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        if "session" in query:  # requests to a directory bucket are signed with session keys
            return 200, {}, _SESSION.encode()
        if "list-type" in query:
            found = self.listing(url.path.strip("/"), query)
        else:
            found = super().answer(request)
        is_hidden = not self.may_list and ("list-type" in query or found[0] == 404)
        return refusal(403, "AccessDenied") if is_hidden else found

    def listing(self, bucket, query):
        prefix = query["prefix"]
        root = self.folder / bucket
        if bucket.endswith("--x-s3") and prefix[-1:] not in ("", "/"):
            return refusal(400, "InvalidRequest")
        names = {str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()}
        names = {name for name in names if name.startswith(prefix)}
        if "delimiter" in query:
            names = {name[: name.find("/", len(prefix)) + 1 or None] for name in names}
        start = int(query.get("continuation-token", 0))
        page = sorted(names)[start : start + 50]
        self.listed += page
        body = "".join(
            f"<CommonPrefixes><Prefix>{name}</Prefix></CommonPrefixes>"
            if name.endswith("/")
            else f"<Contents><Key>{name}</Key></Contents>"
            for name in page
        )
        is_truncated = start + 50 < len(names)
        body += f"<IsTruncated>{str(is_truncated).lower()}</IsTruncated>"
        if is_truncated:
            body += f"<NextContinuationToken>{start + 50}</NextContinuationToken>"
        return 200, {}, f"<ListBucketResult>{body}</ListBucketResult>".encode()
