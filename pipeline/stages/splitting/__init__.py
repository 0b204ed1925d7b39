"""The early split and the late split, which give each reader its share of the data."""
