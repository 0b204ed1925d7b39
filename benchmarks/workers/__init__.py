"""Measures the whole job, from tars to stacked uint8 batches, in CPU time of worker and trainer."""
