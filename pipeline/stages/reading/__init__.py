"""Samples from shards, and the bytes of samples from their addresses."""
