"""A mix of 300 sources, each with its own `storage=`, under `ulimit -n 1024`."""

import tempfile
from pathlib import Path

from benchmarks.timing import Row
from tests.support.many_sources import SAMPLES, read_mix

_SOURCES, _LIMIT = 300, 1024


def descriptors():
    for scheme in ("s3", "http"):
        with tempfile.TemporaryDirectory() as folder:
            (found,) = read_mix(Path(folder), _SOURCES, _LIMIT, scheme)
        assert found["samples"] == _SOURCES * SAMPLES
        yield Row(
            f"Open files for {_SOURCES} {scheme.upper()} sources, each with its own `storage=`",
            f"{found['descriptors']}",
            f"of {_LIMIT:,} allowed; {found['mebibytes']} MiB of memory; {found['seconds']:.0f} s",
        )
