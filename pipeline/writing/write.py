"""The `write` function."""

import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any

from tqdm import tqdm

from pipeline.base.arguments import check_int
from pipeline.base.errors import ArgumentError, log
from pipeline.chain.position import find_share
from pipeline.stages.sources.files import files
from pipeline.storage.location import Location
from pipeline.storage.shard_names import SHARD, filled_in, folder_of
from pipeline.storage.unfinished import RECEIPT_SUFFIX
from pipeline.storage.urls import local_path
from pipeline.writing.batches import results_of
from pipeline.writing.file_formats import TAR, format_of
from pipeline.writing.inputs import output_names, shards_of
from pipeline.writing.loading import ShardParts
from pipeline.writing.origin import CONTENT
from pipeline.writing.output_folder import OutputFolder
from pipeline.writing.placement import check_stays_apart
from pipeline.writing.publishing import Publisher
from pipeline.writing.routes import routes_of
from pipeline.writing.watching import GROUPS, Origins

_GROUP_NUMBER = re.compile(r"\d{5,}")
Function = Callable[[Any], Mapping[str, Any]]


def write(
    data: Any,
    url: str | os.PathLike[str],
    fn: Function | None = None,
    *,
    version: str = "",
    num_workers: int = 0,
    rank: int | None = None,
    world_size: int | None = None,
    storage: Mapping[str, Any] | None = None,
) -> dict[str, int]:
    """Runs a chain over its data once, and writes one file for each input shard.

    The output is an ordinary dataset, which `shards` reads and `join` matches to the input. Call
    this on every rank. No rank waits for another, and a rerun on any number of ranks writes only
    the files that are missing or stale. Until all are there, reading the folder raises. See
    docs/writing.md.

    It returns this rank's part of this run, as `{"written": shards, "skipped": shards, "samples":
    samples written}`.

    Args:
        data: A `wds.DataPipeline`. Each shard goes through it by itself, so a batch holds samples
            of one shard, and may be short. It has no stand-ins and no repeats.
        url: Where to write, in a folder of its own. `{shard}` is replaced by the name of the input
            shard, or the number of a group of loose files. It ends in `.tar`, `.parquet` or
            `.jsonl`.
        fn: A function of a batch, which returns `{field: one value for each sample}`. It runs in
            this process. In a tar, bytes are stored as they are, and any other value is encoded by
            its field's extension: `npy`, `safetensors`, `txt`, `json` or `cls`. In a table, each
            field is a column. Without `fn`, the samples themselves are written.
        version: Change it when `fn` or its model changes, to have everything written again.
        num_workers: The worker processes of this rank. Each reads a shard of its own.
        rank: This process's rank. The default comes from the process group, the launcher or the
            Slurm array.
        world_size: The number of ranks. Give it together with `rank`.
        storage: Options for the output's store, such as `endpoint_url`.

    Example:
        >>> samples = wds.DataPipeline(wp.shards("data/", passes=1), wp.read_tars())
        >>> def lengths(batch):
        ...     return {"length": [len(sample["txt"]) for sample in batch]}
        >>> wp.write(samples.compose(wp.batch(16)), "lengths/{shard}.jsonl", lengths)
        {'written': 8, 'skipped': 0, 'samples': 640}
    """
    template = _checked_url(url, storage)
    file_format = format_of(template.url)
    if fn is not None and not callable(fn):
        raise ArgumentError(f"fn must be a function of a batch, not {fn!r}")
    if not isinstance(version, str):
        raise ArgumentError(f"version must be a string, not {version!r}")
    check_int("num_workers", num_workers, minimum=0)
    share = find_share(rank, world_size)

    routes = routes_of(data, share.world_size)
    if fn is None and file_format is TAR and not all(route.has_files for route in routes):
        raise ArgumentError("The chain yields samples without their files. Add fetch() to it.")
    inputs = [shard for route in routes for shard in shards_of(route)]
    urls = [filled_in(template, name).url for name in output_names(inputs)]
    folder_url = folder_of(template)
    names = [own.removeprefix(folder_url) for own in urls]
    check_stays_apart(inputs, Location(folder_url, template.storage), names)
    origins = Origins(inputs, {"version": version, "fn": "none" if fn is None else "given"})
    folder = OutputFolder(folder_url, template.storage, names, origins.of, share)
    has_groups = any(isinstance(route.source, files) for route in routes)
    old_groups = _old_groups(folder, names) if has_groups else []
    folder.check_has_no_other_shards(old_groups)
    folder.check_may_replace(old_groups)

    unfinished = folder.unfinished()
    for changed, count in Counter(filter(None, unfinished.values())).items():
        log.warning("Writing %d shard(s) again, because %s has changed", count, changed)
    if unfinished or old_groups:
        # Other ranks may not see such a change, and must not take the output for done.
        folder.begin(old_groups + [names[at] for at in unfinished if unfinished[at] == CONTENT])
    samples = 0
    if unfinished:
        origins.read_shared_files()
        parts = ShardParts(inputs, origins, list(unfinished), file_format if fn is None else None)
        workers = min(num_workers, len(unfinished))
        publisher = Publisher(folder, max(1, workers), None if fn is None else file_format)
        _write_shards(parts, workers, fn, publisher, len(unfinished))
        samples = publisher.samples
    if not folder.finish() and not unfinished:
        why = f" {folder.conflict}, in which all ranks must agree." if folder.conflict else ""
        log.warning(
            "Rank %d of %d has nothing to write, but %s still needs the other ranks.%s",
            *share,
            Location(folder_url).name,
            why,
        )
    skipped = len(folder.own) - len(unfinished)
    return {"written": len(unfinished), "skipped": skipped, "samples": samples}


