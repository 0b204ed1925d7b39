"""kohya's folder names, such as `10_sks dog`, which give a repeat count and a default caption."""

import os
import re
import warnings
from typing import NamedTuple

from pipeline.base.errors import DataError
from pipeline.stages.sources.folder.folder import Folder
from pipeline.storage.urls import local_path

_NAME = re.compile(r"(\d+)(?:_(.*))?", re.S)


class Concept(NamedTuple):
    repeats: int
    caption: str


def concepts_in(folder: Folder) -> dict[str, Concept]:
    """Returns the concept of each subfolder that holds images.

    As in kohya, only the images directly in a numbered child of `folder` count. If no child is
    numbered, `folder` itself may be.
    """
    url, name = folder.location.url, folder.location.name
    subfolders = list(dict.fromkeys(map(folder.subfolder, range(len(folder)))))
    names = {own: _NAME.fullmatch(own) for own in subfolders if "/" not in own}
    if not any(names.values()):
        path = os.path.abspath(url) if local_path(url) else url
        names = {"": _NAME.fullmatch(path.rstrip("/").rpartition("/")[2])}
    concepts, left_out = {}, []
    for subfolder in subfolders:
        if match := names.get(subfolder):
            concepts[subfolder] = Concept(int(match[1]), match[2] or "")
        else:
            concepts[subfolder] = Concept(0, "")
            left_out.append(name + subfolder)
    if not any(concept.repeats for concept in concepts.values()):
        raise DataError(
            f"{name} has no images in a folder named like 10_name directly below it, which "
            "kohya_repeats=True needs. Pass the folder that you would give kohya as train_data_dir"
        )
    if left_out:
        warnings.warn(
            f"Left out the images in {len(left_out)} folder(s), such as {left_out[0]}. Like kohya, "
            "kohya_repeats=True uses only the images directly in folders named like 10_name",
            stacklevel=1,
        )
    return concepts
