"""Bytes in, values out: tars, images, record lists and index files."""
