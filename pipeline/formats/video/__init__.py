"""Clips: their length and size, and their frames."""
