"""kohya's folder names, such as `10_sks dog`, which give a repeat count and a default caption."""

import os
import re
import warnings
from typing import NamedTuple

from pipeline.core.errors import DataError
from pipeline.stages.sources.loose.folder import Folder
from pipeline.storage.urls import local_path

_NAME = re.compile(r"(\d+)(?:_(.*))?", re.S)


class Concept(NamedTuple):
    repeats: int
    caption: str


def concepts_in(folder: Folder) -> dict[str, Concept]:
    """Returns the concept of each subfolder, from the outermost numbered name in its path.

    Images directly in `folder` use the name of `folder` itself.
    """
    url, name = folder.location.url, folder.location.name
    own = (os.path.abspath(url) if local_path(url) else url).rstrip("/").rpartition("/")[2]
    concepts, unnamed = {}, []
    for subfolder in dict.fromkeys(map(folder.subfolder, range(len(folder)))):
        parts = (*subfolder.split("/"), "" if subfolder else own)
        match = next(filter(None, map(_NAME.fullmatch, parts)), None)
        concepts[subfolder] = Concept(int(match[1]), match[2] or "") if match else Concept(0, "")
        unnamed += [] if match else [name + subfolder]
    if not any(concept.repeats for concept in concepts.values()):
        raise DataError(
            f"{name} has no images in a folder named like 10_name, which kohya_repeats=True needs"
        )
    if unnamed:
        warnings.warn(
            f"Left out the images in {len(unnamed)} folder(s), such as {unnamed[0]}. Like kohya, "
            "kohya_repeats=True uses only folders named like 10_name",
            stacklevel=1,
        )
    return concepts
