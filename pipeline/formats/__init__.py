"""Parsers for the files that hold or list samples: tars, record lists and indexes."""
