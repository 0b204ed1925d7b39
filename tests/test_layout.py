"""The shape of the package: its layers, its public names, and its wheel."""

import ast
import inspect
import re
import shutil
import zipfile

import pipeline as wp
from tests.support.processes import ROOT, python

LAYERS = ["core", "formats", "storage", "stages", "checkpoint", "loader", "cli"]


def test_imports_point_upward_only():
    checked = 0
    for path in ROOT.glob("pipeline/*/**/*.py"):
        own = LAYERS.index(path.relative_to(ROOT).parts[1])
        for node in ast.walk(ast.parse(path.read_text())):
            modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                modules = [node.module]
            for package, *inside in (module.split(".") for module in modules):
                if package == "pipeline":  # its top level reaches every layer
                    assert LAYERS.index(inside[0] if inside else "cli") <= own, (
                        f"{path}:{node.lineno}"
                    )
                    checked += 1
    assert checked > 100


def test_the_reference_has_every_public_name_and_argument():
    reference = (ROOT / "docs/api.md").read_text()
    sections = dict(re.findall(r"^### `(\w+)`\n(.*?)(?=^##|\Z)", reference, re.M | re.S))
    assert sorted(sections) == wp.__all__
    for name in set(wp.__all__) - {"PipelineError", "Survey"}:
        for argument in inspect.signature(getattr(wp, name)).parameters:
            assert re.search(rf"\b{argument}\b", sections[name]), f"{name}: {argument}"


def test_a_wheel_runs_the_demo_from_outside_the_checkout(tmp_path):
    shutil.copytree(ROOT / "pipeline", tmp_path / "source/pipeline")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "source")
    python(
        "-c",
        f"from setuptools.build_meta import *; build_wheel({str(tmp_path)!r})",
        cwd=tmp_path / "source",
    )
    (wheel,) = tmp_path.glob("*.whl")
    assert "pipeline/py.typed" in zipfile.ZipFile(wheel).namelist()
    target = tmp_path / "installed"
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", target, wheel)
    outside = {"cwd": tmp_path, "PYTHONPATH": str(target)}
    assert python("-c", "import pipeline; print(pipeline.__file__)", **outside).startswith(
        str(target)
    )
    assert "32 images at" in python(target / "bin/wds-pipeline", "demo", "--steps", 2, **outside)
