"""`wds-pipeline index`."""
