"""`wds-pipeline inspect`."""

import json
import re
from argparse import Namespace

import pipeline as wp
from pipeline.cli.inspect.batches import batches_to_show
from pipeline.cli.inspect.page import as_page
from pipeline.cli.inspect.reading import read_shards
from pipeline.cli.inspect.summary import summarize
from pipeline.cli.inspect.text import as_text
from pipeline.core.errors import ArgumentError
from pipeline.core.sample import ADDRESS
from pipeline.storage.access import write_file
from pipeline.storage.location import Location, redacted


def run(arguments: Namespace) -> None:
    table = wp.Buckets.preset(arguments.buckets)
    if arguments.frames:
        table = table.with_frames(arguments.frames, arguments.fps)
    elif arguments.fps is not None:
        raise ArgumentError("--fps is the rate at which --frames counts, so it needs --frames")
    is_index = re.search(r"\.(json|txt|lst|list|ya?ml)(\.gz)?$", redacted(arguments.url))
    source = (wp.walk_index if is_index else wp.shards)(
        arguments.url, False, 1, storage=arguments.storage
    )
    leaves = wp.Loader(source, rank=0, world_size=1)
    findings = read_shards([leaf[ADDRESS].shard_pass.location for leaf in leaves], arguments.all)
    summary = summarize(findings, table, arguments)
    if arguments.report:
        batches = batches_to_show(findings, table, arguments)
        page = as_page(redacted(arguments.url), summary, batches)
        write_file(Location(arguments.report), page.encode(errors="replace"))
    print(json.dumps(summary, indent=2) if arguments.json else as_text(summary))
