"""Parsers for record lists: delimited lines, CSV, TSV, JSON Lines and Parquet."""
