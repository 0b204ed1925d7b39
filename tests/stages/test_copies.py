"""Every copy of a sample in a batch is marked, however it got there."""

import pytest
import webdataset as wds

import pipeline as wp
from tests.support.data import TABLE, assert_balanced, keys, samples_of, take, write_shards


def late(**options):
    return wp.bucket(TABLE, global_batch_size=8, **options), wp.split_batches()


ORIENTED = wp.Buckets.orientation()
WAYS = {
    "when full": [wp.bucket(TABLE, 8)],
    "merged": [wp.bucket(ORIENTED, 8, merge_leftovers=True)],
    "sync": [wp.bucket(TABLE, 8, True, 20)],
    "sync, any move": [wp.bucket(TABLE, 8, True, 20, max_crop=1)],
    "sync, no move": [wp.bucket(wp.Buckets.exact(), 8, True, 20)],
    "balanced": [wp.bucket(TABLE, 8, temperature=2)],
    "late": late(),
    "late, drop_last": late(drop_last=True),
    "late, merged": [
        wp.bucket(ORIENTED, global_batch_size=8, merge_leftovers=True),
        wp.split_batches(),
    ],
}


@pytest.mark.parametrize("passes", [None, 9])
@pytest.mark.parametrize("way", WAYS)
def test_no_batch_has_an_unmarked_copy(tmp_path, way, passes):
    write_shards(tmp_path, [5])
    data = samples_of(tmp_path, *WAYS[way], passes=passes)
    if way.startswith("late"):
        data = wds.DataPipeline(wp.shards(tmp_path, passes=passes), wp.read_tars(), *WAYS[way])
    loader = wp.Loader(data)
    batches = take(loader, 12)
    assert len(batches) > 1
    for batch in batches:
        unmarked = keys(sample for sample in batch if "__repeat__" not in sample)
        assert len(unmarked) == len(set(unmarked))
    assert_balanced(loader)


def test_the_marks_survive_a_buffer_and_a_resume(tmp_path):
    write_shards(tmp_path, [5])
    data = wds.DataPipeline(
        wp.shards(tmp_path),
        wp.read_tars(),
        wp.bucket(TABLE, global_batch_size=8),
        wp.shuffle(2),
        wp.split_batches(),
        wp.decode_images("random"),
        wp.collate(),
    )
    for batch in wp.Loader(data, steps=4):
        assert (~batch["__repeat__"]).sum() == len(set(batch["__key__"])) < 8
    wp.check_resume(data, 4)
