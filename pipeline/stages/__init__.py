"""The public stages, one to a file, with their algorithms beside them."""
