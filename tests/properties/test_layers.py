"""The package's layers, and what each of them may import or name."""

import ast
import re

import pytest

import pipeline as wp
from tests.support.processes import ROOT

LAYERS = [
    *("base", "media", "formats", "storage", "chain", "runtime", "interop", "stages"),
    *("checkpoint", "loader", "cli"),
]


def imports_of(path):
    """Yields the layers that a file imports from."""
    for node in ast.walk(ast.parse(path.read_text())):
        modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            modules = [node.module]
        for package, *inside in (module.split(".") for module in modules):
            if package == "pipeline":  # importing the top level counts as importing every layer
                yield inside[0] if inside else "cli"


def test_imports_point_upward_only():
    edges = {
        (str(path.relative_to(ROOT / "pipeline")), layer)
        for path in ROOT.glob("pipeline/*/**/*.py")
        for layer in imports_of(path)
    }
    downward = {(f, to) for f, to in edges if LAYERS.index(to) > LAYERS.index(f.split("/")[0])}
    assert not downward


@pytest.mark.parametrize("layer", ["checkpoint", "loader"])
def test_loader_and_checkpoints_know_no_stage(layer):
    stages = {name for name in wp.__all__ if hasattr(getattr(wp, name), "traits")}
    # These names have other uses: `split` and `join` are methods of str, and the rest are nouns.
    names = stages - {"split", "join", "shards", "batch"}
    called = re.compile(rf"\b({'|'.join(stages)})\(")
    private_keys = {"dealer", "clock", "reservoir", "marks", "entries", "survey"}
    paths = list(ROOT.glob(f"pipeline/{layer}/**/*.py"))
    assert len(stages) >= 14 and len(paths) > 3
    for path in paths:
        assert "stages" not in imports_of(path), path
        tree = ast.parse(path.read_text())
        docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        for node in ast.walk(tree):
            word = getattr(node, "id", None) or getattr(node, "attr", None)
            assert word not in names | {"kind"}, f"{path}:{node.lineno}"
            if isinstance(node, ast.Constant) and id(node) not in docstrings:
                text = str(node.value)
                assert text not in stages | private_keys, f"{path}:{node.lineno}"
                assert not called.search(text), f"{path}:{node.lineno}"


def test_no_module_stands_beside_a_folder_of_nearly_its_name():
    for folder in (path.parent for path in ROOT.glob("pipeline/**/__init__.py")):
        stems = {folder.name.removesuffix("ing") + end for end in ("", "e")}
        assert not [stem for stem in stems if (folder.parent / f"{stem}.py").exists()], folder
