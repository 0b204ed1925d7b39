"""A new media kind is one file and one row, as docs/architecture.md says."""

import shutil
import struct

from tests.support.data import tar_bytes
from tests.support.processes import ROOT, new_python

# A farbfeld image is its name, its width, its height and then the pixels.
THE_FILE = """
import struct
from pipeline.media.shape import Shape

def measure(field, data):
    width, height = struct.unpack_from(">II", data, 8)
    return Shape(height, width)

def skim(field, read, start, size):
    return start
"""
THE_ROW = """
from pipeline.media import farbfeld
from pipeline.media.file_types import starts
FARBFELD = Kind(
    frozenset(["ff"]), farbfeld.measure, True, start=starts({"ff": b"farbfeld"}), skim=farbfeld.skim
)
KINDS = (FARBFELD, """
PROGRAM = """
import pipeline as wp, webdataset as wds
from pipeline.cli.main import main
from pipeline.media.kinds import extension_for

assert main(["index", "data", "--jobs", "1"]) == 0
for reader in wp.read_tars(), wp.read_addresses(), wp.read_addresses(scan=True):
    samples = wds.DataPipeline(wp.shards("data", passes=1), wp.split(), reader)
    assert [wp.size_of(sample) for sample in samples] == [(100, 200), (200, 100)]
    table = wp.Buckets([(8, 16), (16, 8)])
    loader = wp.Loader(samples.compose(wp.bucket(table, 1, sync=True)), steps=2)
    assert {batch[0]["__key__"]: batch[0]["__bucket__"] for batch in loader} == {
        "wide": (8, 16), "tall": (16, 8)
    }
loose = wds.DataPipeline(wp.files("loose", passes=1), wp.split(), wp.fetch())
assert [wp.size_of(sample) for sample in loose] == [(3, 4)]
assert extension_for(open("loose/a.ff", "rb").read()) == "ff"
"""


def farbfeld(height, width):
    return b"farbfeld" + struct.pack(">II", width, height) + bytes(8 * height * width)


def test_a_new_kind_is_measured_indexed_scanned_and_bucketed(tmp_path):
    media = shutil.copytree(ROOT / "pipeline", tmp_path / "pipeline") / "media"
    (media / "farbfeld.py").write_text(THE_FILE)
    (media / "kinds.py").write_text(
        (media / "kinds.py").read_text().replace("KINDS = (", THE_ROW, 1)
    )
    for folder in ("data", "loose"):
        (tmp_path / folder).mkdir()
    members = [("wide.ff", farbfeld(100, 200)), ("tall.data", farbfeld(200, 100))]
    (tmp_path / "data/0.tar").write_bytes(tar_bytes(members))
    (tmp_path / "loose/a.ff").write_bytes(farbfeld(3, 4))
    new_python("-c", PROGRAM, cwd=tmp_path)
