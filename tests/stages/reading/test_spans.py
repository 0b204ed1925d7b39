"""Spans that are known in advance are read in few requests."""

import gzip
import random
from contextlib import closing

import pytest

from pipeline.storage.access import open_file
from pipeline.storage.location import Location
from pipeline.storage.options import Storage
from pipeline.storage.reads import planned
from pipeline.storage.reads.content import Content
from tests.support.servers import Files

DATA = random.Random(0).randbytes(1 << 20)
CLOSE = [(70_000 + 300 * n, 200) for n in range(50)]
LONG_SPAN = (300_000, 500_000)
SPANS = [(0, 0), *CLOSE, LONG_SPAN, (len(DATA) - 10, 99), (len(DATA) + 100, 5)]


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("is_remote", [False, True])
def test_each_span_has_its_bytes(tmp_path, monkeypatch, compress, is_remote):
    monkeypatch.setattr(planned, "_LARGE_PIECE", 200_000)
    (tmp_path / "a").write_bytes(compress(DATA))
    with Files(tmp_path) as server:
        url = f"{server.url if is_remote else tmp_path}/a"
        with closing(open_file(Location(url, Storage()))) as file:
            content = Content(file)
            server.requests.clear()
            found = list(content.read_spans(SPANS))
    assert found == [DATA[offset : offset + length] for offset, length in SPANS]
    if is_remote and content.is_seekable:
        # One for the close spans, three for the long one, and one for the end of the file.
        assert len(server.gets()) == 5
