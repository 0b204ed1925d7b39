"""Parses tars, whole or in part."""
