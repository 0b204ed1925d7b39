"""Surveys: how many samples of each shape a chain yields."""
