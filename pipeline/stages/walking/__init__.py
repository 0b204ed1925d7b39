"""What `shards` and `walk_index` share: a tree of lists, and passes over its leaves."""
