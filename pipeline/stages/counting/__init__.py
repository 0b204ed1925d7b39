"""Counts a dataset's samples, from recorded lengths if possible and otherwise by reading."""
