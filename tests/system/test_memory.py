"""The memory of buffered addresses, at the size that the manual states."""

import sys

from tests.support.data import write_index, write_shards
from tests.support.processes import python

MILLION = """
import psutil, sys, webdataset as wds, pipeline as wp
data = wds.DataPipeline(wp.shards([sys.argv[1]] * 1100), wp.read_addresses(), wp.shuffle(10**6))
before = psutil.Process().memory_info().rss
next(stream := iter(data))
print(psutil.Process().memory_info().rss - before)
"""


def test_a_million_buffered_addresses_fit_in_500_mb(tmp_path):
    write_shards(tmp_path, [1000], name="a-usual-key-")
    write_index(tmp_path)
    limit = 500e6 if sys.version_info >= (3, 11) else 550e6  # older dicts take 48 bytes more
    assert 100e6 < int(python("-c", MILLION, tmp_path / "000.tar")) < limit
