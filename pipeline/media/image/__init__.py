"""Measures images and decodes their pixels."""
