"""The `join` stage, which adds a table's columns to samples, and the tables that it reads."""
