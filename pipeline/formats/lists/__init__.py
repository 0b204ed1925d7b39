"""Record lists: delimited lines, CSV or TSV, JSON Lines and Parquet."""
