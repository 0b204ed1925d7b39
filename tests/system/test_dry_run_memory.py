"""`dry_run` predicts the memory of a real worker. Each case has a process of its own."""

import sys

import pytest

from tests.support.data import write_index, write_shards
from tests.support.processes import new_python

PROGRAM = """
import sys, statistics, webdataset as wds, pipeline as wp
from multiprocessing import active_children
from pipeline.planning.memory import private_bytes

root, steps = sys.argv[1], int(sys.argv[3])
def tars(name):
    return wds.DataPipeline(wp.shards([f"{root}/{name}/000.tar"] * 400), wp.split(), wp.read_tars())
table = wp.Buckets([(512, 512), (384, 768), (768, 384)])
data = eval(sys.argv[2])
predicted = wp.dry_run(data, num_workers=1, steps=steps)["worker_bytes"]
readings = []
for step, batch in enumerate(wp.Loader(data, 1, steps)):
    if step >= steps - 9:
        readings.append(private_bytes(*active_children()))
print(predicted, statistics.median(readings))
"""
LATE = "wp.mix({'s': tars('small'), 'l': tars('large')}, {'s': 1, 'l': [(5000, 0), (5001, 9)]})"
CASES = {
    "large samples": ("tars('large').compose(wp.shuffle(2000), wp.batch(16))", 200),
    "a byte cap": ("tars('large').compose(wp.shuffle(20_000, 0, 200 << 20), wp.batch(16))", 200),
    "decoded batches": (
        "tars('small').compose(wp.bucket(table, 32), wp.decode_images(), wp.collate())",
        40,
    ),
    "a balanced bucket": ("tars('large').compose(wp.bucket(table, 8, temperature=2))", 800),
    "a late source": (f"wds.DataPipeline({LATE}, wp.shuffle(2000), wp.batch(32))", 500),
    "addresses": (
        "wds.DataPipeline(wp.shards([f'{root}/small/000.tar'] * 400), wp.read_addresses(), "
        "wp.shuffle(100_000), wp.batch(256))",
        500,
    ),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("memory")
    write_shards(root / "large", [100], padding=100_000)
    write_shards(root / "small", [500])
    write_index(root / "small")
    return root


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells private memory")
@pytest.mark.parametrize("name", CASES)
def test_a_workers_memory_is_predicted_within_a_quarter(root, name):
    predicted, real = map(int, new_python("-c", PROGRAM, root, *CASES[name]).split())
    assert predicted == pytest.approx(real, rel=0.25)
