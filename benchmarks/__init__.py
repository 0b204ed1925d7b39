"""Benchmarks against stock webdataset and other loaders, as ratios measured in one run.

A "side" is one of the implementations that a row compares. docs/performance.md has the results.
"""
