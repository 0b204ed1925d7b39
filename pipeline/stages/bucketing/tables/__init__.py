"""Bucket tables: the shapes that batches may have."""
