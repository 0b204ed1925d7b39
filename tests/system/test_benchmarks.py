"""The benchmarks take too long for CI, but they use private names, which a rename could break."""

import pytest

from tests.support.processes import python

PROGRAM = """
import importlib, pkgutil, benchmarks
for module in pkgutil.walk_packages(benchmarks.__path__, "benchmarks."):
    print(importlib.import_module(module.name).__name__)
benchmarks.workers.timers.install()
"""


def test_the_benchmarks_find_all_that_they_import_and_time():
    pytest.importorskip("cv2")
    assert {"benchmarks.__main__", "benchmarks.scale.elastic"} < set(python("-c", PROGRAM).split())
