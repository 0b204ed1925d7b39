"""Tracks the readers' states, stores them, and adapts them to a different layout or chain."""
