"""A chain while it runs on one reader: each stage's state, buffers and counters."""
