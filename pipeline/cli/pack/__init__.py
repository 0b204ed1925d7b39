"""`wds-pipeline pack`."""
