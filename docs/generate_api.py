"""Writes api.md beside this file, from the docstrings of the public names."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pipeline as wp

PAGE = Path(__file__).with_name("api.md")
# The package's docstring lists the names by topic.
GROUPS = {
    topic: names.split(", ") for topic, names in re.findall(r"^ +(.+): (.+)", wp.__doc__, re.M)
}
# Only these classes have public members. The attributes of stages are private.
WITH_MEMBERS = ("Buckets", "Loader", "Stage", "StageContext", "Survey")
WITHOUT_SIGNATURE = ("BrokenSample", "PipelineError", "Stage", "StageContext", "Survey")
INTRODUCTION = """\
# API reference

<!-- Generated from the docstrings by `make docs`. Edit those, not this page. -->

These are all the public names of `import pipeline as wp`. Submodules, and the attributes of stages,
are private. [Choosing a chain](choosing.md#terms) defines the terms. To see an example of a name,
call `help(wp.NAME)`.
"""


def wrapped(text: str, first: str = "", rest: str = "") -> str:
    """Wraps a paragraph, and turns each mention of a page into a link."""
    text = re.sub(r"docs/((\w+)\.md(?:#([\w-]+))?)", link, " ".join(text.split()))
    options: Any = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.fill(text, 100, initial_indent=first, subsequent_indent=rest, **options)


def link(mention: re.Match[str]) -> str:
    """The link's text is the heading that it leads to."""
    target, page, anchor = mention.groups()
    for heading in re.findall(r"^#+ (.*)", PAGE.with_name(f"{page}.md").read_text(), re.M):
        if anchor in (None, re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")):
            return f"[{heading}]({target})"
    raise LookupError(f"A docstring mentions docs/{target}, which does not exist")


def signature(name: str, function: Any) -> str:
    whole = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in whole.parameters.values()]
    bare = inspect.Signature([p for p in parameters if p.name != "self"])
    lines = textwrap.fill(f"{name}{bare}".replace("'", '"'), 96, subsequent_indent="    ")
    return f"```text\n{lines}\n```"


def blocks(documented: Any) -> Iterator[str]:
    """Yields a docstring's paragraphs and lists as Markdown, without its example."""
    docstring = (inspect.getdoc(documented) or "").partition("\nExample:\n")[0]
    for block in docstring.strip().split("\n\n"):
        title, _, body = block.partition("\n")
        if title == "Args:":
            arguments = re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", body, re.M)
            yield "\n".join(wrapped(f"`{name}`: {text}", "- ", "  ") for name, text in arguments)
        else:
            lead, *items = re.split(r"^- ", block, flags=re.M)
            if lead:
                yield wrapped(lead)
            if items:
                yield "\n".join(wrapped(item, "- ", "  ") for item in items)


def section(name: str) -> Iterator[str]:
    value = getattr(wp, name)
    yield f"### `{name}`"
    if name not in WITHOUT_SIGNATURE:
        yield signature(name, value)
    yield from blocks(value)
    if name not in WITH_MEMBERS:
        return
    for member in (member for base in value.__mro__ for member in vars(base)):
        if not member.startswith("_"):
            yield f"#### `{name}.{member}`"
            if callable(method := getattr(value, member)):
                yield signature(member, method)
            yield from blocks(method)


def page() -> str:
    parts = [INTRODUCTION.strip()]
    for group, names in GROUPS.items():
        parts += [f"## {group}", *(part for name in names for part in section(name))]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
