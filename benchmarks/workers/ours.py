"""Our sides of the whole job."""

from importlib import import_module

import pipeline as wp
from benchmarks import chains


def chain_for(work, sync=False, **decoding):
    chain = chains.reading(work.urls(), passes=None)
    survey = wp.survey(chain) if sync else None
    if work.shuffle:
        chain = chain.compose(wp.shuffle(work.shuffle))
    bucket = wp.bucket(work.table(), work.batch_size, sync=survey, buffer=500)
    return chain.compose(bucket, wp.decode_images(**decoding), wp.collate())


def batches(work, sync=False):
    return wp.Loader(chain_for(work, sync), num_workers=1)


def synchronised(work):
    return batches(work, sync=True)


def without_kernel(work):
    import_module("pipeline.media.resize").kernel = None  # the worker is forked later
    return batches(work)
