"""WebDataset stages for bucketing, mixing, splitting and exact resume.

These are all the public names. They load on first use, so that `--help` needs no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline.core.errors import BrokenSample as BrokenSample
    from pipeline.core.errors import PipelineError as PipelineError
    from pipeline.core.stage import Stage as Stage
    from pipeline.loader.check_resume import check_resume as check_resume
    from pipeline.loader.loader import Loader as Loader
    from pipeline.stages.bucketing.bucket import bucket as bucket
    from pipeline.stages.bucketing.buckets import Buckets as Buckets
    from pipeline.stages.bucketing.survey import Survey as Survey
    from pipeline.stages.bucketing.survey import survey as survey
    from pipeline.stages.collate import collate as collate
    from pipeline.stages.decoding.decode_images import decode_images as decode_images
    from pipeline.stages.map_samples import map_samples as map_samples
    from pipeline.stages.mixing.mix import mix as mix
    from pipeline.stages.mixing.scepter_mix import scepter_mix as scepter_mix
    from pipeline.stages.mixing.weights import weights_by_size as weights_by_size
    from pipeline.stages.reading.fetch import fetch as fetch
    from pipeline.stages.reading.read_addresses import read_addresses as read_addresses
    from pipeline.stages.reading.read_records import read_records as read_records
    from pipeline.stages.reading.read_tars import read_tars as read_tars
    from pipeline.stages.shuffle import shuffle as shuffle
    from pipeline.stages.sources.shards import shards as shards
    from pipeline.stages.sources.walk_index import walk_index as walk_index
    from pipeline.stages.splitting.split import split as split
    from pipeline.stages.splitting.split_batches import split_batches as split_batches

_IN_OWN_MODULES = {
    "loader": ("check_resume",),
    "stages": ("shuffle", "map_samples", "collate"),
    "stages.sources": ("shards", "walk_index"),
    "stages.splitting": ("split", "split_batches"),
    "stages.reading": ("read_tars", "read_addresses", "read_records", "fetch"),
    "stages.bucketing": ("survey", "bucket"),
    "stages.mixing": ("mix", "scepter_mix"),
    "stages.decoding": ("decode_images",),
}
_HOMES = {
    **{name: f"{package}.{name}" for package, names in _IN_OWN_MODULES.items() for name in names},
    "BrokenSample": "core.errors",
    "Stage": "core.stage",
    "Buckets": "stages.bucketing.buckets",
    "Loader": "loader.loader",
    "PipelineError": "core.errors",
    "Survey": "stages.bucketing.survey",
    "weights_by_size": "stages.mixing.weights",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
