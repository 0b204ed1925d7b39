"""Installing from a wheel, from git and with make, and the lowest versions that are allowed."""

import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from pipeline.media import resize
from tests.support.processes import ROOT, new_python

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # pytest depends on it

USERS_EXTRAS = "azure", "gcs", "parquet", "png", "video"
PIP = "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target"


@pytest.fixture
def source(tmp_path):
    built = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "pipeline", tmp_path / "source/pipeline", ignore=built)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "source")
    return tmp_path / "source"


def build(what, source, **variables):
    program = f"from setuptools.build_meta import *; build_{what}({str(source.parent)!r})"
    new_python("-c", program, cwd=source, **variables)


def demo_of(requirement, folder, **variables):
    """Installs `requirement` outside the checkout, runs the demo, and returns its output."""
    target = folder / "installed"
    new_python(*PIP, target, requirement, cwd=folder, **variables)
    # Hide any editable install of the checkout, or Python would import the C kernel from there.
    program = f"""
import sys
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder)]
sys.argv[1:] = "demo", "--steps", "2", "--buckets", "pixart-256"
import pipeline, runpy
assert pipeline.__file__.startswith({str(target)!r})
runpy.run_path({str(target / "bin/wds-pipeline")!r}, run_name="__main__")
"""
    printed = new_python("-c", program, cwd=folder, PYTHONPATH=str(target))
    assert "32 images at" in printed
    return printed


def test_a_wheel_runs_the_demo_from_outside_the_checkout(source, tmp_path):
    build("wheel", source)
    (wheel,) = tmp_path.glob("*.whl")
    assert "pipeline/py.typed" in zipfile.ZipFile(wheel).namelist()
    assert f"Resized by {resize.in_use()}" in demo_of(wheel, tmp_path)


def test_an_install_from_git_builds_the_kernel(source, tmp_path):
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init"], ["add", "."], [*author, "commit", "--message", "all"]):
        subprocess.run(["git", *command], cwd=source, check=True, capture_output=True)
    assert f"Resized by {resize.in_use()}" in demo_of(f"git+{source.as_uri()}", tmp_path)
    assert list(tmp_path.glob("installed/pipeline/media/_resize.*.so"))


def test_without_a_compiler_the_install_succeeds_and_the_demo_says_so(source, tmp_path):
    printed = demo_of(source, tmp_path, CC="/no/such/compiler")
    assert "Resized by torch, since the C kernel was not built" in printed
    build("editable", source, CC="/no/such/compiler")


def installed_by(target):
    """Returns what `make target` asks pip to install in a fresh checkout."""
    command = ["make", "--dry-run", "--always-make", target]
    done = subprocess.run(command, cwd=ROOT, check=True, text=True, capture_output=True)
    return re.findall(r"pip install (?:--quiet |--constraint \S+ )*(.+)", done.stdout)


def test_make_demo_installs_no_extra_and_the_other_targets_add_them():
    assert installed_by("demo") == ["--editable ."]
    for target in ("setup", "test", "lint"):
        assert installed_by(target) == ["--editable .", "--editable '.[dev]'"]


def versions(requirements, operator):
    """Maps each requirement's name to the versions that follow `operator` in it."""
    return {
        found.name: [Version(part.version) for part in found.specifier if part.operator == operator]
        for found in map(Requirement, requirements)
    }


def test_the_lowest_pins_equal_the_lower_bounds():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = settings["project"]
    extras = settings["project"]["optional-dependencies"]
    required = settings["build-system"]["requires"] + project["dependencies"]
    pins = re.findall(r"^\S+==\S+", (ROOT / "requirements-lowest.txt").read_text(), re.M)
    required += [requirement for name in USERS_EXTRAS for requirement in extras[name]]
    assert versions(pins, "==") == versions(required, ">=")
    python_version = project["requires-python"].removeprefix(">=")
    assert f"LOWEST_PYTHON ?= python{python_version}\n" in (ROOT / "Makefile").read_text()


def test_no_hint_installs_this_package_by_name_or_an_extra_too_old():
    """We are not on PyPI, where the name would find nothing or a stranger's package."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    patterns = "*.md", "docs/*.md", "pipeline/**/*.py", "examples/*.py", "notebooks/*.ipynb"
    text = "\n".join(path.read_text() for pattern in patterns for path in ROOT.glob(pattern))
    assert not re.findall(r"(?:install|add)\s+(?:-\S+\s+)*\W*wds[-_]pipeline(?!\S*\s*@)", text)
    assert set(re.findall(r"pip install '(\w[^']*)'", text)) == {
        requirement for name in USERS_EXTRAS for requirement in extras[name]
    }
