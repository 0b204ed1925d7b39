"""Content that cannot seek continues from where the last read ended."""

import gzip
import random

import pytest

from pipeline.stages.reading.continued import ContinuedContent
from pipeline.storage.local import LocalFile
from pipeline.storage.location import Location
from pipeline.storage.options import Storage

CONTENT = random.Random(0).randbytes(1 << 20)


class CountedFile(LocalFile):
    streams = 0

    def chunks(self, offset=0, *more):
        self.streams += not offset
        return super().chunks(offset, *more)


@pytest.fixture
def content(tmp_path):
    (path := tmp_path / "a.gz").write_bytes(gzip.compress(CONTENT, 1))
    return ContinuedContent(CountedFile(Location(str(path), Storage())))


@pytest.mark.parametrize("seed", range(10))
def test_reads_that_go_forward_share_one_stream(content, seed):
    rng, offset = random.Random(seed), 0
    for _ in range(8):
        offset += rng.choice([0, 1, -offset % 65536, rng.randrange(50_000)])
        length = rng.choice([1, 65536, rng.randrange(1, 60_000)])
        assert content.read(offset, length) == CONTENT[offset : offset + length]
        offset += length
    assert b"".join(content.chunks(offset)) == CONTENT[offset:]
    assert content.file.streams == 1


def test_going_back_starts_again(content):
    assert [content.read(at, 9) for at in (500_000, 7)] == [CONTENT[500_000:500_009], CONTENT[7:16]]
    assert b"".join(content.chunks(3)) == CONTENT[3:]
    assert content.file.streams == 3
