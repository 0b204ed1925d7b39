"""Tracking the readers' states, storing them, and fitting them to another layout."""
