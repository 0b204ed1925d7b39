"""Parsers for array files, such as cached latents.

A file cannot run code, and cannot make a parser allocate unbounded memory. torch is imported only
to load a file, since measuring one should not have to wait for that.
"""
