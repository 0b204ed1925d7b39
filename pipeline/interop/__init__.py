"""Stages that are not ours in a chain, and our stages without Loader."""
