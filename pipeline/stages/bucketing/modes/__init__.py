"""The ways in which `bucket` chooses and fills its next batch."""
