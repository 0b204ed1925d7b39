"""The chains that the benchmarks run."""

import webdataset as wds

import pipeline as wp

TABLE = wp.Buckets.preset("pixart-512")
BATCH = 16


def stock_reading(urls):
    return wds.DataPipeline(wds.SimpleShardList(urls), wds.tarfile_to_samples())


def reading(urls, passes=1, **options):
    return wds.DataPipeline(wp.shards(urls, passes=passes, **options), wp.split(), wp.read_tars())


def bucketing(urls, passes=1, sync=False, table=TABLE):
    samples = reading(urls, passes)
    survey = wp.survey(samples) if sync else None
    return samples.compose(wp.shuffle(2000), wp.bucket(table, BATCH, sync=survey, buffer=2000))


def whole_job(urls, **options):
    return bucketing(urls, **options).compose(wp.decode_images(), wp.collate())


def late_split(urls, buffer, global_batch_size=256, table=TABLE):
    return wds.DataPipeline(
        wp.shards(urls),
        wp.read_addresses(),
        wp.shuffle(buffer),
        wp.bucket(table, global_batch_size=global_batch_size),
        wp.split_batches(),
    )
