"""Giving each reader its share, early or late."""
