"""Extracts release 0.1 from git, so that it can run beside the current code."""

import io
import os
import subprocess
import tarfile
from functools import cache
from pathlib import Path

from benchmarks.data import FOLDER

COMMIT = "ab9d937"
ROOT = Path(__file__).parent.parent


@cache
def _folder():
    folder = FOLDER / COMMIT
    if not (folder / "pipeline").exists():
        archive = subprocess.check_output(["git", "archive", COMMIT, "pipeline"], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
    return folder


def process_options(released):
    """Returns `Popen` options under which `import pipeline` finds the release or this checkout."""
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    return {"cwd": _folder() if released else ROOT, "env": environment}