def _checked_url(url: Any, storage: Mapping[str, Any] | None) -> Location:
    template = Location.of_file(url, storage)
    if template.url.count(SHARD) != 1:
        raise ArgumentError(
            f"url must have {SHARD} in it once, as in 'latents/{SHARD}.tar', but it is "
            f"{template.name}"
        )
    path = local_path(template.url)
    return template if path is None else Location(os.path.abspath(path), template.storage)


def _old_groups(folder: OutputFolder, names: Sequence[str]) -> list[str]:
    """Returns the outputs that are left over if loose files now need fewer groups."""
    stems = {_GROUP_NUMBER.sub("", name) for name in names}
    found = []
    for name in folder.other_shards():
        if name + RECEIPT_SUFFIX not in folder.present:
            break  # the folder will be refused
        receipt = folder.output(name).own_receipt()
        if receipt and receipt.provenance.origin["settings"].get(GROUPS) is None:
            break
        if _GROUP_NUMBER.sub("", name) in stems:
            found.append(name)
    return found


def _write_shards(
    parts: ShardParts, workers: int, fn: Function | None, publisher: Publisher, shards: int
) -> None:
    with closing(parts.loaded(workers)) as loaded, _progress_bar(shards) as bar:
        with publisher:
            for part in loaded:
                if fn is not None and part.batch is not None:
                    part.samples = results_of(fn, part.batch)
                    # Freeing a tensor lets other threads run, so do it before they have any work.
                    part.batch = None
                publisher.add(part.shard, part.samples)
                if part.provenance is not None:
                    publisher.close(part.shard, part.provenance)
                _show(bar, publisher)
        _show(bar, publisher)
    if publisher.dropped:
        log.warning("Left out these samples, by reason: %s", dict(publisher.dropped))


def _progress_bar(shards: int) -> Any:
    hidden = {}
    if os.environ.get("LOCAL_RANK", "0") != "0":  # the ranks of a node share a terminal
        hidden["disable"] = True
    return tqdm(total=shards, unit="shard", miniters=0, mininterval=1, **hidden)


def _show(bar: Any, publisher: Publisher) -> None:
    counts = f"{publisher.taken:,} samples, {publisher.dropped.total():,} dropped"
    bar.set_postfix_str(counts, refresh=False)
    bar.update(publisher.written - bar.n)
