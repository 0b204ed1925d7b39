"""The command line. A command's module is imported only when it runs, so `--help` is quick."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

from pipeline.base.errors import PipelineError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help.\n")


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _positive(text: str) -> int:
    if not _count(text):
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def _counts(text: str) -> list[int]:
    return list(map(_positive, _names(text)))


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _options(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise argparse.ArgumentTypeError("it must be a JSON object") from None


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="wds-pipeline", description="Try, check, index and pack tar shards.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> Any:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.add_argument(
            "--storage",
            type=_options,
            metavar="JSON",
            help="storage options, like storage= in Python",
        )
        return sub.add_argument

    demo = command("demo", "Stream bucketed batches, and show where the time goes.")
    demo("url", nargs="?", metavar="URL", help="shards (default: a small generated dataset)")
    demo("--steps", type=_count, default=60, help="batches to stream (default: 60)")
    demo("--rate", type=_positive, default=1000, help="images/s that a rank needs (default: 1000)")
    demo("--keep", metavar="DIR", help="generate the dataset in this folder, and leave it there")

    inspect = command("inspect", "Describe a dataset, find problems, and advise on a job.")
    inspect("url", metavar="URL", help="shards, an index of them, or a folder of loose files")
    inspect("--ranks", type=_positive, default=1, help="data-parallel ranks (default: 1)")
    inspect(
        "--ranks-per-node",
        type=_positive,
        default=8,
        metavar="N",
        help="for the memory estimate (default: 8)",
    )
    inspect("--all", action="store_true", help="read all the data (default: about 2 GB)")
    inspect("--frames", type=_counts, metavar="A,B", help="the clip lengths of the buckets")
    inspect("--fps", type=float, help="the frame rate for --frames (default: each clip's own)")
    inspect("--json", action="store_true", help="print JSON")
    inspect("--report", metavar="FILE.html", help="also write a page with charts and batches")

    for add, table in ((demo, "pixart-512"), (inspect, "sdxl")):
        add("--buckets", default=table, metavar="PRESET", help=f"bucket table (default: {table})")
        add("--batch-size", type=_positive, default=16, metavar="N", help="per rank (default: 16)")
        add("--workers", type=_count, default=2, metavar="N", help="per rank (default: 2)")

    index = command("index", "Check shards, and write their sidecars and an index.json.")
    index("url", metavar="URL", help="shards")
    index("--output", metavar="DIR", help="write here rather than beside the shards")
    index("--fields", type=_names, default=[], metavar="A,B", help="JSON fields to copy")
    index("--size", metavar="FIELD", help="the field that gives each sample's size")

    pack = command("pack", "Pack images or clips, with captions, into shuffled, indexed shards.")
    pack("source", metavar="SOURCE", help="a folder of images or clips, or a record list")
    pack("dest", metavar="DEST", help="a folder, on disk or on a store")
    pack(
        "--shard-samples",
        type=_positive,
        metavar="N",
        help="samples in each shard (default: about 256 MB of them)",
    )
    pack("--seed", type=int, default=0, help="the seed of the shuffle (default: 0)")
    pack("--overwrite", action="store_true", help="replace the shards and index in DEST")
    pack("--fields", type=_names, metavar="A,B", help="the columns of a list without a header")
    pack("--delimiter", help="the list's delimiter (default: detected)")
    switch = argparse.BooleanOptionalAction
    pack("--quoting", action=switch, help="whether the list uses CSV quoting (default: detected)")
    pack("--header", action=switch, help="whether the list has a header (default: detected)")
    pack("--path-field", metavar="NAME", help="the list's column of paths")
    pack("--caption-field", metavar="NAME", help="the list's column of captions; '' for none")
    pack("--skip-unmatched", action="store_true", help="leave out the files that would stop it")
    pack("--all-images", action="store_true", help="take even what looks like a mask for a sample")

    for add in (index, pack):
        add(
            "--jobs",
            type=_positive,
            default=min(16, os.cpu_count() or 1),
            help="parallel processes (default: one for each core, up to 16)",
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        import_module(f"pipeline.cli.{arguments.command}").run(arguments)
    except PipelineError as error:
        print(f"wds-pipeline: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("wds-pipeline: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as in `wds-pipeline inspect ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return 0
