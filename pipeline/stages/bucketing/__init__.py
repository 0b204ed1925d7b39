"""The three ways in which `bucket` forms batches."""
