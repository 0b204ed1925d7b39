"""Parses the files that describe shards: indexes and sidecars."""
