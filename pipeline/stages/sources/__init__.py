"""The sources `shards`, `walk_index` and `files`, and the passes that they make over their data."""
