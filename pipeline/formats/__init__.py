"""Parsers from bytes to values: tars, images, clips, arrays, record lists and index files."""
