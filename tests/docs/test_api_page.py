"""docs/api.md, which is generated from the docstrings."""

import inspect
import re

import pipeline as wp
from docs import generate_api


def test_the_page_is_current():
    assert generate_api.PAGE.read_text() == generate_api.page(), "Run `make docs`."


def test_the_page_has_every_public_name_and_argument():
    sections = dict(
        re.findall(r"^### `(\w+)`\n(.*?)(?=^###? |\Z)", generate_api.page(), re.M | re.S)
    )
    assert sorted(sections) == wp.__all__
    for name in set(wp.__all__) - {"BrokenSample", "PipelineError", "Survey"}:
        for argument in inspect.signature(getattr(wp, name)).parameters:
            assert f"\n- `{argument}`: " in sections[name], f"{name}: {argument}"
