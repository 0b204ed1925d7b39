"""Reads a file in the patterns that parsers need, ahead of them where that helps."""
