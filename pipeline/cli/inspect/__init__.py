"""`wds-pipeline inspect`: describes a dataset, finds problems, and advises on a job."""

import json
from argparse import Namespace

import pipeline as wp
from pipeline.base.errors import ArgumentError
from pipeline.base.sample import ADDRESS
from pipeline.cli.inspect.page import as_page
from pipeline.cli.inspect.reading import Findings
from pipeline.cli.inspect.summary import summarize
from pipeline.cli.inspect.text import as_text
from pipeline.formats.indexes.index import looks_like_index
from pipeline.storage.access import write_file
from pipeline.storage.folder_shards import loose_files_in
from pipeline.storage.location import Location
from pipeline.storage.options import Storage
from pipeline.storage.urls import redacted


def run(arguments: Namespace) -> None:
    table = wp.Buckets.preset(arguments.buckets)
    if arguments.frames:
        table = table.with_frames(arguments.frames, arguments.fps)
    elif arguments.fps is not None:
        raise ArgumentError("--fps needs --frames, because it sets the frame rate of those lengths")
    findings = _read(arguments)
    summary = summarize(findings, table, arguments)
    if arguments.report:
        page = as_page(summary, findings.examples, table, arguments)
        write_file(Location(arguments.report), page.encode(errors="replace"))
    print(json.dumps(summary, indent=2) if arguments.json else as_text(summary))


def _read(arguments: Namespace) -> Findings:
    url, storage = arguments.url, arguments.storage
    findings = Findings(arguments.all, keeps_examples=bool(arguments.report))
    is_index = looks_like_index(redacted(url))
    if not is_index and loose_files_in(url, Storage.parse(storage), with_metadata=True):
        findings.read_folder(Location.of_file(url, storage))
    else:
        source = wp.walk_index if is_index else wp.shards
        leaves = wp.Loader(source(url, False, 1, storage=storage), rank=0, world_size=1)
        findings.read_shards([leaf[ADDRESS].shard_pass.location for leaf in leaves])
    return findings
