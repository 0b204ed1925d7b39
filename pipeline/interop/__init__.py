"""Runs stock stages and users' stages in a chain, and built-in stages without Loader."""
