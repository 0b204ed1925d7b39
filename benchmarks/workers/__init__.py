"""The whole job, from tars to stacked uint8 batches, as the CPU time of worker and trainer."""
