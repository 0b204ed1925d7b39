"""A server that redirects to signed URLs, and a mock of the Hugging Face Hub's API on top of it."""

import hashlib
import json
import re
import time
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from zlib import crc32

from tests.support.servers import Files


class Cdn(Files):
    """Accepts only the queries that it signed. As on the Hub, a signature may cover the Range."""

    def __init__(self, folder, methods=("GET", "HEAD"), **behaviour):
        super().__init__(folder, **behaviour)
        self.methods = methods
        self.signed = {}
        self.etags = {}  # by query, for the links that name one version

    def sign(self, name, request, data=None):
        query = f"name=UTF-8%27%27a%2Fb&Signature=secret%7E{time.monotonic_ns()}"
        self.signed[query] = request.headers.get("range")
        if data is not None:
            self.etags[query] = f'"{crc32(data)}"'
        return f"{self.url}/{quote(name)}?{query}"

    def expire(self):
        self.signed = {}

    def answer(self, request):
        query = urlsplit(request.path).query
        bound = self.signed.get(query, "not signed")
        if bound not in (None, request.headers.get("range")) or request.method not in self.methods:
            return 403, {}, b""
        status, headers, body = super().answer(request)
        if query in self.etags and status < 300 and headers["etag"] != self.etags[query]:
            return 403, {}, b""  # a link of the Hub never gives a later version
        return status, headers, body


class Redirector(Files):
    """Redirects every request to `cdn`, which starts and stops with this server."""

    def __init__(self, folder, methods=("GET", "HEAD"), **behaviour):
        super().__init__(folder, **behaviour)
        self.cdn = Cdn(folder, methods)

    def __enter__(self):
        self.cdn.__enter__()
        return super().__enter__()

    def __exit__(self, *error):
        self.cdn.__exit__()
        super().__exit__()

    def answer(self, request):
        name = unquote(urlsplit(request.path).path[1:])
        return 302, {"location": self.cdn.sign(name, request)}, b""


_REPO = r"(?P<repo>[^/]+/[^/]+)"
_RESOLVE = re.compile(rf"/(datasets/)?{_REPO}/resolve/(?P<revision>[^/]+)/(?P<path>.+)")
_CACHE = re.compile(rf"/api/resolve-cache/{_REPO}/(?P<revision>[^/]+)/(?P<path>.+)")
_TREE = re.compile(rf"/api/(datasets|models)/{_REPO}/tree/(?P<revision>[^/]+)/?(?P<path>.*)")
_PAGE = 4


class Hub(Redirector):
    """Serves `folder/OWNER/NAME/REVISION/`. It redirects tars to the CDN, and serves the rest.

    Set `token` to make every repository private. Set `quota` to refuse all requests for a second
    after that many.
    """

    def __init__(self, folder, **behaviour):
        super().__init__(folder, **behaviour)
        self.token = self.quota = None
        self.closed_until, self.used, self.refused = 0, 0, 0

    def visits(self, kind):
        return [request for request in self.requests if f"/{kind}/" in request.path]

    def answer(self, request):
        if self._is_over_quota():
            return 429, {"ratelimit": '"resolvers";r=0;t=1'}, b""
        url = urlsplit(request.path)
        asked = _CACHE.match(url.path) or _TREE.match(url.path) or _RESOLVE.match(url.path)
        may_see = not self.token or request.headers.get("authorization") == f"Bearer {self.token}"
        if not (asked and may_see and (self.folder / asked["repo"]).is_dir()):
            return 401, {"x-error-code": "RepoNotFound"}, b""
        root = self.folder / asked["repo"] / unquote(asked["revision"])
        path = root / unquote(asked["path"])
        if not (path.is_dir() if asked.re is _TREE else path.is_file()):
            code = "EntryNotFound" if root.is_dir() else "RevisionNotFound"
            return 404, {"x-error-code": code}, b""
        name = str(path.relative_to(self.folder))
        if asked.re is _TREE:
            return self._tree(root, path, url)
        if asked.re is _CACHE:
            return Files.answer(self, request._replace(path=quote(name)))
        data = path.read_bytes()
        linked = {"x-linked-etag": f'"{hashlib.sha256(data).hexdigest()}"'}
        if path.suffix == ".tar":
            return 302, linked | {"location": self.cdn.sign(name, request, data)}, b""
        inside = "/api/resolve-cache/{repo}/{revision}/{path}".format_map(asked)
        return 307, linked | {"location": inside}, b""

    def _is_over_quota(self):
        with self.lock:
            self.used += 1
            if self.used - 1 == self.quota:
                self.closed_until = time.monotonic() + 1
            is_over = time.monotonic() < self.closed_until
            if is_over:
                self.used, self.refused = 0, self.refused + 1
            return is_over

    def _tree(self, root, folder, url):
        query = dict(parse_qsl(url.query))
        deep = query.get("recursive", "").lower() == "true"
        start = int(query.get("cursor", 0))
        paths = sorted(folder.glob("**/*" if deep else "*"))
        page = [
            {
                "type": "directory" if path.is_dir() else "file",
                "oid": hashlib.sha1(b"" if path.is_dir() else path.read_bytes()).hexdigest(),
                "size": path.stat().st_size,
                "path": str(path.relative_to(root)),
            }
            for path in paths[start : start + _PAGE]
        ]
        onward = f'<{self.url}{url.path}?recursive={deep}&cursor={start + _PAGE}>; rel="next"'
        return (
            200,
            {"link": onward} if start + _PAGE < len(paths) else {},
            json.dumps(page).encode(),
        )
