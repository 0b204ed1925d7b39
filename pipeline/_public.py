"""All the public names."""

from pipeline.core.errors import BrokenSample as BrokenSample
from pipeline.core.errors import PipelineError as PipelineError
from pipeline.core.stage import Stage as Stage
from pipeline.loader.check_resume import check_resume as check_resume
from pipeline.loader.loader import Loader as Loader
from pipeline.stages.bucketing.bucket import bucket as bucket
from pipeline.stages.bucketing.buckets import Buckets as Buckets
from pipeline.stages.bucketing.size_of import size_of as size_of
from pipeline.stages.bucketing.survey import Survey as Survey
from pipeline.stages.bucketing.surveying import survey as survey
from pipeline.stages.collate import collate as collate
from pipeline.stages.decoding.decode_images import decode_images as decode_images
from pipeline.stages.decoding.decode_videos import decode_videos as decode_videos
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
