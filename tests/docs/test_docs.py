"""The manual and the docstrings: their code runs, their links work and they omit nothing."""

import doctest
import inspect
import re
import shutil
from pathlib import Path

import pytest
import webdataset as wds

import pipeline as wp
from examples import common
from pipeline.base import limits
from tests.support.data import write_index
from tests.support.pages import code_in, write_datasets
from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
# test_recipes.py and test_migrating.py run each program of these pages by itself.
TESTED_ELSEWHERE = ("recipes.md", "migrating.md")
WITH_CODE = [p for p in PAGES if code_in(p.read_text()) and p.name not in TESTED_ELSEWHERE]


@pytest.fixture(scope="session")  # a worker may come back to this file, and the bucket stays
def demo_data(scratch_folder, tmp_path_factory, s3):
    """The indexed demo shards, with the other datasets beside them and a copy in S3."""
    folder = shutil.copytree(common.demo_shards(), tmp_path_factory.mktemp("docs") / "data")
    write_index(folder, "--fields", "figure")
    s3.client.create_bucket(Bucket="bucket")
    for path in folder.iterdir():
        s3.put(f"s3://bucket/train/{path.name}", path.read_bytes())
    write_datasets(folder.parent)
    return folder


@pytest.fixture
def beside_the_data(demo_data, tmp_path, monkeypatch):
    for folder in demo_data.parent.iterdir():
        (tmp_path / folder.name).symlink_to(folder)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_a_pages_code_runs(page, beside_the_data, s3, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.storage["endpoint_url"])
    names = {"__name__": "page"}
    try:
        exec(compile("\n".join(code_in(page.read_text())), page.name, "exec"), names)
    finally:
        names.clear()  # drops the page's loaders, which stops their workers


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_every_limit_is_stated():
    stated = re.findall(r"^\| `([A-Z_]+)` \| \d", (ROOT / "docs/storage.md").read_text(), re.M)
    assert stated == [
        name for name, value in vars(limits).items() if isinstance(value, limits.Limit)
    ]


def documented_arguments(value):
    args = re.search(r"^Args:\n((?:    .*\n?)+)", inspect.getdoc(value), re.M)
    return re.findall(r"^    (\w+): \S", args[1], re.M) if args else []


@pytest.mark.parametrize("name", wp.__all__)
def test_a_docstring_has_every_argument(name):
    value = getattr(wp, name)
    # Errors take just a message, and a Survey's constructor is private.
    functions = [] if name in ("BrokenSample", "PipelineError", "Survey") else [value]
    if name in ("Buckets", "Loader", "Stage", "Survey"):
        members = inspect.getmembers(value, callable)
        functions += [method for member, method in members if not member.startswith("_")]
    for function in functions:
        arguments = [a for a in inspect.signature(function).parameters if a != "self"]
        assert function.__doc__ and documented_arguments(function) == arguments, function


@pytest.mark.parametrize("name", wp.__all__)
def test_a_docstrings_example_runs(name, beside_the_data):
    text = getattr(wp, name).__doc__
    names = {"wp": wp, "wds": wds, "Path": Path}
    result = doctest.DocTestRunner().run(
        doctest.DocTestParser().get_doctest(text, names, name, None, None)
    )
    assert result.attempted and not result.failed and f"wp.{name}" in text
