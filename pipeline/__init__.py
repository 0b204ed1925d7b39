"""WebDataset stages for bucketing, mixing, splitting and exact resume.

These are the public names. Submodules are private.

    Sources: shards, walk_index, files, count
    Mixing: mix, weights_by_size, scepter_mix
    Splitting: split, split_batches
    Reading: read_tars, read_addresses, read_records, fetch, join
    Shuffling and batching: shuffle, batch, bucket, Buckets, survey, Survey
    Decoding: decode_images, decode_videos, decode_tensors, size_of, collate
    Your own code: map_samples, expand, BrokenSample, Stage, StageContext, check_resume
    Running: Loader, dry_run, write, PipelineError

`help(wp.NAME)` shows an example of each. The examples assume `import pipeline as wp`,
`import webdataset as wds` and `from pathlib import Path`, indexed shards in `data/`,
img2dataset's output in `web/`, and a folder for kohya in `kohya/img`.
"""

# The underscores keep these out of an editor's completions.
import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from pipeline._public import *  # noqa: F403
else:
    # The names load on first use, so that `wds-pipeline --help` needs no torch. A type checker
    # must not see `__getattr__`, or it would accept any misspelt name.

    def __dir__() -> list[str]:
        public = _importlib.import_module("pipeline._public")
        return [name for name in dir(public) if not name.startswith("_")]

    def __getattr__(name: str) -> _typing.Any:
        if name == "__all__":
            return __dir__()
        if name.startswith("_") or name not in __dir__():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(_importlib.import_module("pipeline._public"), name)
        return value
