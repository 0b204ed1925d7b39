"""Measures clips and decodes their frames."""
