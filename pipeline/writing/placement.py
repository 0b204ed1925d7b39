"""Checks that the outputs of `write` will form a dataset of their own."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from fsspec.utils import glob_translate

from pipeline.base.errors import ArgumentError, DataError, StorageError
from pipeline.formats.indexes.index import is_our_index, parse_index
from pipeline.stages.sources.files import files
from pipeline.stages.sources.shards import shards
from pipeline.storage.access import document_at, exists
from pipeline.storage.folder_shards import is_in_working_folder
from pipeline.storage.location import Location
from pipeline.storage.reach import is_inside
from pipeline.storage.unfinished import INDEX, MARKER
from pipeline.storage.urls import local_path, redacted, scheme_of
from pipeline.writing.routes import InputShard


def check_stays_apart(inputs: Sequence[InputShard], folder: Location, names: Sequence[str]) -> None:
    for name in names:
        if "/." in f"/{name}" or is_in_working_folder(name):
            raise ArgumentError(
                f"An output would be named {name}, which a listing leaves out. Change the url, or "
                "the name of the source or the input's folder."
            )
    _check_is_not_in_a_dataset(folder)
    real = _real(folder.url)
    for route in dict.fromkeys(shard.route for shard in inputs):
        source = route.source
        patterns = source.patterns if isinstance(source, shards) else []
        if isinstance(source, files):
            patterns = [source.root.location.url]
        for pattern in patterns:
            if is_inside(real, _real(pattern)) or _matches(pattern, f"{real}/{names[0]}"):
                raise _too_close(folder, f"the input, {redacted(pattern)}")
    for shard in inputs:
        if is_inside(_real(shard.location.url), real):
            raise _too_close(folder, f"the input, {shard.location.name}")


def _real(url: str) -> str:
    path = local_path(url)
    return url.rstrip("/") if path is None else os.path.realpath(path)


def _matches(pattern: str, url: str) -> bool:
    if "*" not in pattern:
        return False
    return bool(re.match(glob_translate(re.sub(r"\{[^/]*\}", "*", _real(pattern))), url))


def _check_is_not_in_a_dataset(folder: Location) -> None:
    """A reader of the folder above would take these outputs for its own shards."""
    above = folder.url.rstrip("/").rpartition("/")[0] + "/"
    if above.endswith("://"):
        return
    is_dataset = False
    with suppress(StorageError, DataError):  # a role may be limited to its own folder
        index = document_at(replace(folder, url=above + INDEX))
        if index and is_our_index(index):
            first = parse_index(index, INDEX).entries[0].path
            is_dataset = not (first.startswith("/") or scheme_of(first))
        is_dataset = is_dataset or exists(replace(folder, url=above + MARKER))
    if is_dataset:
        raise _too_close(folder, f"the dataset in {redacted(above)}")


def _too_close(folder: Location, what: str) -> ArgumentError:
    return ArgumentError(
        f"The output in {folder.name} would be mixed up with {what}. Give it a folder of its own, "
        "outside that one."
    )
