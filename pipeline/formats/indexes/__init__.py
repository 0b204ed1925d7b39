"""Parses the files that describe shards: indexes, sidecars and recorded counts."""
