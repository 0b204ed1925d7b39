"""`scepter_mix`: scepter's multi-source root as a `mix`."""

import os
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import webdataset as wds

from pipeline.base.arguments import known_names, number
from pipeline.base.errors import ArgumentError, DataError
from pipeline.base.sample import Sample, Size
from pipeline.base.text import parse_json, whole_text
from pipeline.formats.indexes.index import scepter_index
from pipeline.stages.bucketing.bucket import bucket
from pipeline.stages.bucketing.tables.buckets import Buckets
from pipeline.stages.mixing.mix import mix
from pipeline.stages.reading.read_records import read_records
from pipeline.stages.shuffle import shuffle
from pipeline.stages.sources.tree import Listing
from pipeline.stages.sources.walk import WalkStage
from pipeline.stages.splitting.split import split
from pipeline.storage.access import read_document
from pipeline.storage.location import Location
from pipeline.storage.urls import scheme_of


def scepter_mix(
    url: str | os.PathLike[str],
    batch_size: int,
    *,
    fields: Sequence[str],
    delimiter: str | None = None,
    quoting: bool | None = None,
    header: bool | None = None,
    select: Sequence[str] | None = None,
    multipliers: Mapping[str, float] | None = None,
    image_sizes: Mapping[str, Size] | None = None,
    extra: Mapping[str, Any] | None = None,
    source_extra: Mapping[str, Mapping[str, Any]] | None = None,
    path_prefix: str = "",
    prompt_prefix: str = "",
    path_field: str = "img_path",
    prompt_field: str = "prompt",
    buffer: int = 10_000,
    seed: int = 0,
    storage: Mapping[str, Any] | None = None,
) -> mix:
    """Returns an endless `mix` of the entries in scepter's multi-source root file.

    Use it as the first stage. It is already split and shuffled, and yields batches of records for
    `fetch` to load. All records in a batch come from one entry. Each record gets that entry's key
    as `__source__`, and its `data_name`. An entry's weight is its `total` times its multiplier. See
    docs/sources.md#scepters-multi-source-root for the file's format.

    Args:
        url: The path or URL of the root JSON file.
        batch_size: The number of records in a batch on one rank.
        fields: As in `read_records`.
        delimiter: As in `read_records`.
        quoting: As in `read_records`.
        header: As in `read_records`.
        select: The `data_name`s of the entries to use. The default is all entries.
        multipliers: A dict of `{data_name: factor for the weight}`. The default factor is 1.
        image_sizes: A dict of `{image_type: size}`, for entries that have no `image_size`.
        extra: Fields to add to all records.
        source_extra: A dict of `{data_name: fields to add to that entry's records}`.
        path_prefix: A folder to put before relative paths.
        prompt_prefix: Text to put before prompts.
        path_field: The column that holds the paths.
        prompt_field: The column that holds the prompts.
        buffer: The size of each source's shuffle buffer.
        seed: Seeds all shuffles and draws.
        storage: Options for the store, such as `endpoint_url`.

    Example:
        >>> import json
        >>> entry = {"data_name": "pets", "total": 1, "image_size": [48, 64], "index_level": 2}
        >>> _ = Path("root.json").write_text(json.dumps({"wide": entry | {"list": ["pets.txt"]}}))
        >>> _ = Path("pets.txt").write_text("cat.jpg#;#a cat")
        >>> batches = wp.scepter_mix("root.json", 1, fields=["img_path", "prompt"])
        >>> (record,) = next(iter(wds.DataPipeline(batches)))
        >>> record["__source__"], record["__bucket__"], record["prompt"]
        ('wide', (48, 64), 'a cat')
    """
    data, root = read_document(Location.of_file(url, storage))
    if path_prefix:  # the paths will name this folder, and `fetch` must know that the user did
        root = replace(root, storage=root.storage.trusting(path_prefix))
    entries = _entries(parse_json(whole_text(data, root.name), root.name), root.name)
    names = {entry["data_name"] for entry in entries.values()}
    multipliers = multipliers or {}
    source_extra = source_extra or {}
    known_names("select", select or (), names)
    known_names("multipliers", multipliers, names)
    known_names("source_extra", source_extra, names)
    if select is not None and not select:
        raise ArgumentError(f"select is empty. Choose among {sorted(names)}.")
    for prefix, field in ((path_prefix, path_field), (prompt_prefix, prompt_field)):
        if prefix and field not in fields:
            raise ArgumentError(f"A prefix is set for {field!r}, which is not in {list(fields)}")

    sources = {}
    weights = {}
    for key, entry in entries.items():
        name = entry["data_name"]
        if select is not None and name not in select:
            continue
        size = entry.get("image_size") or (image_sizes or {}).get(entry.get("image_type", ""))
        if size is None:
            raise ArgumentError(
                f"{key!r} in {root.name} has no image_size, and image_sizes= has none for its "
                f"image_type {entry.get('image_type')!r}"
            )
        added = {**(extra or {}), **source_extra.get(name, {}), "data_name": name}
        sources[key] = wds.DataPipeline(
            _WalkEntry(entry, root, seed),
            split(),
            read_records(fields, delimiter, quoting=quoting, header=header),
            wds.map(_Finish(added, path_field, path_prefix, prompt_field, prompt_prefix)),
            shuffle(buffer, seed),
            bucket(Buckets([size]), batch_size),
        )
        total = number(f"The total of {key!r}", entry.get("total"))
        weights[key] = total * number(f"The multiplier of {name!r}", multipliers.get(name, 1))
    return mix(sources, weights, seed=seed)


def _entries(document: Any, url: str) -> dict[str, dict[str, Any]]:
    entries = document.values() if isinstance(document, dict) else ()
    if not entries or not all(
        isinstance(e, dict) and isinstance(e.get("data_name"), str) for e in entries
    ):
        raise DataError(
            f"{url} is not a multi-source root, in which every entry has a data_name. "
            "For a single-source root, use walk_index()."
        )
    return dict(document)


class _WalkEntry(WalkStage):
    """Walks one entry of the root, as `walk_index` walks a single-source root."""

    kind = "walk_index"

    def __init__(self, entry: Mapping[str, Any], root: Location, seed: int) -> None:
        super().__init__(shuffle=True, passes=None, seed=seed)
        self._entry = entry
        self._location = root

    def read_root(self) -> Listing:
        location = self._location
        return Listing(scepter_index(self._entry, location.name), location, location.storage)


@dataclass(frozen=True)
class _Finish:
    """Adds the extra fields and the prefixes to a record."""

    added: Mapping[str, Any]
    path_field: str
    path_prefix: str
    prompt_field: str
    prompt_prefix: str

    def __call__(self, record: Sample) -> Sample:
        record = {**record, **self.added}
        if self.path_prefix:
            path = record[self.path_field]
            folder = self.path_prefix.rstrip("/") + "/"
            if not scheme_of(path) and not path.startswith(folder):
                record[self.path_field] = posixpath.join(folder, path)
        if self.prompt_prefix:
            record[self.prompt_field] = self.prompt_prefix + record[self.prompt_field]
        return record
