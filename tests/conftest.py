import ctypes
import gc
import os
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, settings

from examples import common
from pipeline.cli.main import main
from tests.support.data import write_shards
from tests.support.processes import ROOT
from tests.support.s3 import ENVIRONMENT, running_s3

os.environ.update(ENVIRONMENT)
torch.set_num_threads(1)
# Each worker seeds these, and each of them formats pytest's deep stack in case that should fail.
for backend in (torch.cuda, torch.xpu, torch.mtia):
    backend.traceback = SimpleNamespace(format_stack=list)
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Keeps the garbage collector from walking torch's objects, here and in each forked worker."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def small_process():
    """Gives free memory back after each file, since a fork's cost grows with the process."""
    yield
    gc.collect()
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):  # only glibc has it
        libc.malloc_trim(0)


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with running_s3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(scope="session")
def shared():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public test files are not here")
    return folder


@pytest.fixture
def all_keys(tmp_path):
    """Writes uneven shards, one of them empty, to `tmp_path / "data"`. Returns their keys."""
    return write_shards(tmp_path / "data", [9, 14, 0, 5, 12, 8])


@pytest.fixture
def folder(tmp_path, all_keys):
    return tmp_path / "data"


@pytest.fixture
def command(capsys):
    """Runs `wds-pipeline`. Returns its stdout, or its stderr if the expected `status` is not 0."""

    def command(*arguments, status=0):
        try:
            ended = main(list(map(str, arguments)))
        except SystemExit as exit:
            ended = exit.code
        out, err = capsys.readouterr()
        assert ended == status, err
        return err.rpartition("\r")[2] if status else out

    return command


@pytest.fixture(scope="session")
def scratch_folder(tmp_path_factory):
    """The examples' temporary folder, with their demo data in place."""
    folder = tmp_path_factory.mktemp("tmp")
    common.SCRATCH = folder / common.SCRATCH.name
    common.demo_shards()
    return folder
