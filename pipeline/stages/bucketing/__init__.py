"""Batches of one shape: the tables, the survey and the stage."""
