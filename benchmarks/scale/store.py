"""A web server in its own process, fast enough to imitate an object store."""

import asyncio
import json
import multiprocessing
import os
import socket
from contextlib import contextmanager
from pathlib import Path
from urllib.request import urlopen
from zlib import crc32

from aiohttp import web

BYTES_PER_SECOND = 40e6  # of one connection


def _serve(path, latency, listener):
    descriptor, sidecar = (
        os.open(path, os.O_RDONLY),
        json.loads(Path(f"{path}.index.json").read_text()),
    )
    starts = sidecar["offsets"][: len(sidecar["offsets"]) // 20]
    counts = {"requests": 0, "bytes": 0}

    async def shard(request):
        counts["requests"] += 1
        first = starts[crc32(request.path.encode()) % len(starts)]
        size = sidecar["shard_bytes"] - first
        headers = {"ETag": '"1"', "Accept-Ranges": "bytes"}
        if request.method == "HEAD":
            await asyncio.sleep(latency)
            return web.Response(headers=headers | {"Content-Length": str(size)})
        start, stop, _ = request.http_range.indices(size)
        counts["bytes"] += stop - start
        await asyncio.sleep(latency and latency + (stop - start) / BYTES_PER_SECOND)
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        return web.Response(
            status=206, headers=headers, body=os.pread(descriptor, stop - start, first + start)
        )

    async def counted(request):
        reply = web.json_response(counts)
        counts.update(requests=0, bytes=0)
        return reply

    app = web.Application()
    app.add_routes([web.get("/counts", counted), web.get("/{name:.*}", shard)])
    web.run_app(app, sock=listener, backlog=4096, print=None, access_log=None)


class Store:
    """Serves a shard at every URL.

    All shards come from one indexed tar. The URL decides at which of its first samples a shard
    starts.
    """

    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"

    def shards(self, count, folder="data"):
        return [f"{self.url}/{folder}/{number:05}.tar" for number in range(count)]

    def counts(self):
        """Returns the requests and the bytes served since the last call."""
        with urlopen(f"{self.url}/counts") as reply:
            return json.load(reply)


@contextmanager
def serving(path, latency=0.0):
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        spawn = multiprocessing.get_context("spawn")
        server = spawn.Process(target=_serve, args=(str(path), latency, listener))
        server.start()
        try:
            (store := Store(listener.getsockname()[1])).counts()  # waits until the server is up
            yield store
        finally:
            server.kill()
