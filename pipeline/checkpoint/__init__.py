"""Tracks the readers' states, stores them, and resumes from them."""
