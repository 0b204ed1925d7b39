"""Batches without buckets: by count, or up to a budget."""
