"""WebDataset stages for bucketing, mixing, splitting and exact resume.

The public names load on first use, so that `--help` needs no torch. Their examples assume
`import pipeline as wp`, `import webdataset as wds` and `from pathlib import Path`, indexed
shards in `data/`, img2dataset's output in `web/`, and a folder for kohya in `kohya/img`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline._public import *  # noqa: F403


def __dir__() -> list[str]:
    return [name for name in dir(import_module("pipeline._public")) if not name.startswith("_")]


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return __dir__()
    if name.startswith("_") or name not in __dir__():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module("pipeline._public"), name)
    return value
