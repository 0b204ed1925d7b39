"""A mix of sources that each have their own `storage=`, in a process with few descriptors."""

import json
import resource
import sys
import time

import psutil
import webdataset as wds

import pipeline as wp
from tests.support.data import samples_of, write_shards
from tests.support.processes import python
from tests.support.s3 import ENVIRONMENT, storage_at
from tests.support.servers import Files

SAMPLES = 4  # in each source


def read_mix(folder, sources, descriptors, *schemes):
    """Reads the mix in a subprocess, and returns measurements for each scheme, "s3" or "http"."""
    write_shards(folder / "data", [SAMPLES // 2] * 2, padding=50_000)
    with Files(folder, latency=0.02) as server:
        arguments = server.port, sources, descriptors, *schemes
        printed = python("-m", __name__, *arguments, **ENVIRONMENT)
    return list(map(json.loads, printed.splitlines()))


def _source(scheme, port, number):
    host = f"http://127.0.0.1:{port}"
    proxy = None
    if number % 4:  # most sources also get their own host name, with the server as the proxy
        host, proxy = f"http://{number}.localhost:{port}", host
    if scheme == "s3":
        root = "s3:/"
        storage = storage_at(port, key=f"key-{number}", endpoint_url=host)
        storage["config_kwargs"] = {"proxies": {"http": proxy}} if proxy else {}
    else:
        root = host
        storage = {"headers": {"Authorization": f"Bearer {number}"}, "proxy": proxy}
    return samples_of(f"{root}/data/{{000..001}}.tar", passes=1, storage=storage | {"deadline": 80})


def _measure(scheme, port, sources):
    process = psutil.Process()
    started = time.perf_counter()
    memory = process.memory_info().rss
    samples = 0
    most = 0
    mix = wp.mix({str(number): _source(scheme, port, number) for number in range(sources)})
    for _ in wp.Loader(wds.DataPipeline(mix)):
        samples, most = samples + 1, max(most, process.num_fds())
    return {
        "samples": samples,
        "descriptors": most,
        "mebibytes": (process.memory_info().rss - memory) >> 20,
        "seconds": time.perf_counter() - started,
    }


if __name__ == "__main__":
    port, sources, descriptors = map(int, sys.argv[1:4])
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))
    for scheme in sys.argv[4:]:
        print(json.dumps(_measure(scheme, port, sources)))
