"""Samples from loose files, as `files` and `pack` both find them. It needs no torch."""
