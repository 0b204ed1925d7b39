"""WebDataset stages for bucketing, mixing, splitting and exact resume.

These are all the public names. They load on first use, so that `--help` needs no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline.core.errors import PipelineError as PipelineError
    from pipeline.loading.loader import Loader as Loader
    from pipeline.planning.buckets import Buckets as Buckets
    from pipeline.planning.weights import weights_by_size as weights_by_size
    from pipeline.stages.bucket import bucket as bucket
    from pipeline.stages.collate import collate as collate
    from pipeline.stages.decode_images import decode_images as decode_images
    from pipeline.stages.fetch import fetch as fetch
    from pipeline.stages.map_samples import map_samples as map_samples
    from pipeline.stages.mix import mix as mix
    from pipeline.stages.read_addresses import read_addresses as read_addresses
    from pipeline.stages.read_records import read_records as read_records
    from pipeline.stages.read_tars import read_tars as read_tars
    from pipeline.stages.scepter_mix import scepter_mix as scepter_mix
    from pipeline.stages.shards import shards as shards
    from pipeline.stages.shuffle import shuffle as shuffle
    from pipeline.stages.split import split as split
    from pipeline.stages.split_batches import split_batches as split_batches
    from pipeline.stages.survey import Survey as Survey
    from pipeline.stages.survey import survey as survey
    from pipeline.stages.walk_index import walk_index as walk_index

_STAGES = (
    *("shards", "walk_index", "mix", "scepter_mix", "split", "split_batches"),
    *("read_tars", "read_addresses", "read_records", "fetch"),
    *("shuffle", "survey", "bucket", "map_samples", "decode_images", "collate"),
)
_HOMES = {
    **{name: f"stages.{name}" for name in _STAGES},
    "Buckets": "planning.buckets",
    "Loader": "loading.loader",
    "PipelineError": "core.errors",
    "Survey": "stages.survey",
    "weights_by_size": "planning.weights",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
