"""Record lists: delimited lines, CSV or TSV, and JSON Lines."""
