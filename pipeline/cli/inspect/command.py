"""`wds-pipeline inspect`."""

import json
import re
import warnings
from argparse import Namespace
from itertools import islice

import webdataset as wds

import pipeline as wp
from pipeline.cli.inspect.page import as_page
from pipeline.cli.inspect.reading import Findings, read_shards
from pipeline.cli.inspect.summary import summarize
from pipeline.cli.inspect.text import as_text
from pipeline.core.sample import ADDRESS, Sample
from pipeline.formats.image_header import image_fields
from pipeline.storage.access import write_file
from pipeline.storage.location import Location, redacted

_BATCHES_SHOWN, _LARGEST_SHOWN = 6, 24


def run(arguments: Namespace) -> None:
    table = wp.Buckets.preset(arguments.buckets)
    is_index = re.search(r"\.(json|txt|lst|list|ya?ml)(\.gz)?$", redacted(arguments.url))
    source = (wp.walk_index if is_index else wp.shards)(
        arguments.url, False, 1, storage=arguments.storage
    )
    leaves = wp.Loader(source, rank=0, world_size=1)
    findings = read_shards([leaf[ADDRESS].shard_pass.location for leaf in leaves], arguments.all)
    summary = summarize(findings, arguments)
    if arguments.report:
        page = as_page(redacted(arguments.url), summary, _batches(findings, table, arguments))
        write_file(Location(arguments.report), page.encode(errors="replace"))
    print(json.dumps(summary, indent=2) if arguments.json else as_text(summary))


def _with_first_image(sample: Sample) -> Sample | None:
    images = image_fields(sample)
    return {k: v for k, v in sample.items() if k not in images[1:]} if images else None


def _batches(findings: Findings, table: wp.Buckets, arguments: Namespace) -> list[list[Sample]]:
    if not findings.with_images:
        return []
    data = wds.DataPipeline(
        wp.shards(
            [shard.url for shard in findings.with_images], passes=1, storage=arguments.storage
        ),
        wp.read_tars(),
        wds.map(_with_first_image),
        wp.shuffle(200),
        wp.bucket(table, min(arguments.batch_size, _LARGEST_SHOWN)),
        wp.decode_images(),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they are among the problems already
        return list(islice(wp.Loader(data, rank=0, world_size=1), _BATCHES_SHOWN))
