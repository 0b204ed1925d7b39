"""The reading stages, which turn shards into samples, and `fetch`, which loads their bytes."""
