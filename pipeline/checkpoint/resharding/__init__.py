"""Adapts a saved state to a different layout or a changed chain."""
