"""`wds-pipeline demo`."""
