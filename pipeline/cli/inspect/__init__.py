"""`wds-pipeline inspect`."""
