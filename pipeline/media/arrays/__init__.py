"""Parsers for array files, such as cached latents.

A file cannot run code, and cannot make a parser allocate unbounded memory.
"""
